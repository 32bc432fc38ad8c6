"""Models, training loops and assertions for the tests of the torch adapter."""

import io
from functools import partial

import torch
from torch import nn

import fastopt

RULES = [rule.__name__ for rule in fastopt.RULES.values()]
SHARED_RULES = [name for name in RULES if hasattr(torch.optim, name)]
assert_close = partial(torch.testing.assert_close, rtol=1e-6, atol=1e-7)  # torch's NAdam has float32 scalars
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def create_network(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2)).to(dtype)


def compute_gradients(model, seed=0):
    x = torch.randn(4, 2, 3, 3, generator=torch.Generator().manual_seed(seed))
    loss = (model(x.to(model[0].weight.dtype)) - 1).square().mean()
    loss.backward()
    return loss


def train_steps(model, optimizer, steps=3, scheduler=None):
    for step in range(steps):
        optimizer.zero_grad()
        compute_gradients(model, step)
        optimizer.step()
        if scheduler:
            scheduler.step()


def create_model_and_optimizer(name="Adam", library=fastopt.torch, dtype=torch.float64, **arguments):
    model = create_network(dtype)
    return model, getattr(library, name)(model.parameters(), **arguments)


def assert_matches_torch(scenario, check=assert_close):
    """`scenario(library)` returns a model, which must be the same with either library."""
    check(scenario(fastopt.torch).state_dict(), scenario(torch.optim).state_dict())


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)
