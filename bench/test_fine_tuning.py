"""Whole training steps in torch through `fuse_linear`, and the memory of the fine-tuning example."""

import subprocess
import sys
from copy import deepcopy
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch import nn

import fastopt
from settings import ALL_THREADS, COMPILER_WARNINGS, create_torch_thread_variants

pytestmark = COMPILER_WARNINGS

TABLE = "PyTorch: forward, backward and update"
WIDTHS = {
    "small": (300, 200, 100, 10),
    "0.5 M": (784, 400, 400, 10),
    "5 M": (1000, 1500, 1300, 1100, 100),
    "18 M": (1999, 2237, 2111, 1901, 2203, 50),
    "50 M": (3001, 4000, 4500, 4400, 100),
}


def create_mlp(widths):
    torch.manual_seed(0)
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1])


@cache
def load_distilbert():
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased").train()


def create_step(model, compute_loss, implementation):
    model = deepcopy(model)
    if implementation.startswith("torch"):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    else:
        optimizer = fastopt.torch.AdamW(model.parameters(), lr=1e-5)
    if implementation == "fastopt":
        fastopt.torch.fuse_linear(model, optimizer)
    forward = torch.compile(model) if implementation == "torch.compile" else model

    def run_step():
        optimizer.zero_grad()
        compute_loss(forward).backward()
        optimizer.step()

    return run_step


def create_contenders(model, compute_loss, compiled):
    return {
        "fastopt": create_step(model, compute_loss, "fastopt"),
        "fastopt, without fuse_linear": create_step(model, compute_loss, "unfused"),
        **create_torch_thread_variants("torch eager", create_step(model, compute_loss, "torch"), ALL_THREADS),
        **({"torch.compile": create_step(model, compute_loss, "torch.compile")} if compiled else {}),
    }


def create_mlp_case(name, rows):
    x, y = torch.randn(rows, WIDTHS[name][0]), torch.randint(WIDTHS[name][-1], (rows,))
    return create_mlp(WIDTHS[name]), lambda model: nn.functional.cross_entropy(model(x), y)


def create_distilbert_case(tokens):
    ids, labels = torch.randint(1000, 30000, (tokens // 32, 32)), torch.randint(2, (tokens // 32,))
    return load_distilbert(), lambda model: model(ids, labels=labels).loss


@pytest.mark.parametrize("rows", [1, 32, 128, 1024])
@pytest.mark.parametrize("name", WIDTHS)
def test_perceptron(compare, name, rows):
    model, compute_loss = create_mlp_case(name, rows)
    size = sum(param.numel() for param in model.parameters())
    target = None if size < 4e6 or rows > 128 else 2 if rows <= 32 else 1.5
    case = f"MLP of {size:,} parameters, {rows} row{'s' * (rows > 1)}"
    compare(TABLE, case, create_contenders(model, compute_loss, compiled=rows == 32), target=target)


@pytest.mark.parametrize(("tokens", "target"), [(64, 1.7), (256, 1.3)])
def test_distilbert(compare, tokens, target):
    compare(
        TABLE,
        f"DistilBERT, {tokens} tokens",
        create_contenders(*create_distilbert_case(tokens), True),
        target=target,
    )


PEAK_SCRIPT = """
import sys, fine_tune, memory
baseline = memory.read_peak_bytes()
fine_tune.main(sys.argv[1], steps=5)
print(memory.read_peak_bytes() - baseline)
"""


def measure_example_peak(setup):
    """Return the example's peak resident bytes, minus those after its imports."""
    directories = [str(Path(__file__).parents[1] / name) for name in ("", "bench", "examples")]
    script = f"import sys; sys.path[:0] = {directories!r}{PEAK_SCRIPT}"
    return int(subprocess.check_output([sys.executable, "-c", script, setup], text=True).split()[-1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_example_peak_memory(capsys):
    peaks = {setup: measure_example_peak(setup) for setup in ("torch", "float32", "int8", "small")}
    with capsys.disabled():
        for setup, peak in peaks.items():
            print(f"\n{setup}: {peak / 1e6:.0f} MB, {peak / peaks['torch']:.2f} of torch's", end="")
    assert peaks["small"] < peaks["int8"] < peaks["float32"] < peaks["torch"]
