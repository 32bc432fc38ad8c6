# A kernel's signature, and the packing of its scalars.
#
# Update rules give scalars by name, which keeps their Python readable. Kernels read them by index from a
# `Scalars` struct, in the precision of their arithmetic. `ScalarPacker` converts between the two.

cimport cython
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, fabs
from libc.stdint cimport int64_t, uint64_t

from ..common.plan cimport *

# The scalars of the shared options, in the order of plan.pxd. A rule's per-step scalars may override them.
cdef tuple SHARED_SCALARS = (
    "sign", "clip_value", "coupled_decay", "shrink", "lowest", "highest", "average_rate", "average_noise"
)


@cython.final
cdef class Kernel:
    """A compiled update, with the names of the arrays that it writes (`slots`) and only reads (`inputs`).

    `sweepers` and `blocks` are function addresses for float32 and float64. `sums` is the number of
    reductions that the kernel computes.
    """

    cdef KernelFunctions functions
    cdef readonly tuple slots, inputs, scalars
    cdef readonly int sums

    def __init__(self, sweepers, slots, inputs, scalars, int sums, bint reads_gradient, blocks=(0, 0)):
        self.slots, self.inputs, self.scalars = tuple(slots), tuple(inputs), SHARED_SCALARS + tuple(scalars)
        if len(slots) + len(inputs) > MAX_SLOTS:
            raise ValueError(f"a rule can have {MAX_SLOTS} slots, not {len(slots) + len(inputs)}")
        if len(self.scalars) > SCALARS or sums > MAX_SUMS:
            raise ValueError(f"a rule can have {SCALARS - FIRST_SCALAR} scalars, not {len(scalars)}")
        self.functions.f32 = <Float32Sweep> <size_t> sweepers[0]
        self.functions.f64 = <Float64Sweep> <size_t> sweepers[1]
        self.functions.blocks[0] = <void*> <size_t> blocks[0]
        self.functions.blocks[1] = <void*> <size_t> blocks[1]
        self.functions.sums = self.sums = sums
        self.functions.reads_gradient = reads_gradient


@cython.final
cdef class ScalarPacker:
    """Combines a group's constants with the scalars of one step."""

    cdef Scalars constants
    cdef dict indices  # By name. The scalar state follows the kernel's scalars, from index SCALARS.
    # A rule gives the same names in the same order on every step, so their indices are cached.
    cdef list cached_names
    cdef int[64] cached_indices
    cdef uint64_t required_mask  # One bit for each scalar that has no constant.
    cdef double decoupled_decay

    def __init__(self, Kernel kernel, dict constants, tuple scalar_state_names=()):
        self.indices, self.cached_names = {}, []
        if len(scalar_state_names) > SCALARS:
            raise ValueError(f"a rule can have {SCALARS} state scalars, not {len(scalar_state_names)}")
        for index, name in enumerate(kernel.scalars):
            self.indices[name] = index
            if name in constants:
                set_scalar(&self.constants, index, constants[name])
            elif index != DECAY_FACTOR and index != EMA_NOISE:
                self.required_mask |= 1ull << <int> index
        for index, name in enumerate(scalar_state_names):
            self.indices[name] = SCALARS + index
        self.constants.seed = constants["seed"]
        self.decoupled_decay = constants["decoupled_decay"]

    cdef int pack(self, Scalars* scalars, dict values, double lr, int64_t step,
                  double* next_scalar_state) except -1:
        """Fill `scalars`, and write the entries of `values` that are scalar state to `next_scalar_state`."""
        cdef uint64_t missing_mask = self.required_mask
        cdef int index, position = 0
        scalars[0] = self.constants
        scalars.step = step
        set_scalar(scalars, DECAY_FACTOR, 1 - lr * self.decoupled_decay)
        # Only a slow EMA needs dithering. A faster one moves by many ULPs until it is within 1e-5.
        if scalars.f64[EMA_RATE] < 2.0 ** -7:
            set_scalar(scalars, EMA_NOISE, compute_dither(step))
        for name, value in values.items():
            if position >= len(self.cached_names) or self.cached_names[position] is not name:
                self.cached_indices[position] = self.indices[name]
                self.cached_names[position:] = [name]
            index = self.cached_indices[position]
            position += 1
            if index < SCALARS:
                set_scalar(scalars, index, value)
                missing_mask &= ~(1ull << index)
            else:
                next_scalar_state[index - SCALARS] = value
        if missing_mask:
            missing_names = [name for name, index in self.indices.items() if missing_mask >> index & 1]
            raise ValueError(f"the rule gives its kernel no value for {', '.join(missing_names)}")
        scalars.options = Options(
            clip_value=scalars.f64[CLIP_VALUE] < INFINITY,
            coupled=scalars.f64[COUPLED_DECAY] != 0,
            decoupled=scalars.f64[DECAY_FACTOR] != 1,
            bounded=scalars.f64[LOWER_BOUND] > -INFINITY or scalars.f64[UPPER_BOUND] < INFINITY,
        )
        return 0


cdef inline void set_scalar(Scalars* scalars, int index, double value) noexcept:
    """Store `value` in both precisions. A finite value saturates in float32 instead of overflowing."""
    scalars.f64[index] = value
    if FLT_MAX < fabs(value) < INFINITY:
        value = FLT_MAX if value > 0 else -FLT_MAX
    scalars.f32[index] = <float> value
