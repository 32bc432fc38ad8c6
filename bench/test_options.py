"""Where fastopt moves fewer bytes: options in one pass, and rows of a table."""

from itertools import cycle

import numpy as np
import pytest

import fastopt
import peers
from cases import (
    KI,
    MI,
    add_untimed_setup,
    count_moved_bytes,
    create_arrays,
    create_fastopt_contender,
    create_params_and_grads,
    format_size,
)
from models import MODELS
from settings import create_torch_thread_variants

SHAPES = {format_size(size): [(size,)] for size in (10, KI, 16 * KI, 100_003, MI, 5_000_011, 32 * MI)} | {
    name: MODELS[name] for name in ("MLP 784-256-128-10", "transformer, 4 x 128", "ResNet-18")
}


def create_torch_update(name, step, params, grads):
    torch, tensors = peers.torch, peers.to_tensors(params, grads)
    averages, gradients = [p.clone() for p in tensors], [p.grad for p in tensors]

    def update():
        if name == "DeepSpeed":
            step(grad_scale=min(1.0, 1 / (torch.nn.utils.get_total_norm(gradients).item() + 1e-6)))
        else:
            torch.nn.utils.clip_grad_norm_(tensors, 1.0, foreach=True)
            step()
        torch._foreach_lerp_(averages, tensors, 0.001)
        torch._foreach_zero_(gradients)

    return create_torch_thread_variants(name, update)


def create_numpy_update(params, grads):
    step, averages = peers.create_numpy_steps("adamw", params, grads)["NumPy"], [p.copy() for p in params]

    def update():
        scale = min(1.0, 1 / (float(sum(np.vdot(g, g) for g in grads)) ** 0.5 + 1e-6))
        for g in grads:
            g *= scale
        step()
        for average, p, g in zip(averages, params, grads, strict=True):
            average += 0.001 * (p - average)
            g.fill(0)

    return update


def create_optax_update(params, grads):
    optax = peers.optax
    transform = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, weight_decay=0.01))

    def update(carry, grads):
        params, state, averages, accumulators = carry
        moves, state = transform.update(grads, state, params)
        params = optax.apply_updates(params, moves)
        averages = optax.incremental_update(params, averages, 0.001)
        return params, state, averages, optax.tree.zeros_like(accumulators)

    return peers.create_jitted_step(update, (params, transform.init(params), params, grads), grads)


@pytest.mark.parametrize("case", SHAPES)
def test_whole_update(compare, case):
    """Gradients are written anew before each step, as a backward pass would, and that is not timed."""
    (params, grads), sources = create_params_and_grads(SHAPES[case]), create_arrays(SHAPES[case], seed=2)

    def refill():
        for grad, source in zip(grads, sources, strict=True):
            grad[...] = source

    opt = fastopt.AdamW(params, clip_norm=1.0, ema_decay=0.999)
    contenders = {"fastopt": lambda: opt.step(grads, zero_grad=True)}
    for builder in peers.ON_TORCH_THREADS:
        for name, step in builder("adamw", params, grads).items():
            contenders |= create_torch_update(name, step, params, grads) if step else {name: None}
    contenders["NumPy"] = create_numpy_update(params, grads)
    contenders["optax"] = create_optax_update(params, sources) if peers.HAS_OPTAX else None
    contenders = {name: add_untimed_setup(refill, contender) for name, contender in contenders.items()}
    moved = 11 * sum(p.nbytes for p in params)
    compare("clip_norm + AdamW + EMA + zero_grad", case, contenders, target=2, moved=moved)


def create_numpy_row_step(rule, table):
    plain = peers.PlainOptimizer(fastopt.RULES[rule], [table])
    slots = {name: np.zeros_like(table) for name in (["sum"] if rule == "adagrad" else ["m", "v"])}

    def step(indices, values):
        rows, first, inverse = np.unique(indices, return_index=True, return_inverse=True)
        grad, repeats = values[first], np.flatnonzero(first[inverse] != np.arange(len(indices)))
        np.add.at(grad, inverse[repeats], values[repeats])
        p, state = table[rows], {name: slot[rows] for name, slot in slots.items()}
        plain.steps[0] += 1
        plain.update(p, grad, state, plain.steps[0], plain.settings.lr, plain.settings)
        table[rows] = p
        for name, slot in slots.items():
            slot[rows] = state[name]

    return step


def create_torch_row_step(rule, table):
    torch = peers.torch
    tensor = torch.from_numpy(table)
    opt = {"adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}[rule]([tensor])

    def step(indices, values):
        parts = torch.from_numpy(indices)[None], torch.from_numpy(values)
        tensor.grad = torch.sparse_coo_tensor(*parts, table.shape, check_invariants=False)
        opt.step()

    return step


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("rule", ["adagrad", "adam"])
@pytest.mark.parametrize("spread", ["uniform", "Zipf"])
def test_rows(compare, rule, spread):
    """Each step names other rows, so that they come from memory and not from a cache."""
    rng, (table, values) = np.random.default_rng(0), create_arrays([(1_000_000, 64), (4096, 64)])
    size = (256, len(values))
    ranks = rng.integers(0, len(table), size) if spread == "uniform" else rng.zipf(1.1, size) % len(table)
    batches = rng.permutation(len(table))[ranks]

    def cycle_through_batches(step):
        for indices in batches:
            step(indices, values)  # the state's pages are touched for the first time
        batch_cycle = cycle(batches)
        return lambda: step(next(batch_cycle), values)

    opt = fastopt.RULES[rule](table)
    contenders = {"fastopt": cycle_through_batches(lambda *rows: opt.step(fastopt.RowGrad(*rows)))}
    if peers.HAS_TORCH:
        contenders |= create_torch_thread_variants(
            "torch", cycle_through_batches(create_torch_row_step(rule, table))
        )
    else:
        contenders["torch"] = None
    contenders["NumPy"] = cycle_through_batches(create_numpy_row_step(rule, table))
    compare(
        "4,096 rows of a 1,000,000 x 64 table", f"{type(opt).__name__}, {spread} rows", contenders, target=3
    )


OPTIONS = {
    "weight_decay": 0.01,
    "maximize": True,
    "clip_value": 1.0,
    "clip_norm": 1.0,
    "nonfinite": "skip",
    "bounds": (-5, 5),
    "ema_decay": 0.999,
    "lr_scale": np.ones(1),
}


@pytest.mark.parametrize("size", [16 * KI, 32 * MI])
@pytest.mark.parametrize("option", OPTIONS)
def test_cost_of_one_option(compare, option, size):
    params, grads = create_params_and_grads([(size,)])
    contenders = {
        "fastopt": create_fastopt_contender("adam", params, grads, **{option: OPTIONS[option]}),
        "fastopt, without it": create_fastopt_contender("adam", params, grads),
    }
    extra_passes = {"ema_decay": 2, "clip_norm": 1, "nonfinite": 1}.get(option, 0)
    moved = count_moved_bytes("adam", params) + extra_passes * params[0].nbytes
    compare("Adam with one option", f"{option}, {format_size(size)}", contenders, moved=moved)
