"""The EMA's starting point, and arrays from `ema_params` that the user keeps."""

import copy

import numpy as np
import pytest

import fastopt
from fastopt import RowGrad
from rule_table import parametrize_every_rule


def create_ema_optimizer(params):
    return fastopt.SGD(params, 1.0, ema_decay=0.5)


def create_reset_optimizer(params):
    opt = create_ema_optimizer(params)
    opt.step({"w": np.ones((3, 2))})
    opt.reset()
    return opt


def create_optimizer_with_late_ema(params):
    opt = fastopt.SGD(params, 1.0)
    opt.step({"w": np.ones((3, 2))})
    opt.ema_decay = 0.5
    return opt


def create_rebound_optimizer(params):
    opt = create_ema_optimizer({"w": np.full((2, 2), 9.0), "other": np.zeros(1)})
    opt.rebind(params)
    return opt


@pytest.mark.parametrize(
    "create_optimizer",
    [
        create_ema_optimizer,
        create_reset_optimizer,
        create_optimizer_with_late_ema,
        create_rebound_optimizer,
        lambda params: copy.deepcopy(create_ema_optimizer(params)),
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("reads_ema", [True, False])
def test_ema_starts_from_weights_loaded_before_the_next_step(create_optimizer, dtype, in_place, reads_ema):
    opt = create_optimizer({"w": np.zeros((3, 2), dtype)})
    for value in (7, 4):
        if in_place:
            opt.params["w"][...] = value
        else:
            opt.params["w"] = np.full((3, 2), value, dtype)
        if reads_ema:
            assert (opt.ema_params["w"] == value).all()
    opt.step({"w": RowGrad([0], [[2.0, 2.0]])})
    assert opt.ema_params["w"][:, 0].tolist() == [3, 4, 4]


@pytest.mark.parametrize("transfer", [lambda opt: opt, copy.deepcopy])
def test_ema_does_not_keep_nan_from_uninitialized_weights(transfer):
    opt = transfer(create_ema_optimizer(np.full(2, np.nan)))
    opt.params[...] = 1
    opt.step(np.zeros(2))
    assert (opt.ema_params == 1).all()


@parametrize_every_rule
def test_loading_weights_after_construction_equals_loading_them_before(case):
    late, early = (case(np.full((3, 2), value), ema_decay=0.9) for value in (0.0, 1.0))
    late.params[...] = 1
    for opt in (late, early):
        opt.step(np.ones((3, 2)))
    np.testing.assert_array_equal(late.ema_params, early.ema_params)


def test_weights_written_after_the_first_step_are_averaged():
    opt = create_ema_optimizer(np.zeros(1))
    opt.step([0.0])
    opt.params[...] = 4
    opt.step([0.0])
    assert opt.ema_params == 2


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("transfer", [lambda opt: opt, copy.deepcopy])
def test_ema_written_before_the_first_step_is_kept(in_place, transfer):
    opt = create_ema_optimizer(np.zeros(2))
    if in_place:
        opt.ema_params[...] = 8
    else:
        opt.state["ema"] = 8
    opt = transfer(opt)
    opt.params[...] = 2
    opt.step(np.zeros(2))
    assert (opt.ema_params == 5).all()


@pytest.mark.parametrize(
    "read_ema", [lambda opt: opt.ema_params, lambda opt: opt.ema_params[:1].T, lambda opt: opt.state["ema"]]
)
@pytest.mark.parametrize("grad", [None, RowGrad([1], [[0.0]])], ids=["none", "rows"])
def test_kept_ema_view_stays_current_through_sparse_steps(read_ema, grad):
    opt = create_ema_optimizer(np.zeros((2, 1)))
    view = read_ema(opt)
    opt.step([[-1.0], [0.0]])
    for step_count in range(2, 5):
        opt.step(grad)
        assert view[0, 0] == pytest.approx(1 - 0.5**step_count, rel=1e-15)


def test_ema_of_a_sparse_table_is_a_read_only_snapshot_and_updates_stay_deferred():
    opt = create_ema_optimizer(np.zeros((2, 1)))
    assert opt.ema_params.flags.writeable
    opt.step(RowGrad([0], [[-1.0]]))
    snapshot = opt.ema_params
    opt.step(RowGrad([1], [[-1.0]]))
    assert opt._state.lazy_ema.ages.all()
    assert (snapshot.ravel().tolist(), snapshot.flags.writeable) == ([0.5, 0], False)
    assert opt.ema_params.ravel().tolist() == [0.75, 0.5]
    opt.state["ema"] = 3
    assert (opt.ema_params == 3).all()
