"""Values and gradients of `fastopt.losses`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from fastopt import _kernels, losses
from fastopt._kernels.common.cpu import supported_levels

LOSSES = {
    "squared": losses.mean_squared_error,
    "binary": losses.binary_cross_entropy,
    "labels": losses.softmax_cross_entropy,
    "soft": losses.softmax_cross_entropy,
}
TORCH_LOSSES = {
    "squared": "mse_loss",
    "binary": "binary_cross_entropy_with_logits",
    "labels": "cross_entropy",
    "soft": "cross_entropy",
}
parametrize_kind = pytest.mark.parametrize("kind", LOSSES)
parametrize_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def make_inputs(kind, shape, dtype, rng):
    x = rng.normal(0, 3, shape).astype(dtype)
    if kind == "labels":
        return x, rng.integers(shape[-1], size=shape[:-1])
    targets = rng.random(shape)
    return x, (targets / targets.sum(axis=-1, keepdims=True) if kind == "soft" else targets).astype(dtype)


def compute_with_torch(kind, x, targets, weights=None, reduction="mean"):
    import torch

    x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    targets = torch.tensor(targets, dtype=torch.int64 if kind == "labels" else torch.float64)
    terms = getattr(torch.nn.functional, TORCH_LOSSES[kind])(x, targets, reduction="none")
    w = (
        torch.ones_like(terms)
        if weights is None
        else torch.tensor(np.broadcast_to(weights.T, terms.shape[::-1]).T)
    )
    loss = (terms * w).sum() / (w.sum() if reduction == "mean" else 1)
    loss.backward()
    return loss.item(), x.grad.numpy()


def assert_matches_torch(kind, x, *arguments):
    (loss, grad), (expected_loss, expected_grad) = (
        LOSSES[kind](x, *arguments),
        compute_with_torch(kind, x, *arguments),
    )
    # The error of torch's own sum grows with the row length.
    eps = float(np.finfo(x.dtype).eps) * max(1, x.shape[-1] ** 0.5 / 64)
    assert type(loss) is float and grad.dtype == x.dtype
    assert loss == pytest.approx(expected_loss, rel=8 * eps, abs=2 * eps)
    np.testing.assert_allclose(
        grad, expected_grad, rtol=8 * eps, atol=8 * eps * max(abs(expected_grad).max(), 1 / x.size)
    )


def assert_identical(first, second):
    assert first[0] == second[0]
    np.testing.assert_array_equal(first[1], second[1], strict=True)


@pytest.mark.peers
@parametrize_kind
@parametrize_dtype
def test_matches_torch_at_tile_boundaries(kind, dtype, rng):
    widths = [*range(1, 131), 511, 512, 513, 2047, 2049, 8193, 50_257]
    for shape in [(3, width) for width in widths] + [(rows, 5) for rows in (1, 63, 64, 65, 1601, 1665)]:
        x, targets = make_inputs(kind, shape, dtype, rng)
        assert_matches_torch(kind, x, targets)
        assert_matches_torch(kind, x, targets, rng.random(len(x)))


@parametrize_kind
@parametrize_dtype
@pytest.mark.parametrize("shape", [(1, 2), (65, 5), (3, 513), (2, 2049)])
def test_matches_scipy(kind, dtype, shape, rng):
    x, targets = make_inputs(kind, shape, dtype, rng)
    weights = rng.random(len(x))
    loss, grad = LOSSES[kind](x, targets, weights, "sum")
    x, targets = x.astype(float), np.eye(shape[1])[targets] if kind == "labels" else targets.astype(float)
    if kind == "squared":
        terms, derivatives = (x - targets) ** 2, 2 * (x - targets)
    elif kind == "binary":
        terms, derivatives = np.logaddexp(0, x) - targets * x, special.expit(x) - targets
    else:
        terms = -targets * special.log_softmax(x, axis=1)
        derivatives = special.softmax(x, axis=1) * targets.sum(axis=1, keepdims=True) - targets
    tolerance = 8 * float(np.finfo(dtype).eps)
    assert loss == pytest.approx(weights @ terms.sum(axis=1), rel=tolerance, abs=tolerance)
    np.testing.assert_allclose(grad, weights[:, None] * derivatives, rtol=tolerance, atol=tolerance)


@pytest.mark.peers
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(LOSSES)),
    st.sampled_from([np.float32, np.float64]),
    st.tuples(st.integers(1, 300), st.integers(2, 200)),
    st.sampled_from(["mean", "sum"]),
    st.integers(0, 2),
)
def test_weights_and_reductions(kind, dtype, shape, reduction, weight_axes):
    rng = np.random.default_rng(shape)
    weight_axes = min(weight_axes, 1 if kind in ("labels", "soft") else 2)
    weights = rng.random(shape[:weight_axes]) if weight_axes else None
    assert_matches_torch(kind, *make_inputs(kind, shape, dtype, rng), weights, reduction)


@parametrize_kind
@parametrize_dtype
@pytest.mark.parametrize("shape", [(37, 11), (700, 333), (5, 40_001), (450_000, 5)])
def test_simd_levels_and_thread_counts_are_bit_identical(kind, dtype, shape, rng, monkeypatch, set_threads):
    x, targets = make_inputs(kind, shape, dtype, rng)
    weights, function = rng.random(len(x)), LOSSES[kind]
    expected = function(x, targets), function(x, targets, weights)
    for threads, level in enumerate(supported_levels(), 1):
        monkeypatch.setattr(_kernels, "level", level)
        monkeypatch.setattr(losses, "_kernel_module", _kernels.load("losses"))
        set_threads(threads)
        assert_identical(function(x, targets), expected[0])
        assert_identical(function(x, targets, weights), expected[1])


@parametrize_dtype
def test_exp_and_log1p_accuracy(dtype):
    info = np.finfo(dtype)
    x = np.concatenate([np.linspace(np.log(info.tiny) + 1.5, 0, 3001), -np.geomspace(1e-9, 3, 3001)]).astype(
        dtype
    )
    exact = np.exp(x.astype(np.longdouble))
    results = [losses.binary_cross_entropy(logit, 0) for logit in x]
    np.testing.assert_allclose([loss for loss, _ in results], np.log1p(exact), rtol=2.5 * info.eps)
    np.testing.assert_allclose([grad for _, grad in results], exact / (1 + exact), rtol=2.5 * info.eps)


@parametrize_dtype
def test_confident_prediction_has_no_cancellation(dtype):
    loss, grad = losses.softmax_cross_entropy(np.array([60, 0, 0], dtype), 0)
    tolerance = 4 * np.finfo(dtype).eps
    np.testing.assert_allclose(loss, 2 * np.exp(-60), rtol=tolerance)
    np.testing.assert_allclose(grad, np.exp(-60) * np.array([-2, 1, 1]), rtol=tolerance)


@pytest.mark.peers
@pytest.mark.parametrize("kind", ["binary", "labels", "soft"])
@parametrize_dtype
@pytest.mark.parametrize("width", [3, 40])
def test_large_logits(kind, dtype, width, rng):
    x, targets = make_inputs(kind, (50, width), dtype, rng)
    assert_matches_torch(kind, np.sign(x) * dtype(1e4), targets)
    x = x - dtype(1e4)
    assert_matches_torch(kind, x, targets)


@parametrize_dtype
@pytest.mark.parametrize("width", [4, 50])
def test_masked_classes_are_ignored(dtype, width, rng):
    x, labels = make_inputs("labels", (9, width), dtype, rng)
    masked = np.hstack([x, np.full((9, 3), -np.inf, dtype)])
    expected_loss, expected_grad = losses.softmax_cross_entropy(x, labels)
    for targets in labels, np.eye(width + 3)[labels]:
        loss, grad = losses.softmax_cross_entropy(masked, targets)
        assert loss == pytest.approx(expected_loss, rel=1e-6)
        np.testing.assert_allclose(grad[:, :width], expected_grad, atol=1e-7)
        assert not grad[:, width:].any()
    loss, grad = losses.softmax_cross_entropy(masked, np.full(9, width))
    assert loss == np.inf and np.isfinite(grad).all()


def test_infinite_binary_logits():
    assert_identical(losses.binary_cross_entropy([np.inf, -np.inf], [1, 0]), (0, np.zeros(2)))
    assert_identical(losses.binary_cross_entropy([np.inf, -np.inf], [0, 1]), (np.inf, np.array([0.5, -0.5])))


@parametrize_kind
@parametrize_dtype
@pytest.mark.parametrize("nan", [np.nan, -np.nan])
@pytest.mark.parametrize("index", [(0, 0), (2, 17), (4, 39)])
def test_nan_output_propagates_to_loss_and_gradient(kind, dtype, nan, index, rng):
    x, targets = make_inputs(kind, (5, 40), dtype, rng)
    x[index] = nan
    loss, grad = LOSSES[kind](x, targets)
    assert np.isnan(loss) and np.isnan(grad[index])
    assert np.isfinite(np.delete(grad, index[0], axis=0)).all()


@parametrize_kind
def test_zero_weight_excludes_invalid_samples(kind, rng):
    x, targets = make_inputs(kind, (6, 20), np.float64, rng)
    x[1], x[2], targets[3], is_included = np.nan, -np.inf, -100, np.array([1, 0, 0, 0, 1, 1], bool)
    loss, grad = LOSSES[kind](x, targets, is_included)
    expected_loss, expected_grad = LOSSES[kind](x[is_included], targets[is_included])
    assert loss == pytest.approx(expected_loss, rel=1e-14)
    np.testing.assert_allclose(grad[is_included], expected_grad, rtol=1e-14)
    assert not grad[~is_included].any()
    assert_identical(LOSSES[kind](x, targets, np.zeros(6)), (0, np.zeros_like(x)))
    assert_identical(LOSSES[kind](x[:0], targets[:0]), (0, np.zeros((0, 20))))


@parametrize_kind
@pytest.mark.parametrize("power", [-600, 600])
def test_mean_is_invariant_to_weight_scale(kind, power, rng):
    x, targets = make_inputs(kind, (6, 20), np.float32, rng)
    weights = rng.random(6)
    assert_identical(LOSSES[kind](x, targets, weights * 2.0**power), LOSSES[kind](x, targets, weights))


@parametrize_kind
def test_leading_axes_are_batch_axes(kind, rng):
    x, targets = make_inputs(kind, (4, 5, 7), np.float32, rng)
    weights = rng.random((4, 5))
    loss, grad = LOSSES[kind](x.reshape(20, 7), targets.reshape(20, *targets.shape[2:]), weights.ravel())
    assert_identical(LOSSES[kind](x, targets, weights), (loss, grad.reshape(x.shape)))


@pytest.mark.peers
def test_probabilities_need_not_sum_to_one(rng):
    x, targets = rng.normal(size=(4, 6)), rng.random((4, 6))
    targets[0] = 0
    assert_matches_torch("soft", x, targets)
    assert losses.softmax_cross_entropy(x, targets)[0] == pytest.approx(
        -(targets * special.log_softmax(x, 1)).sum() / 4
    )


def to_tensor(array):
    import torch

    return torch.tensor(array)


def copy_unaligned(array):
    copy = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    copy[...] = array
    return copy


@parametrize_kind
@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        copy_unaligned,
        lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
        lambda a: a[::-1].copy()[::-1],
        lambda a: a.astype(a.dtype.newbyteorder()),
        lambda a: np.broadcast_to(a, a.shape),
        pytest.param(to_tensor, marks=pytest.mark.peers),
    ],
)
def test_any_layout_gives_same_result_and_preserves_inputs(kind, convert, rng):
    arrays = (*make_inputs(kind, (30, 21), np.float32, rng), rng.random(30))
    converted = [convert(array.copy()) for array in arrays]
    assert_identical(LOSSES[kind](*converted), LOSSES[kind](*arrays))
    for after, before in zip(converted, arrays, strict=True):
        np.testing.assert_array_equal(after, before)


@parametrize_dtype
@pytest.mark.parametrize("shape", [(2, 2), (63, 65), (64, 64), (129, 200), (700, 333)])
def test_fortran_order_of_any_size(dtype, shape, rng):
    x, targets = make_inputs("soft", shape, dtype, rng)
    assert_identical(
        losses.softmax_cross_entropy(*map(np.asfortranarray, (x, targets))),
        losses.softmax_cross_entropy(x, targets),
    )


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i4", "u8", "f2", "f4", "f8", "g"])
def test_targets_and_weights_of_any_dtype(dtype, rng):
    x, labels = rng.normal(size=(9, 2)).astype(np.float32), np.arange(9) % 2
    for function in LOSSES.values():
        targets = np.eye(2)[labels]
        assert_identical(
            function(x, targets.astype(dtype), np.arange(9).astype(bool).astype(dtype)),
            function(x, targets, np.arange(9) > 0),
        )
    assert_identical(
        losses.softmax_cross_entropy(x, labels.astype(dtype)), losses.softmax_cross_entropy(x, labels)
    )


def test_floating_point_mode_is_restored():
    losses.binary_cross_entropy(np.full(100_000, -720.0), np.zeros(100_000))
    assert np.float32(1e-40) * np.float32(2) > 0
