"""A state that another version of Python stored opens, and its bytecode never runs."""

import asyncio
import inspect
import io
import typing
from types import CodeType

import cloudpickle
import numpy as np
import pytest

import fastopt
from fastopt._compat.tune_code_objects import is_native_bytecode
from fastopt.tune.storage import code_objects
from fastopt.tune.storage.snapshots import deserialize_state, serialize_state

CONSTANT_FUNCTIONS = {  # lambda step: 0.1
    (3, 11): "970064015300",
    (3, 12): "97007901",
    (3, 13): "95006701",
    (3, 14): "800052002300",
    (3, 15): "8000000051002100",
}
NATIVE_BYTECODE = (lambda step: 0.1).__code__.co_code
FOREIGN_BYTECODES = [
    code for code in map(bytes.fromhex, CONSTANT_FUNCTIONS.values()) if code != NATIVE_BYTECODE
]


def pickle_with_bytecode(state, bytecode):
    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value):
            if not isinstance(value, CodeType):
                return super().reducer_override(value)
            kind, fields = self.dispatch_table[CodeType](value)
            return kind, (*fields[:6], bytecode, *fields[7:])

    Pickler(file := io.BytesIO()).dump(state)
    return file.getvalue()


@pytest.mark.parametrize("bytecode", [None, *FOREIGN_BYTECODES])
def test_state_of_other_python_version_trains_after_replacing_function(bytecode, monkeypatch):
    lr, weights = 0.5, np.ones(2)
    opt = fastopt.Momentum([weights], lr=lambda step, scale=1: lr * scale, momentum=0.5)
    opt.step([np.ones(2)])
    stored = (
        serialize_state((weights, opt))
        if bytecode is None
        else pickle_with_bytecode((weights, opt), bytecode)
    )
    monkeypatch.setattr(code_objects, "MAGIC_NUMBER", b"next")
    weights, opt = deserialize_state(stored)
    with pytest.raises(RuntimeError, match=r"<lambda> was stored in a state by another version"):
        opt.step([np.ones(2)])
    opt.lr = lambda step: lr
    opt.step([np.ones(2)])
    np.testing.assert_array_equal(weights, 1 - 0.5 - 0.5 * 1.5)


def test_functions_of_same_python_version_run():
    def create_generator_function(start):
        return lambda: (start + index for index in range(2))

    for dumps in (serialize_state, cloudpickle.dumps):
        assert list(deserialize_state(dumps(create_generator_function(3)))()) == [3, 4]


@pytest.mark.parametrize("module", [typing, asyncio.base_events, inspect])
def test_all_compiled_code_is_detected_as_native(module):
    codes = [compile(inspect.getsource(module), "", "exec")]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    assert len(codes) > 50
    assert all(is_native_bytecode(code.co_code) for code in codes)
