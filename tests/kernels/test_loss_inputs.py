"""Input validation and conversion in `fastopt.losses`."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from fastopt.losses import binary_cross_entropy, mean_squared_error, softmax_cross_entropy

X = np.zeros((3, 4))
parametrize_loss = pytest.mark.parametrize(
    "loss", [mean_squared_error, binary_cross_entropy, softmax_cross_entropy]
)


def raises_with_message(message, error=ValueError):
    return pytest.raises(error, match=re.escape(message))


@pytest.mark.parametrize("label", [4, -1, 1.5, np.nan, np.inf, 2**32, 2**63 - 1])
def test_labels_out_of_range(label):
    with raises_with_message(f"targets[2] is {label}, but labels must be whole numbers from 0 to 3"):
        softmax_cross_entropy(X, [0, 1, label])


def test_error_skips_labels_with_zero_weight():
    with raises_with_message("targets[2] is 9"):
        softmax_cross_entropy(X, [-100, 1, 9], [0, 1, 1])


def test_invalid_label_is_detected_in_any_chunk():
    labels = np.zeros(50_000, np.uint8)
    labels[-1] = 100
    with raises_with_message("targets[49999] is 100"):
        softmax_cross_entropy(np.zeros((50_000, 100), np.float32), labels)


@pytest.mark.parametrize("loss", [binary_cross_entropy, softmax_cross_entropy])
@pytest.mark.parametrize("target", [-1.0, 2.0, np.nan])
@pytest.mark.parametrize("weights", [None, [1, 2, 0]])
def test_probabilities_out_of_range(loss, target, weights):
    targets = X.copy()
    targets[1, 3] = target
    with raises_with_message(f"targets[1, 3] is {target}, but probabilities must be in [0, 1]"):
        loss(X, targets, weights)


def test_missing_target_raises():
    with raises_with_message("targets[1] is nan"):
        mean_squared_error([0, 0], pd.Series([1, None], dtype="Int64"))


@pytest.mark.parametrize("loss", [mean_squared_error, binary_cross_entropy])
@pytest.mark.parametrize(
    "shapes", [((3, 1), (3,)), ((3,), (3, 1)), ((3, 4), (4,)), ((3,), ()), ((2, 3), (3, 2))]
)
def test_shapes_are_not_broadcast(loss, shapes):
    with raises_with_message(f"targets has shape {shapes[1]}, but"):
        loss(*map(np.zeros, shapes))


@pytest.mark.parametrize("shape", [(), (4,), (1,), (1, 4), (3, 1), (3, 4, 1)])
def test_invalid_class_target_shape(shape):
    with raises_with_message("labels of shape (3,) or probabilities of shape (3, 4)"):
        softmax_cross_entropy(X, np.zeros(shape))


def test_column_of_labels_suggests_reshape():
    with raises_with_message("targets.reshape((3,))"):
        softmax_cross_entropy(X, np.zeros((3, 1)))


@pytest.mark.parametrize("logits", [1.0, np.zeros((3, 0))])
def test_empty_class_axis_raises(logits):
    with raises_with_message("its last axis must hold the classes"):
        softmax_cross_entropy(logits, [0, 0, 0])


@parametrize_loss
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sample_weight": [1, 1, 1, 1]}, "sample_weight has shape (4,), but must have shape (3,)"),
        ({"sample_weight": np.ones((3, 1))}, "sample_weight has shape (3, 1)"),
        ({"sample_weight": [1, -1, 1]}, "sample_weight[1] is -1.0"),
        ({"sample_weight": [1, 1, np.nan]}, "sample_weight[2] is nan"),
        ({"sample_weight": [np.inf, 1, 1]}, "sample_weight[0] is inf"),
        ({"sample_weight": [1e308] * 3}, "overflows"),
        ({"reduction": "none"}, "reduction must be 'mean' or 'sum'"),
    ],
)
def test_invalid_options(loss, arguments, message):
    with raises_with_message(message):
        loss(X, X, **arguments)


@parametrize_loss
@pytest.mark.parametrize("value", [X + 1j, X.astype(str), None, np.ma.array(X), [[1], [1, 2]]])
def test_non_real_targets_raise(loss, value):
    with raises_with_message("targets", TypeError):
        loss(X, value)


@pytest.mark.parametrize(
    ("input_dtype", "expected_dtype"), [("f2", "f4"), ("f4", "f4"), (">f4", "f4"), ("i4", "f8"), ("g", "f8")]
)
def test_gradient_dtype(input_dtype, expected_dtype):
    assert mean_squared_error(X.astype(input_dtype), X)[1].dtype == expected_dtype


def test_pandas_objects_are_matched_by_position():
    loss, grad = mean_squared_error(pd.Series([1.0, 2.0], index=[1, 0]), pd.Series([1, 4]))
    assert (loss, grad.tolist()) == (2, [0, -2])


def test_concurrent_callers(rng):
    x, labels = rng.normal(size=(300, 400)), rng.integers(400, size=300)
    expected = softmax_cross_entropy(x, labels)
    with ThreadPoolExecutor(4) as pool:
        for loss, grad in pool.map(softmax_cross_entropy, [x] * 60, [labels] * 60):
            assert loss == expected[0] and np.array_equal(grad, expected[1])
