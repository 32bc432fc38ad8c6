"""A multi-layer perceptron over NumPy arrays, whose training epochs run in compiled code."""

from fastopt.nn._mlp import MLP, ForwardCache

__all__ = ["MLP", "ForwardCache"]

MLP.__module__ = ForwardCache.__module__ = __name__
