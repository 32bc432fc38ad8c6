"""Steps as a training run takes them: on aged state, and between matrix products."""

import time
from functools import partial

import numpy as np
import pytest

import fastopt
import network
import peers
from cases import MI, add_untimed_setup, create_fastopt_contender, create_params_and_grads
from fastopt._runtime.timing import TimedFunction
from image_data import DEBIAN_FASHION_MNIST, load_fashion_mnist
from models import MLP, MODELS
from settings import ALL_THREADS, limit_fastopt_threads, limit_torch_threads


@pytest.mark.parametrize("rule", ["adam", "momentum", "rmsprop"])
def test_subnormal_state(compare, rule):
    """A third of the gradients are zero for 2,000 steps, as behind dead ReLUs."""
    params, grads = create_params_and_grads(MLP)
    contenders = {"fastopt": create_fastopt_contender(rule, params, grads)}
    contenders |= peers.create_contenders(rule, params, grads, builders=peers.ON_CALLERS_ARRAYS)
    steps = {getattr(each, "run", each) for each in contenders.values() if each}
    for step in steps:
        step()
    for grad in grads:
        grad[np.random.default_rng(0).random(grad.shape) < 1 / 3] = 0
    contenders |= peers.create_optax_steps(rule, params, grads)  # XLA flushes subnormals, so it does not age
    for step in steps:
        for _ in range(2000):
            step()
    for name, each in list(contenders.items()):
        if name.endswith(", 1 threads"):
            contenders[f"{name}, flushing"] = each._replace(
                setting=partial(limit_torch_threads, 1, flush=True)
            )
    contenders["fastopt, fresh state"] = create_fastopt_contender(
        rule, params, create_params_and_grads(MLP)[1]
    )
    compare("Aged state on the MLP", fastopt.RULES[rule].__name__, contenders)


@pytest.mark.parametrize(
    "shapes",
    [[(70_000,)], MLP, MODELS["transformer, 4 x 128"], [(3 * MI,)], MODELS["ResNet-18"]],
    ids=["70,000", "MLP", "transformer, 4 x 128", "3 Mi", "ResNet-18"],
)
def test_step_between_matmuls(compare, shapes, request):
    """NumPy's BLAS threads are still spinning when the step begins."""
    params, grads = create_params_and_grads(shapes)
    left, right = np.ones((64, 784), np.float32), np.ones((784, 256), np.float32)
    contenders = {
        "fastopt": create_fastopt_contender("adam", params, grads),
        "fastopt, 1 thread": create_fastopt_contender("adam", params, grads, threads=1),
        **peers.create_contenders("adam", params, grads),
    }
    contenders = {
        name: add_untimed_setup(lambda: left @ right, each, seconds=0.2) for name, each in contenders.items()
    }
    compare("Adam between matrix products", request.node.callspec.id, contenders)


def create_training_timer(data, build_step):
    """Return a function that trains the MLP for three epochs, and returns the mean seconds of a step."""

    def run():
        rng = np.random.default_rng(0)
        params = network.init_params([784, 256, 128, 10], rng)
        grads, durations = [np.zeros_like(p) for p in params], []
        step = build_step(params, grads)
        for _ in range(3):
            for batch in network.iterate_batches(data.train_x, data.train_y, 64, rng):
                for grad, fresh in zip(grads, network.compute_loss_and_grad(params, batch)[1], strict=True):
                    grad[...] = fresh
                start = time.perf_counter()
                step()
                durations.append(time.perf_counter() - start)
                # Threads that fight those of BLAS are too slow to count, and would take minutes to finish.
                if len(durations) == 200 and np.median(durations) > 3e-3:
                    return np.mean(durations)
        assert network.compute_accuracy(params, data.test_x, data.test_y) > 0.84
        return np.mean(durations)

    return run


@pytest.mark.skipif(not DEBIAN_FASHION_MNIST.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist(compare):
    data = load_fashion_mnist()
    run = create_training_timer(
        data, lambda params, grads: create_fastopt_contender("adam", params, grads).run
    )
    contenders = {
        "fastopt": TimedFunction(run, self_timed=True),
        "fastopt, 1 thread": TimedFunction(run, partial(limit_fastopt_threads, 1), self_timed=True),
    }
    for builder in peers.ON_CALLERS_ARRAYS:
        for name, step in builder("adam", *create_params_and_grads([(1,)])).items():
            run = create_training_timer(
                data, lambda *arrays, builder=builder, name=name: builder("adam", *arrays)[name]
            )
            if step is None or builder is peers.create_numpy_steps:
                contenders[name] = step and TimedFunction(run, self_timed=True)
                continue
            for threads, flush in [(1, False), (1, True), (ALL_THREADS, False)]:
                setting = partial(limit_torch_threads, threads, flush)
                contenders[f"{name}, {threads} threads{', flushing' * flush}"] = TimedFunction(
                    run, setting, True
                )
    compare("Adam inside training", "Fashion-MNIST, 2,814 steps", contenders, target=3)
