"""Builds the Cython modules. One whose name ends in a SIMD level is compiled for that level."""

import os
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# No reassociation and no implicit fused multiply-add, so that every SIMD level rounds identically.
if os.name == "nt":
    COMMON_FLAGS = ["/O2", "/fp:precise"]
    FAMILY_FLAGS = {}
    LEVEL_FLAGS = {"avx2": ["/arch:AVX2"], "avx512": ["/arch:AVX512"]}
else:
    COMMON_FLAGS = ["-O3", "-g0", "-fno-wrapv", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"]
    # Memory-mapped weights may be unaligned. x86-64 and AArch64 allow that, unless gcc peels a loop and then
    # assumes vector alignment. clang ignores every --param.
    COMMON_FLAGS += ["--param=vect-max-peeling-for-alignment=0"]
    COMMON_FLAGS += os.environ.get("FASTOPT_CFLAGS", "").split()  # unlike CFLAGS, these override the above
    # gcc must vectorise a row of the matmul micro-kernel before unrolling it, or the accumulators spill.
    FAMILY_FLAGS = {family: ["--param=max-completely-peel-times=6"] for family in ("dense", "layers")}
    LEVEL_FLAGS = {
        "avx2": ["-mavx2", "-mfma", "-mtune=haswell"],
        "avx512": [f"-mavx512{part}" for part in ("f", "dq", "cd", "bw", "vl")]
        + ["-mfma", "-mprefer-vector-width=512", "-mprfchw"],
    }
PLATFORM = sysconfig.get_platform()
HAS_X86 = PLATFORM.endswith(("x86_64", "amd64", "universal2"))

extensions = []
for source in sorted(Path("fastopt/_kernels").glob("*/*.pyx")):
    level_flags = LEVEL_FLAGS.get(source.stem.rpartition("_")[2], [])
    if PLATFORM.endswith("universal2"):  # each macOS module holds x86-64 and Arm code
        level_flags = [word for flag in level_flags for word in ("-Xarch_x86_64", flag)]
    if HAS_X86 or not level_flags:
        extensions.append(
            Extension(
                f"fastopt._kernels.{source.parent.name}.{source.stem}",
                [source.as_posix()],
                include_dirs=[numpy.get_include()],
                define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
                extra_compile_args=COMMON_FLAGS + FAMILY_FLAGS.get(source.parent.name, []) + level_flags,
            )
        )

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "cdivision": True,
            "infer_types": True,
            "auto_pickle": False,
            "autotestdict": False,
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
