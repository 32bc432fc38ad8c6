"""Adam, written with `define_rule`, against the built-in one."""

import math

import pytest

import fastopt
from cases import MI, create_fastopt_contender, create_params_and_grads, format_size


@fastopt.define_rule(slots=("m", "v"), lr=1e-3, b1=0.9, b2=0.999, eps=1e-8)
def CustomAdam(p, g, m, v, t, lr, b1, b2, eps):
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g * g
    return p - lr / (1 - b1**t) * m / (math.sqrt(v / (1 - b2**t)) + eps), m, v


@pytest.mark.parametrize("size", [10, MI, 5_000_011, 32 * MI])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_custom_adam(compare, size, dtype):
    params, grads = create_params_and_grads([(size,)], dtype)
    opt = CustomAdam(params)
    contenders = {
        "fastopt": lambda: opt.step(grads),
        "built-in": create_fastopt_contender("adam", params, grads),
    }
    compare("Adam by define_rule", f"{format_size(size)}, {dtype}", contenders, target=1 / 1.3)
