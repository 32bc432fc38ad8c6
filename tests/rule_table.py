"""The rules and hyperparameter combinations over which the tests are parametrized."""

from typing import NamedTuple

import pytest

import fastopt


class Case(NamedTuple):
    rule: type
    settings: dict
    library: str | None = None  # The package that implements the same rule, if any.

    def __call__(self, params, **overrides):
        return self.rule(params, **{**self.settings, **overrides})

    def __str__(self):
        return "-".join([self.rule.__name__, *self.settings])


CASES = [
    Case(fastopt.SGD, {}, "torch"),
    Case(fastopt.SGD, {"lr": 0.01, "momentum": 0.8, "dampening": 0.3}, "torch"),
    Case(fastopt.Momentum, {}, "torch"),
    Case(fastopt.Momentum, {"lr_in_momentum": True}),
    Case(fastopt.Nesterov, {}, "torch"),
    Case(fastopt.Nesterov, {"lr_in_momentum": True}),
    Case(fastopt.Adagrad, {}, "torch"),
    Case(fastopt.Adagrad, {"lr_decay": 0.05, "initial_accumulator_value": 0.25, "eps": 0.01}, "torch"),
    Case(fastopt.Adagrad, {"eps_in_sqrt": True, "eps": 0.01, "initial_accumulator_value": 0.1}, "optax"),
    Case(fastopt.RMSprop, {}, "torch"),
    Case(fastopt.RMSprop, {"lr": 1e-3, "momentum": 0.7, "eps": 0.01}, "torch"),
    Case(fastopt.RMSprop, {"centered": True, "alpha": 0.9}, "torch"),
    Case(fastopt.RMSprop, {"lr": 1e-3, "centered": True, "momentum": 0.5, "eps": 0.01}, "torch"),
    Case(fastopt.RMSprop, {"eps_in_sqrt": True, "eps": 0.01, "alpha": 0.9}, "optax"),
    Case(fastopt.Adadelta, {}, "torch"),
    Case(fastopt.Adadelta, {"lr": 0.5, "rho": 0.7, "eps": 1e-4}, "torch"),
    Case(fastopt.Adam, {}, "torch"),
    Case(fastopt.Adam, {"lr": 0.01, "betas": (0.7, 0.9), "eps": 0.01}, "torch"),
    Case(fastopt.Adam, {"eps_hat": True, "eps": 0.01}),
    Case(fastopt.Adam, {"bias_correction": False}),
    Case(fastopt.AdamW, {}, "torch"),
    Case(fastopt.AdamW, {"amsgrad": True, "betas": (0.9, 0.9)}, "torch"),
    Case(fastopt.AMSGrad, {"betas": (0.9, 0.9)}, "torch"),
    Case(fastopt.AMSGrad, {"bias_correction": False, "betas": (0.9, 0.9)}),
    Case(fastopt.AdaBound, {}, "adabound"),
    Case(fastopt.AdaBound, {"lr": 0.01, "final_lr": 0.01, "gamma": 0.1, "eps": 0.01}, "adabound"),
    Case(fastopt.AMSBound, {"betas": (0.9, 0.9), "final_lr": 0.002}, "adabound"),
    Case(fastopt.Adamax, {}, "torch"),
    Case(fastopt.Adamax, {"betas": (0.7, 0.9), "eps": 0.01}, "torch"),
    Case(fastopt.NAdam, {}, "torch"),
    Case(fastopt.NAdam, {"momentum_decay": 0.1, "eps": 0.01}, "torch"),
    Case(fastopt.RAdam, {}, "torch"),
    Case(fastopt.RAdam, {"lr": 0.01, "betas": (0.7, 0.9), "eps": 0.01}, "torch"),
    Case(fastopt.Lion, {}, "optax"),
    Case(fastopt.Lion, {"lr": 0.01, "betas": (0.7, 0.9)}, "optax"),
    Case(fastopt.AdaBelief, {}, "optax"),
    Case(fastopt.AdaBelief, {"eps": 0.01, "eps_root": 1e-3}, "optax"),
]

# These depend on whole arrays or do not support every option. test_special_rules.py tests them.
SPECIAL_CASES = [
    Case(fastopt.Rprop, {}, "torch"),
    Case(fastopt.Rprop, {"lr": 0.1, "etas": (0.7, 1.5), "step_sizes": (0.01, 0.2)}, "torch"),
    Case(fastopt.ASGD, {}, "torch"),
    Case(fastopt.ASGD, {"lr": 0.05, "lambd": 0.1, "alpha": 0.5, "t0": 5}, "torch"),
    Case(fastopt.Adafactor, {"lr": 0.3, "beta2_decay": -0.5, "eps": (0.7, 2.0), "d": 1.2}, "torch"),
    Case(fastopt.Adafactor, {"paper_form": True}, "transformers"),
    Case(fastopt.Adafactor, {"paper_form": True, "warmup_init": True, "eps": (0.1, 2.0)}, "transformers"),
    Case(
        fastopt.Adafactor,
        {"paper_form": True, "beta1": 0.8, "relative_step": False, "scale_parameter": False, "d": 0.5},
        "transformers",
    ),
    Case(fastopt.Adafactor, {}, "torch"),
    Case(fastopt.LAMB, {"trust_ratio": False}),
    Case(fastopt.LAMB, {"lr": 0.01, "betas": (0.7, 0.9), "eps": 0.01, "eps_root": 0.1}, "optax"),
    Case(fastopt.LAMB, {}, "optax"),
    Case(fastopt.LARS, {"lr": 0.01, "trust_ratio": False, "momentum": 0}, "optax"),
    Case(fastopt.LARS, {"nesterov": True, "eps": 0.5, "trust_coefficient": 0.01}, "optax"),
    Case(fastopt.LARS, {}, "optax"),
    Case(fastopt.ScheduleFreeSGD, {"lr": 0.1}, "schedulefree"),
    Case(fastopt.ScheduleFreeSGD, {"lr": 0.1, "momentum": 0.5, "warmup_steps": 7, "r": 1}, "schedulefree"),
    Case(fastopt.ScheduleFreeAdamW, {}, "schedulefree"),
    Case(
        fastopt.ScheduleFreeAdamW,
        {"betas": (0.7, 0.9), "eps": 0.01, "warmup_steps": 7, "weight_lr_power": 1},
        "schedulefree",
    ),
    Case(fastopt.Prodigy, {"d0": 1e-3, "decouple": False, "beta3": 0.9, "growth_rate": 1.1}, "prodigyopt"),
    Case(fastopt.Prodigy, {"d0": 1e-3, "use_bias_correction": True, "safeguard_warmup": True}, "prodigyopt"),
    Case(fastopt.Prodigy, {"d0": 1e-3, "d_coef": 0.5}, "prodigyopt"),
    Case(fastopt.Muon, {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"}),
    Case(fastopt.Muon, {"ns_steps": 12, "ns_coefficients": (1.875, -1.25, 0.375), "output_axis": -1}),
    Case(fastopt.Muon, {"lr": 0.02, "adamw_lr_scale": 0.1}),
    Case(fastopt.SOAP, {"max_precond_dim": 7, "correct_bias": False, "shampoo_beta": 0.8, "eps": 0.01}),
    Case(fastopt.SOAP, {"max_precond_dim": 7, "precondition_frequency": 2}),
]
ALL_CASES = CASES + SPECIAL_CASES


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", list(cases), ids=str)


parametrize_every_case = parametrize_cases(CASES)
parametrize_every_rule = parametrize_cases({case.rule: case for case in CASES}.values())
parametrize_float_dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])

ALL_OPTIONS = {
    "clip_norm": 3.0,
    "clip_value": 0.4,
    "maximize": True,
    "weight_decay": 0.05,
    "bounds": (-1.0, 1.5),
    "ema_decay": 0.9,
}
