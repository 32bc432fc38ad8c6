# The table of update kernels, from which the Python rules select by name.
#
# A kernel consists of:
# - an enum that names its scalars. Cython has no struct over a fused type, so the scalars are an array of
#   `real` that the enum indexes. `ADAM_STEP_SIZE` is the scalar that a rule supplies as "step_size".
# - a block function, which updates `count` consecutive elements. Its arguments are the parameter, the
#   gradient, three slots (state arrays, NULL if disabled), a table of further slots, and the scalars.
# - a sweep function, which inlines the block function into the shared loop of sweep.pxi. Each kernel thus
#   gets its own vector loop for each precision, with the scalars in registers and slot tests hoisted out.
#   Its unused `dtype_tag` argument selects the float or double specialization.
# - a call of `register_kernel`.
#
# Declare every variable and constant as `real`. Otherwise Cython promotes float32 arithmetic to float64.
# Calls sweep.pxi.

from ..common.plan cimport Float32Sweep, Float64Sweep

KERNELS = {}


cdef register_kernel(str name, Float32Sweep f32, Float64Sweep f64, list scalars, str slots="", str inputs="",
                     int sum_count=0):
    """Add a kernel to `KERNELS`.

    `scalars` lists enums whose values are consecutive from 0. `slots` and `inputs` are space-separated names
    of the arrays that the kernel writes and only reads, in argument order. The kernel writes the terms of sum
    `j` to `extra_slots[FIRST_SUMMAND + j]`.
    """
    KERNELS[name] = {
        "sweepers": (<size_t> f32, <size_t> f64),
        "slots": slots.split(),
        "inputs": inputs.split(),
        "scalars": [member.partition("_")[2].lower() for names in scalars for member in names.__members__],
        "sums": sum_count,
        "reads_gradient": True,
    }


# The kernel of `define_rule`, which supplies the names and the block functions itself.
register_kernel("foreign", sweep_jit[float], sweep_jit[double], [])
