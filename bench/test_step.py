"""A bare step, in isolation."""

from functools import partial

import numpy as np
import pytest

import fastopt
import peers
from cases import (
    KI,
    MI,
    count_elements,
    count_moved_bytes,
    count_slots,
    create_arrays,
    create_fastopt_contender,
    create_params_and_grads,
    format_size,
)
from memory_limit import create_memory_pass
from models import MODELS
from settings import ALL_THREADS

pytestmark = pytest.mark.filterwarnings("ignore:This overload of add")  # from the adabound package

SIZES = [10, KI, 16 * KI, 100_003, MI, 5_000_011, 32 * MI, 64 * MI]
parametrize_rule = pytest.mark.parametrize("rule", [r for r in fastopt.RULES if r not in peers.SPECIAL_RULES])
parametrize_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
parametrize_threads = pytest.mark.parametrize("threads", sorted({1, ALL_THREADS}))


def compare_step(compare, table, case, rule, shapes, dtype="float32", threads=ALL_THREADS):
    params, grads = create_params_and_grads(shapes, dtype)
    contenders = {"fastopt": create_fastopt_contender(rule, params, grads, threads)}
    size, goal = count_elements(shapes), {}
    if size >= 32 * MI:
        contenders["limit"] = create_memory_pass(size * params[0].itemsize, 1 + count_slots(rule), threads)
        fused = rule in peers.FUSED_BY_TORCH
        goal = {"target": 1.15 if fused else 2, "limit_target": 0.95, "either": not fused}
    elif len(shapes) == 1 and size <= 16 * KI:
        goal = {"target": 4}
    elif len(shapes) > 1 and size <= 1_000_000:
        goal = {"target": 2}
    contenders |= peers.create_contenders(rule, params, grads, threads)
    compare(table, case, contenders, moved=count_moved_bytes(rule, params), **goal)


@pytest.mark.parametrize("size", SIZES)
@parametrize_threads
@parametrize_dtype
def test_adam_by_size(compare, size, dtype, threads):
    case = f"{format_size(size)}, {dtype}, {'1 thread' if threads == 1 else 'all threads'}"
    compare_step(compare, "Adam by size", case, "adam", [(size,)], dtype, threads)


@pytest.mark.parametrize("model", MODELS)
def test_adam_by_model(compare, model):
    case = f"{model} ({count_elements(MODELS[model]):,} in {len(MODELS[model])})"
    compare_step(compare, "Adam by model", case, "adam", MODELS[model])


@parametrize_rule
@parametrize_dtype
@pytest.mark.parametrize("size", [KI, 16 * KI, "MLP 784-256-128-10", 32 * MI])
def test_every_rule(compare, rule, dtype, size):
    name, shapes = ("the MLP", MODELS[size]) if size in MODELS else (format_size(size), [(size,)])
    compare_step(
        compare, f"Every rule on {name}", f"{fastopt.RULES[rule].__name__}, {dtype}", rule, shapes, dtype
    )


@parametrize_rule
def test_every_rule_on_one_thread(compare, rule):
    table = "Every rule on 1 Mi, one thread"
    compare_step(compare, table, f"{fastopt.RULES[rule].__name__}, float32", rule, [(MI,)], threads=1)


@pytest.mark.parametrize("count", [1, 10, 1000])
def test_call_overhead(compare, count):
    params, grads = create_params_and_grads([(1,)] * count)
    contenders = {"fastopt": create_fastopt_contender("adam", params, grads)} | peers.create_contenders(
        "adam", params, grads
    )
    compare("Call overhead", f"{count:,} x 1 element", contenders, budget=2e-6 + 0.2e-6 * count)


GRADIENTS = {
    "transposed": lambda g: np.asfortranarray(g),
    "every other column": lambda g: np.repeat(g, 2, axis=1)[:, ::2],
    "float64": lambda g: g.astype(np.float64),
}


@pytest.mark.parametrize("shape", [(100, 130), (784, 256), (4096, 4096)], ids=str)
@pytest.mark.parametrize("kind", GRADIENTS)
def test_strided_or_mixed_dtype_gradient(compare, kind, shape):
    """The peers need a contiguous gradient of the parameter's dtype, so they copy first."""
    params, grads = create_params_and_grads([shape])
    given_gradient = GRADIENTS[kind](create_arrays([shape])[0])
    copy = partial(np.copyto, grads[0], given_gradient)
    if peers.HAS_TORCH:
        copy = partial(peers.torch.from_numpy(grads[0]).copy_, peers.torch.from_numpy(given_gradient))
    contenders = {"fastopt": create_fastopt_contender("adam", params, [given_gradient])}
    for name, peer in peers.create_contenders("adam", params, grads, builders=peers.ON_TORCH_THREADS).items():
        contenders[name] = peer and peer._replace(run=lambda step=peer.run: (copy(), step()))
    contenders |= peers.create_numpy_steps("adam", params, [given_gradient])
    compare("Strided and mixed-dtype gradients", f"{shape[0]} x {shape[1]}, {kind}", contenders)
