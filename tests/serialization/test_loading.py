"""Loading with low precision, other memory orders, `strict=False`, `keep` and interrupts."""

import copy
import gc
import inspect
import json
import os
import stat
import sys
import tracemalloc
import zipfile
from collections import namedtuple
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from test_checkpoints import RESTORE_FUNCTIONS, restore_from_file

import fastopt
from fastopt import Group, RowGrad, schedules
from fastopt._core import validation
from reference import compute_state_fingerprint, create_random_arrays, run_steps
from rule_table import SPECIAL_CASES, parametrize_cases, parametrize_every_rule
from subprocesses import run_script

all_restore_functions = pytest.mark.parametrize(
    "restore", RESTORE_FUNCTIONS, ids=["file", "state dict", "pickle"]
)


def create_low_precision_params(seed):
    rng = np.random.default_rng(seed)
    return [
        rng.standard_normal((9, 300)).astype(ml_dtypes.bfloat16),
        rng.standard_normal((10, 12)).astype(np.float16).T,
        rng.standard_normal(300).astype(np.float32),
        (rng.standard_normal((5, 9)) + 1j).astype(np.complex64).T,
        np.array(1 + 2j),
        rng.standard_normal((40, 2)),
        np.zeros((0, 3), np.float16),
    ]


@parametrize_every_rule
@all_restore_functions
@pytest.mark.parametrize(
    "options",
    [{"state_dtype": "int8", "ema_decay": 0.5}, {"state_dtype": "bfloat16", "param_rounding": "stochastic"}],
    ids=["int8", "bfloat16"],
)
@pytest.mark.slow
def test_low_precision_and_complex_runs_resume_bit_identically(case, restore, options, tmp_path):
    opt = run_steps(case(create_low_precision_params(0), **options), 2)
    opt.step([None] * 5 + [RowGrad([1], [[1.0, 2.0]]), None])  # Converts its int8 state to bfloat16.
    resumed = restore(opt, run_steps(case.rule(create_low_precision_params(1)), 1), tmp_path)
    assert compute_state_fingerprint(run_steps(resumed, 3, seed=1)) == compute_state_fingerprint(
        run_steps(opt, 3, seed=1)
    )


@parametrize_cases(SPECIAL_CASES)
@all_restore_functions
@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.slow
def test_factored_and_scalar_state_resume_bit_identically(case, restore, state_dtype, tmp_path):
    def params(seed):
        rng = np.random.default_rng(seed)
        arrays = create_random_arrays(rng, [(6, 9), (5,), (), (2, 3, 4)], "float32")
        return [*arrays, rng.standard_normal((9, 10)).astype(np.float16).T]

    opt = run_steps(case(params(0), state_dtype=state_dtype), 3)
    resumed = restore(opt, run_steps(case.rule(params(1)), 1), tmp_path)
    assert compute_state_fingerprint(run_steps(resumed, 4, seed=1)) == compute_state_fingerprint(
        run_steps(opt, 4, seed=1)
    )


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_schedule_free_checkpoint_stores_eval_weights_and_restores_mode(training, shared, tmp_path):
    opt = run_steps(fastopt.ScheduleFreeAdamW(fastopt.to_shared([np.ones(9, np.float32)]), 0.1), 4)
    average = copy.deepcopy(opt)
    average.eval()
    if not training:
        opt.eval()
    if shared:
        opt.share_memory()
    before = compute_state_fingerprint(opt)
    resumed = restore_from_file(opt, fastopt.ScheduleFreeAdamW([np.zeros(9, np.float32)]), tmp_path)
    with np.load(tmp_path / "run.npz") as archive:
        np.testing.assert_array_equal(archive["value/0"], average.params[0])
    assert resumed.training == opt.training == training
    assert compute_state_fingerprint(resumed) == compute_state_fingerprint(opt) == before


@all_restore_functions
def test_array_options_are_stored(restore, tmp_path):
    def params(**options):
        return [Group(np.zeros((2, 3)), **options), np.zeros(2)]

    bounds = np.array([-0.1, -0.2, -np.inf], np.float32), None
    opt = run_steps(fastopt.Adam(params(bounds=bounds, lr_scale=np.array([[0.0], [2.0]])), 0.1), 2)
    resumed = restore(opt, fastopt.Adam(params()), tmp_path)
    assert compute_state_fingerprint(run_steps(resumed, 5)) == compute_state_fingerprint(run_steps(opt, 5))
    assert not resumed.params[0][0].any()


def test_low_precision_arrays_stay_compact_and_load_without_ml_dtypes(tmp_path):
    opt = run_steps(fastopt.Adam([np.ones((64, 512), ml_dtypes.bfloat16)], state_dtype="int8"), 2)
    opt.save(tmp_path / "run.npz")
    assert (tmp_path / "run.npz").stat().st_size < 6.2 * 64 * 512
    script = """
        import sys, numpy as np
        sys.modules["ml_dtypes"] = None
        import fastopt
        from fastopt._core.dtypes import BFLOAT16_BITS
        opt = fastopt.Adam([np.zeros((64, 512), BFLOAT16_BITS)])
        opt.load(sys.argv[1])
        print(opt.params[0].view(np.uint16).sum(), np.load(sys.argv[1])["value/0"].sum())
    """
    assert run_script(script, tmp_path / "run.npz").split() == [str(opt.params[0].view(np.uint16).sum())] * 2


def assert_same_moments(opt, reference, state_dtypes):
    # The spacing of int8 codes is at most an eighth of the value, and rounding is to nearest.
    tolerance = 1 / 16 if "int8" in state_dtypes else 2**-8 if "bfloat16" in state_dtypes else 0
    for name in ("exp_avg", "exp_avg_sq"):
        expected = reference.state[0][name]
        np.testing.assert_allclose(
            opt.state[0][name], expected, tolerance, tolerance * abs(expected).max() / 2**14
        )


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("shape", [(20, 300), (16, 16), (3, 40)])
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_checkpoint_loads_into_another_memory_order(state_dtype, shape, orders, tmp_path):
    opt = run_steps(fastopt.Adam([np.ones(shape, np.float16, orders[0])], state_dtype=state_dtype), 3)
    other = restore_from_file(opt, fastopt.Adam([np.zeros(shape, np.float16, orders[1])]), tmp_path)
    np.testing.assert_array_equal(other._state.get_param_values(0), opt._state.get_param_values(0))
    assert_same_moments(other, opt, {state_dtype} & {"int8"})


@pytest.mark.parametrize("saved", [None, "bfloat16", "int8"])
@pytest.mark.parametrize(("kept", "itemsize"), [(None, 4), ("bfloat16", 2), ("int8", 1)])
def test_keep_state_dtype_converts_the_state(saved, kept, itemsize, tmp_path):
    opt = run_steps(fastopt.Adam([np.ones((4, 300), np.float32)], 0.5, state_dtype=saved), 3)
    opt.save(tmp_path / "run.npz")
    for load, source in [("load", tmp_path / "run.npz"), ("load_state_dict", opt.state_dict())]:
        other = fastopt.Adam([np.ones((4, 300), np.float32)], state_dtype=kept)
        getattr(other, load)(source, keep="state_dtype")
        assert (other.lr, other.state_dtype) == (0.5, kept)
        assert other._state.arrays[0]["exp_avg"].itemsize == itemsize
        assert_same_moments(other, opt, {kept} - {saved})


@pytest.mark.parametrize(
    "scales", [np.zeros(3, np.uint16), np.zeros((4, 2), np.float32), 0x7F80, 0x3F81, 0x7800, None], ids=str
)
def test_invalid_int8_scales_are_rejected(scales):
    opt = run_steps(fastopt.Adam([np.ones((4, 300))], state_dtype="int8"), 1)
    before, saved = compute_state_fingerprint(opt), opt.state_dict()
    entry = saved["state"]["params[0]"]
    entry["exp_avg_scale"] = (
        np.full_like(entry["exp_avg_scale"], scales) if isinstance(scales, int) else scales
    )
    with pytest.raises(ValueError, match=r"exp_avg_scale of params\[0\]"):
        opt.load_state_dict(saved)
    assert compute_state_fingerprint(opt) == before


def test_kept_option_initializes_its_state(tmp_path):
    opt = fastopt.SGD([np.ones(2)], 1.0, ema_decay=0.5)
    opt.ema_decay = None
    run_steps(opt, 2).save(tmp_path / "run.npz")
    other = fastopt.SGD([np.zeros(2)], momentum=0.5, ema_decay=0.9)
    other.load(tmp_path / "run.npz", keep=["momentum", "ema_decay"])
    assert (other.lr, other.momentum, other.ema_decay) == (1.0, 0.5, 0.9)
    np.testing.assert_array_equal(other.ema_params, opt.params)
    for name in ("rate", "lr_in_momentum"):
        with pytest.raises(ValueError, match=name):
            other.load(tmp_path / "run.npz", keep=name)


def test_missing_option_takes_its_default():
    class Adam(fastopt.Adam):
        def __init__(self, params, lr=0.1, trust: validation.Positive = 2.0, **options):
            self._initialize(params, lr=lr, trust=trust, **options)

    saved = fastopt.Adam(np.ones(1)).state_dict()
    del saved["groups"][0]["lr_scale"]
    opt = Adam(np.ones(1), trust=3.0, lr_scale=0.5)
    opt.load_state_dict(saved)
    assert (opt.trust, opt.lr_scale) == (2.0, 1.0)


def test_stored_eps_is_clamped_to_the_minimum():
    opt = fastopt.Adam(np.ones(1, np.float32))
    saved = opt.state_dict()
    saved["groups"][0]["eps"] = 1e-30
    opt.load_state_dict(saved)
    opt.step([3e-18])
    assert 1e-30 < opt.eps < 1e-8
    assert abs(opt.params[0] - 1) < 0.0011


@pytest.mark.parametrize("wrap", [lambda function: function, lambda function: schedules.Warmup(function, 2)])
def test_different_schedule_function_is_rejected_unless_kept(wrap, tmp_path):
    learning_rates = [0.4, 0.3, 0.2, 0.1]
    run_steps(fastopt.SGD([np.ones(1)], wrap(learning_rates.__getitem__)), 4).save(tmp_path / "run.npz")
    other = fastopt.SGD([np.ones(1)], wrap(lambda step: 0.7))
    with pytest.raises(ValueError, match=r'gave 0\.\d at step 3.*gives 0\.7.*keep="lr"'):
        other.load(tmp_path / "run.npz")
    assert other.step_count == 0
    other.load(tmp_path / "run.npz", keep="lr")
    assert (other.step_count, other.current_lr) == (4, 0.7)
    fastopt.SGD([np.ones(1)], wrap(lambda step: 0.4 - step / 10)).load(tmp_path / "run.npz")


@pytest.mark.parametrize("from_file", [False, True])
def test_non_strict_load_restores_matching_params(from_file, tmp_path):
    def create_unit_grads(params):
        return {name: np.ones(param.shape) for name, param in params.items()}

    opt = fastopt.Adam({"body": np.ones(3), "head": np.ones(2), "old": np.ones(1)}, 0.1)
    other = fastopt.Adam({"body": np.zeros(3), "head": np.zeros(4), "new": Group(np.zeros(1), lr=0.5)})
    for optimizer in (opt, opt, other):
        optimizer.step(create_unit_grads(optimizer.params))
    before = copy.deepcopy(other)
    opt.save(tmp_path / "run.npz")
    load, source = (
        (other.load, tmp_path / "run.npz") if from_file else (other.load_state_dict, opt.state_dict())
    )
    with pytest.raises(ValueError, match="strict=False"):
        load(source)
    missing, unexpected = load(source, strict=False)
    assert (missing, unexpected) == (["params['head']", "params['new']"], ["params['head']", "params['old']"])
    assert ([group.lr for group in other.groups], other.step_count) == ([0.1, 0.5], 2)
    for name, origin in {"body": opt, "head": before, "new": before}.items():
        np.testing.assert_equal(dict(other.state[name]), dict(origin.state[name]))
        np.testing.assert_equal(other.params[name], (origin if from_file else before).params[name])
    with pytest.raises(ValueError, match="none of its parameters"):
        fastopt.Adam([np.ones(3)]).load_state_dict(opt.state_dict(), strict=False)


def test_non_strict_load_rejects_different_immutable_hyperparameters():
    saved = fastopt.Momentum([np.ones(2)], lr_in_momentum=True).state_dict()
    with pytest.raises(ValueError, match="lr_in_momentum"):
        run_steps(fastopt.Momentum([np.ones(2), np.ones(2)]), 1).load_state_dict(saved, strict=False)


def test_fields_match_by_name_and_sequences_by_position(tmp_path):
    named, swapped = namedtuple("Layer", "w b"), namedtuple("Layer", "b w")
    opt = fastopt.SGD(named(np.ones(2), np.zeros(2)))
    assert restore_from_file(opt, fastopt.SGD(swapped(*np.full((2, 2), 5.0))), tmp_path).params.w[0] == 1
    plain = restore_from_file(opt, fastopt.SGD(list(np.full((2, 2), 5.0))), tmp_path)
    assert restore_from_file(plain, fastopt.SGD(named(*np.full((2, 2), 5.0))), tmp_path).params.w[0] == 1


def test_byte_swapped_checkpoint_loads(tmp_path):
    opt = run_steps(fastopt.Adam(create_low_precision_params(0), state_dtype="int8"), 2)
    opt.save(tmp_path / "run.npz")
    with np.load(tmp_path / "run.npz") as archive:
        assert json.loads(archive["header"].tobytes())["format"] == 2
        np.savez(
            tmp_path / "other.npz",
            **{name: array.astype(array.dtype.newbyteorder()) for name, array in archive.items()},
        )
    other = fastopt.Adam(create_low_precision_params(1))
    other.load(tmp_path / "other.npz")
    assert compute_state_fingerprint(other) == compute_state_fingerprint(opt)


def run_with_interrupt(action, call_index, error):
    """Raise `error` at the start of Python call `call_index`, as a signal would. Return whether it did."""

    def handler(frame, event, argument):
        nonlocal call_index
        # Finalizers swallow errors, and a file's finalizer calls close.
        if (
            frame.f_code.co_name not in ("__del__", "close")
            and not frame.f_code.co_flags & inspect.CO_GENERATOR
            and (call_index := call_index - 1) == 0
        ):
            raise error

    previous_trace = sys.gettrace()
    sys.settrace(handler)
    try:
        action()
    except BaseException as caught:
        if error not in (caught, caught.__cause__) or type(caught) is not type(error):  # codecs copy it
            raise
        return True
    finally:
        sys.settrace(previous_trace)
    assert call_index > 0
    return False


@pytest.mark.usefixtures("no_collection")
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError, ValueError])
@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize("rule", [fastopt.NAdam, fastopt.ScheduleFreeSGD])
def test_interrupted_load_is_atomic_and_propagates_the_exception(
    rule, error, from_file, tmp_path, monkeypatch
):
    def create_optimizer(steps, **options):
        return run_steps(
            rule([np.ones(3), np.ones(2)], schedules.ReduceOnPlateau(steps / 10), **options), steps
        )

    monkeypatch.delattr(zipfile.ZipFile, "__del__")  # It warns about a partly constructed archive.
    monkeypatch.setattr(zipfile.ZipExtFile, "_close_fileobj", False, raising=False)  # So does a member.
    saved = create_optimizer(3, ema_decay=0.5)
    saved.save(tmp_path / "run.npz")
    load, source = ("load", tmp_path / "run.npz") if from_file else ("load_state_dict", saved.state_dict())
    getattr(uninterrupted := create_optimizer(1), load)(source)
    valid_fingerprints, call_index = (
        [compute_state_fingerprint(create_optimizer(1)), compute_state_fingerprint(uninterrupted)],
        1,
    )
    while run_with_interrupt(partial(getattr(opt := create_optimizer(1), load), source), call_index, error()):
        assert compute_state_fingerprint(opt) in valid_fingerprints
        call_index += 11
    gc.collect()
    assert call_index > 50


def test_load_allocates_at_most_one_extra_copy(tmp_path):
    opt = fastopt.Adam([np.ones((1000, 250))])
    opt.save(tmp_path / "run.npz")
    opt.load(tmp_path / "run.npz")
    tracemalloc.start()
    opt.load(tmp_path / "run.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * 3 * opt.params[0].nbytes


@pytest.mark.skipif(os.name == "nt", reason="Windows syncs no directories")
def test_directory_is_synced_after_the_rename(tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), (tmp_path / "run.npz").exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    fastopt.SGD(np.ones(1)).save(tmp_path / "run.npz")
    assert synced == [(False, False), (True, True)]
