"""Each peer's fastest form of a rule, as a function that takes one step.

A builder takes the rule's name and lists of parameters and gradients, and reads the gradients where they are.
It returns its variants by name: none if it lacks the rule, and a None if it is not installed.
"""

import os
from functools import partial
from importlib.util import find_spec

import fastopt
from plain_numpy import PlainOptimizer
from settings import ALL_THREADS, create_torch_thread_variants

os.environ["DS_ACCELERATOR"] = "cpu"
HAS_TORCH, HAS_OPTAX = bool(find_spec("torch")), bool(find_spec("optax"))
if HAS_TORCH:
    import torch
if HAS_OPTAX:
    import jax
    import optax

    jax.config.update("jax_enable_x64", True)

TORCH_RULES = {
    "sgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "amsgrad": ("Adam", {"amsgrad": True}),
    **{
        name.lower(): (name, {})
        for name in ("Adagrad", "Adadelta", "RMSprop", "Adam", "AdamW", "Adamax", "NAdam", "RAdam")
    },
}
SPECIAL_RULES = ["rprop", "asgd", "adafactor", "lamb", "lars", "schedulefreeadamw", "schedulefreesgd"]
SPECIAL_RULES += ["prodigy", "muon", "soap"]  # test_special_rules.py has their peers
FUSED_BY_TORCH = {
    rule for rule, (name, _) in TORCH_RULES.items() if name in ("SGD", "Adagrad", "Adam", "AdamW")
}
OPTAX_RULES = {
    "momentum": ("sgd", {"momentum": 0.9}),
    "nesterov": ("sgd", {"momentum": 0.9, "nesterov": True}),
    "adabound": None,
    "amsbound": None,
}


def to_tensors(params, grads):
    tensors = [torch.from_numpy(p) for p in params]
    for tensor, grad in zip(tensors, grads, strict=True):
        tensor.grad = torch.from_numpy(grad)
    return tensors


def create_torch_steps(rule, params, grads):
    if rule not in TORCH_RULES:
        return {}
    if not HAS_TORCH:
        return {"torch": None}
    name, settings = TORCH_RULES[rule]
    paths = {"fused": {"fused": True}}
    if rule not in FUSED_BY_TORCH:
        paths = {"loop": {"foreach": False}} | ({"foreach": {"foreach": True}} if len(params) > 1 else {})
    return {
        f"torch, {path}": getattr(torch.optim, name)(to_tensors(params, grads), **settings, **flags).step
        for path, flags in paths.items()
    }


def create_deepspeed_steps(rule, params, grads):
    if rule not in ("adam", "adamw", "adagrad", "lion") or params[0].dtype != "float32":
        return {}
    if not find_spec("deepspeed"):
        return {"DeepSpeed": None}
    from deepspeed import ops

    build = {
        "adam": partial(ops.adam.DeepSpeedCPUAdam, adamw_mode=False),
        "adamw": partial(ops.adam.DeepSpeedCPUAdam, weight_decay=0.01),
        "adagrad": ops.adagrad.DeepSpeedCPUAdagrad,
        "lion": partial(ops.lion.DeepSpeedCPULion, weight_decay=1e-3),
    }
    return {"DeepSpeed": build[rule](to_tensors(params, grads)).step}


def create_adabound_steps(rule, params, grads):
    if rule not in ("adabound", "amsbound"):
        return {}
    if not find_spec("adabound"):
        return {"adabound": None}
    import adabound

    return {"adabound": adabound.AdaBound(to_tensors(params, grads), amsbound=rule == "amsbound").step}


def create_numpy_steps(rule, params, grads):
    return {"NumPy": partial(PlainOptimizer(fastopt.RULES[rule], params).step, grads)}


def create_jitted_step(update, carry, *inputs):
    """Return a function that does `carry = update(carry, *inputs)` in place, and waits for it."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jax.numpy.array, carry))
    inputs = jax.tree.map(jax.numpy.array, inputs)
    # Flat arguments spare each call the rebuilding of optax's named tuples.
    flat = jax.jit(
        lambda leaves, *inputs: jax.tree.leaves(update(structure.unflatten(leaves), *inputs)),
        donate_argnums=0,
        keep_unused=True,
    )

    def step():
        leaves[:] = flat(leaves, *inputs)
        leaves[0].block_until_ready()

    return step


def create_optax_steps(rule, params, grads, **settings):
    """Unlike the others, it works on copies, and always on all cores."""
    if OPTAX_RULES.get(rule, rule) is None:
        return {}
    if not HAS_OPTAX:
        return {"optax": None}
    name, implied = OPTAX_RULES.get(rule, (rule, {}))
    transform = getattr(optax, name)(1e-3, **implied, **settings)

    def update(carry, grads):
        moves, state = transform.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], moves), state

    return {"optax": create_jitted_step(update, (params, transform.init(params)), grads)}


ON_TORCH_THREADS = (create_torch_steps, create_deepspeed_steps, create_adabound_steps)
ON_CALLERS_ARRAYS = (*ON_TORCH_THREADS, create_numpy_steps)


def create_contenders(
    rule, params, grads, threads=ALL_THREADS, builders=(*ON_CALLERS_ARRAYS, create_optax_steps)
):
    """Return the peers' contenders, which may use up to `threads` threads."""
    found = {}
    for builder in builders:
        if builder is create_optax_steps and threads < ALL_THREADS:
            continue
        for name, step in builder(rule, params, grads).items():
            threaded = step is not None and builder in ON_TORCH_THREADS
            found |= create_torch_thread_variants(name, step, threads) if threaded else {name: step}
    return found
