"""Matrix multiplication kernels, compiled once for each SIMD level."""
