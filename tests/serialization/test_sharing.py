"""Hogwild: processes that train one optimizer in shared memory."""

import copy
import gc
import mmap
import multiprocessing
import os
import pickle
import sys
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.shared_memory import SharedMemory
from types import SimpleNamespace

import numpy as np
import pytest

import fastopt
from fastopt import Group, RowGrad, to_shared
from reference import compute_state_fingerprint, create_random_arrays, run_steps
from rule_table import parametrize_every_rule

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*may lead to deadlocks")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
START_METHODS = [method for method in ("fork", "spawn") if method in multiprocessing.get_all_start_methods()]


def run_processes(start_method, target, *argument_lists):
    context = multiprocessing.get_context(start_method)
    processes = [context.Process(target=target, args=arguments) for arguments in argument_lists]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * len(processes)


def create_model(allocate):
    flat = allocate(np.linspace(1, 2, 80, dtype=np.float32))
    layers = [flat[:60].reshape(20, 3).T, flat[60:]]
    opt = fastopt.NAdam(layers, 0.1, ema_decay=0.9, state_dtype="int8")
    return SimpleNamespace(flat=flat, layers=layers, tied=layers[0].T, ema=opt.ema_params, opt=opt)


def train_model(model):
    for _ in range(3):
        model.opt.step([model.tied.T * model.flat[0], model.ema[1]])
        model.opt.step([None, model.flat[:20]])


@pytest.mark.parametrize("start_method", START_METHODS)
def test_alternating_processes_equal_one_process(start_method):
    private, shared = create_model(np.array), create_model(to_shared)
    train_model(shared)
    shared.ema = shared.opt.share_memory().ema_params
    run_processes(start_method, train_model, [shared])
    train_model(shared)
    for _ in range(3):
        train_model(private)
    assert shared.opt.step_count == 18
    np.testing.assert_allclose(shared.flat, private.flat, 1e-5)
    for actual, expected in zip(shared.opt.ema_params, private.opt.ema_params, strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5)
    assert shared.opt.state[0]["mu_product"] == private.opt.state[0]["mu_product"]


def step_row(opt, row, step_count=1):
    for _ in range(step_count):
        opt.step(RowGrad([row], [[-1.0, -1.0]]))


@pytest.mark.parametrize("start_method", START_METHODS)
def test_concurrent_processes_lose_no_step(start_method):
    table = to_shared(np.zeros((2, 2)))
    opt = fastopt.SGD(table, 1.0).share_memory()
    run_processes(start_method, step_row, (opt, 0, 3000), (opt, 1, 3000))
    assert (table == 3000).all()
    assert opt.step_count == opt.state["step"] == 6000


def test_to_shared_copies_values_and_keeps_structure_and_layout():
    pair = namedtuple("Pair", "w b")(np.arange(6.0).reshape(2, 3).T, np.array(2, np.float16))
    params = {"pair": pair, "group": Group([np.ones(3, complex), None, np.zeros(0)], lr=0.5)}
    shared = to_shared(params)
    np.testing.assert_equal([shared["pair"], shared["group"].params], [pair, params["group"].params])
    assert (shared["pair"].w.strides, shared["pair"].b.dtype) == (pair.w.strides, np.float16)
    assert not np.shares_memory(shared["pair"].w, pair.w)
    assert fastopt.SGD(shared).share_memory().groups[1].lr == 0.5
    np.testing.assert_equal(to_shared({"w": pair.w}.values()), [pair.w])


def test_operations_and_copies_of_shared_arrays_are_plain_arrays():
    shared = alias = to_shared(np.ones(3))
    alias += 1
    assert alias is shared
    for result in (shared * 1, copy.deepcopy(shared), pickle.loads(pickle.dumps(shared))):
        assert (type(result), result.tolist()) == (np.ndarray, [2, 2, 2])
    assert type(shared.sum()) is np.float64


def test_share_memory_rejects_private_params_and_moves_nothing():
    w = np.ones(3)
    view, opt = memoryview(w), fastopt.SGD({"shared": to_shared(w), "private": w}, 0.5)
    with pytest.raises(ValueError, match=r"params\['private'\] is not in shared memory.*to_shared"):
        opt.share_memory()
    opt.step({"shared": w, "private": w})
    assert view[0] == w[0] == 0.5


def test_share_memory_keeps_views_and_other_optimizers_attached():
    w = to_shared(np.zeros((2, 2), complex))
    row, other = w[1], fastopt.SGD(w, 1.0)
    fastopt.SGD(w.ravel(), 1.0).share_memory().step(np.ones(4))
    other.step(np.ones((2, 2)))
    assert row.tolist() == w[0].tolist() == [-2, -2]


@linux_only
def test_pool_trains_arrays_in_user_allocated_shared_memory(tmp_path):
    memory = SharedMemory(create=True, size=64)
    tables = [
        np.asarray(to_shared(np.zeros((2, 2)))),
        np.ndarray((2, 2), float, memory.buf, 16),
        np.frombuffer(multiprocessing.RawArray("d", 4)).reshape(2, 2),
        np.memmap(tmp_path / "table", float, "w+", 5000, (2, 2)),
    ]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for table in tables:
            opt = fastopt.Momentum(table, 1.0, momentum=0.5).share_memory()
            list(pool.map(step_row, [opt, opt], [1, 1]))
            assert table.tolist() == [[0, 0], [2.5, 2.5]]
    assert np.frombuffer(bytes(memory.buf)).tolist() == [0, 0, 0, 0, 2.5, 2.5, 0, 0]
    assert np.fromfile(tmp_path / "table")[-1] == 2.5
    del opt, table, tables
    gc.collect()
    memory.close()
    memory.unlink()


def step_with_flat_gradient(model):
    for _ in range(2):
        model.opt.step([model.flat[:1], model.layers[1]])


@linux_only
def test_spawned_process_trains_slices_of_a_memory_map(tmp_path):
    flat = np.memmap(tmp_path / "flat", float, "w+", shape=3)
    flat[:] = 1
    model = SimpleNamespace(flat=flat, layers=[flat[:1], flat[1:]])
    model.opt = fastopt.SGD(model.layers, 0.5).share_memory()
    run_processes("spawn", step_with_flat_gradient, [model])
    assert flat.tolist() == [0.25] * 3


@linux_only
def test_anonymous_mapping_reaches_only_forked_processes():
    table = np.ndarray((2, 2), float, mmap.mmap(-1, 32))
    opt = fastopt.SGD(table, 1.0).share_memory()
    run_processes("fork", step_row, (opt, 0))
    assert table[0, 0] == 1
    with pytest.raises(ValueError, match="only a forked process"):
        multiprocessing.reduction.ForkingPickler.dumps(opt)


def test_copy_on_write_mapping_is_rejected(tmp_path):
    np.save(tmp_path / "table.npy", np.zeros((2, 2)))
    with pytest.raises(ValueError, match="not in shared memory"):
        fastopt.SGD(np.load(tmp_path / "table.npy", "c")).share_memory()


@parametrize_every_rule
def test_sharing_changes_no_result(case, rng, tmp_path):
    params = [*create_random_arrays(rng, [(4, 5), (), (0,)]), np.ones((6, 9), np.float16).T[::2]]
    private = run_steps(case(copy.deepcopy(params), ema_decay=0.5), 2)
    shared = run_steps(case(to_shared(params), ema_decay=0.5), 2).share_memory().share_memory()
    shared.save(tmp_path / "run.npz")
    run_steps(shared, 1).load(tmp_path / "run.npz")
    assert compute_state_fingerprint(run_steps(shared, 2)) == compute_state_fingerprint(run_steps(private, 2))


@pytest.mark.peers
@linux_only
def test_tensor_memory_is_rejected_until_torch_has_shared_it():
    import torch

    tensor = torch.zeros(2, 2)
    with pytest.raises(ValueError, match="not in shared memory"):
        fastopt.SGD(tensor.numpy()).share_memory()
    run_processes("fork", step_row, (fastopt.SGD(tensor.share_memory_().numpy(), 1.0).share_memory(), 0))
    assert tensor[0, 0] == 1


def test_changes_that_would_reach_only_one_process_are_rejected():
    params = to_shared({"w": np.zeros(2)})
    opt = fastopt.Adam(params).share_memory()
    with pytest.raises(RuntimeError, match="before share_memory"):
        opt.ema_decay = 0.5
    with pytest.raises(RuntimeError, match="shared memory"):
        opt.rebind({"w": np.zeros(3)})
    shared, params["w"] = params["w"], np.ones(2)
    with pytest.raises(RuntimeError, match="other processes"):
        opt.step({"w": np.ones(2)})
    params["w"] = shared
    opt.step({"w": np.ones(2)})
    assert (opt.step_count, opt.ema_decay) == (1, None)


def check_step_needs_rebind(pickled):
    opt = pickle.loads(pickled)
    with pytest.raises(RuntimeError, match="private copy"):
        step_row(opt, 0)
    opt.rebind(opt.params)
    step_row(opt, 0)


def test_other_copies_are_private_and_raise_in_a_child_process():
    table = to_shared(np.zeros((2, 2)))
    opt = fastopt.Adam(table).share_memory()
    for copied in (copy.deepcopy(opt), pickle.loads(pickle.dumps(opt)), fastopt.clone(opt)):
        step_row(copied, 0)
    run_processes(START_METHODS[0], check_step_needs_rebind, [pickle.dumps(opt)])
    assert opt.step_count == 0
    assert not table.any()


def test_private_copy_raises_in_a_joblib_worker():
    from joblib.externals.loky import ProcessPoolExecutor

    opt = fastopt.SGD(to_shared(np.zeros(2))).share_memory()
    with ProcessPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="private copy"):
        pool.submit(opt.step, np.ones(2)).result()


def count_segment_handles():
    """Return how many descriptors and mappings of shared files this process has."""
    targets = [os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in os.listdir("/proc/self/fd")]
    with open("/proc/self/maps") as maps:
        return sum("/pym-" in line or "/mapped_table" in line for line in [*targets, *maps])


@linux_only
def test_segments_have_no_name_and_are_freed_with_the_arrays(no_collection):
    initial_count, model = count_segment_handles(), create_model(to_shared)
    model.opt.share_memory()
    assert not [name for name in os.listdir("/dev/shm") if name.startswith(f"pym-{os.getpid()}-")]
    assert count_segment_handles() > initial_count
    del model
    assert count_segment_handles() == initial_count


@linux_only
def test_pool_leaks_no_descriptor_or_segment(tmp_path):
    gc.collect()
    initial_count = count_segment_handles()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), gc.disable) as pool:
        for table in (
            to_shared(np.zeros((2, 2))),
            np.memmap(tmp_path / "mapped_table", float, "w+", 0, (2, 2)),
        ):
            opt = fastopt.Adam(table, ema_decay=0.5).share_memory()
            list(pool.map(step_row, [opt] * 5, [0] * 5))
            assert opt.step_count == 5
            assert pool.submit(count_segment_handles).result() == 0
    del opt, table
    gc.collect()
    assert count_segment_handles() == initial_count
