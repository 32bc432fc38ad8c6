"""Per-element bounds and learning rates, and complex parameters."""

import inspect

import numpy as np
import pytest

import fastopt
from fastopt import Group, ProductGrad, RowGrad
from reference import Reference, assert_close, create_random_arrays
from rule_table import CASES, parametrize_cases, parametrize_every_rule, parametrize_float_dtypes


@parametrize_every_rule
@parametrize_float_dtypes
@pytest.mark.parametrize("order", "CF")
def test_per_element_bounds_and_lr_scale_match_reference(case, dtype, order, simd_level, rng):
    param = rng.uniform(-1, 1, (20, 90)).astype(dtype, order)
    low, high, factors = -rng.random(90), rng.random((20, 90)), rng.integers(0, 3, (20, 1)) * 1.5
    opt, reference = (
        case([param], bounds=(low, high), lr_scale=factors, weight_decay=0.1),
        Reference(case, [param], weight_decay=0.1),
    )
    expected = reference.params[0]
    for step in range(6):
        x, delta = create_random_arrays(rng, [(2, 20), (2, 90)], dtype)
        before, grad = expected.copy(), x.T.astype(float) @ delta
        opt.step([[grad, ProductGrad(x, delta), RowGrad(np.arange(20), grad)][step % 3]])
        reference.step([grad])
        expected[...] = np.clip(before + factors * (expected - before), low, high)
    assert_close([param], [expected], 1e-4 if dtype == "float32" else 1e-11)


def test_per_element_options_are_per_group_copied_and_mutable():
    a, b, mask = np.zeros(2), np.zeros(3), np.array([True, False])
    opt = fastopt.SGD(
        [Group(a, lr_scale=mask), Group(b, lr_scale=0.5, bounds=([-9, -0.25, -np.inf], 1))], 1.0
    )
    mask[:] = True
    opt.step([np.ones(2), np.ones(3)])
    assert (a.tolist(), b.tolist()) == ([-1, 0], [-0.5, -0.25, -0.5])
    opt.groups[0].lr_scale, opt.groups[1].bounds = [0, 2], None
    opt.step([np.ones(2), np.ones(3)])
    assert (a.tolist(), b.tolist()) == ([-1, -2], [-1, -0.75, -1])
    assert "lr_scale=[array([0., 2.]), 0.5]" in repr(opt)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("bounds", (np.zeros(3), None), r"bounds has shape \(3,\), which does not fit params\[0\]"),
        ("bounds", (np.zeros(3), np.ones(2)), "arrays of shapes"),
        ("bounds", ([0, 2], 1), "must be \\(low, high\\)"),
        ("bounds", ([0, np.nan], None), "must be \\(low, high\\)"),
        ("lr_scale", [1, -1], "at least 0"),
        ("lr_scale", ["a", "b"], "array of numbers"),
    ],
)
def test_invalid_per_element_option_changes_nothing(name, value, message):
    opt = fastopt.SGD([np.zeros(2)], 1.0)
    with pytest.raises((TypeError, ValueError), match=message):
        setattr(opt, name, value)
    opt.step([[1, 1]])
    assert opt.params[0].tolist() == [-1, -1]


def create_torch_optimizer(case, params, **options):
    import torch

    name = {"Momentum": "SGD", "Nesterov": "SGD", "AMSGrad": "Adam"}.get(
        case.rule.__name__, case.rule.__name__
    )
    fastopt_opt = case([np.zeros(1)], **options)
    defaults = inspect.signature(getattr(torch.optim, name)).parameters.keys() - {"params"}
    return getattr(torch.optim, name)(
        params, **{key: getattr(fastopt_opt, key) for key in defaults if hasattr(fastopt_opt, key)}
    )


@pytest.mark.peers
@parametrize_cases(case for case in CASES if case.library == "torch")
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_params_match_torch(case, dtype, rng):
    torch = pytest.importorskip("torch")

    def create_complex_array():
        return (rng.standard_normal((4, 6)) + 1j * rng.standard_normal((4, 6))).astype(dtype)

    params = [
        create_complex_array(),
        np.asfortranarray(create_complex_array()),
        create_complex_array()[:, ::2],
    ]
    tensors = [torch.tensor(param) for param in params]
    opt, torch_opt = (
        case(params, weight_decay=0.1, clip_norm=2.0),
        create_torch_optimizer(case, tensors, weight_decay=0.1),
    )
    for _ in range(8):
        grads = [create_complex_array()[:, : param.shape[1]] for param in params]
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_(tensors, 2.0)
        torch_opt.step()
        opt.step(grads)
    assert_close(params, [tensor.numpy() for tensor in tensors], 1e-5 if dtype == "complex64" else 1e-9)


def test_complex_params_support_ema_row_grads_and_real_gradients():
    table = np.zeros((2, 1), complex)
    opt = fastopt.Momentum(table, 1.0, 0.0, ema_decay=0.5, bounds=(np.array([-9.0]), None))
    opt.step(RowGrad([1], [[2 + 4j]]))
    grad = np.ones((2, 1))
    opt.step(grad, zero_grad=True)
    assert table.ravel().tolist() == [-1, -3 - 4j]
    assert opt.ema_params.ravel().tolist() == opt.state["ema"].ravel().tolist() == [-0.5, -2 - 3j]
    assert not grad.any()
    with pytest.raises(ValueError, match=r"shape \(2, 1, 2\)"):
        opt.step(np.ones((2, 1, 2)))
