"""Fewer bytes: 16-bit parameters and narrow state, against torch's ways to the same end."""

import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import fastopt
import peers
from cases import MI, add_untimed_setup, create_arrays, create_fastopt_contender, create_params_and_grads
from models import MODELS
from settings import create_torch_thread_variants
from test_options import create_torch_update

SHAPES = {"32 Mi": [(32 * MI,)], "transformer, 6 x 384": MODELS["transformer, 6 x 384"]}
parametrize_model = pytest.mark.parametrize("model", SHAPES)
FORMATS = {  # dtype of the parameters and gradients, options, bytes an element, target
    "float32, bfloat16 state": (np.float32, {"state_dtype": "bfloat16"}, 12, None),
    "float32, int8 state": (np.float32, {"state_dtype": "int8"}, 10, 1.5),
    "bfloat16, int8 state": (bfloat16, {"state_dtype": "int8"}, 8, 2),
    "bfloat16, stochastic, int8 state": (
        bfloat16,
        {"state_dtype": "int8", "param_rounding": "stochastic"},
        6,
        2,
    ),
}


def create_fused_torch_contenders(params, grads):
    return create_torch_thread_variants(
        "torch", torch.optim.AdamW(peers.to_tensors(params, grads), fused=True).step
    )


@parametrize_model
@pytest.mark.parametrize("name", FORMATS)
def test_against_float32(compare, model, name):
    (params, grads), (dtype, options, size, target) = create_params_and_grads(SHAPES[model]), FORMATS[name]
    narrow = ([each.astype(dtype) for each in group] for group in (params, grads))
    contenders = {
        "fastopt": create_fastopt_contender("adamw", *narrow, **options),
        **create_fused_torch_contenders(params, grads),
    }
    compare(
        "Narrow formats against torch's float32", f"{model}: {name} ({size} bytes)", contenders, target=target
    )


@parametrize_model
@pytest.mark.parametrize("dtype", [bfloat16, np.float16], ids=["bfloat16", "float16"])
def test_against_master_copies(compare, model, dtype):
    params, grads = create_params_and_grads(SHAPES[model])
    masters, kind = peers.to_tensors(params, grads), getattr(torch, np.dtype(dtype).name)
    opt, wide_grads = torch.optim.AdamW(masters, fused=True), [master.grad for master in masters]
    weights, narrow_grads = ([each.to(kind) for each in group] for group in (masters, wide_grads))

    def step():
        torch._foreach_copy_(wide_grads, narrow_grads)
        opt.step()
        torch._foreach_copy_(weights, masters)

    narrow = ([each.astype(dtype) for each in group] for group in (params, grads))
    contenders = {
        "fastopt": create_fastopt_contender("adamw", *narrow),
        **create_torch_thread_variants("torch", step),
    }
    case = f"{model}: {np.dtype(dtype).name}"
    compare("16-bit parameters against float32 master copies", case, contenders, target=2.5)


@pytest.mark.filterwarnings("ignore")
@parametrize_model
def test_against_other_8_bit_optimizers(compare, model):
    params, grads = create_params_and_grads(SHAPES[model])
    contenders = {
        "fastopt": create_fastopt_contender("adamw", params, grads, state_dtype="int8"),
        "bitsandbytes": None,
        "torchao": None,
    }
    if find_spec("bitsandbytes"):
        import bitsandbytes

        contenders["bitsandbytes"] = bitsandbytes.optim.AdamW8bit(peers.to_tensors(params, grads)).step
    if find_spec("torchao") and os.environ.get("FASTOPT_BENCH_TORCHAO"):  # it compiles for minutes
        import torchao.optim

        contenders["torchao"] = torchao.optim.AdamW8bit(peers.to_tensors(params, grads)).step
    compare("int8 state against other 8-bit optimizers", model, contenders, target=20, rounds=3)


@parametrize_model
def test_whole_update(compare, model):
    (params, grads), sources = create_params_and_grads(SHAPES[model]), create_arrays(SHAPES[model], seed=2)

    def refill():
        for grad, source in zip(grads, sources, strict=True):
            grad[...] = source

    opt = fastopt.AdamW(params, clip_norm=1.0, ema_decay=0.999, state_dtype="int8")
    (step,) = peers.create_torch_steps("adamw", params, grads).values()
    contenders = {
        "fastopt": lambda: opt.step(grads, zero_grad=True),
        **create_torch_update("torch", step, params, grads),
    }
    contenders = {name: add_untimed_setup(refill, contender) for name, contender in contenders.items()}
    compare("clip_norm + AdamW + EMA + zero_grad, int8 state", model, contenders, target=2)


@parametrize_model
@pytest.mark.parametrize("dtype", [np.float32, bfloat16], ids=["float32", "bfloat16"])
def test_odd_addresses(compare, model, dtype):
    """As a mapped safetensors file leaves the weights."""
    params, grads = (
        [each.astype(dtype) for each in group] for group in create_params_and_grads(SHAPES[model])
    )
    odd = [np.ndarray(p.shape, dtype, np.zeros(p.nbytes + 1, np.uint8), 1) for p in params]
    contenders = {
        "fastopt": create_fastopt_contender("adamw", odd, grads),
        "fastopt, aligned": create_fastopt_contender("adamw", params, grads),
    }
    if dtype is np.float32:
        contenders |= create_fused_torch_contenders(odd, grads)
    compare("Weights at odd addresses", f"{model}: {np.dtype(dtype).name}", contenders)
