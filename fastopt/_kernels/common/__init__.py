"""Declarations that the kernels share, and CPU feature detection."""
