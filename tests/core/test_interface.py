"""Containers, groups, skipped gradients and hyperparameters that change."""

from collections import OrderedDict, namedtuple
from types import MappingProxyType

import numpy as np
import pytest

import fastopt
from fastopt import Group
from reference import Reference, assert_close, compute_state_fingerprint, create_random_arrays, run_steps
from rule_table import Case, parametrize_every_case

Layer = namedtuple("Layer", "weights bias")


def test_nested_containers_match_by_key():
    params = {
        "b": Layer(np.zeros(2), None),
        3: (np.zeros(()), OrderedDict(x=np.zeros(1), y=np.zeros(1))),
        "e": [],
    }
    opt = fastopt.SGD(params, 1.0)
    opt.step({"e": [], 3: [2, MappingProxyType({"y": [4], "x": [3]})], "b": ([1, 1], None)})
    assert [params["b"].weights[0], params[3][0], params[3][1]["x"], params[3][1]["y"]] == [-1, -2, -3, -4]
    assert opt.params is params


def test_iterators_and_dict_values_are_lists():
    named = {"w": np.zeros(1), "b": np.zeros(1)}
    fastopt.SGD(named.values(), 1.0).step([value] for value in (1, 2))
    assert (named["w"], named["b"]) == (-1, -2)


def test_ema_params_are_live_and_have_the_structure_of_params():
    params = {"layer": Layer(np.ones(2), np.ones(1))}
    opt = fastopt.SGD(params, 1.0, ema_decay=0.75)
    emas = opt.ema_params
    assert (emas["layer"].weights == 1).all()
    opt.step({"layer": ([4, 8], None)})
    assert emas["layer"].weights.tolist() == [0, -1]
    assert emas["layer"].bias == 1


@parametrize_every_case
def test_none_skips_a_parameter_and_its_step_count(case, rng):
    params = create_random_arrays(rng, [(5,), (6,)])
    joint_opt, separate_opts = case(params), [case(p.copy()) for p in params]
    for step in range(12):
        grads = create_random_arrays(rng, [(5,), (6,)])
        joint_opt.step([grads[0], grads[1] if step % 2 else None])
        for opt, grad in zip(separate_opts[: 1 + step % 2], grads, strict=False):
            opt.step(grad)
    assert [p.tobytes() for p in params] == [opt.params.tobytes() for opt in separate_opts]


@parametrize_every_case
def test_groups_equal_separate_optimizers(case, rng):
    overrides = [{"lr": 0.02, "maximize": True}, {"weight_decay": 0.3, "bounds": (0, 1)}, {}]
    params = create_random_arrays(rng, [(5,)] * 3)
    separate_opts = [case(p.copy(), **options) for p, options in zip(params, overrides, strict=True)]
    joint_opt = case([Group(params[0], **overrides[0]), Group(params[1], **overrides[1]), params[2]])
    for step in range(8):
        if step == 4:
            joint_opt.groups[1].lr = separate_opts[1].lr = 0.005
        grads = create_random_arrays(rng, [(5,)] * 3)
        joint_opt.step(grads)
        for opt, grad in zip(separate_opts, grads, strict=True):
            opt.step(grad)
    assert [p.tobytes() for p in params] == [opt.params.tobytes() for opt in separate_opts]


def test_group_hyperparameters_are_read_and_written_separately():
    opt = fastopt.AdamW([Group([np.ones(1)], lr=0.1), Group([np.ones(1)], weight_decay=0.0)])
    assert opt.betas == (0.9, 0.999)
    with pytest.raises(AttributeError, match=r"groups differ in lr; read opt.groups\[i\].lr"):
        opt.lr *= 0.1
    opt.lr = 0.5
    assert [(group.lr, group.weight_decay) for group in opt.groups] == [(0.5, 0.01), (0.5, 0.0)]
    with pytest.raises(AttributeError, match="whole optimizer"):
        opt.groups[0].clip_norm = 1.0
    with pytest.raises(TypeError, match="whole optimizer"):
        fastopt.SGD(Group(np.ones(1), nonfinite="skip"))
    with pytest.raises(AttributeError, match=r"opt\.groups"):
        Group(np.ones(1)).lr = 0.1


def test_value_invalid_for_one_group_changes_no_group():
    opt = fastopt.Adam([Group(np.ones(1)), Group(np.ones(1, np.float32))])
    with pytest.raises(ValueError, match="counts as 0 in float32"):
        opt.eps = 1e-50
    assert opt.eps == 1e-8


def test_clip_norm_spans_groups_and_dtypes():
    params = [np.zeros(1, np.float32), np.zeros(1)]
    opt = fastopt.SGD([Group(p) for p in params], 1.0, clip_norm=1.0)
    opt.step([[3], [4]])
    assert opt.grad_norm == 5
    np.testing.assert_allclose(params, [[-0.6], [-0.8]], rtol=1e-6)


@pytest.mark.parametrize(
    ("rule", "name", "value"),
    [
        (fastopt.Adam, "betas", (0.5, 0.9)),
        (fastopt.Adam, "amsgrad", True),
        (fastopt.NAdam, "betas", (0.5, 0.9)),
        (fastopt.SGD, "momentum", 0.9),
        (fastopt.Momentum, "momentum", 0.0),
        (fastopt.RMSprop, "centered", True),
        (fastopt.RMSprop, "momentum", 0.5),
        (fastopt.Lion, "weight_decay", 0.5),
        (fastopt.Adagrad, "clip_value", 0.1),
    ],
)
def test_toggled_hyperparameter_matches_reference(rule, name, value, rng):
    params = create_random_arrays(rng, [(40,)])
    opt, reference = rule(params), Reference(Case(rule, {}), params)
    original = getattr(opt, name)
    for setting in (original, value, original, value):
        setattr(opt, name, setting)
        setattr(reference.settings, name, setting)
        for grad in create_random_arrays(rng, [(40,)] * 4):
            opt.step([grad])
            reference.step([grad])
    assert_close(params, reference.params)


def test_ema_enabled_later_starts_at_current_params():
    opt = run_steps(fastopt.Adam([np.ones(3)]), 3)
    opt.ema_decay = 0.9
    assert (opt.ema_params[0] == opt.params[0]).all()


def test_immutable_hyperparameter_rejects_assignment():
    with pytest.raises(ValueError, match="when you build"):
        fastopt.Momentum(np.ones(1)).lr_in_momentum = True


def test_numpy_scalars_are_valid_hyperparameters():
    numpy_opt = fastopt.Adam(
        [np.ones(2)], np.float32(0.5), np.array([0.5, 0.75]), maximize=np.True_, seed=np.int8(1)
    )
    python_opt = fastopt.Adam([np.ones(2)], 0.5, (0.5, 0.75), maximize=True, seed=1)
    assert compute_state_fingerprint(run_steps(numpy_opt, 2)) == compute_state_fingerprint(
        run_steps(python_opt, 2)
    )


def test_repr():
    opt = fastopt.Adadelta([Group(np.ones((100, 20)), lr=0.5), np.ones(3)], clip_norm=2)
    assert repr(opt) == (
        "Adadelta(<2,003 elements in 2 arrays, 2 groups>, lr=[0.5, 1.0], rho=0.9, eps=1e-06, clip_norm=2.0)"
    )
    assert {"rho", "clip_norm", "step"} <= set(dir(opt))


def test_reenabled_ema_starts_at_current_params():
    w = np.ones(3)
    opt = fastopt.SGD(w, 1.0, ema_decay=0.999)
    opt.ema_decay = None
    opt.step(np.ones(3))
    opt.ema_decay = 0.999
    assert (opt.ema_params == 0).all()


def test_subclass_can_declare_attributes():
    class Tagged:
        def __init_subclass__(cls, tag, **keywords):
            super().__init_subclass__(**keywords)
            cls.tag = tag

    class Logging(fastopt.SGD, Tagged, tag="mine"):
        history = None

        def __init__(self, params):
            self.history = []
            super().__init__(params, 0.5)

    opt = Logging(np.ones(1))
    assert (opt.history, opt.tag, opt.lr) == ([], "mine", 0.5)
    with pytest.raises(AttributeError, match="declare it in the class"):
        opt.rl = 0.1
    with pytest.raises(TypeError, match="cannot define the hyperparameter lr"):
        type("Fixed", (fastopt.SGD,), {"lr": 0.5})


def test_non_numeric_grad_scale_raises():
    with pytest.raises(TypeError, match="grad_scale must be a number"):
        fastopt.SGD(np.ones(1)).step([1], grad_scale=None)
