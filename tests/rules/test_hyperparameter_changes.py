"""Changes every hyperparameter of every rule between steps, and compares with independent implementations."""

import numpy as np
import pytest

import fastopt
from fastopt._core.options import OPTION_DEFAULTS
from plain_numpy import PlainOptimizer
from reference import assert_close, create_random_arrays

SHAPES = [(6, 6), (5,)]
PHASE_STEPS = 7

IMMUTABLE_VALUES = {
    "lr_in_momentum": True,
    "initial_accumulator_value": 0.5,
    "d0": 0.1,
    "adamw": True,
    "output_axis": -1,
    "max_precond_dim": 3,
}
# A boolean hyperparameter is negated instead.
CHANGED_VALUES = {
    "lr": 0.03,
    "weight_decay": 0.2,
    "momentum": 0.6,
    "dampening": 0.3,
    "betas": (0.6, 0.8),
    "eps": 0.05,
    "eps_root": 0.05,
    "lr_decay": 0.2,
    "alpha": 0.6,
    "rho": 0.6,
    "final_lr": 0.001,
    "gamma": 2.0,
    "base_lr": 0.5,
    "momentum_decay": 0.5,
    "etas": (0.8, 1.5),
    "step_sizes": (0.02, 0.03),
    "lambd": 0.3,
    "t0": 3,
    "beta2_decay": -0.3,
    "d": 0.3,
    "beta1": 0.5,
    "trust_coefficient": 0.02,
    "warmup_steps": 12,
    "r": 1.5,
    "weight_lr_power": 0.5,
    "beta3": 0.7,
    "d_coef": 2.0,
    "growth_rate": 1.01,
    "ns_coefficients": (1.875, -1.25, 0.375),
    "ns_steps": 2,
    "adjust_lr_fn": "match_rms_adamw",
    "adamw_lr_scale": 0.3,
    "adamw_betas": (0.6, 0.8),
    "adamw_eps": 0.05,
    "shampoo_beta": 0.5,
    "precondition_frequency": 4,
}
INITIAL_SETTINGS = {
    fastopt.SGD: {"momentum": 0.8},
    fastopt.RMSprop: {"momentum": 0.8},
    fastopt.Prodigy: {"d0": 0.01},
    fastopt.ScheduleFreeSGD: {"lr": 0.1},
    fastopt.SOAP: {"precondition_frequency": 5},
}


def list_hyperparameters(rule):
    return [name for name in rule._validators if name not in OPTION_DEFAULTS or "weight_decay" in name]


def is_immutable(rule, name):
    return name in IMMUTABLE_VALUES or (rule, name) == (fastopt.Rprop, "lr")


def parametrize_hyperparameters(predicate):
    pairs = [(rule, name) for rule in fastopt.RULES.values() for name in list_hyperparameters(rule)]
    return pytest.mark.parametrize(("rule", "name"), [pair for pair in pairs if predicate(*pair)])


def is_changeable(rule, name):
    return not is_immutable(rule, name) and (rule, name) != (fastopt.Nesterov, "dampening")


def get_changed_value(opt, name):
    if isinstance(getattr(opt, name), bool):
        return not getattr(opt, name)
    return (0.3, 2.0) if (type(opt), name) == (fastopt.Adafactor, "eps") else CHANGED_VALUES[name]


def iterate_phases(opt, name, rng):
    """Yield the value and the gradients of each step, as `name` changes and then changes back."""
    initial_value = getattr(opt, name)
    for value in (initial_value, get_changed_value(opt, name), initial_value):
        setattr(opt, name, value)
        for _ in range(PHASE_STEPS):
            noises = create_random_arrays(rng, [param.shape for param in opt.params])
            yield value, [noise + param for noise, param in zip(noises, opt.params, strict=True)]


@parametrize_hyperparameters(is_changeable)
def test_change_matches_paper_form(rule, name, rng):
    params, settings = (
        create_random_arrays(rng, SHAPES),
        {"weight_decay": 0.05, **INITIAL_SETTINGS.get(rule, {})},
    )
    reference = PlainOptimizer(rule, [param.copy() for param in params], **settings)
    opt = rule(params, **settings)
    for value, grads in iterate_phases(opt, name, rng):
        setattr(reference.settings, name, value)
        opt.step(grads)
        reference.step(grads)
        assert_close(params, reference.params, 1e-9 if rule is fastopt.SOAP else None)
    opt.eval()
    reference.eval()
    assert_close(params, reference.params, 1e-9 if rule is fastopt.SOAP else None)


@parametrize_hyperparameters(is_immutable)
def test_change_of_immutable_hyperparameter_raises(rule, name):
    opt = rule(np.zeros((4, 4)))
    initial_value = getattr(opt, name)
    with pytest.raises(ValueError, match=name):
        setattr(opt, name, (CHANGED_VALUES | IMMUTABLE_VALUES)[name])
    assert getattr(opt, name) == initial_value


TORCH_RULES = "SGD Adagrad RMSprop Adadelta Adam AdamW Adamax NAdam RAdam Rprop ASGD Adafactor"
# torch allocates state for these on the first step only, so it cannot enable them later.
TORCH_STATE_SWITCHES = ("amsgrad", "centered")


@pytest.mark.peers
@pytest.mark.parametrize("rule_name", [*TORCH_RULES.split(), "Prodigy", "AdaBound"])
@pytest.mark.filterwarnings("ignore:This overload of add")
def test_changes_match_reference_package(rule_name, rng):
    import adabound
    import prodigyopt
    import torch

    rule = getattr(fastopt, rule_name)
    package = {"Prodigy": prodigyopt, "AdaBound": adabound}.get(rule_name, torch.optim)
    settings = INITIAL_SETTINGS.get(rule, {})
    for name in list_hyperparameters(rule):
        params = create_random_arrays(rng, SHAPES)
        tensors = [torch.tensor(param) for param in params]
        opt, reference = rule(params, **settings), getattr(package, rule_name)(tensors, **settings)
        group = reference.param_groups[0]
        if name not in group or name in (*TORCH_STATE_SWITCHES, "amsbound") or is_immutable(rule, name):
            continue
        for value, grads in iterate_phases(opt, name, rng):
            group[name] = value
            for tensor, grad in zip(tensors, grads, strict=True):
                tensor.grad = torch.tensor(grad)
            opt.step(grads)
            reference.step()
        # torch keeps the scalar state of NAdam and ASGD in float32.
        tolerance = 1e-7 if rule in (fastopt.NAdam, fastopt.ASGD) else 1e-11
        assert_close(params, [tensor.numpy() for tensor in tensors], tolerance)
