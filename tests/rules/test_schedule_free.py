"""Tests of the train and eval modes of the schedule-free optimizers."""

import copy

import ml_dtypes
import numpy as np
import pytest

import fastopt
from fastopt.sklearn import MLPRegressor
from reference import assert_close, compute_state_fingerprint, create_random_arrays, run_steps

X = np.random.default_rng(0).normal(size=(64, 3))
Y = X @ [1.0, -2.0, 0.5]


def create_trained_optimizer(rng, dtype="float32", **options):
    params = [p.astype(dtype) for p in create_random_arrays(rng, [(9, 4), ()])]
    return run_steps(fastopt.ScheduleFreeAdamW(params, 0.1, **options), 5)


def loss_and_grad(w, batch):
    loss, output_grad = fastopt.losses.mean_squared_error(batch[0] @ w, batch[1])
    return loss, batch[0].T @ output_grad


def test_eval_weights_equal_mean_of_iterates(rng):
    w, grads = np.zeros(4), rng.standard_normal((30, 4))
    opt = fastopt.ScheduleFreeSGD(w, 0.1)
    w[:] = 5  # weights that are loaded after construction
    for grad in grads:
        opt.step(grad)
    opt.eval()
    assert_close([w], [5 - 0.1 * grads.cumsum(0).mean(0)])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("rounding", ["compensated", "stochastic"])
def test_mode_round_trip_does_not_affect_training(dtype, rounding, rng):
    opt = create_trained_optimizer(rng, dtype, param_rounding=rounding)
    clone, before = copy.deepcopy(opt), opt.params[0].copy()
    opt.eval()
    opt.eval()
    assert not opt.training
    assert (opt.params[0] != before).any()
    opt.train()
    assert opt.training
    assert compute_state_fingerprint(run_steps(opt, 2)) == compute_state_fingerprint(run_steps(clone, 2))


def test_step_in_eval_mode_raises(rng):
    opt = create_trained_optimizer(rng)
    opt.eval()
    before = compute_state_fingerprint(opt)
    with pytest.raises(RuntimeError, match=r"opt\.train\(\)"):
        run_steps(opt, 1)
    assert compute_state_fingerprint(opt) == before


def test_weights_assigned_in_eval_mode_are_kept(rng):
    opt = create_trained_optimizer(rng)
    opt.eval()
    opt.params[0][0] = 7
    expected = opt.params[0].copy()
    opt.train()
    opt.eval()
    assert_close(opt.params[:1], [expected])


def test_momentum_change_preserves_base_sequence():
    opt = fastopt.ScheduleFreeSGD(np.zeros(1), lr=0.1, momentum=0.9)
    for step in range(2000):
        opt.momentum = 0.9 if step < 20 else 0.98
        opt.step([-1.0 if step < 20 else 0.0])
    opt.eval()
    # The base sequence is 0.1, 0.2, ..., 2.0, and then constant.
    assert opt.params[0] == pytest.approx((21 + 1980 * 2) / 2000, rel=1e-12)


@pytest.mark.parametrize("rule", [fastopt.ScheduleFreeSGD, fastopt.ScheduleFreeAdamW])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", ml_dtypes.bfloat16, "complex64"])
@pytest.mark.parametrize("later_steps", [0, 3])
def test_evaluation_weights_restored_in_train_mode_are_kept(rule, dtype, later_steps, rng, tmp_path):
    params = [param.astype(dtype) for param in create_random_arrays(rng, [(9, 4), (), (0,)])]
    opt = run_steps(rule(params, 0.1), 5)
    opt.eval()
    best_params = copy.deepcopy(params)
    opt.train()
    opt = copy.deepcopy(run_steps(opt, later_steps))
    opt.save(tmp_path / "run.npz")
    for param, best_param in zip(opt.params, best_params, strict=True):
        param[...] = best_param
    for switch_mode in (opt.eval, opt.train, opt.eval):
        switch_mode()
        assert [param.tobytes() for param in opt.params] == [param.tobytes() for param in best_params]


def test_state_dict_without_last_momentum_resumes_with_changed_momentum(rng):
    opt = create_trained_optimizer(rng)
    resumed, state_dict = copy.deepcopy(opt), opt.state_dict()
    for entry in state_dict["state"].values():
        del entry["last_momentum"]
    resumed.reset()
    resumed.load_state_dict(state_dict)
    opt.betas = resumed.betas = (0.5, 0.999)
    assert compute_state_fingerprint(run_steps(resumed, 2)) == compute_state_fingerprint(run_steps(opt, 2))


def test_restoring_one_parameter_keeps_average_of_others(rng):
    opt = create_trained_optimizer(rng)
    opt.eval()
    best_matrix = opt.params[0].copy()
    opt.train()
    expected = copy.deepcopy(run_steps(opt, 3))
    opt.params[0][...] = best_matrix
    opt.eval()
    expected.eval()
    assert (opt.params[0] == best_matrix).all()
    assert opt.params[1] == expected.params[1]


def test_other_edits_in_train_mode_shift_average(rng):
    opt = create_trained_optimizer(rng, "float64")
    expected = copy.deepcopy(opt)
    opt.params[0] += 1
    opt.eval()
    expected.eval()
    assert_close(opt.params[:1], [expected.params[0] + 1])


def test_checkpoint_stores_evaluation_weights(rng, tmp_path):
    opt, loaded = create_trained_optimizer(rng), create_trained_optimizer(rng)
    opt.save(tmp_path / "run.npz")
    assert opt.training
    loaded.load(tmp_path / "run.npz")
    opt.eval()
    with np.load(tmp_path / "run.npz") as file:
        assert any(np.array_equal(array, opt.params[0]) for array in file.values())
    loaded.eval()
    assert compute_state_fingerprint(loaded)[0] == compute_state_fingerprint(opt)[0]


def test_fit_validates_evaluation_weights():
    actual, expected, callback_weights = np.zeros(3), np.zeros(3), []
    opt, manual = (fastopt.ScheduleFreeSGD(w, 0.1) for w in (actual, expected))
    keywords = {"batch_size": 32, "shuffle": False, "validation": (X, Y)}
    for _ in range(2):
        history = fastopt.fit(
            loss_and_grad,
            opt,
            (X, Y),
            epochs=2,
            callbacks=[lambda _: callback_weights.append(actual.copy())],
            **keywords,
        )
    for weights in callback_weights:
        manual.train()
        for rows in slice(32), slice(32, None):
            manual.step(loss_and_grad(expected, (X[rows], Y[rows]))[1])
        manual.eval()
        assert (weights == expected).all()
    assert (actual == expected).all()
    assert history["val_loss"][-1] == pytest.approx(loss_and_grad(expected, (X, Y))[0], rel=1e-14)


@pytest.mark.parametrize("batch_size", [16, None])
def test_fit_ends_in_eval_mode_after_early_stopping_or_error(batch_size):
    opt = fastopt.ScheduleFreeAdamW(np.zeros(3), 0.5)
    fastopt.fit(loss_and_grad, opt, (X, Y), epochs=30, batch_size=batch_size, patience=2)
    assert not opt.training
    with pytest.raises(ZeroDivisionError):
        fastopt.fit(lambda w, batch: 1 / 0, opt, (X, Y), epochs=1)
    assert not opt.training


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("early_stopping", [False, True])
def test_estimator_scores_and_keeps_evaluation_weights(early_stopping):
    modes = []

    class ModeRecordingRegressor(MLPRegressor):
        def _score(self, *arguments, **keywords):
            modes.append(self.optimizer_.training)
            return super()._score(*arguments, **keywords)

    model = ModeRecordingRegressor(
        hidden_layer_sizes=8, solver="schedulefreeadamw", max_iter=4, early_stopping=early_stopping
    )
    model.fit(X, Y)
    assert modes == [False] * 4 * early_stopping
    assert not model.optimizer_.training
    assert model.optimizer_.params[0][0] is model.coefs_[0]
