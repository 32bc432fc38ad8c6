"""Conversion of a fitted estimator to scikit-learn's own classes."""

from copy import deepcopy
from typing import Any

from sklearn import ensemble, neural_network
from sklearn.base import is_classifier
from sklearn.preprocessing import LabelEncoder
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from fastopt.sklearn._arguments import RULE_DEFAULT_ARGUMENTS
from fastopt.sklearn._ensemble import NETWORK_ATTRIBUTES

_DATA_ATTRIBUTES = (
    "n_features_in_",
    "feature_names_in_",
    "n_outputs_",
    "n_iter_",
    "classes_",
    "_label_binarizer",
)

_PREDICTION_METHODS = ("predict", "predict_proba", "_predict", "_forward_pass_fast")


def convert_estimator(model: Any, adapter_class: type) -> Any:
    """Return a copy of `model` that does not need fastopt. `adapter_class` is its public base class."""
    check_is_fitted(model)
    for name in _PREDICTION_METHODS:
        if getattr(type(model), name, None) is not getattr(adapter_class, name, None):
            raise ValueError(f"{type(model).__name__} overrides {name}, which to_sklearn cannot convert")
    return _convert_ensemble(model) if hasattr(model, "estimators_") else _convert_network(model)


def _convert_network(model: Any) -> Any:
    converted = neural_network.MLPClassifier() if is_classifier(model) else neural_network.MLPRegressor()
    arguments = {name: getattr(model, name) for name in converted.get_params()}
    has_sklearn_solver = model.solver in ("adam", "sgd", "lbfgs")
    for name in ("solver", *RULE_DEFAULT_ARGUMENTS):
        if arguments[name] is None or not has_sklearn_solver:
            del arguments[name]
    attributes = {
        name: vars(model)[name] for name in _DATA_ATTRIBUTES + NETWORK_ATTRIBUTES if name in vars(model)
    }
    vars(converted).update(deepcopy(arguments | attributes))
    return converted


def _convert_ensemble(model: Any) -> Any:
    if model.n_outputs_ > 1 and model.estimators_[0].out_activation_ != "softmax":
        raise ValueError(
            "scikit-learn's voting estimators cannot hold a multilabel or multi-output ensemble. "
            "Call to_sklearn() on each of estimators_, and average their outputs."
        )
    members = {f"mlp{index}": _convert_network(member) for index, member in enumerate(model.estimators_)}
    if is_classifier(model):
        # skl2onnx requires flatten_transform=False.
        voting = ensemble.VotingClassifier(list(members.items()), voting="soft", flatten_transform=False)
        voting.le_ = LabelEncoder().fit(model.classes_)
        voting.classes_ = voting.le_.classes_
    else:
        voting = ensemble.VotingRegressor(list(members.items()))
    voting.estimators_, voting.named_estimators_ = list(members.values()), Bunch(**members)
    if hasattr(model, "feature_names_in_"):
        voting.feature_names_in_ = model.feature_names_in_.copy()
    return voting
