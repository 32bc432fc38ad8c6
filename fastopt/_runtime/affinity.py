"""The CPUs that the process may use, also where OpenMP has bound the calling thread to one of them.

With `OMP_PROC_BIND` or a related variable, loading an OpenMP runtime (as `import torch` does) narrows the
main thread's affinity mask to the first OpenMP place. New threads inherit that mask, and only the runtime
still knows the original one.
"""

import ctypes
import os
import re
import sys

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def get_unbound_cpus() -> set[int]:
    """Return the calling thread's CPUs without OpenMP's binding, or an empty set if none is requested."""
    if sys.platform != "linux" or not any(os.environ.get(name) for name in _BINDING_VARIABLES):
        return set()
    cpus, places = os.sched_getaffinity(0), _get_openmp_places()
    # A mask that is not a place was set by the user, and is respected.
    return cpus.union(*places) if cpus in places else cpus


def _get_openmp_places() -> list[set[int]]:
    """Return the CPUs of each place of every loaded OpenMP runtime."""
    with open("/proc/self/maps", errors="surrogateescape") as file:
        paths = set(re.findall(r"/.*/lib[gi]?omp5?(?:-\w+)?\.so[.\d]*$", file.read(), re.MULTILINE))
    places = []
    for runtime in map(ctypes.CDLL, paths):
        for place_index in range(runtime.omp_get_num_places()):
            cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place_index))()
            runtime.omp_get_place_proc_ids(place_index, cpus)
            places.append(set(cpus))
    return places
