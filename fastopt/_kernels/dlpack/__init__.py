"""Zero-copy NumPy views of other libraries' tensors."""
