"""State dicts and checkpoints."""

import errno
import json
import os
import pickle
import zipfile

import numpy as np
import pytest

import fastopt
from fastopt import Group, schedules
from reference import compute_state_fingerprint, create_random_arrays, run_steps
from rule_table import ALL_OPTIONS, parametrize_every_case, parametrize_every_rule


def create_mixed_params(seed=0):
    rng = np.random.default_rng(seed)
    return [
        *create_random_arrays(rng, [(4, 5), (), (0,)]),
        rng.standard_normal((3, 6)).astype(np.float32).T[::2],
    ]


def restore_from_file(opt, target, directory):
    opt.save(directory / "run.npz")
    target.load(directory / "run.npz")
    return target


def restore_from_state_dict(opt, target, directory):
    target.load_state_dict(opt.state_dict())
    for actual, expected in zip(target.params, opt.params, strict=True):
        actual[...] = expected
    return target


RESTORE_FUNCTIONS = [
    restore_from_file,
    restore_from_state_dict,
    lambda opt, *_: pickle.loads(pickle.dumps(opt)),
]


@parametrize_every_case
@pytest.mark.parametrize("restore", RESTORE_FUNCTIONS, ids=["file", "state dict", "pickle"])
@pytest.mark.parametrize("low_precision", [False, True])
@pytest.mark.slow
def test_resumed_run_is_bit_identical(case, restore, low_precision, tmp_path):
    options = {**ALL_OPTIONS, "state_dtype": "bfloat16", "seed": 7} if low_precision else {}
    lr = schedules.Warmup(schedules.Cosine(0.02, 20), 3)
    opt = run_steps(case(create_mixed_params(), lr=lr, **options), 5)
    other = run_steps(case.rule(create_mixed_params(1), lr=0.3, weight_decay=0.4, ema_decay=0.1), 2)
    resumed = restore(opt, other, tmp_path)
    assert compute_state_fingerprint(run_steps(resumed, 5, seed=1)) == compute_state_fingerprint(
        run_steps(opt, 5, seed=1)
    )


@parametrize_every_rule
def test_state_dict_shares_no_memory(case):
    first, second = (run_steps(case(create_mixed_params(), ema_decay=0.5), 2) for _ in range(2))
    saved = first.state_dict()
    initial_bytes = pickle.dumps(saved)
    second.load_state_dict(saved)
    loaded = compute_state_fingerprint(second)
    run_steps(first, 1)
    assert compute_state_fingerprint(second) == loaded
    run_steps(second, 1)
    assert pickle.dumps(saved) == initial_bytes


def test_checkpoint_matches_arbitrary_keys_in_any_order(tmp_path):
    keys = ["../up", "a/b", "ü\n'", "header", "array", 0, "0", ("t", 1)]
    saved = fastopt.Adam({key: Group(np.full(2, float(index)), lr=index) for index, key in enumerate(keys)})
    loaded = fastopt.Adam({key: Group(np.zeros(2)) for key in keys[::-1]})
    restore_from_file(saved, loaded, tmp_path)
    assert (
        [loaded.params[key][0] for key in keys]
        == [group.lr for group in loaded.groups[::-1]]
        == list(range(8))
    )


def test_checkpoint_is_a_plain_npz_at_the_exact_path(tmp_path):
    opt = run_steps(fastopt.Adam(create_mixed_params()), 1)
    opt.save(str(tmp_path / "run"))
    assert os.listdir(tmp_path) == ["run"]
    with np.load(tmp_path / "run", allow_pickle=False) as archive:
        header = json.loads(archive["header"].tobytes())
        assert (archive[header["state"]["params[0]"]["value"]["array"]] == opt.params[0]).all()
    assert (header["format"], header["rule"]) == (2, "Adam")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_failed_save_keeps_the_old_file(error, tmp_path, monkeypatch):
    def raise_error(descriptor):
        raise error

    opt = fastopt.Adam(create_mixed_params())
    opt.save(tmp_path / "run.npz")
    old = (tmp_path / "run.npz").read_bytes()
    monkeypatch.setattr(os, "fsync", raise_error)
    with pytest.raises(type(error)):
        run_steps(opt, 1).save(tmp_path / "run.npz")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


@pytest.mark.parametrize("restore", RESTORE_FUNCTIONS[:2], ids=["file", "state dict"])
@pytest.mark.parametrize(
    ("create_optimizer", "message"),
    [
        (lambda: fastopt.AdamW([np.ones(2), np.ones(3)]), "saved by AdamW"),
        (lambda: fastopt.Adam([np.ones(2), np.ones((3, 1))]), r"params\[1\] is float64 of shape \(3, 1\)"),
        (lambda: fastopt.Adam([np.ones(2), np.ones(3, "f")]), r"params\[1\] is float32"),
        (lambda: fastopt.Adam([np.ones(2)]), r"no params\[1\]"),
        (lambda: fastopt.Adam([np.ones(2), np.ones(3), np.ones(1)]), r"has params\[2\]"),
        (lambda: fastopt.Adam([np.ones(2), Group(np.ones(3))]), "grouped differently"),
    ],
)
def test_mismatched_state_is_rejected(restore, create_optimizer, message, tmp_path):
    opt = run_steps(fastopt.Adam([np.zeros(2), np.zeros(3)]), 1)
    before = compute_state_fingerprint(opt)
    with pytest.raises(ValueError, match=message):
        restore(create_optimizer(), opt, tmp_path)
    assert compute_state_fingerprint(opt) == before


def test_newer_format_is_rejected(tmp_path, monkeypatch):
    opt = fastopt.Adam(np.ones(1))
    with monkeypatch.context() as patch:
        patch.setattr("fastopt._serialization.snapshot.FORMAT", 99)
        patch.setattr("fastopt._serialization.pickling.PICKLE_FORMAT", 99)
        opt.save(tmp_path / "run.npz")
        state, pickled = opt.state_dict(), pickle.dumps(opt)
    for load in (
        lambda: opt.load(tmp_path / "run.npz"),
        lambda: opt.load_state_dict(state),
        lambda: pickle.loads(pickled),
    ):
        with pytest.raises(ValueError, match=r"format 99.*upgrade"):
            load()


def test_non_checkpoint_files_are_rejected(tmp_path):
    opt = fastopt.Adam(np.ones(1))
    np.savez(tmp_path / "arrays.npz", w=np.ones(1))
    np.savez(tmp_path / "objects.npz", header=np.array([print], object))
    (tmp_path / "empty.npz").touch()
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="not a fastopt checkpoint"):
            opt.load(path)
    with pytest.raises(FileNotFoundError):
        opt.load(tmp_path / "missing.npz")
    with pytest.raises(FileNotFoundError, match=r"directory .* does not exist"):
        opt.save(tmp_path / "missing" / "run.npz")


def test_recompressed_checkpoint_loads(tmp_path):
    opt = run_steps(fastopt.Adam([np.zeros(50_000), np.zeros(3)]), 0)
    opt.save(tmp_path / "run.npz")
    with np.load(tmp_path / "run.npz") as archive:
        np.savez_compressed(tmp_path / "small.npz", **archive)
    assert zipfile.ZipFile(tmp_path / "small.npz").infolist()[0].compress_type
    other = run_steps(fastopt.Adam([np.ones(50_000), np.ones(3)]), 1)
    other.load(tmp_path / "small.npz")
    assert compute_state_fingerprint(other) == compute_state_fingerprint(opt)


def test_schedule_function_is_never_dropped_silently(tmp_path):
    def halving_schedule(step):
        return 0.5**step

    opt = run_steps(fastopt.SGD([np.zeros(2)], schedules.Warmup(halving_schedule, 1)), 3)
    with pytest.raises(ValueError, match=r"function '.*halving_schedule'.*give the optimizer that schedule"):
        restore_from_file(opt, fastopt.SGD([np.zeros(2)]), tmp_path)
    target = fastopt.SGD([np.zeros(2)], schedules.Warmup(halving_schedule, 5))
    assert restore_from_file(opt, target, tmp_path).current_lr == 0.25
    assert restore_from_state_dict(opt, fastopt.SGD([np.zeros(2)]), tmp_path).current_lr == 0.25


def test_plateau_schedule_is_restored_in_place(tmp_path):
    saved, live = schedules.ReduceOnPlateau(1.0, patience=1), schedules.ReduceOnPlateau(5.0)
    saved.update(1.0)
    saved.update(2.0)
    opt = restore_from_file(fastopt.SGD(np.ones(1), saved), fastopt.SGD(np.ones(1), live), tmp_path)
    live.update(2.0)
    assert opt.current_lr == 0.1


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_save_replaces_only_regular_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "directory").mkdir()
    for name in ("pipe", "directory"):
        with pytest.raises(FileExistsError, match="not a regular file"):
            fastopt.SGD(np.ones(1)).save(tmp_path / name)
    assert (tmp_path / "pipe").is_fifo()
