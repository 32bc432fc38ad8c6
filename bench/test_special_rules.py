"""One step of each rule that torch does not fuse and that makes several passes elsewhere.

To hold both sides to AVX2, set FASTOPT_SIMD=avx2, ATEN_CPU_CAPABILITY=avx2 and ONEDNN_MAX_CPU_ISA=AVX2.
"""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from timeit import timeit

import pytest
import torch

import fastopt
import peers
from cases import MI, create_fastopt_contender, create_params_and_grads
from fastopt._runtime.timing import TimedFunction
from memory_limit import create_memory_pass
from settings import ALL_THREADS

LARGE = {"8 x 2048 x 2048": [(2048, 2048)] * 8}
BLOCKS = {
    f"a block of width {width}": [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    for width in (128, 384, 768)
}
PACKAGES = {  # the module and class of each rule's reference, and the ratio to reach
    "rprop": ("torch.optim", "Rprop", 8),
    "asgd": ("torch.optim", "ASGD", None),
    "adafactor": ("torch.optim", "Adafactor", 8),
    "schedulefreeadamw": ("schedulefree", "AdamWScheduleFree", 4),
    "schedulefreesgd": ("schedulefree", "SGDScheduleFree", 4),
    "prodigy": ("prodigyopt", "Prodigy", 4),
    "muon": ("torch.optim", "Muon", 1.2 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else 2),
    "soap": ("pytorch_optimizer", "SOAP", 1.5),
}


def create_reference_step(rule, shapes, **settings):
    """It has arrays of its own, since some of these write their gradients."""
    module, name, _ = PACKAGES[rule]
    if not find_spec(module.partition(".")[0]):
        return None
    theirs = getattr(import_module(module), name)(
        peers.to_tensors(*create_params_and_grads(shapes)), **settings
    )
    getattr(theirs, "train", lambda: None)()
    return theirs.step


@pytest.mark.parametrize("rule", [*list(PACKAGES)[:6], "lamb", "lars"])
@pytest.mark.parametrize("model", LARGE)
def test_large_arrays(compare, rule, model):
    params, grads = create_params_and_grads(LARGE[model])
    contenders, goal = {"fastopt": create_fastopt_contender(rule, params, grads)}, {"target": 2}
    if rule in PACKAGES:
        paths = (
            {"loop": {"foreach": False}, "foreach": {"foreach": True}} if rule != "prodigy" else {"loop": {}}
        )
        for path, settings in paths.items():
            contenders[f"reference, {path}"] = create_reference_step(rule, LARGE[model], **settings)
        goal = {"target": PACKAGES[rule][2]}
    else:
        contenders["reference"] = peers.create_optax_steps(rule, params, grads)["optax"]
    if rule in ("rprop", "asgd", "schedulefreesgd"):
        contenders["limit"] = create_memory_pass(4 * 32 * MI, 3 if rule == "rprop" else 2, ALL_THREADS)
        goal["limit_target"] = 0.95 if rule == "asgd" else None
    compare(f"Further rules on {model}", fastopt.RULES[rule].__name__, contenders, rounds=3, **goal)


def measure_mean_seconds(steps, step):
    return timeit(step, number=steps) / steps


@pytest.mark.parametrize(
    ("rule", "model"), [*product(["muon"], BLOCKS), *product(["soap"], list(BLOCKS)[:2])]
)
def test_matrices(compare, rule, model):
    """SOAP's time is the mean over the ten steps of one refresh, after its first step."""
    steps = {"fastopt": create_fastopt_contender(rule, *create_params_and_grads(BLOCKS[model])).run}
    steps["reference"] = create_reference_step(rule, BLOCKS[model])
    contenders = dict.fromkeys(steps)
    for name, step in steps.items():
        if step:
            step()
            contenders[name] = TimedFunction(
                partial(measure_mean_seconds, 10 if rule == "soap" else 1, step), self_timed=True
            )
    compare(
        "Rules on a transformer's matrices",
        f"{fastopt.RULES[rule].__name__}, {model}",
        contenders,
        rounds=3,
        target=PACKAGES[rule][2],
    )
