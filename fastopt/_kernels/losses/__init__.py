"""Loss kernels, compiled once for each SIMD level."""
