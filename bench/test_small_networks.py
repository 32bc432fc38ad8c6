"""Epochs of `fastopt.nn.MLP` against JAX, which runs a whole epoch in `jit` and `scan`."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import optax
import pytest

import fastopt
import network
from fastopt._runtime.timing import TimedFunction
from peaks import BLAS_SPIN_SECONDS, count_step_flops, measure_fma_peak
from settings import ALL_THREADS, limit_fastopt_threads

jax.config.update("jax_enable_x64", True)

TARGETS = {
    ("20-64-64-4", 64, "float32"): 2.5,
    ("54-100-7", 200, "float32"): 2,
    ("32-256-256-10", 256, "float32"): 1.6,
    ("784-256-128-10", 128, "float32"): 1.6,
}
CASES = [
    *TARGETS,
    *(("37-83-51-5", batch_size, "float32") for batch_size in (1, 16, 100, 1024)),
    ("20-64-64-4", 64, "float64"),
    ("131-301-77-3", 50, "float64"),
]
MODEL_COUNT = 16


def create_data(sizes, batch_size, dtype):
    """Return random data for an epoch of some tens of milliseconds."""
    step_count = int(np.clip(4e9 // count_step_flops(sizes, batch_size), 20, 1000))
    rng = np.random.default_rng(0)
    row_count = step_count * batch_size
    return rng.standard_normal((row_count, sizes[0]), dtype), rng.integers(
        sizes[-1], size=row_count, dtype=np.int32
    )


def create_compiled_epoch(sizes, batch_size, data):
    model = fastopt.nn.MLP(sizes, dtype=data[0].dtype)
    optimizer = fastopt.Adam(model.params)
    return partial(fastopt.fit, model, optimizer, data, epochs=1, batch_size=batch_size, progress=False)


def create_python_epoch(sizes, batch_size, data):
    optimizer = fastopt.Adam(fastopt.nn.MLP(sizes, dtype=data[0].dtype).params)
    loss_and_grad = network.compute_fused_loss_and_grad
    return partial(
        fastopt.fit, loss_and_grad, optimizer, data, epochs=1, batch_size=batch_size, progress=False
    )


def compute_jax_loss(params, x, y):
    for weights, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
        x = jax.nn.relu(x @ weights + bias)
    return optax.softmax_cross_entropy_with_integer_labels(x @ params[-2] + params[-1], y).mean()


def run_jax_epoch(carry, batch_rows, x, y):
    def run_step(carry, rows):
        params, state = carry
        loss, grads = jax.value_and_grad(compute_jax_loss)(params, x[rows], y[rows])
        updates, state = optax.adam(1e-3).update(grads, state)
        return (optax.apply_updates(params, updates), state), loss

    return jax.lax.scan(run_step, carry, batch_rows)


def create_jax_epoch(sizes, batch_size, data, model_count=None):
    """Return a compiled function for one epoch of one model, or with `vmap` of `model_count` models."""
    params = list(map(jax.numpy.asarray, fastopt.nn.MLP(sizes, dtype=data[0].dtype).params))
    carry, function = (params, optax.adam(1e-3).init(params)), run_jax_epoch
    if model_count:
        carry = jax.tree.map(lambda leaf: jax.numpy.stack([leaf] * model_count), carry)
        function = jax.vmap(function, (0, None, None, None))
    function, arrays, rng = (
        jax.jit(function, donate_argnums=0),
        jax.device_put(data),
        np.random.default_rng(0),
    )

    def run_epoch():
        nonlocal carry
        batch_rows = rng.permutation(len(data[0])).astype(np.int32).reshape(-1, batch_size)
        carry, losses = function(carry, batch_rows, *arrays)
        losses.block_until_ready()

    run_epoch()
    return run_epoch


def time_per_step(run, step_count, **options):
    def measure_seconds():
        time.sleep(BLAS_SPIN_SECONDS)
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) / step_count

    return TimedFunction(measure_seconds, self_timed=True, **options)


@pytest.mark.parametrize(("name", "batch_size", "dtype"), CASES)
def test_epoch(compare, benchmark, name, batch_size, dtype):
    sizes = list(map(int, name.split("-")))
    data = create_data(sizes, batch_size, dtype)
    creators = {
        "fastopt": create_compiled_epoch,
        "fastopt, Python loop": create_python_epoch,
        "JAX": create_jax_epoch,
    }
    contenders = {
        label: time_per_step(create(sizes, batch_size, data), len(data[0]) // batch_size)
        for label, create in creators.items()
    }
    case = f"{name}, batch {batch_size}, {dtype}"
    seconds = compare(
        "MLP: one Adam step", case, contenders, target=TARGETS.get((name, batch_size, dtype)), rounds=7
    )
    flops = count_step_flops(sizes, batch_size) * data[0].itemsize / 4
    benchmark.extra_info["shares"] = {"Of peak": flops / seconds["fastopt"] / measure_fma_peak()}


@pytest.mark.parametrize(("name", "batch_size"), [("20-64-64-4", 64), ("54-100-7", 200)])
def test_many_models(compare, name, batch_size):
    sizes = list(map(int, name.split("-")))
    data = create_data(sizes, batch_size, "float32")
    step_count = MODEL_COUNT * len(data[0]) // batch_size
    with ThreadPoolExecutor(ALL_THREADS) as pool:

        def create_threaded_run(create):
            epochs = [create(sizes, batch_size, data) for _ in range(MODEL_COUNT)]
            return lambda: list(pool.map(lambda run_epoch: run_epoch(), epochs))

        one_thread_each = partial(limit_fastopt_threads, 1)
        contenders = {
            "fastopt": time_per_step(
                create_threaded_run(create_compiled_epoch), step_count, setting=one_thread_each
            ),
            "JAX, threads": time_per_step(create_threaded_run(create_jax_epoch), step_count),
            "JAX, vmap": time_per_step(create_jax_epoch(sizes, batch_size, data, MODEL_COUNT), step_count),
        }
        compare(
            "MLP: one Adam step",
            f"{MODEL_COUNT} models of {name}, batch {batch_size}",
            contenders,
            target=2.2,
            rounds=3,
        )
