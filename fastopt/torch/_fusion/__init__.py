"""`fuse_linear` and `optimize_model`: faster forward and backward passes for the layers of a torch model."""
