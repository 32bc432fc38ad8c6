"""The public `Optimizer` base class and its parameter groups."""
