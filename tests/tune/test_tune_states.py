"""A state passes between trials as a full, independent, writable copy, in every execution mode."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tuning_problems import run_ranked_pbt

import fastopt
from fastopt import tune

SIZE = 20_000


def import_torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["in_place", "asynchronous", "directory", "executor"])
def execution_mode(request, tmp_path):
    with ThreadPoolExecutor(2) as threads:
        options_by_mode = {"asynchronous": True, "directory": tmp_path, "executor": threads}
        yield {"exploit": "tournament"} | {
            name: options_by_mode[name] for name in options_by_mode.keys() & {request.param}
        }


def assert_sums_follow_lineage(result):
    """Each trial adds its x to the state and scores the total, so a shared or stale array shows."""
    assert not result.failures
    assert any(record.copied_from is not None for record in result.history)
    for record in result.history:
        before = 0 if record.parent is None else result.history[record.parent].score
        assert record.score == before + record.config["x"]


def add_in_place(array, config, rng):
    array += config["x"]
    assert array.min() == array.max()
    return array, array.max()


@pytest.mark.parametrize(
    "create_state",
    [
        lambda: np.zeros(3),
        lambda: np.zeros(SIZE),
        lambda: np.zeros((SIZE, 2), order="F"),
        lambda: np.zeros(2 * SIZE)[::-2],
        pytest.param(lambda: import_torch().zeros(SIZE).double(), marks=pytest.mark.peers),
    ],
)
def test_child_state_is_independent_copy_of_parent(create_state, execution_mode):
    assert_sums_follow_lineage(
        run_ranked_pbt(add_in_place, lambda config, rng: create_state(), **execution_mode)
    )


@pytest.mark.parametrize(
    "create_reference",
    [
        lambda array: array,
        lambda array: array[1:],
        memoryview,
        pytest.param(lambda array: import_torch().from_numpy(array), marks=pytest.mark.peers),
    ],
)
def test_arrays_kept_by_user_are_not_reused(create_reference, execution_mode):
    kept = []

    def train_and_keep(array, config, rng):
        array, score = add_in_place(array, config, rng)
        kept.append((create_reference(array), score))
        return array, score

    result = run_ranked_pbt(train_and_keep, lambda config, rng: np.zeros(SIZE), **execution_mode)
    assert_sums_follow_lineage(result)
    assert all(held[0] == score for held, score in kept)


@pytest.mark.parametrize("dtype", [np.float64, np.uint8])
def test_views_of_one_vector_stay_views(dtype, execution_mode):
    def create_state(config, rng):
        flat = np.zeros(8 * SIZE, dtype)
        return flat, [flat[:], flat[3:9].reshape(2, 3).T, flat[::-7]]

    def step(state, config, rng):
        flat, views = state
        flat += 1
        assert all((view == flat[0]).all() for view in views)
        return state, flat[0]

    result = run_ranked_pbt(step, create_state, **execution_mode)
    assert not result.failures
    assert result.best_score == len(result.lineage)


def test_optimizer_updates_views_of_its_flat_vector(execution_mode):
    def create_state(config, rng):
        flat = np.zeros(SIZE)
        return fastopt.SGD(flat, maximize=True), np.split(flat, 4)

    def step(state, config, rng):
        opt, layers = state
        opt.lr = config["x"]
        opt.step(np.ones(SIZE))
        return state, layers[3][0]

    assert_sums_follow_lineage(run_ranked_pbt(step, create_state, **execution_mode))


@pytest.mark.peers
@pytest.mark.parametrize("size", [3, SIZE])
def test_optimizer_updates_memory_shared_with_torch_model(size, execution_mode):
    torch = import_torch()

    def create_state(config, rng):
        model = torch.nn.Linear(size, 2, dtype=torch.float64)
        torch.nn.init.zeros_(model.weight)
        return model, fastopt.SGD(model.weight.detach().numpy(), maximize=True)

    def step(state, config, rng):
        model, opt = state
        assert model.weight.requires_grad
        opt.lr = config["x"]
        opt.step(np.ones((2, size)))
        return state, model.weight[1, -1]

    assert_sums_follow_lineage(run_ranked_pbt(step, create_state, **execution_mode))


@pytest.mark.peers
def test_views_of_one_tensor_stay_views(execution_mode):
    torch = import_torch()

    def create_state(config, rng):
        flat = torch.zeros(SIZE, dtype=torch.float64, requires_grad=True)
        return flat, flat.detach()[4:10].reshape(2, 3).T

    def step(state, config, rng):
        flat, view = state
        assert (flat.requires_grad, view.requires_grad, view.stride()) == (True, False, (1, 3))
        flat.data += config["x"]
        return state, view[2, 1]

    assert_sums_follow_lineage(run_ranked_pbt(step, create_state, **execution_mode))


@pytest.mark.peers
def test_views_of_a_bfloat16_tensor_stay_views():
    torch = import_torch()

    def create_state(config, rng):
        flat = torch.zeros(8, dtype=torch.bfloat16)
        return flat, flat[2:4]

    def step(state, config, rng):
        state[0].add_(1)
        return state, state[1][0]

    assert run_ranked_pbt(step, create_state).best_score == 6


@pytest.mark.peers
def test_other_tensors_round_trip():
    torch = import_torch()

    def create_state(config, rng):
        return [torch.ones(2), torch.ones(2).bfloat16(), torch.ones(2).cfloat().conj(), torch.ones(0)]

    state = run_ranked_pbt(lambda state, config, rng: (state, 0), create_state).best_state
    torch.testing.assert_close(state, create_state({}, None))
    assert state[0].resize_(100).shape == (100,)


class TemporaryViews:
    """Pickles as arrays that exist only during the pickling."""

    def __init__(self, value):
        self.value = value

    def __getstate__(self):
        rows = np.arange(50.0) + self.value
        return [rows[start:] for start in range(40)]

    def __setstate__(self, windows):
        self.value = windows[0][0]
        assert [window[0] - self.value for window in windows] == list(range(40))


def test_temporary_views_from_getstate_stay_distinct():
    result = run_ranked_pbt(
        lambda state, config, rng: (state, 0),
        lambda config, rng: [TemporaryViews(value) for value in range(30)],
    )
    assert [windows.value for windows in result.best_state] == list(range(30))


@pytest.mark.peers
def test_torch_model_with_local_class_and_lambda(execution_mode):
    torch = import_torch()

    class Model(torch.nn.Linear):
        pass

    def create_state(config, rng):
        model = Model(1, 1, bias=False, dtype=torch.float64)
        torch.nn.init.zeros_(model.weight)
        return model, lambda output: output.sum()

    def step(state, config, rng):
        model, loss = state
        model.zero_grad()
        loss(model(torch.ones(1, dtype=torch.float64))).backward()
        model.weight.data += config["x"] * model.weight.grad
        return state, model.weight

    result = run_ranked_pbt(step, create_state, **execution_mode)
    assert_sums_follow_lineage(result)
    assert tune.replay(create_state, step, result)[0].weight == result.best_score


def test_memory_is_bounded_by_the_population(execution_mode):
    tracemalloc.start()
    try:
        run_ranked_pbt(add_in_place, lambda config, rng: np.zeros(125_000), rounds=30, **execution_mode)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * 5 * 1e6


@pytest.mark.peers
@pytest.mark.parametrize("parametrization", ["spectral_norm", "weight_norm"])
@pytest.mark.parametrize(("method", "size"), [(tune.pbt, {"population": 3}), (tune.halving, {"trials": 3})])
@pytest.mark.parametrize("is_stored", [False, True])
def test_parametrized_torch_model_trains_as_without_copies(
    parametrization, method, size, is_stored, tmp_path
):
    torch = import_torch()

    def create_state(config, rng):
        torch.manual_seed(0)
        model = getattr(torch.nn.utils.parametrizations, parametrization)(torch.nn.Linear(4, 3))
        return model, fastopt.torch.Adam(model.parameters())

    def step(state, config, rng):
        model, opt = state
        opt.param_groups[0]["lr"] = config["lr"]
        opt.zero_grad()
        (loss := (model(torch.eye(4)) - 1).square().mean()).backward()
        opt.step()
        return state, loss.item()

    space, directory = {"lr": tune.loguniform(0.01, 0.1)}, tmp_path if is_stored else None
    result = method(create_state, step, space, rounds=3, mode="min", directory=directory, **size)
    assert not result.failures
    expected = create_state({}, None)
    scores = [step(expected, config, None)[1] for config in result.schedule]
    assert [record.score for record in result.lineage] == scores
    torch.testing.assert_close(result.best_state[0].state_dict(), expected[0].state_dict(), rtol=0, atol=0)
