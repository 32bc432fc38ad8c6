"""The contenders of target.py: each rule's search space, and one training run."""

import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

import fastopt
import fastopt.torch
from fastopt import schedules, tune
from target_tasks import Perceptron

ADAM = {
    "lr": tune.loguniform(1e-3, 4e-2),
    "gap1": tune.loguniform(0.02, 0.3),
    "gap2": tune.loguniform(2e-3, 0.1),
}
MUON = {"lr": ADAM["lr"], "gap1": ADAM["gap1"], "adamw_lr_scale": tune.loguniform(0.3, 5)}
SPACES = {  # a gap is 1 - beta
    "torch AdamW": ADAM,
    "torch Muon": MUON,
    "AdamW": ADAM,
    "ScheduleFreeAdamW": ADAM | {"lr": tune.loguniform(1e-3, 6e-2), "gap1": tune.loguniform(0.01, 0.15)},
    "Muon": MUON,
    "SOAP": ADAM | {"precondition_frequency": [10, 40], "max_precond_dim": [128, 512]},
}
PEERS = ["torch AdamW", "torch Muon"]


class Run(NamedTuple):
    seconds: float
    score: Callable[[], float]


def get_rule_arguments(name, config, steps):
    """The rule's. The rate rises for a tenth of the run, then falls to 0 unless it is schedule-free."""
    warmup, beta1 = max(steps // 10, 1), 1 - config["gap1"]
    common = {key: config[key] for key in config.keys() - {"batch", "gap1", "gap2"}}
    if name == "ScheduleFreeAdamW":
        common["warmup_steps"] = warmup
    else:
        common["lr"] = schedules.Warmup(schedules.Linear(config["lr"], steps - warmup), warmup, 1 / warmup)
    if name.endswith("Muon"):
        return common | {"momentum": beta1, "adjust_lr_fn": "match_rms_adamw"}
    return common | {"betas": (beta1, 1 - config["gap2"])}


def get_group_settings(task, name, shape):
    settings = {} if len(shape) == 2 else {"weight_decay": 0.0}
    return settings | ({"adamw": not task.is_hidden(shape)} if name.endswith("Muon") else {})


def create_torch_groups(task, name, module):
    groups = {}
    for param in module.parameters():
        settings = get_group_settings(task, name, param.shape)
        groups.setdefault(str(settings), {"params": [], **settings})["params"].append(param)
    return list(groups.values())


class Peer:
    """torch's fused AdamW, with torch's Muon for the groups that are not marked `adamw`."""

    def __init__(self, groups, lr, weight_decay, betas=(0.9, 0.999), adamw_lr_scale=1, **muon):
        self.lr, self.steps = lr, 0
        plain = [group for group in groups if group.get("adamw", True)]
        hidden = [group for group in groups if not group.get("adamw", True)]
        self.scales = {
            torch.optim.AdamW(plain, betas=betas, weight_decay=weight_decay, fused=True): adamw_lr_scale
        }
        if hidden:
            self.scales[torch.optim.Muon(hidden, weight_decay=weight_decay, **muon)] = 1

    def step(self):
        for optimizer, scale in self.scales.items():
            for group in optimizer.param_groups:
                group["lr"] = scale * self.lr(self.steps)
            optimizer.step()
        self.steps += 1


def set_up_torch(task, name, settings, seed):
    module = task.module(seed)
    params, kind = list(module.parameters()), Peer if name in PEERS else getattr(fastopt.torch, name)
    opt = kind(create_torch_groups(task, name, module), **settings)

    def step(batch):
        x, y = map(torch.from_numpy, batch)
        task.torch_loss(module(x), y).backward()
        opt.step()
        for param in params:
            param.grad = None

    return opt, step, torch.no_grad()(lambda x: module(torch.from_numpy(x)).numpy())


def set_up_numpy(task, name, settings, seed):
    params = task.arrays(seed)
    groups = [fastopt.Group(param, **get_group_settings(task, name, param.shape)) for param in params]
    opt = getattr(fastopt, name)(groups, **settings)
    return opt, lambda batch: opt.step(task.gradients(params, batch)), lambda x: task.forward(params, x)[-1]


def train(task, name, config, steps, seed, arrays=True, untimed=0):
    """The clock covers the batches, the steps and the switch to a schedule-free average."""
    set_up = set_up_numpy if arrays and isinstance(task, Perceptron) and name not in PEERS else set_up_torch
    opt, step, predict = set_up(task, name, get_rule_arguments(name, config, steps), seed)
    batches = task.batches(config["batch"], np.random.default_rng([seed, 1]))
    for batch in islice(batches, untimed):
        step(batch)
    start = time.perf_counter()
    for batch in islice(batches, steps):
        step(batch)
    getattr(opt, "eval", lambda: None)()
    return Run(time.perf_counter() - start, partial(task.score, predict))
