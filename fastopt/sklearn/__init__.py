"""scikit-learn's multi-layer perceptrons, trained by fastopt's optimizers."""

from typing import Any

from fastopt._runtime.extras import require_extra

with require_extra("sklearn"):
    from sklearn import neural_network
    from sklearn.neural_network import _multilayer_perceptron

    from fastopt.sklearn._base_mlp import BaseMLP, add_arguments
    from fastopt.sklearn._export import convert_estimator
    from fastopt.sklearn._labels import validate_labelled_input
    from fastopt.sklearn._overrides import is_defined_in
    from fastopt.sklearn._solver import Solver as _Solver  # noqa: F401  (stored pickles name it)

__all__ = ["MLPClassifier", "MLPRegressor"]


@add_arguments
class MLPClassifier(neural_network.MLPClassifier, BaseMLP):  # type: ignore[misc]
    """`sklearn.neural_network.MLPClassifier` with the same arguments, and any optimizer as `solver`.

    `solver` is `"lbfgs"`, a key of `fastopt.RULES`, or any subclass of [`Optimizer`][fastopt.Optimizer].
    `learning_rate_init`, `beta_1`, `beta_2`, `epsilon` and `momentum` default to None, which selects the
    optimizer's own default, or scikit-learn's for `"adam"` and `"sgd"`. The additional arguments are:

    - `solver_options`: A dict of the optimizer's hyperparameters and [options][fastopt.Options], which take
      precedence over the other arguments. `set_params(solver_options__lr=0.1)` sets one of its entries.
    - `dropout`: The probability with which a hidden unit is zeroed during training. The default is 0.
    - `scoring`: The name of a scorer, or a function `scorer(estimator, X, y)`, that `early_stopping=True`
      maximizes. The default, None, selects the accuracy, or R² for the regressor.
    - `n_estimators`: The number of networks, whose probabilities or predictions are averaged. They train in
      parallel, one to a thread. The default is 1.
    - `class_weight`: `"balanced"` or `{label: weight}`, which multiplies `sample_weight`, or None.

    Attributes:
        optimizer_: The fitted [`Optimizer`][fastopt.Optimizer] over `[coefs_, intercepts_]`.
        estimators_: With `n_estimators > 1`, the fitted members. Only they have `coefs_`, `loss_curve_`,
            `optimizer_` and the other attributes of a single network.

    Examples:
        >>> from fastopt.sklearn import MLPClassifier
        >>> model = MLPClassifier(solver="nadam", learning_rate_init=0.05, random_state=0)
        >>> x = [[0, 0], [0, 1], [1, 0], [1, 1]]
        >>> model.fit(x, [0, 1, 1, 0]).predict(x)
        array([0, 1, 1, 0])
    """

    def to_sklearn(self) -> Any:
        """Return a fitted copy that makes the same predictions without fastopt, for ONNX or skops.

        The copy is scikit-learn's `MLPClassifier`, or its `VotingClassifier` for an ensemble. It has no
        optimizer state and none of the additional arguments, and an unknown `solver` becomes `"adam"`.

        Raises:
            ValueError: The model is a multilabel ensemble, or its class overrides a prediction method.
        """
        return convert_estimator(self, MLPClassifier)

    def _validate_input(self, X: Any, y: Any, incremental: bool, reset: bool) -> Any:
        original = super()._validate_input
        is_unmodified = is_defined_in(_multilayer_perceptron, original)
        return (is_unmodified and validate_labelled_input(self, X, y, incremental, reset)) or original(
            X, y, incremental, reset
        )


@add_arguments
class MLPRegressor(neural_network.MLPRegressor, BaseMLP):  # type: ignore[misc]
    """scikit-learn's `MLPRegressor`, extended like [`MLPClassifier`][fastopt.sklearn.MLPClassifier].

    It has the same additional arguments, except for `class_weight`.
    """

    def to_sklearn(self) -> Any:
        """Return a fitted copy as scikit-learn's `MLPRegressor`, or its `VotingRegressor` for an ensemble.

        Raises:
            ValueError: The model is a multi-output ensemble, or its class overrides a prediction method.
        """
        return convert_estimator(self, MLPRegressor)
