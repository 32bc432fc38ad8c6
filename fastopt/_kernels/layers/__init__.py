"""Kernels for the layers of `fastopt.torch.optimize_model`, compiled once for each SIMD level."""
