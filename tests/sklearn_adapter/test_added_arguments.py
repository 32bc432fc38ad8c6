"""`dropout`, `class_weight`, `scoring`, `n_estimators` and `to_sklearn`, which scikit-learn lacks."""

import pickle
import signal
import threading

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import metrics, neural_network
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.neural_network import _multilayer_perceptron
from sklearn.utils.class_weight import compute_sample_weight
from threadpoolctl import threadpool_limits

from fastopt.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(120, 5))
FRAME = pd.DataFrame(X, columns=list("abcde"))
LABELS = np.array(["low", "mid", "top"])[np.digitize(X[:, 0], [0.3, 1.0])]
TASKS = {
    "multiclass": (MLPClassifier, LABELS),
    "binary": (MLPClassifier, (X[:, 0] > 0.8) * 5),
    "multilabel": (MLPClassifier, X[:, :3] > 0),
    "regression": (MLPRegressor, X[:, 0] * X[:, 1]),
    "multioutput": (MLPRegressor, X[:, :2] ** 2),
}
ARGUMENTS = {
    "hidden_layer_sizes": (7, 4),
    "batch_size": 32,
    "max_iter": 5,
    "learning_rate_init": 0.02,
    "random_state": 0,
}


def flatten_weights(model):
    return np.concatenate([array.ravel() for array in model.coefs_ + model.intercepts_])


def predict_values(model, x=X):
    return model.predict_proba(x) if hasattr(model, "predict_proba") else model.predict(x)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_dropout_zeroes_and_rescales_hidden_units(convert, loss):
    """With one row, a step changes the weights of the kept units only, by a gradient that is known."""
    x, y, lr, dropout = convert(X[:1]), np.array([3.0]), 1e-3, 0.25
    arguments = {"solver": "sgd", "momentum": 0, "alpha": 0, "learning_rate_init": lr, "random_state": 0}
    model = MLPRegressor(loss, (2000,), "tanh", dropout=dropout, **arguments).partial_fit(x, y)
    masks = []
    for _ in range(2):
        first, second = (coef.copy() for coef in model.coefs_)
        hidden, bias = np.tanh(X[0] @ first + model.intercepts_[0]), model.intercepts_[1].copy()
        model.partial_fit(x, y)
        masks.append((model.coefs_[1] != second)[:, 0] / (1 - dropout))
        output = (hidden * masks[-1]) @ second + bias
        delta = (np.exp(output) if loss == "poisson" else output) - y
        assert_allclose(second - model.coefs_[1], lr * np.outer(hidden * masks[-1], delta), atol=1e-14)
        hidden_delta = second @ delta * masks[-1] * (1 - hidden**2)
        assert_allclose(first - model.coefs_[0], lr * np.outer(X[0], hidden_delta), atol=1e-14)
        assert np.mean(masks[-1] == 0) == pytest.approx(dropout, abs=0.03)
    assert np.mean(masks[0] != masks[1]) == pytest.approx(2 * dropout * (1 - dropout), abs=0.04)


@pytest.mark.parametrize("x", [X, sparse.csr_array(X)], ids=["dense", "sparse"])
def test_dropout_is_reproducible_and_resumes(x):
    model = MLPClassifier(dropout=0.3, **ARGUMENTS).fit(x, LABELS)
    model_copy = pickle.loads(pickle.dumps(clone(model).fit(x, LABELS)))
    assert_array_equal(*(flatten_weights(item.partial_fit(x, LABELS)) for item in (model, model_copy)))
    assert_allclose(model.predict_proba(x), model.to_sklearn().predict_proba(x), rtol=1e-12)


def test_dropout_with_overridden_backward_pass_raises():
    class Subclass(MLPClassifier):
        def _backprop(self, *args):
            return super()._backprop(*args)

    with pytest.raises(ValueError, match=r"dropout=0\.1 requires fastopt's own"):
        Subclass(dropout=0.1).fit(X, LABELS)


@pytest.mark.parametrize("arguments", [{}, {"solver": "lbfgs"}, {"early_stopping": True}], ids=str)
@pytest.mark.parametrize(
    ("task", "class_weight"),
    [
        ("multiclass", "balanced"),
        ("multiclass", {"top": 4}),
        ("binary", "balanced"),
        ("binary", {0: 0.5, 5: 3}),
    ],
)
def test_class_weight_matches_sklearn_with_sample_weight(task, class_weight, arguments):
    y = TASKS[task][1]
    actual = MLPClassifier(class_weight=class_weight, **ARGUMENTS, **arguments).fit(X, y)
    expected = neural_network.MLPClassifier(**ARGUMENTS, **arguments)
    expected.fit(X, y, compute_sample_weight(class_weight, y))
    assert_allclose(flatten_weights(actual), flatten_weights(expected), rtol=1e-9)


def test_balanced_class_weight_equalizes_total_sample_weights(rng):
    weights = rng.uniform(0, 2, len(X))
    totals = pd.Series(weights).groupby(LABELS).transform("sum").to_numpy()
    actual = MLPClassifier(class_weight="balanced", **ARGUMENTS).fit(X, LABELS, weights)
    expected = neural_network.MLPClassifier(**ARGUMENTS).fit(X, LABELS, weights * weights.sum() / 3 / totals)
    assert_allclose(flatten_weights(actual), flatten_weights(expected), rtol=1e-9)


@pytest.mark.parametrize("hidden_layer_sizes", [(7,), (260, 260)])
def test_batches_of_zero_weight_agree_for_dense_and_sparse_input(hidden_layer_sizes):
    arguments = ARGUMENTS | {"batch_size": 2, "max_iter": 1, "hidden_layer_sizes": hidden_layer_sizes}
    model = MLPClassifier(class_weight={"low": 0}, solver="sgd", **arguments)
    dense, csr = (clone(model).fit(x, LABELS[:30]) for x in (X[:30], sparse.csr_array(X[:30])))
    assert_allclose(flatten_weights(dense), flatten_weights(csr), atol=1e-12)
    assert_allclose(dense.loss_curve_, csr.loss_curve_, rtol=1e-12)


def score_first_output(model, x, y, sample_weight=None):
    return -np.average(np.abs(model.predict(x) - y)[:, 0], weights=sample_weight)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("task", "scoring"),
    [
        ("multiclass", "neg_log_loss"),
        ("multiclass", "f1_macro"),
        ("binary", "neg_log_loss"),
        ("binary", "roc_auc"),
        ("multilabel", "average_precision"),
        ("regression", "neg_mean_absolute_error"),
        ("multioutput", score_first_output),
    ],
)
def test_early_stopping_by_scorer_matches_sklearn_subclass(task, scoring, weighted, rng):
    estimator, y = TASKS[task]
    weights = rng.uniform(0, 2, len(X)) if weighted else None

    class Reference(getattr(neural_network, estimator.__name__)):
        def _score(self, x, y, sample_weight=None):
            return metrics.get_scorer(scoring)(self, x, y, sample_weight=sample_weight)

    arguments = ARGUMENTS | {"early_stopping": True, "validation_fraction": 0.3, "n_iter_no_change": 1}
    actual = estimator(scoring=scoring, **arguments).fit(FRAME, y, weights)
    expected = Reference(**arguments).fit(X, y, weights)
    assert_allclose(actual.validation_scores_, expected.validation_scores_, rtol=1e-10)
    assert_allclose(flatten_weights(actual), flatten_weights(expected), rtol=1e-9)
    assert_array_equal(actual.feature_names_in_, FRAME.columns)


def test_log_loss_scoring_accepts_validation_rows_without_a_class():
    labels = np.array([2] + [0, 1] * 59 + [0])
    model = MLPClassifier(early_stopping=True, scoring="neg_log_loss", **ARGUMENTS).fit(X, labels)
    assert np.isfinite(model.validation_scores_).all()


@pytest.mark.parametrize("task", TASKS)
def test_ensemble_averages_sklearn_models(task, rng):
    estimator, y = TASKS[task]
    weights = rng.uniform(0, 2, len(X))
    model = estimator(n_estimators=3, **ARGUMENTS).fit(FRAME, y, weights)
    seeds = {member.random_state for member in model.estimators_}
    reference = getattr(neural_network, estimator.__name__)(**ARGUMENTS)
    outputs = [predict_values(reference.set_params(random_state=seed).fit(X, y, weights)) for seed in seeds]
    assert len(seeds) == 3
    assert_allclose(predict_values(model, FRAME), np.mean(outputs, axis=0), rtol=1e-9)
    assert model.predict(FRAME).shape == y.shape


@pytest.mark.parametrize("arguments", [{"dropout": 0.2, "early_stopping": True}, {"solver": "muon"}], ids=str)
def test_ensemble_is_independent_of_thread_count(arguments):
    model, outputs = (
        MLPClassifier(n_estimators=3, **ARGUMENTS | arguments | {"hidden_layer_sizes": (80, 80)}),
        [],
    )
    for thread_count in (1, 2, 7):
        with threadpool_limits(thread_count, "fastopt"):
            outputs.append(model.fit(X, LABELS).predict_proba(X))
    assert_array_equal(outputs[1:], [outputs[0]] * 2)


def test_ensemble_members_train_concurrently():
    barrier = threading.Barrier(2, timeout=30)
    model = MLPClassifier(n_estimators=2, early_stopping=True, scoring=lambda *_: barrier.wait(), **ARGUMENTS)
    with threadpool_limits(2, "fastopt"):
        model.fit(X, LABELS)
    assert sum(sum(member.validation_scores_) for member in model.estimators_) == model.max_iter


def test_ensemble_partial_fit_continues_each_member():
    model, is_common = MLPClassifier(n_estimators=2, **ARGUMENTS), LABELS != "top"
    model.partial_fit(X[is_common], LABELS[is_common], classes=["low", "mid", "top"])
    model = pickle.loads(pickle.dumps(model)).set_params(alpha=1).partial_fit(X, LABELS)
    for member in model.estimators_:
        expected = neural_network.MLPClassifier(**ARGUMENTS | {"random_state": member.random_state})
        expected.partial_fit(X[is_common], LABELS[is_common], classes=model.classes_)
        expected.set_params(alpha=1).partial_fit(X, LABELS)
        assert_allclose(flatten_weights(member), flatten_weights(expected), rtol=1e-9)


@pytest.mark.parametrize(("first", "second"), [(1, 2), (2, 1), (2, 3)])
def test_changed_n_estimators_requires_new_fit(first, second):
    model = MLPClassifier(n_estimators=first, **ARGUMENTS).fit(X, LABELS).set_params(n_estimators=second)
    with pytest.raises(ValueError, match=f"n_estimators={second}, but .* the {first} fitted"):
        model.partial_fit(X, LABELS)
    expected = clone(model).fit(X, LABELS)
    assert vars(model.fit(X, LABELS)).keys() - {"_rule", "_random_state"} <= vars(expected).keys()
    assert_array_equal(model.predict_proba(X), expected.predict_proba(X))


ENDLESS_ARGUMENTS = ARGUMENTS | {"max_iter": 10**9, "n_iter_no_change": np.inf}


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="requires POSIX signals")
@pytest.mark.parametrize("n_estimators", [1, 3])
def test_interrupted_fit_keeps_trained_networks(n_estimators, request):
    # A process that a shell starts in the background ignores SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))

    class Interrupts(MLPClassifier):
        def _update_no_improvement_count(self, *args):
            if self.n_iter_ == 3:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    model = Interrupts(n_estimators=n_estimators, **ENDLESS_ARGUMENTS)
    with threadpool_limits(1, "fastopt"), pytest.warns(UserWarning, match="interrupted by user"):
        model.fit(X, LABELS)
    assert len(getattr(model, "estimators_", [model])) == 1
    assert model.n_iter_ >= 3
    assert model.score(X, LABELS) > 0.5


def test_error_in_one_member_stops_the_others():
    first_call = threading.Lock()

    def fail_once(*_):
        return 1 / (not first_call.acquire(blocking=False))

    model = MLPClassifier(n_estimators=3, early_stopping=True, scoring=fail_once, **ENDLESS_ARGUMENTS)
    with threadpool_limits(2, "fastopt"), pytest.raises(ZeroDivisionError):
        model.fit(X, LABELS)


@pytest.mark.parametrize(
    ("arguments", "y", "message"),
    [
        ({"dropout": 1}, LABELS, "'dropout' parameter"),
        ({"dropout": 0.1, "solver": "lbfgs"}, LABELS, "requires a stochastic solver"),
        ({"scoring": "log_loss"}, LABELS, "'scoring' parameter"),
        ({"n_estimators": 0}, LABELS, "'n_estimators' parameter"),
        ({"class_weight": "auto"}, LABELS, "'class_weight' parameter"),
        ({"class_weight": {"high": 2}}, LABELS, "are not in class_weight"),
        ({"class_weight": {"top": -1}}, LABELS, "class_weight must be finite, non-negative"),
        ({"class_weight": "balanced"}, X > 0, "does not support multilabel"),
    ],
)
def test_invalid_added_arguments_raise(arguments, y, message):
    with pytest.raises(ValueError, match=message):
        MLPClassifier(**arguments).fit(X, y)


def test_partial_fit_with_balanced_class_weight_raises():
    with pytest.raises(ValueError, match="Pass a dict"):
        MLPClassifier(class_weight="balanced").partial_fit(X, LABELS, classes=np.unique(LABELS))


def test_dropout_with_patched_loop_raises(monkeypatch):
    monkeypatch.setattr(_multilayer_perceptron, "shuffle", lambda rows, **_: rows)
    with pytest.raises(ValueError, match="requires fastopt's own"):
        MLPClassifier(dropout=0.1).fit(X, LABELS)


EXPORT_CASES = [*((task, 1) for task in TASKS), ("multiclass", 2), ("binary", 2), ("regression", 2)]


@pytest.mark.parametrize(("task", "n_estimators"), EXPORT_CASES)
def test_to_sklearn_predicts_without_fastopt(task, n_estimators):
    estimator, y = TASKS[task]
    model = estimator(solver="nadam", dropout=0.1, n_estimators=n_estimators, **ARGUMENTS).fit(FRAME, y)
    data = pickle.dumps(model.to_sklearn())
    converted = pickle.loads(data)
    assert b"fastopt" not in data
    assert_allclose(predict_values(converted, FRAME), predict_values(model, FRAME), rtol=1e-12)
    assert converted.score(FRAME, y) == pytest.approx(model.score(FRAME, y))
    clone(converted).fit(FRAME, y)


def test_to_sklearn_copies_weights_and_arguments():
    model = MLPClassifier(solver="sgd", **ARGUMENTS).fit(X, LABELS)
    weights, converted = flatten_weights(model), model.to_sklearn()
    assert converted.get_params() == neural_network.MLPClassifier(solver="sgd", **ARGUMENTS).get_params()
    assert len(converted.partial_fit(X, LABELS).loss_curve_) == len(model.loss_curve_) + 1
    assert_array_equal(flatten_weights(model), weights)


def test_to_sklearn_raises_where_sklearn_cannot_hold_the_model():
    class Negated(MLPRegressor):
        def predict(self, x):
            return -super().predict(x)

    with pytest.raises(NotFittedError):
        MLPClassifier().to_sklearn()
    with pytest.raises(ValueError, match="Negated overrides predict"):
        Negated(**ARGUMENTS).fit(X, X[:, 0]).to_sklearn()
    for estimator, y in (TASKS["multilabel"], TASKS["multioutput"]):
        with pytest.raises(ValueError, match="each of estimators_"):
            estimator(n_estimators=2, **ARGUMENTS).fit(X, y).to_sklearn()


@pytest.mark.frameworks
@pytest.mark.parametrize("n_estimators", [1, 2])
@pytest.mark.parametrize("task", ["multiclass", "binary", "regression"])
def test_to_sklearn_exports_to_skops(task, n_estimators):
    import skops.io

    (estimator, y), x = TASKS[task], X.astype(np.float32)
    model = estimator(solver="adamw", n_estimators=n_estimators, **ARGUMENTS).fit(x, y)
    data = skops.io.dumps(model.to_sklearn())
    untrusted_types = skops.io.get_untrusted_types(data=data)
    assert set(untrusted_types) <= {"sklearn.utils._bunch.Bunch"}
    loaded = skops.io.loads(data, trusted=untrusted_types)
    assert_allclose(predict_values(loaded, x), predict_values(model, x), atol=1e-6)
