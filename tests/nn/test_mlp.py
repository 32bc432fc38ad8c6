"""`MLP` against an independent float64 implementation, and its input validation."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import fastopt
from fastopt import losses
from fastopt.nn import MLP

# Each activation and its derivative, as functions of the pre-activation.
ACTIVATIONS = {
    "identity": (lambda z: z, np.ones_like),
    "relu": (lambda z: np.maximum(z, 0), lambda z: z > 0),
    "tanh": (np.tanh, lambda z: 1 - np.tanh(z) ** 2),
    "logistic": (special.expit, lambda z: special.expit(z) * special.expit(-z)),
    "gelu": (
        lambda z: z * special.ndtr(z),
        lambda z: special.ndtr(z) + z * np.exp(-z * z / 2) / np.sqrt(2 * np.pi),
    ),
}
TARGET_KINDS = ["labels", "probabilities", "binary", "regression"]
LOSS_NAMES = {"binary": "binary_cross_entropy", "regression": "mean_squared_error"}


def compute_reference(model, batch, output_grad=None):
    """Return the output, the loss, the gradients and the input gradient, in float64."""
    activate, differentiate = ACTIVATIONS[model.activation]
    params = [param.astype(np.float64) for param in model.params]
    inputs, pre_activations = [np.asarray(batch[0], np.float64)], []
    for weights, bias in zip(params[::2], params[1::2], strict=True):
        pre_activations.append(inputs[-1] @ weights + bias)
        inputs.append(activate(pre_activations[-1]))
    loss, delta = (
        (None, output_grad)
        if len(batch) == 1
        else getattr(losses, model.loss)(pre_activations[-1], *batch[1:])
    )
    grads = []
    for layer in reversed(range(len(pre_activations))):
        grads[:0] = [inputs[layer].T @ delta, delta.sum(axis=0)]
        delta = delta @ params[2 * layer].T * (differentiate(pre_activations[layer - 1]) if layer else 1)
    return pre_activations[-1], loss, grads, delta


def create_problem(sizes, batch_size, rng, kind="labels", dtype=np.float64, **options):
    model = MLP(sizes, loss=LOSS_NAMES.get(kind, "softmax_cross_entropy"), dtype=dtype, **options)
    for bias in model.params[1::2]:
        bias[...] = rng.normal(0, 0.3, bias.shape)
    targets = {
        "labels": rng.integers(sizes[-1], size=batch_size),
        "probabilities": rng.dirichlet(np.ones(sizes[-1]), batch_size).clip(0, 1),
        "binary": rng.random((batch_size, sizes[-1])) < 0.4,
        "regression": rng.normal(size=(batch_size, sizes[-1])),
    }[kind]
    return model, (rng.normal(size=(batch_size, sizes[0])).astype(dtype), targets)


def assert_close(actual, expected):
    tolerance = 1e-13 if actual.dtype == np.float64 else 5e-6
    assert_allclose(actual, expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), 0.1))


def assert_matches_reference(model, batch):
    output, expected_loss, expected_grads, _ = compute_reference(model, batch)
    loss, grads = model(model.params, batch)
    assert loss == pytest.approx(expected_loss, rel=1e-13 if grads[0].dtype == np.float64 else 5e-6)
    assert model.evaluate(model.params, batch) == loss
    assert_close(model.predict(batch[0]), output)
    for grad, expected in zip(grads, expected_grads, strict=True):
        assert_close(grad, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("kind", TARGET_KINDS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_loss_and_gradients_match_reference(activation, kind, is_weighted, dtype, simd_level, rng):
    model, batch = create_problem([7, 70, 19, 5], 75, rng, kind, dtype, activation=activation)
    assert_matches_reference(model, (*batch, rng.random(75).round(1)) if is_weighted else batch)


@given(
    sizes=st.lists(st.integers(1, 90), min_size=2, max_size=5),
    batch_size=st.integers(1, 600),
    activation=st.sampled_from(list(ACTIVATIONS)),
    kind=st.sampled_from(TARGET_KINDS),
)
def test_any_shape_matches_reference(sizes, batch_size, activation, kind):
    sizes[-1] += kind in TARGET_KINDS[:2]  # A softmax needs two classes.
    assert_matches_reference(
        *create_problem(sizes, batch_size, np.random.default_rng(0), kind, activation=activation)
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", ["tanh", "logistic", "gelu"])
def test_activation_has_small_relative_error(activation, dtype, simd_level):
    magnitudes = np.geomspace(1e-20, 5, 2000)
    x = np.concatenate([-magnitudes, [0, 40, 1e15], magnitudes]).astype(dtype)[:, None]
    model = MLP.from_params([np.ones((1, 1), dtype), np.zeros(1, dtype)] * 2, activation)
    expected = ACTIVATIONS[activation][0](x.astype(np.float64))
    assert_allclose(model.predict(x), expected, rtol=40 * np.finfo(dtype).eps)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_forward_and_backward_match_reference(activation, rng):
    model, (x, _) = create_problem([6, 33, 9, 3], 41, rng, activation=activation)
    output, cache = model.forward(x)
    model.forward(2 * x)  # A cache stays valid after later calls.
    results = [(grad, model.backward(cache, grad)) for grad in rng.normal(size=(2, 41, 3))]
    for output_grad, (grads, input_grad) in results:
        expected_output, _, expected_grads, expected_input_grad = compute_reference(model, (x,), output_grad)
        for actual, expected in zip(
            [output, input_grad, *grads], [expected_output, expected_input_grad, *expected_grads], strict=True
        ):
            assert_close(actual, expected)


@pytest.mark.parametrize(
    ("sizes", "batch_size"), [([20, 64, 64, 4], 200), ([300, 400, 301, 9], 40), ([300, 300, 9], 700)]
)
def test_results_do_not_depend_on_thread_count(sizes, batch_size, set_threads, rng):
    model, batch = create_problem(sizes, batch_size, rng, dtype=np.float32, dropout=0.2)
    results = []
    for thread_count in (1, 2, 5):
        set_threads(thread_count)
        model.dropout_step = 0
        loss, grads = model(model.params, batch)
        results.append((loss, [grad.tobytes() for grad in grads]))
    assert results[0] == results[1] == results[2]


def test_concurrent_predictions_agree(rng):
    model, (x, _) = create_problem([20, 128, 4], 3000, rng)
    with ThreadPoolExecutor(4) as pool:
        for output in pool.map(model.predict, [x] * 12):
            assert_array_equal(output, model.predict(x))


def test_dropout_masks_are_independent_and_unbiased():
    width, probability = 200, 0.3
    model = MLP.from_params(
        [np.ones((1, width)), np.zeros(width), np.eye(width), np.zeros(width)], dropout=probability
    )
    first, second = (model.forward(np.ones((1000, 1)))[0] for _ in range(2))
    assert_allclose(np.unique(first), [0, 1 / (1 - probability)])
    assert np.mean(first == 0) == pytest.approx(probability, abs=0.004)
    for left, right in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert abs(np.corrcoef(left.ravel(), right.ravel())[0, 1]) < 0.01
    assert_array_equal(model.predict(np.ones((3, 1))), 1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_dropout_gradient_matches_finite_difference(activation, rng):
    model, batch = create_problem([4, 12, 9, 3], 20, rng, activation=activation, dropout=0.4)
    directions = [rng.normal(size=param.shape) for param in model.params]

    def compute_at(offset):
        model.dropout_step = 3
        return model(
            [param + offset * direction for param, direction in zip(model.params, directions, strict=True)],
            batch,
        )

    slope = (compute_at(1e-6)[0] - compute_at(-1e-6)[0]) / 2e-6
    assert sum(map(np.vdot, compute_at(0)[1], directions)) == pytest.approx(slope, rel=1e-6)


FEATURE_FORMS = {
    "Fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "byte-swapped": lambda x: x.astype(">f8"),
    "list": np.ndarray.tolist,
    "DataFrame": pd.DataFrame,
    "mixed DataFrame": lambda x: pd.DataFrame(x).astype({0: bool, 1: "Int64"}),
    "sparse": sparse.csr_array,
    **{
        np.dtype(dtype).name: lambda x, dtype=dtype: x.astype(dtype)
        for dtype in (*"?BhilQef", ml_dtypes.bfloat16)
    },
}


@pytest.mark.parametrize("form", FEATURE_FORMS)
def test_form_of_features_does_not_change_results(form, rng):
    model, (x, y) = create_problem([9, 8, 3], 30, rng)
    x = (x > 0).astype(np.float64)
    assert model(model.params, (FEATURE_FORMS[form](x), y))[0] == model(model.params, (x, y))[0]


def test_from_params_trains_given_arrays_in_any_layout(rng):
    expected_model, batch = create_problem([9, 20, 3], 50, rng)
    table = np.zeros((20, 2))
    table[:, 0] = expected_model.params[1]
    params = [
        np.asfortranarray(expected_model.params[0]),
        table[:, 0],
        *map(np.copy, expected_model.params[2:]),
    ]
    for model in (expected_model, MLP.from_params(params)):
        fastopt.fit(model, fastopt.Adam(model.params), batch, epochs=2)
    for param, expected in zip(params, expected_model.params, strict=True):
        assert_array_equal(param, expected)


def test_bfloat16_params_compute_in_float32(rng):
    model, batch = create_problem([9, 20, 3], 50, rng, dtype=np.float32)
    assert_matches_reference(
        MLP.from_params([param.astype(ml_dtypes.bfloat16) for param in model.params]), batch
    )


def test_single_output_accepts_one_dimensional_targets(rng):
    model, (x, y) = create_problem([3, 5, 1], 10, rng, "regression")
    assert model(model.params, (x, y[:, 0]))[0] == model(model.params, (x, y))[0]


def test_predict_accepts_other_params_and_no_rows(rng):
    model, (x, _) = create_problem([3, 5, 2], 10, rng)
    other = MLP([3, 5, 2], seed=1)
    assert_array_equal(model.predict(x, other.params), other.predict(x))
    assert model.predict(x[:0]).shape == (0, 2)


def test_evaluate_combines_blocks_of_large_batch(rng):
    model, (x, y) = create_problem([3, 5, 2], 9000, rng)
    batch = x, y, np.linspace(0, 1, 9000)
    assert model.evaluate(model.params, batch) == pytest.approx(compute_reference(model, batch)[1], rel=1e-13)


def test_pickle_names_public_class():
    data = pickle.dumps(MLP([2, 3], activation="tanh"))
    assert b"fastopt.nn._" not in data
    assert (
        repr(pickle.loads(data))
        == "MLP([2, 3], activation='tanh', loss='softmax_cross_entropy', dropout=0.0)"
    )


def replace_element(array, index, value):
    array = array.astype(np.float64)
    array[index] = value
    return array


X, Y = np.ones((40, 3)), np.zeros(40, int)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((replace_element(X, (37, 2), np.nan), Y), "nan at row 37, column 2"),
        ((replace_element(X, (5, 1), 1e300), Y), r"1e\+300 at row 5, column 1.*float32"),
        ((X, replace_element(Y, 33, 2)), r"\[33\] is 2"),
        ((X, replace_element(Y, 4, 0.5)), r"\[4\] is 0.5"),
        ((X, replace_element(X[:, :2] / 2, (6, 1), -1)), r"\[6, 1\] is -1"),
        ((X, Y, replace_element(Y, 9, -1)), r"sample_weight\[9\] is -1"),
        ((X, Y, X), r"sample_weight has shape \(40, 3\)"),
        ((X[:, :2], Y), r"x has shape \(40, 2\), but the model takes \(batch_size, 3\)"),
        ((X, Y[:, None]), r"y has shape \(40, 1\).*\(40,\) or \(40, 2\)"),
        ((X, Y.astype(str)), "y must hold real numbers"),
        (X, r"must be \(x, y\)"),
    ],
)
def test_invalid_data_error_names_cause(batch, message):
    model = MLP([3, 4, 2])
    optimizer = fastopt.SGD(model.params)
    with pytest.raises((TypeError, ValueError), match=message):
        model(model.params, batch)
    with pytest.raises((TypeError, ValueError), match=message):
        fastopt.fit(model, optimizer, batch, epochs=1, batch_size=8)
    assert all(np.isfinite(param).all() for param in model.params)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: MLP([3]), "sizes must list"),
        (lambda: MLP([3, 1]).evaluate(MLP([3, 1]).params, (X, Y)), "softmax over 1 output"),
        (lambda: MLP([3, 0]), r"sizes\[1\]"),
        (lambda: MLP([3, 2], activation="swish"), "activation must be"),
        (lambda: MLP([3, 2], loss="hinge"), "loss must be"),
        (lambda: MLP([3, 2], dtype=int), "dtype must be"),
        (lambda: setattr(MLP([3, 2]), "dropout", 1.0), "dropout must be"),
        (lambda: MLP.from_params([X]), "of length 1"),
        (lambda: MLP.from_params([X, Y]), "floats"),
        (lambda: MLP.from_params([X, X[0], X, X[0]]), r"params\[2\].*not \(3, output_count\)"),
        (
            lambda: MLP([3, 2]).predict(replace_element(np.ones((900, 3)), (800, 0), np.inf)),
            "row 800, column 0",
        ),
        (lambda: MLP([3, 2]).backward(MLP([3, 2]).forward(X)[1], X), "output_grad has shape"),
    ],
)
def test_invalid_argument_error_names_cause(create, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create()
