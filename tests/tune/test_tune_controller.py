"""The ask/tell interface of PBT."""

import pickle

import numpy as np
import pytest
from tuning_problems import SPACE, assert_same_run, assert_same_state, init, run_pbt, train

from fastopt import tune


def create_controller(**options):
    return tune.Controller(SPACE, **{"population": 5, "rounds": 6, "mode": "min", **options})


def run_trial(trial):
    trial = pickle.loads(pickle.dumps(trial))
    state = init(trial.config, trial.rng) if trial.round == 0 else trial.state
    return trial.number, *train(state, trial.config, trial.rng)


def run_to_completion(controller, rng):
    running = []
    while not controller.done:
        running += iter(controller.ask, None)
        controller.tell(*run_trial(running.pop(rng.integers(len(running)))))
    return controller.result()


def test_result_equals_pbt_for_any_tell_order(rng):
    assert_same_run(run_to_completion(create_controller(), rng), run_pbt())


def test_synchronous_round_waits_for_last_member():
    controller = create_controller()
    slow, *others = iter(controller.ask, None)
    for trial in others:
        controller.tell(*run_trial(trial))
    assert (controller.ask(), controller.done) == (None, False)
    with pytest.raises(RuntimeError, match="no result before a round"):
        controller.result()
    controller.tell(*run_trial(slow))
    assert controller.ask().round == 1


def test_asynchronous_members_do_not_wait_for_slow_member(rng):
    controller = create_controller(asynchronous=True)
    slow = controller.ask()
    for trial in iter(controller.ask, None):
        controller.tell(*run_trial(trial))
    assert (len(controller.result().history), controller.done) == (24, False)
    controller.tell(*run_trial(slow))
    result = run_to_completion(controller, rng)
    assert len(result.history) == 30
    assert_same_state(tune.replay(init, train, result), result.best_state)


def test_failed_member_restarts_from_leader():
    controller = create_controller(population=3)
    lost, diverged, good = iter(controller.ask, None)
    controller.fail(lost, "the node was taken away")
    controller.tell(diverged, "bad", np.nan)
    controller.tell(good, "good", 1)
    assert [(trial.state, trial.copied_from) for trial in iter(controller.ask, None)] == [
        ("good", 2),
        ("good", 2),
        ("good", None),
    ]
    assert "taken away" in controller.result().failures[0].error


def test_invalid_tell_changes_nothing():
    controller = create_controller(population=1)
    trial, state = controller.ask(), [1]
    with pytest.raises(TypeError, match="one number"):
        controller.tell(trial, 1, state)
    controller.tell(trial, state, 1)
    state.clear()
    for invalid in (trial, 99):
        with pytest.raises(ValueError, match="is not running"):
            controller.tell(invalid, [2], 2)
    assert controller.ask().state == [1]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_resumed_controller_reissues_unreported_trials(asynchronous, tmp_path, rng):
    reported = []
    for _ in range(15):
        with create_controller(directory=tmp_path, asynchronous=asynchronous) as controller:
            running = []
            for _ in range(2):
                running += iter(controller.ask, None)
                number, state, score = run_trial(running.pop(rng.integers(len(running))))
                controller.tell(number, state, score)
                reported.append(number)
    assert sorted(reported) == list(range(30))
    result = controller.result()
    assert_same_state(tune.replay(init, train, result), result.best_state)
    assert asynchronous or result.history == run_pbt().history


def test_closed_controller_writes_nothing(tmp_path):
    with create_controller(directory=tmp_path) as controller:
        trial = controller.ask()
    with pytest.raises(RuntimeError, match="closed"):
        controller.tell(*run_trial(trial))
    assert tune.read_history(tmp_path) == []
