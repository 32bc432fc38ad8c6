# Matrix multiplication for dense layers, the MLP, fused weight gradients, Muon and SOAP. Each SIMD level
# compiles this file once.
#
# BLAS would pack the weights on every call, write each weight gradient to memory, and run threads that spin
# against those of the step. These kernels instead pass finished rows to an epilogue while they are in L1.
#
# The names follow BLIS. C (m x n) = A (m x k) @ B (k x n). A thread computes an mc x nc tile of C, taking kc
# of the k terms at a time, from mr x kc micro-panels of A and kc x nr micro-panels of B. `rs` and `cs` are
# row and column strides, and `ldc` is the row stride of C, all in elements.

include "prefetching.pxi"
include "micro_kernel.pxi"
include "packing.pxi"
include "macro_kernel.pxi"
include "matrices.pxi"
include "gradient.pxi"
include "layer.pxi"
include "algebra.pxi"
include "householder.pxi"
include "../common/elementary.pxi"
include "activations.pxi"
include "gather.pxi"
include "network_passes.pxi"
include "network.pxi"
