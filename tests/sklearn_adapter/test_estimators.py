import copy
import inspect
import pickle
import tracemalloc
import warnings

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neural_network
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import _base, _multilayer_perceptron, _stochastic_optimizers
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import fastopt
from fastopt.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(130, 5))
LABELS = X[:, :3].argmax(axis=1)
TASKS = {
    "multiclass": (MLPClassifier, LABELS, {}),
    "binary": (MLPClassifier, np.where(X[:, 0] > 0, "yes", "no"), {}),
    "multilabel": (MLPClassifier, X[:, :3] > 0, {}),
    "regression": (MLPRegressor, X[:, 0] * X[:, 1], {}),
    "multioutput": (MLPRegressor, X[:, :2] ** 2, {}),
    "poisson": (MLPRegressor, np.exp(X[:, 0]), {"loss": "poisson"}),
}
SMALL_ARGUMENTS = {
    "hidden_layer_sizes": (7, 4),
    "batch_size": 32,
    "max_iter": 8,
    "alpha": 0.3,
    "random_state": 0,
}


def make_estimator_pair(estimator=MLPClassifier, **arguments):
    arguments = SMALL_ARGUMENTS | arguments
    return estimator(**arguments), getattr(neural_network, estimator.__name__)(**arguments)


def flatten_weights(model):
    return np.concatenate([array.ravel() for array in model.coefs_ + model.intercepts_])


def assert_same_fit(actual, expected, tolerance=1e-11):
    assert_allclose(flatten_weights(actual), flatten_weights(expected), rtol=tolerance, atol=tolerance)
    assert_allclose(actual.loss_curve_, expected.loss_curve_, rtol=tolerance)
    assert (actual.n_iter_, actual.t_) == (expected.n_iter_, expected.t_)


@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("weighted", [False, True])
def test_results_match_sklearn(task, solver, weighted, rng):
    estimator, y, arguments = TASKS[task]
    weights = rng.uniform(0, 2, len(X)) if weighted else None
    assert_same_fit(
        *(model.fit(X, y, weights) for model in make_estimator_pair(estimator, solver=solver, **arguments))
    )


@pytest.mark.parametrize(
    "arguments",
    [
        *({"activation": name} for name in ("identity", "logistic", "tanh")),
        {"hidden_layer_sizes": ()},
        {"alpha": 0},
        {"shuffle": False},
        {"beta_1": 0.5, "beta_2": 0.9, "epsilon": 1e-3},
        {"learning_rate": "invscaling"},
        {"early_stopping": True, "n_iter_no_change": 2, "max_iter": 50, "learning_rate_init": 0.02},
        {"solver": "sgd", "momentum": 0},
        {"solver": "sgd", "momentum": 0.5, "nesterovs_momentum": False},
        {"solver": "sgd", "learning_rate": "invscaling", "power_t": 0.3},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.1, "n_iter_no_change": 1, "max_iter": 50},
    ],
    ids=str,
)
def test_arguments_match_sklearn(arguments, capsys):
    models, printed = make_estimator_pair(verbose=True, **arguments), []
    for model in models:
        model.fit(X, LABELS)
        printed.append(capsys.readouterr().out)
    assert_same_fit(*models)
    assert printed[0] == printed[1]


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_array, pd.DataFrame, np.asfortranarray])
def test_input_types_match_sklearn(convert):
    assert_same_fit(*(model.fit(convert(X), LABELS) for model in make_estimator_pair()))


@pytest.mark.parametrize("task", ["multilabel", "multioutput"])
def test_sparse_targets_match_sklearn(task):
    estimator, y, _ = TASKS[task]
    assert_same_fit(*(model.fit(X, sparse.csr_array(y * 1)) for model in make_estimator_pair(estimator)))


@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_float32_is_preserved(task):
    estimator, y, _ = TASKS[task]
    actual, expected = (model.fit(X.astype(np.float32), y) for model in make_estimator_pair(estimator))
    assert flatten_weights(actual).dtype == np.float32
    assert_same_fit(actual, expected, 1e-5)


@pytest.mark.parametrize("batch_size", [5, 48, 1100])
@pytest.mark.parametrize("activation", ["relu", "logistic"])
def test_wide_layers_and_batch_sizes_match_sklearn(batch_size, activation, rng):
    x = rng.normal(size=(max(2 * batch_size, 40) + 3, 70))
    y, weights = x[:, :11].argmax(axis=1), rng.uniform(0, 2, len(x))
    models = make_estimator_pair(
        hidden_layer_sizes=(150, 90), batch_size=batch_size, activation=activation, max_iter=2
    )
    assert_same_fit(*(model.fit(x, y, weights) for model in models), 1e-10)


@pytest.mark.parametrize("task", ["binary", "multilabel"])
def test_binary_log_loss_is_clipped_as_in_sklearn(task):
    actual, expected = (model.fit(1e4 * X, TASKS[task][1]) for model in make_estimator_pair(max_iter=1))
    assert_allclose(
        actual.loss_curve_, expected.loss_curve_, rtol=1e-4
    )  # scikit-learn rounds 1 - probability.


def test_log_loss_is_clipped_as_in_sklearn():
    assert_same_fit(*(model.fit(1e4 * X, LABELS) for model in make_estimator_pair(max_iter=1)), 1e-10)
    assert_same_fit(
        *(model.fit(1e4 * X, LABELS) for model in make_estimator_pair(max_iter=1, activation="logistic")),
        1e-10,
    )


@pytest.mark.parametrize("convert", [np.asarray, np.float32, np.int64, np.asfortranarray, sparse.csc_array])
def test_predictions_match_sklearn(convert, rng):
    actual, expected = (model.fit(X, LABELS) for model in make_estimator_pair())
    x = convert(3 * rng.normal(size=(1500, 5)))
    assert_allclose(actual.predict_proba(x), expected.predict_proba(x), rtol=1e-10, strict=True)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("task", ["multiclass", "poisson"])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.slow
def test_large_layers_match_sklearn(convert, task, solver, weighted, rng):
    estimator, y, arguments = TASKS[task]
    models = make_estimator_pair(
        estimator, hidden_layer_sizes=(260, 260), solver=solver, max_iter=2, **arguments
    )
    weights = rng.uniform(0, 2, len(X)) if weighted else None
    assert_same_fit(*(model.fit(convert(X), y, weights) for model in models), 1e-10)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "arguments", [{}, {"hidden_layer_sizes": ()}, {"activation": "tanh", "early_stopping": True}], ids=str
)
def test_sparse_input_matches_sklearn(task, arguments, rng):
    estimator, y, task_arguments = TASKS[task]
    x, weights = sparse.csr_array(X * (X > 0)), rng.uniform(0, 2, len(X))
    actual, expected = (
        model.fit(x, y, weights) for model in make_estimator_pair(estimator, **task_arguments, **arguments)
    )
    assert_same_fit(actual, expected)
    assert_allclose(actual._forward_pass_fast(x), expected._forward_pass_fast(x), rtol=1e-10)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("weighted", [False, True])
def test_validation_scores_match_sklearn(task, weighted, rng):
    estimator, y, arguments = TASKS[task]
    weights = rng.uniform(0, 2, len(X)) if weighted else None
    models = make_estimator_pair(estimator, early_stopping=True, learning_rate_init=0.02, **arguments)
    actual, expected = (model.fit(X, y, weights) for model in models)
    assert_same_fit(actual, expected)
    assert_allclose(actual.validation_scores_, expected.validation_scores_, rtol=1e-10)


@pytest.mark.parametrize(
    "labels",
    [
        LABELS.astype(np.uint8) * 7,
        LABELS > 0,
        np.zeros(len(X), int),
        LABELS.astype(float),
        LABELS.astype(str),
        LABELS.astype(str).astype(object),
        *(pd.Series(LABELS).astype(dtype) for dtype in ("Int64", "category", "str")),
    ],
    ids=lambda labels: f"{type(labels).__name__}-{labels.dtype}",
)
def test_label_types_match_sklearn(labels):
    models = make_estimator_pair(max_iter=1)
    for model in models:
        model.fit(X, labels).partial_fit(X[LABELS == 1], labels[LABELS == 1])
    assert_same_fit(*models)
    assert_array_equal(*(model.predict(X) for model in models), strict=True)
    np.testing.assert_equal(*(vars(model._label_binarizer) for model in models))


@pytest.mark.parametrize(
    ("arguments", "labels"),
    [
        ({}, LABELS + 1),
        ({}, LABELS.astype(str)),
        ({}, LABELS.astype(object)),
        ({}, LABELS[1:]),
        ({"warm_start": True}, LABELS % 2),
    ],
)
def test_invalid_labels_raise_as_in_sklearn(arguments, labels):
    messages = []
    for model in make_estimator_pair(max_iter=1, **arguments):
        with pytest.raises(ValueError) as error:
            model.fit(X, LABELS).partial_fit(X, labels)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("x", [X[0], X[:0], X[:, 1:], X[:, :, None], X * np.nan, X + 1j])
def test_invalid_prediction_input_raises_as_in_sklearn(x):
    messages = []
    for model in make_estimator_pair(max_iter=1):
        with pytest.raises(ValueError) as error:
            model.fit(X, LABELS).predict(x)
        messages.append(str(error.value).splitlines()[0])
    assert messages[0] == messages[1]


def test_warnings_match_sklearn():
    messages = []
    for model in make_estimator_pair(batch_size=500, max_iter=2):
        with warnings.catch_warnings(record=True, action="always") as records:
            model.fit(pd.DataFrame(X, columns=list("abcde")), LABELS).predict(X)
        messages.append([(record.category, str(record.message)) for record in records])
    assert messages[0] == messages[1] != []


@pytest.mark.parametrize("task", [task for task in TASKS if task != "poisson"])
def test_dense_epochs_run_in_compiled_code(task, monkeypatch):
    estimator, y, _ = TASKS[task]
    monkeypatch.setattr(fastopt.sklearn._epochs.EpochRunner, "_run_batches", None)
    assert estimator(**SMALL_ARGUMENTS).fit(X, y).optimizer_.step_count == 40


@pytest.mark.parametrize("weighted", [False, True])
def test_fit_does_not_materialize_large_weight_gradients(weighted, rng):
    model = MLPClassifier((600, 600), batch_size=8).partial_fit(X[:20], LABELS[:20], classes=[0, 1, 2])
    # scikit-learn's `_fit` allocates a set of gradients, and never touches its pages.
    tracemalloc.start()
    model.partial_fit(X[:20], LABELS[:20], rng.uniform(1, 2, 20) if weighted else None)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.5 * model.coefs_[1].nbytes


def test_lbfgs_matches_sklearn():
    actual, expected = (model.fit(X, LABELS) for model in make_estimator_pair(solver="lbfgs"))
    assert_array_equal(flatten_weights(actual), flatten_weights(expected))
    assert not hasattr(actual, "partial_fit")


def replace_first_coef(model):
    model.coefs_[0] = model.coefs_[0] / 2


def replace_coef_list(model):
    model.coefs_ = [coef / 2 for coef in model.coefs_]


@pytest.mark.parametrize(
    "modify_model",
    [
        lambda model: None,
        replace_first_coef,
        replace_coef_list,
        lambda model: setattr(model, "coefs_", list(map(np.asfortranarray, model.coefs_))),
        lambda model: model.set_params(alpha=model.alpha * 2),
        lambda model: model.set_params(warm_start=True).fit(X, LABELS),
        lambda model: model.set_params(early_stopping=True).fit(X, LABELS).set_params(early_stopping=False),
    ],
)
@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_partial_fit_applies_changes_between_calls(modify_model, solver):
    models = make_estimator_pair(solver=solver)
    for model in models:
        for _ in range(2):
            model.partial_fit(X, LABELS, classes=[0, 1, 2])
            modify_model(model)
            model.best_loss_ = np.inf  # early stopping leaves None
        model.partial_fit(X, LABELS)
    assert_same_fit(*models)


@pytest.mark.parametrize(("first", "later"), [("f", "d"), ("d", "f")])
@pytest.mark.parametrize("cast_weights", [False, True])
def test_partial_fit_with_other_dtype(first, later, cast_weights):
    models = make_estimator_pair()
    for model in models:
        model.fit(X.astype(first), LABELS)
        if cast_weights:
            model.coefs_ = [coef.astype(later) for coef in model.coefs_]
        model.partial_fit(X.astype(later), LABELS)
    assert_same_fit(*models, 1e-5)


def copy_with_joblib(model, directory):
    joblib.dump(model, directory / "model")
    return joblib.load(directory / "model")


@pytest.mark.parametrize(
    "copy_model",
    [lambda m, _: copy.deepcopy(m), lambda m, _: pickle.loads(pickle.dumps(m)), copy_with_joblib],
)
def test_copy_trains_independently(copy_model, tmp_path):
    model = MLPClassifier(solver="nadam", **SMALL_ARGUMENTS).fit(X, LABELS)
    before = flatten_weights(model)
    model_copy = copy_model(model, tmp_path).partial_fit(X, LABELS)
    assert_array_equal(flatten_weights(model), before)
    assert_array_equal(flatten_weights(model_copy), flatten_weights(model.partial_fit(X, LABELS)))
    assert not np.array_equal(flatten_weights(model_copy), before)


def test_memory_mapped_model_predicts(tmp_path):
    model = MLPClassifier(**SMALL_ARGUMENTS).fit(X, LABELS)
    joblib.dump(model, tmp_path / "model")
    assert_array_equal(joblib.load(tmp_path / "model", mmap_mode="r").predict(X), model.predict(X))


@pytest.mark.parametrize("solver", fastopt.RULES)
def test_every_rule_receives_sklearn_gradient(solver):
    actual, expected = make_estimator_pair(
        batch_size=len(X), shuffle=False, learning_rate_init=0.01, max_iter=1
    )
    actual.set_params(solver=solver).fit(X, LABELS)
    assert actual.solver == solver
    assert type(actual.optimizer_) is fastopt.RULES[solver]
    expected.fit(X, LABELS)
    reference = copy.deepcopy(actual.optimizer_)
    expected.coefs_, expected.intercepts_ = reference.params
    if not reference.groups[0].decoupled_weight_decay:
        reference.weight_decay = 0
    for _ in range(3):
        actual.partial_fit(X, LABELS)
        buffers = ([None] * 3 for _ in range(3))
        reference.train()
        reference.step(expected._backprop(X, np.eye(3)[LABELS], None, [X, None, None, None], *buffers)[1:])
        reference.eval()
    assert_allclose(flatten_weights(actual), flatten_weights(expected), rtol=1e-10)


def test_arguments_are_forwarded_to_rules_that_accept_them():
    arguments = SMALL_ARGUMENTS | {"beta_1": 0.8, "epsilon": 1e-5, "momentum": 0.7}
    fitted = {
        solver: MLPClassifier(solver=solver, **arguments).fit(X, LABELS).optimizer_
        for solver in ("adamw", "rmsprop", "momentum")
    }
    assert (fitted["adamw"].betas, fitted["adamw"].eps) == ((0.8, 0.999), 1e-5)
    assert [group.weight_decay for group in fitted["adamw"].groups] == [0.01, 0]
    assert (fitted["rmsprop"].momentum, fitted["rmsprop"].eps) == (0, 1e-5)
    assert (fitted["momentum"].momentum, fitted["momentum"].nesterov) == (0.7, False)


@pytest.mark.parametrize("solver", sorted(set(fastopt.RULES) - {"sgd"}))
def test_rule_defaults_are_preserved(solver):
    fitted = MLPClassifier(solver=solver, **SMALL_ARGUMENTS | {"max_iter": 1}).fit(X, LABELS).optimizer_
    default_optimizer = fastopt.RULES[solver](np.zeros((2, 2)))
    for name in ("lr", "betas", "eps", "momentum"):
        assert getattr(fitted, name, None) == getattr(default_optimizer, name, None)


def test_adadelta_learns_digits_at_default_lr():
    x, y = load_digits(return_X_y=True)
    model = MLPClassifier(32, solver="adadelta", max_iter=15, random_state=0)
    assert model.fit(x / 16, y).score(x / 16, y) > 0.9
    assert model.set_params(learning_rate_init=0.001).fit(x / 16, y).optimizer_.lr == 0.001


def test_muon_learns_digits_at_default_lr():
    x, y = load_digits(return_X_y=True)
    assert MLPClassifier(solver="muon", max_iter=25, random_state=0).fit(x / 16, y).score(x / 16, y) > 0.75


class HighLrNAdam(fastopt.NAdam):
    def __init__(self, params, lr=0.05, **keywords):
        super().__init__(params, lr, **keywords)


def test_optimizer_subclass_as_solver():
    arguments = SMALL_ARGUMENTS | {"beta_2": 0.9, "early_stopping": True}
    actual = clone(MLPClassifier(solver=HighLrNAdam, **arguments))
    named = MLPClassifier(solver="nadam", learning_rate_init=0.05, **arguments)
    models = [pickle.loads(pickle.dumps(model.fit(X, LABELS))) for model in (actual, named)]
    for model in models:
        model.set_params(early_stopping=False).best_loss_ = np.inf
        model.partial_fit(X, LABELS)
    assert_same_fit(*models, 0)
    assert type(models[0].optimizer_) is HighLrNAdam


class FreezesInBackprop:
    def _backprop(self, *args):
        loss, coef_grads, intercept_grads = super()._backprop(*args)
        coef_grads[0][...] = 0
        return loss, coef_grads, intercept_grads


class PenalizesByLayer:
    def _compute_loss_grad(self, layer, *args):
        super()._compute_loss_grad(layer, *args)
        args[-2][layer] += 0.1 * np.sign(self.coefs_[layer])


class KeepsOutputs:
    def _forward_pass(self, activations):
        if hasattr(self, "outputs"):
            self.intercepts_[0] += self.outputs.max() / 100
        self.outputs = super()._forward_pass(activations)[-1]
        return activations


class AssertsNdarrayBatches:
    def _backprop(self, x, *args):
        assert type(x) is np.ndarray
        return super()._backprop(x, *args)


class DecaysLearningRate:
    def _update_no_improvement_count(self, *args):
        super()._update_no_improvement_count(*args)
        self._optimizer.learning_rate_init *= 0.5


@pytest.mark.parametrize(
    "mixin", [FreezesInBackprop, PenalizesByLayer, KeepsOutputs, AssertsNdarrayBatches, DecaysLearningRate]
)
@pytest.mark.parametrize(
    "arguments", [{}, {"solver": "sgd"}, {"solver": "sgd", "learning_rate": "invscaling"}], ids=str
)
def test_subclass_matches_sklearn(mixin, arguments):
    classes = [type("Subclass", (mixin, base), {}) for base in (MLPClassifier, neural_network.MLPClassifier)]
    assert_same_fit(*(cls(**SMALL_ARGUMENTS, **arguments).fit(X, LABELS) for cls in classes))


def clip_delta(output, delta):
    delta.clip(-0.01, 0.01, out=delta)


def compute_halved_grad(self, layer, total, *args, original=neural_network.MLPClassifier._compute_loss_grad):
    original(self, layer, 2 * total, *args)


@pytest.mark.parametrize(
    "patch",
    [
        lambda patcher: patcher.setitem(_base.DERIVATIVES, "relu", clip_delta),
        lambda patcher: patcher.setitem(_base.ACTIVATIONS, "relu", lambda x: x.clip(0, 0.5, out=x)),
        lambda patcher: patcher.setitem(_base.ACTIVATIONS, "relu", _base.inplace_tanh),
        lambda patcher: patcher.setitem(_base.DERIVATIVES, "relu", _base.inplace_tanh_derivative),
        lambda patcher: patcher.setattr(_multilayer_perceptron, "DERIVATIVES", {"relu": clip_delta}),
        lambda patcher: patcher.setattr(_multilayer_perceptron, "LOSS_FUNCTIONS", {"log_loss": lambda *_: 1}),
        lambda patcher: patcher.setitem(_base.ACTIVATIONS, "softmax", _base.inplace_logistic),
        lambda patcher: patcher.setattr(_multilayer_perceptron, "shuffle", lambda rows, **_: rows[::-1]),
        lambda patcher: patcher.setattr(_multilayer_perceptron, "gen_batches", lambda *_: [slice(0, 9)]),
        lambda patcher: patcher.setattr(
            neural_network.MLPClassifier.__bases__[1], "_compute_loss_grad", compute_halved_grad
        ),
    ],
)
def test_patched_sklearn_functions_are_used(patch, monkeypatch):
    patch(monkeypatch)
    assert_same_fit(*(model.fit(X, LABELS) for model in make_estimator_pair()))


def test_patched_validation_split_and_metric_are_used(monkeypatch):
    monkeypatch.setattr(
        _multilayer_perceptron, "train_test_split", lambda x, y, **_: (x[:90], x[90:], y[:90], y[90:])
    )
    monkeypatch.setattr(_multilayer_perceptron, "accuracy_score", lambda _, labels, **__: labels.mean())
    actual, expected = (model.fit(X, LABELS) for model in make_estimator_pair(early_stopping=True))
    assert_same_fit(actual, expected)
    assert actual.validation_scores_ == expected.validation_scores_


def freeze_first_layer(model):
    update = model._optimizer.update_params
    model._optimizer.update_params = lambda params, grads: update(params, [0 * grads[0], *grads[1:]])


def replace_optimizer(model):
    model._optimizer = _stochastic_optimizers.AdamOptimizer(model.coefs_ + model.intercepts_, 0.02)


def make_setter(name, value):
    return lambda model: setattr(model._optimizer, name, value)


@pytest.mark.parametrize(
    ("solver", "change"),
    [
        *(
            ("adam", make_setter(name, 0.05))
            for name in ("learning_rate_init", "learning_rate", "beta_2", "epsilon")
        ),
        *(("sgd", make_setter(name, 0.05)) for name in ("learning_rate_init", "learning_rate", "momentum")),
        ("sgd", make_setter("nesterov", False)),
        ("adam", freeze_first_layer),
        ("sgd", replace_optimizer),
    ],
)
def test_private_optimizer_changes_match_sklearn(solver, change):
    models = make_estimator_pair(solver=solver)
    for model in models:
        change(model.fit(X, LABELS))
        model.partial_fit(X, LABELS)
    assert_same_fit(*models)


def test_setting_private_moments_raises():
    with pytest.raises(AttributeError, match="keeps the moments"):
        MLPClassifier(**SMALL_ARGUMENTS).fit(X, LABELS)._optimizer.t = 0


def test_early_stopping_restores_ema():
    arguments = SMALL_ARGUMENTS | {"early_stopping": True, "solver_options": {"ema_decay": 0.9}}
    model = MLPClassifier(**arguments).fit(X, LABELS)
    best = 1 + int(np.argmax(model.validation_scores_))
    shorter = MLPClassifier(**arguments | {"max_iter": best}).fit(X, LABELS)
    assert best < model.n_iter_
    np.testing.assert_equal(model.optimizer_.ema_params, shorter.optimizer_.ema_params)


def test_lr_policy_applies_to_other_rules():
    model = MLPClassifier(solver="rmsprop", learning_rate="invscaling", **SMALL_ARGUMENTS).fit(X, LABELS)
    assert model.optimizer_.lr == pytest.approx(1e-2 / (7 * len(X) + 1) ** 0.5)


def test_solver_options():
    options = {"bounds": (-0.1, 0.1), "clip_norm": 0.5, "ema_decay": 0.9, "state_dtype": "bfloat16"}
    options["lr"] = lambda step: 0.01 / (1 + step)
    model = clone(MLPClassifier(solver_options=options, **SMALL_ARGUMENTS)).fit(X, LABELS)
    assert np.abs(flatten_weights(model)).max() == 0.1
    assert model.optimizer_.current_lr == 0.01 / 41
    model.coefs_, model.intercepts_ = model.optimizer_.ema_params
    assert model.partial_fit(X, LABELS).optimizer_.step_count == 45


def test_weight_decay_adds_to_alpha():
    arguments = SMALL_ARGUMENTS | {"batch_size": 26}
    actual = MLPClassifier(solver_options={"weight_decay": 0.1}, **arguments).fit(X, LABELS)
    expected = neural_network.MLPClassifier(**arguments | {"alpha": 0.3 + 0.1 * 26}).fit(X, LABELS)
    assert_allclose(flatten_weights(actual), flatten_weights(expected), rtol=1e-10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"solver": "adem"}, "'solver' parameter"),
        ({"solver": dict}, "solver must be an optimizer class"),
        ({"solver_options": {"clip": 1}}, "no hyperparameter 'clip'"),
        ({"solver": "lion", "learning_rate": "adaptive", "solver_options": {"lr": 1}}, "both set the rate"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    model = MLPClassifier(**arguments)
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(X, LABELS)
    assert model.solver == arguments.get("solver", "adam")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("x", [X, sparse.csr_array(X)], ids=["dense", "sparse"])
def test_divergence(x):
    arguments = {"solver": "sgd", "learning_rate_init": 1e3, "activation": "identity", "batch_size": 8}
    with pytest.raises(ValueError, match="Solver produced non-finite"):
        make_estimator_pair(MLPRegressor, **arguments)[0].fit(x, X[:, 0])
    actual, expected = (
        model.fit(x, X[:, 0]) for model in make_estimator_pair(MLPRegressor, early_stopping=True, **arguments)
    )
    assert_array_equal(flatten_weights(actual), flatten_weights(expected))


def test_grid_search_over_pipeline():
    pipeline = make_pipeline(
        StandardScaler(), MLPClassifier(learning_rate_init=0.05, **SMALL_ARGUMENTS | {"alpha": 0})
    )
    grid = {
        "mlpclassifier__solver": ["adadelta", fastopt.NAdam],
        "mlpclassifier__solver_options": [{"clip_norm": 5}],
    }
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, LABELS)
    assert search.best_params_["mlpclassifier__solver"] is fastopt.NAdam
    assert search.score(X, LABELS) > 0.8


@pytest.mark.parametrize("estimator", [MLPClassifier, MLPRegressor])
def test_signature_matches_sklearn(estimator):
    actual = list(inspect.signature(estimator).parameters.values())
    expected = inspect.signature(getattr(neural_network, estimator.__name__)).parameters.values()
    rule_default_arguments = ("learning_rate_init", "beta_1", "beta_2", "epsilon", "momentum")
    assert actual[: len(expected)] == [
        parameter.replace(default=None) if parameter.name in rule_default_arguments else parameter
        for parameter in expected
    ]
    added_names = ["solver_options", "dropout", "scoring", "n_estimators"]
    added_names += ["class_weight"] * (estimator is MLPClassifier)
    assert [parameter.name for parameter in actual[len(expected) :]] == added_names


CHECK_ARGUMENTS = {"hidden_layer_sizes": 20, "max_iter": 40, "learning_rate_init": 0.02}


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator",
    [
        MLPClassifier(**CHECK_ARGUMENTS),
        MLPRegressor(solver="adamw", solver_options={"clip_norm": 10}, **CHECK_ARGUMENTS),
        MLPClassifier(n_estimators=2, **CHECK_ARGUMENTS),
        MLPRegressor(n_estimators=2, **CHECK_ARGUMENTS),
    ],
)
def test_estimator_checks(estimator):
    results = check_estimator(estimator, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


def test_plateau_schedule_receives_training_loss():
    plateau = fastopt.schedules.ReduceOnPlateau(0.01, factor=0.5, patience=0, threshold=0.1)
    model = MLPClassifier(**SMALL_ARGUMENTS, solver_options={"lr": plateau}).fit(X, LABELS)
    assert plateau.best is None  # so that another fit starts afresh
    for loss in model.loss_curve_:
        plateau.update(loss)
    assert model.optimizer_.current_lr == plateau.lr < 0.01


def test_optimizer_holds_weights_restored_by_early_stopping():
    model = MLPClassifier(**SMALL_ARGUMENTS, early_stopping=True)
    assert not hasattr(model, "optimizer_")
    coefs, intercepts = model.fit(X, LABELS).optimizer_.params
    assert list(map(id, coefs + intercepts)) == list(map(id, model.coefs_ + model.intercepts_))
