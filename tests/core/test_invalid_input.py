"""Invalid parameters, gradients and hyperparameters raise a clear error and change nothing."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import fastopt
from fastopt import Group, RowGrad
from reference import compute_state_fingerprint, run_steps
from rule_table import parametrize_every_rule


def raises_with_message(error, text):
    return pytest.raises(error, match=".*".join(map(re.escape, text.split("..."))))


@pytest.mark.parametrize(
    ("param", "error", "message"),
    [
        (np.zeros(3, int), TypeError, "int64...astype"),
        (np.zeros(3, np.uint16), TypeError, "uint16...astype"),
        (np.zeros(3, object), TypeError, "object...astype"),
        (np.zeros(3, np.dtype(float).newbyteorder()), TypeError, "byte-swapped...astype"),
        (np.frombuffer(bytes(24)), ValueError, "read-only...copy"),
        (np.ma.zeros(3), TypeError, "masked....data"),
        (as_strided(np.zeros(4), (3, 2), (8, 8)), ValueError, "overlap...copy"),
        (np.broadcast_to(np.zeros(1), 3), ValueError, "overlap...copy"),
        (1.0, TypeError, "float...np.array"),
        (np.float32(1), TypeError, "float32...np.array"),
        ("w", TypeError, "str...np.array"),
    ],
)
def test_invalid_parameter_raises(param, error, message):
    with raises_with_message(error, f"params['layer'][1]...{message}"):
        fastopt.Adam({"layer": [np.zeros(2), param]})


@pytest.mark.parametrize("params", [[], {}, None, [[], {"a": ()}], [Group([])], iter([])])
def test_empty_params_raise(params):
    with raises_with_message(ValueError, "no arrays"):
        fastopt.Adam(params)


@pytest.mark.parametrize(
    "create_views",
    [
        lambda w: [w, w],
        lambda w: [w, w.T],
        lambda w: [w.ravel()[:6], w.ravel()[4:]],
        lambda w: [w[:, 1], w[2]],
        lambda w: [Group(w), Group(w[::-1])],
        lambda w: [w, w.view(np.float32)[:, 1::2]],
    ],
)
def test_overlapping_params_raise(create_views):
    with raises_with_message(ValueError, "params[0] and params[1] share memory...once"):
        fastopt.SGD(create_views(np.zeros((4, 4))))


@pytest.mark.parametrize(
    "create_views", [lambda w: [w[:2], w[2:]], lambda w: list(w.T), lambda w: [w[::2], w[1::2]]]
)
def test_disjoint_views_of_one_buffer_are_accepted(create_views):
    w, grad = np.zeros((4, 4)), np.arange(16.0).reshape(4, 4)
    fastopt.SGD(create_views(w), 1.0).step(create_views(grad))
    assert (w == -grad).all()


def test_cyclic_shared_and_too_deep_containers_raise():
    cyclic = [np.zeros(1)]
    cyclic.append({"again": cyclic})
    with raises_with_message(ValueError, "contains itself"):
        fastopt.SGD(cyclic)

    nested = duplicated = np.zeros(1)
    for _ in range(64):
        nested, duplicated = [nested], [duplicated, duplicated]
    fastopt.SGD(nested).step(nested)
    with raises_with_message(ValueError, "more than 64 levels"):
        fastopt.SGD([nested])
    with raises_with_message(ValueError, "tied weights"):
        fastopt.SGD(duplicated)


VALID_GRADS = {"a": np.ones(2), "b": [np.ones(4), np.ones((3, 1))]}


def replace_last_grad(grad):
    return {"a": VALID_GRADS["a"], "b": [VALID_GRADS["b"][0], grad]}


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        (replace_last_grad(np.ones(3)), ValueError, "grads['b'][1] has shape (3,)...(3, 1)"),
        (replace_last_grad(1.0), ValueError, "grads['b'][1] has shape ()"),
        (replace_last_grad(np.ones((3, 1), complex)), TypeError, "grads['b'][1]...real"),
        (replace_last_grad([["1"], ["2"], ["3"]]), TypeError, "grads['b'][1]...real"),
        (replace_last_grad([[1], [2, 3], [4]]), TypeError, "grads['b'][1] cannot be read"),
        (replace_last_grad([[1], [None], [4]]), TypeError, "grads['b'][1]...real"),
        (replace_last_grad(np.ma.ones((3, 1))), TypeError, "grads['b'][1]...filled"),
        ({"a": VALID_GRADS["a"]}, ValueError, "lacks the key 'b'"),
        ({**VALID_GRADS, "c": 1}, ValueError, "has the key 'c'"),
        ({**VALID_GRADS, "b": VALID_GRADS["b"][:1]}, ValueError, "grads['b'] has 1 items...has 2"),
        ({**VALID_GRADS, "b": np.ones((2, 4))}, TypeError, "grads['b'] must be a list"),
        (list(VALID_GRADS.values()), TypeError, "grads must be a dict"),
        (replace_last_grad(RowGrad([0, 3], np.ones((2, 1)))), IndexError, "grads['b'][1] names row 3"),
        (replace_last_grad(RowGrad([-1], np.ones((1, 1)))), IndexError, "row -1"),
        (replace_last_grad(RowGrad([0.0], np.ones((1, 1)))), TypeError, "indices must be integers"),
        (replace_last_grad(RowGrad([True], np.ones((1, 1)))), TypeError, "indices must be integers"),
        (replace_last_grad(RowGrad([0, 1], np.ones(2))), ValueError, "values has shape (2,)...(2, 1)"),
    ],
)
def test_invalid_gradient_raises_and_changes_nothing(grads, error, message):
    opt = fastopt.Adam({"a": np.ones(2), "b": [np.ones(4), np.ones((3, 1))]})
    opt.step(VALID_GRADS)
    before = compute_state_fingerprint(opt)
    with raises_with_message(error, message):
        opt.step(grads)
    assert compute_state_fingerprint(opt) == before


def test_zero_grad_rejects_read_only_and_aliased_gradients():
    params, valid_grad = [np.ones(3), np.ones(3)], np.ones(3)
    opt = fastopt.SGD(params)
    for invalid_grad, cause in [
        ([1, 2, 3], "writable"),
        (np.broadcast_to(1.0, 3), "writable"),
        (params[0], "erase"),
    ]:
        with raises_with_message(ValueError, cause):
            opt.step([valid_grad, invalid_grad], zero_grad=True)
    assert (np.array([*params, valid_grad]) == 1).all()


@pytest.mark.filterwarnings("ignore:Setting the:DeprecationWarning")
@pytest.mark.parametrize(
    "mutate",
    [
        lambda param: param.resize(100_000, refcheck=False),
        lambda param: param.resize(0, refcheck=False),
        lambda param: setattr(param, "shape", (3, 2)),
        lambda param: setattr(param, "dtype", np.int64),
        lambda param: param.setflags(write=False),
        lambda param: param.__setstate__(np.ones((2, 300)).__reduce__()[2]),
    ],
)
def test_parameter_mutated_after_construction_raises(mutate):
    params = [np.ones(2), np.ones((2, 3))]
    opt = fastopt.Adam(params)
    mutate(params[1])
    with raises_with_message(ValueError, "params[1]"):
        opt.step([np.ones(2), np.ones((2, 3))])
    assert (params[0] == 1).all()


def test_resized_base_array_raises():
    base = np.ones(6)
    opt = fastopt.Adam(base[:3])
    base.resize(100_000, refcheck=False)
    with raises_with_message(ValueError, "resized"):
        opt.step(np.ones(3))


def test_parameter_resized_by_gradient_conversion_raises():
    class ResizingArrayLike:
        def __array__(self, dtype=None, copy=None):
            target.resize(0, refcheck=False)
            return np.ones(3)

    params = [np.ones(100_000), np.ones(3)]
    target = params[0]
    with raises_with_message(ValueError, "params[0]...resized"):
        fastopt.Adam(params).step([np.ones(100_000), ResizingArrayLike()])


@pytest.mark.parametrize(
    ("rule", "name", "value"),
    [
        *(("adam", "lr", value) for value in (-1, np.nan, np.inf, "0.1", None, True, [0.1], 1j)),
        *(("adam", "eps", value) for value in (0, -1e-8, 1e-50)),
        *(("adam", "betas", value) for value in ((1, 0.9), (0.9, -0.1), 0.9, (0.9,), (0.9, np.nan))),
        *(("adam", "bounds", value) for value in ((1, 0), (np.nan, 1), 1, (np.inf, None), (0, 1, 2))),
        ("adam", "amsgrad", "no"),
        ("adam", "weight_decay", -0.1),
        ("adam", "clip_norm", 0),
        ("adam", "clip_value", -1),
        ("adam", "ema_decay", 1.5),
        ("adam", "nonfinite", "ignore"),
        ("adam", "state_dtype", "float16"),
        ("adam", "seed", -1),
        ("adabound", "gamma", 0),
        ("adagrad", "eps", 0),
        ("adadelta", "eps", 1e-50),
        ("rmsprop", "alpha", 1),
        ("nesterov", "dampening", 0.1),
    ],
)
def test_invalid_hyperparameter_raises_at_construction_and_assignment(rule, name, value):
    rule, params = fastopt.RULES[rule], [np.ones(2, np.float32)]
    with raises_with_message((ValueError, TypeError), name):
        rule(params, **{name: value})
    opt = run_steps(rule(params), 1)
    before = compute_state_fingerprint(opt)
    with raises_with_message((ValueError, TypeError), name):
        setattr(opt, name, value)
    assert compute_state_fingerprint(opt) == before


@parametrize_every_rule
def test_misspelled_hyperparameter_raises(case):
    with raises_with_message(TypeError, "'learning_rate'...it has lr"):
        case(np.ones(1), learning_rate=0.1)
    with raises_with_message(TypeError, "'weightdecay'"):
        case(Group(np.ones(1), weightdecay=0.1))
    opt = case(np.ones(1))
    for target in (opt, opt.groups[0]):
        with raises_with_message(AttributeError, "'Lr'"):
            target.Lr = 0.1
        with raises_with_message(AttributeError, "'Lr'"):
            _ = target.Lr


@pytest.mark.parametrize("name", ["step_count", "params", "grad_norm", "current_lr"])
def test_read_only_attributes_reject_assignment(name):
    with pytest.raises(AttributeError):
        setattr(fastopt.SGD(np.ones(1)), name, 1)


@pytest.mark.parametrize("lr", [-1.0, np.nan, None])
def test_invalid_lr_from_schedule_raises(lr):
    param = np.ones(1)
    with raises_with_message((ValueError, TypeError), "schedule's learning rate for step 0"):
        fastopt.SGD(param, lambda step: lr).step([1])
    assert param == 1


@pytest.mark.parametrize("scale", [np.nan, np.inf, 1e300])
def test_nonfinite_grad_scale_raises(scale):
    with raises_with_message(ValueError, "grad_scale"):
        fastopt.SGD(np.ones(1)).step([1], grad_scale=scale)


def test_reentrant_step_from_schedule_raises():
    opt = fastopt.SGD(np.ones(1), lambda step: opt.step([1]))
    with raises_with_message(RuntimeError, "schedule"):
        opt.step([1])
    opt.lr = 1.0
    opt.step([1])
    assert opt.params == 0
