"""Detection of user code that overrides or patches the parts of scikit-learn that fastopt replaces."""

from types import ModuleType
from typing import Any

from sklearn import utils
from sklearn.neural_network import _base, _multilayer_perceptron
from sklearn.neural_network._multilayer_perceptron import BaseMultilayerPerceptron

_LOSS_FUNCTION_NAMES = {"squared_error": "squared_loss", "poisson": "poisson_loss"}


def is_defined_in(module: ModuleType, function: object) -> bool:
    """Return whether `function` is defined in `module`. `__module__` would be copied by a wrapper."""
    return getattr(function, "__globals__", None) is vars(module)


def _is_original(function: Any, name: str) -> bool:
    return is_defined_in(_base, function) and function.__name__ == name


def get_loss_name(model: Any) -> str:
    """Return the model's key in scikit-learn's `LOSS_FUNCTIONS`."""
    is_binary = model.loss == "log_loss" and model.out_activation_ == "logistic"
    return "binary_log_loss" if is_binary else model.loss


def is_loop_unmodified() -> bool:
    """Return whether scikit-learn's training loop and the functions that form its batches are unpatched."""
    return is_defined_in(_multilayer_perceptron, BaseMultilayerPerceptron._fit_stochastic) and all(
        getattr(_multilayer_perceptron, name) is getattr(utils, name)
        for name in ("shuffle", "gen_batches", "_safe_indexing")
    )


def is_activation_unmodified(name: str) -> bool:
    return _is_original(_multilayer_perceptron.ACTIVATIONS[name], f"inplace_{name}")


def is_loss_unmodified(model: Any) -> bool:
    """Return whether the output activation and the loss function are scikit-learn's own."""
    name = get_loss_name(model)
    return is_activation_unmodified(model.out_activation_) and _is_original(
        _multilayer_perceptron.LOSS_FUNCTIONS[name], _LOSS_FUNCTION_NAMES.get(name, name)
    )


def is_backprop_unmodified(model: Any) -> bool:
    """Return whether the passes through the hidden layers and the methods around them are scikit-learn's."""
    methods = model._backprop, model._compute_loss_grad, model._forward_pass
    derivative = _multilayer_perceptron.DERIVATIVES[model.activation]
    return (
        all(is_defined_in(_multilayer_perceptron, method) for method in methods)
        and is_activation_unmodified(model.activation)
        and _is_original(derivative, f"inplace_{model.activation}_derivative")
    )
