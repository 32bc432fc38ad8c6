"""The statements of docs/migration.md: its tables row by row, and its section on JAX."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastopt

PAGE = (Path(__file__).parents[2] / "docs" / "migration.md").read_text(encoding="utf-8")


def read_table_rows(library):
    rows = re.findall(
        r"^\| `(.+\))` \| `(.+\))` \|$", PAGE.split(f"\n## {library}")[1].split("\n## ")[0], re.M
    )
    assert rows
    return rows


@pytest.mark.frameworks
@pytest.mark.parametrize(("reference_call", "fastopt_call"), read_table_rows("Keras"))
def test_keras_row_gives_same_updates(reference_call, fastopt_call, rng, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    # Keras rounds to float32 on the way, so only the weight that shows the decay starts away from 0.
    initial, scales = np.r_[np.zeros(8), 1], np.r_[np.logspace(0, -7, 8), 0]
    optimizer = eval(fastopt_call, vars(fastopt) | {"p": initial.copy()})
    variable, rule = (
        keras.Variable(initial, dtype="float32"),
        eval(reference_call, vars(keras.optimizers).copy()),
    )
    for gradient in rng.normal(1, 1, (10, 9)) * scales * np.repeat([[1], [1e-3]], 5, axis=0):
        rule.apply([keras.ops.convert_to_tensor(gradient, "float32")], [variable])
        optimizer.step(gradient)
    assert_allclose(optimizer.params, variable.numpy(), rtol=2e-5)


@pytest.mark.peers
@pytest.mark.parametrize(("reference_call", "fastopt_call"), read_table_rows("optax"))
def test_optax_row_gives_same_updates(reference_call, fastopt_call, rng):
    import jax
    import optax

    expected = rng.normal(size=8)
    optimizer = eval(fastopt_call, vars(fastopt) | {"p": expected.copy(), "lr": 0.1})
    with jax.enable_x64():
        rule = eval(reference_call, vars(optax) | {"lr": 0.1})
        state = rule.init(expected)
        for gradient in rng.normal(size=(10, 8)) * np.logspace(0, -7, 8):  # small enough for eps to matter
            updates, state = rule.update(gradient, state, expected)
            expected = expected + np.asarray(updates)
            optimizer.step(gradient)
    assert_allclose(optimizer.params, expected, rtol=1e-11)


@pytest.mark.peers
def test_device_put_can_alias_parameters_and_array_copies():
    import jax

    buffer = np.zeros(1024 + 16, np.float32)
    offset = -buffer.ctypes.data % 64 // 4  # JAX shares only aligned memory
    param = buffer[offset : offset + 1024]
    aliased, snapshot = jax.device_put(param), jax.numpy.array(param).block_until_ready()
    fastopt.SGD(param, lr=1.0).step(jax.grad(lambda weights: weights.sum())(param))
    assert (param[0], aliased[0], snapshot[0]) == (-1, -1, 0)
