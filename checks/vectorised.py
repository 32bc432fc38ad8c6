"""Confirm from the machine code that each kernel's loop uses the full vector width of its SIMD level.

It reads the modules in fastopt/_kernels, which must have been built with -g. `checks/vectors` does that.
"""

import re
import subprocess
import sys
from pathlib import Path

KERNELS = Path("fastopt/_kernels")
RULES = re.findall(r"sweep_with\(<void\*> (\w+)", "".join(map(Path.read_text, KERNELS.glob("step/*.pxi"))))
# The functions that hold a loop over elements, or that such a loop inlines.
LOOPS = {
    "dense": "run_micro_kernel",
    "step": " ".join(RULES)
    + " update_moments scale clip add_weight_decay update_ema has_invalid add_squares",
    "losses": "sum_block sum_squared_errors compute_binary_losses exponentiate_logits scale_rows "
    "compare_with_probabilities exp_nonpositive log1p_nonnegative",
}
REGISTERS = {"baseline": "%xmm", "avx2": "%ymm", "avx512": "%zmm"}
FUNCTION = re.compile(r"__pyx_fuse_([01])__pyx_f_\w+?_(?:baseline|avx2|avx512)_(\w+)")


def find_vectorised_functions(module, register, objdump):
    """Return (precision, name) of the functions with packed arithmetic, their own or inlined."""
    x86 = rf"v?(add|sub|mul|div|sqrt|min|max|cmp\w*|fmadd\d+)p[sd]\s.*{register}"
    packed = re.compile(rf"\t({x86}|f(add|sub|mul|mla|div|sqrt|cm\w+)\tv\d+\.(4s|2d))")
    command = [objdump, "--disassemble", "--no-show-raw-insn", module]
    listing = subprocess.check_output(command, text=True).splitlines()
    addresses = "\n".join(line.partition(":")[0].strip() for line in listing if packed.search(line))
    command = [
        objdump.replace("objdump", "addr2line"),
        "--addresses",
        "--inlines",
        "--functions",
        "-e",
        module,
    ]
    callers = subprocess.check_output(command, input=addresses, text=True).split("\n0x")
    # A rule also has a copy for odd lengths, which proves nothing about the loop over whole blocks.
    hot = [
        each for each in callers if "step" not in module.name or re.search("sweep_blocks|measure_span", each)
    ]
    return set(FUNCTION.findall("\n".join(hot)))


def main(objdump="objdump"):
    failed = False
    for family, names in LOOPS.items():
        modules = sorted(KERNELS.glob(f"{family}/*.so"))
        failed |= not modules
        for module in modules:
            level = re.split("[_.]", module.name)[1]
            vectorised = find_vectorised_functions(module, REGISTERS[level], objdump)
            # Its 16 partial sums have a fixed order, which clang keeps in narrower vectors.
            vectorised |= {
                each for each in find_vectorised_functions(module, "mm", objdump) if "sum_block" in each
            }
            scalar = [
                f"{name} in {dtype}"
                for name in names.split()
                for index, dtype in [("0", "float32"), ("1", "float64")]
                if (index, name) not in vectorised
            ]
            print(
                f"{family}, {level}:", f"not vectorised: {', '.join(scalar)}" if scalar else "all vectorised"
            )
            failed |= bool(scalar)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
