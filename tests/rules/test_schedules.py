"""Compares the learning rate schedules with torch's, and tests their serialization and validation."""

import math
import pickle

import numpy as np
import pytest

import fastopt
from fastopt import schedules

LR = 0.2


def make_cyclic_factory(**settings):
    return lambda lr_scheduler, opt: lr_scheduler.CyclicLR(opt, 0.01, LR, 7, cycle_momentum=False, **settings)


def make_one_cycle_factory(**settings):
    return lambda lr_scheduler, opt: lr_scheduler.OneCycleLR(opt, LR, 61, cycle_momentum=False, **settings)


SCHEDULE_CASES = [
    (schedules.Step(LR, 7, 0.5), lambda lr_scheduler, opt: lr_scheduler.StepLR(opt, 7, 0.5)),
    (
        schedules.MultiStep(LR, [30, 5, 30]),
        lambda lr_scheduler, opt: lr_scheduler.MultiStepLR(opt, [30, 5, 30]),
    ),
    (schedules.Exponential(LR, 0.97), lambda lr_scheduler, opt: lr_scheduler.ExponentialLR(opt, 0.97)),
    (schedules.Polynomial(LR, 40, 2.5), lambda lr_scheduler, opt: lr_scheduler.PolynomialLR(opt, 40, 2.5)),
    (
        schedules.Linear(LR / 4, 40, end_lr=LR),
        lambda lr_scheduler, opt: lr_scheduler.LinearLR(opt, 0.25, 1, 40),
    ),
    (
        schedules.InverseTime(LR, power=0.5),
        lambda lr_scheduler, opt: lr_scheduler.LambdaLR(opt, lambda step: 1 / math.sqrt(step + 1)),
    ),
    (schedules.Cosine(LR, 60, 0.01), lambda lr_scheduler, opt: lr_scheduler.CosineAnnealingLR(opt, 60, 0.01)),
    (
        schedules.WarmRestarts(LR, 9),
        lambda lr_scheduler, opt: lr_scheduler.CosineAnnealingWarmRestarts(opt, 9),
    ),
    (
        schedules.WarmRestarts(LR, 5, 2, 0.01),
        lambda lr_scheduler, opt: lr_scheduler.CosineAnnealingWarmRestarts(opt, 5, 2, 0.01),
    ),
    (schedules.Cyclic(0.01, LR, 7), make_cyclic_factory()),
    (
        schedules.Cyclic(0.01, LR, 7, 3, "triangular2"),
        make_cyclic_factory(step_size_down=3, mode="triangular2"),
    ),
    (
        schedules.Cyclic(0.01, LR, 7, policy="exp_range", gamma=0.9),
        make_cyclic_factory(mode="exp_range", gamma=0.9),
    ),
    (schedules.OneCycle(LR, 61), make_one_cycle_factory()),
    (
        schedules.OneCycle(LR, 61, 0.5, anneal="linear"),
        make_one_cycle_factory(pct_start=0.5, anneal_strategy="linear"),
    ),
    (
        schedules.Warmup(schedules.Cosine(LR, 50), 10, 0.1),
        lambda lr_scheduler, opt: lr_scheduler.SequentialLR(
            opt, [lr_scheduler.LinearLR(opt, 0.1, 1, 10), lr_scheduler.CosineAnnealingLR(opt, 50)], [10]
        ),
    ),
    (
        schedules.Join([LR / 2, schedules.Exponential(LR, 0.9)], [20]),
        lambda lr_scheduler, opt: lr_scheduler.SequentialLR(
            opt, [lr_scheduler.ConstantLR(opt, 0.5, 20), lr_scheduler.ExponentialLR(opt, 0.9)], [20]
        ),
    ),
]
parametrize_schedules = pytest.mark.parametrize(
    ("schedule", "build"), SCHEDULE_CASES, ids=[type(schedule).__name__ for schedule, _ in SCHEDULE_CASES]
)


@pytest.fixture
def lr_scheduler():
    return pytest.importorskip("torch.optim.lr_scheduler")


def create_torch_optimizer():
    import torch

    return torch.optim.SGD([torch.zeros(1)], LR)


@pytest.mark.peers
@parametrize_schedules
def test_learning_rates_match_torch(schedule, build, lr_scheduler):
    torch_opt, param = create_torch_optimizer(), np.zeros(1)
    scheduler, opt = build(lr_scheduler, torch_opt), fastopt.SGD(param, schedule)
    for _ in range(60):
        param[0] = 0
        opt.step([-1])
        assert param[0] == pytest.approx(torch_opt.param_groups[0]["lr"], rel=1e-12, abs=1e-17)
        torch_opt.step()
        scheduler.step()


@parametrize_schedules
def test_schedule_round_trips_through_pickle_and_checkpoint(schedule, build, tmp_path):
    fastopt.SGD(np.zeros(1), schedule).save(tmp_path / "run.npz")
    opt = fastopt.SGD(np.zeros(1))
    opt.load(tmp_path / "run.npz")
    assert opt.lr == schedule == pickle.loads(pickle.dumps(schedule))
    assert 0 <= opt.lr(10**9) <= LR


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("threshold_mode", ["rel", "abs"])
@pytest.mark.peers
def test_reduce_on_plateau_matches_torch(mode, threshold_mode, lr_scheduler, rng):
    settings = {"mode": mode, "factor": 0.7, "patience": 2, "threshold": 0.02, "cooldown": 1, "min_lr": 0.01}
    torch_opt = create_torch_optimizer()
    scheduler = lr_scheduler.ReduceLROnPlateau(torch_opt, **settings, threshold_mode=threshold_mode)
    plateau = schedules.ReduceOnPlateau(LR, **settings, threshold_mode=threshold_mode)
    for metric in 5 + 0.1 * rng.standard_normal(100).cumsum():
        scheduler.step(metric)
        plateau.update(metric)
        assert plateau(0) == pytest.approx(torch_opt.param_groups[0]["lr"], rel=1e-12)
    assert plateau(0) < LR


def test_skipped_step_does_not_advance_schedule():
    opt = fastopt.SGD(np.zeros(1), schedules.Exponential(1.0, 0.5), nonfinite="skip")
    for grad in (1, np.nan, 1):
        opt.step([grad])
    assert (opt.params[0], opt.current_lr) == (-1.5, 0.25)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: schedules.Step(LR, 0), "step_size"),
        (lambda: schedules.Cosine(-1, 10), "lr"),
        (lambda: schedules.Cosine(LR, 2.5), "total_steps"),
        (lambda: schedules.Cosine(LR, np.inf), "total_steps"),
        (lambda: schedules.MultiStep(LR, 5), "milestones"),
        (lambda: schedules.Join([1, 2], []), "boundaries"),
        (lambda: schedules.Join([1, 2, 3], [5, 2]), "ascending"),
        (lambda: schedules.ReduceOnPlateau(LR, "lowest"), "mode"),
        (lambda: schedules.Warmup("cosine", 5), "schedule"),
    ],
)
def test_invalid_arguments_raise(build, name):
    with pytest.raises((ValueError, TypeError), match=name):
        build()


def test_step_counts_accept_integral_floats():
    assert schedules.Warmup(schedules.Cosine(LR, 1e4), 0.07 * 100) == schedules.Warmup(
        schedules.Cosine(LR, 10_000), 7
    )
    assert schedules.MultiStep(LR, np.array([0.5, 0.75]) * 200).milestones == (100, 150)
