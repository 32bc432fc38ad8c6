# Kernels for the layers of a transformer. Each SIMD level compiles this file once.
#
# They take NumPy views of torch tensors, in float32 or bfloat16, and compute in float32. They run on torch's
# OpenMP threads, and their results do not depend on the thread count.

include "../dense/prefetching.pxi"
include "../dense/micro_kernel.pxi"
include "../common/elementary.pxi"

include "vectors.pxi"
include "dropout.pxi"
include "gelu.pxi"
include "attention.pxi"
include "cross_entropy.pxi"
include "zero_rows.pxi"
