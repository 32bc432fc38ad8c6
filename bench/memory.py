"""The memory that one call takes beyond what it holds between calls, whichever allocator it uses."""

import ctypes
import re
import sys
from pathlib import Path


def measure_peak_bytes(contender):
    """Return the rise in the process's resident memory, or None where the system cannot tell."""
    if sys.platform != "linux":
        return None
    with contender.setting():
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed memory unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = read_peak_bytes()
        contender.run()
        return read_peak_bytes() - before


def read_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
