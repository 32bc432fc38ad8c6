"""Arguments that are infinite, cyclic, or mutated while a step reads them."""

import itertools

import numpy as np
import pytest

import fastopt
from fastopt import RowGrad, losses
from reference import compute_state_fingerprint


def test_huge_params_sequence_raises_at_first_non_array():
    with pytest.raises(TypeError, match=r"params\[0\] is a builtins.int"):
        fastopt.SGD(range(10**15))


def test_infinite_gradient_iterator_raises():
    with pytest.raises(ValueError, match="grads has more than 2 items"):
        fastopt.SGD([np.ones(1), np.ones(1)]).step(itertools.repeat(None))


def test_cyclic_list_raises():
    cyclic = []
    cyclic += [cyclic, cyclic]
    for call in (
        lambda: fastopt.SGD(np.ones(2)).step(cyclic),
        lambda: fastopt.SGD(np.ones(2)).step(RowGrad(cyclic, cyclic)),
        lambda: losses.mean_squared_error(np.ones(2), cyclic),
    ):
        with pytest.raises(TypeError, match="contains itself or is nested more than 64"):
            call()


class MutatingArrayLike:
    """An array-like that runs `callback` when it is converted."""

    def __init__(self, callback, value):
        self.callback, self.value = callback, value

    def __array__(self, dtype=None, copy=None):
        self.callback()
        return self.value


MUTATIONS = {
    "emptied": lambda array: array.resize(0, refcheck=False),
    "grown": lambda array: array.resize(500_000, refcheck=False),
    "replaced": lambda array: array.__setstate__(np.zeros(array.shape, np.int8).__reduce__()[2]),
}


@pytest.mark.parametrize("mutate", MUTATIONS.values(), ids=MUTATIONS)
@pytest.mark.parametrize("target", ["param", "dense", "indices", "values"])
def test_array_mutated_by_later_gradient_conversion_raises(target, mutate):
    arrays = {name: np.ones((1000, 50)) for name in ("param", "dense", "values")} | {
        "indices": np.arange(1000)
    }
    opt = fastopt.Adam([arrays["param"], np.ones((1000, 50)), np.ones(3)])
    before = compute_state_fingerprint(opt)[0][1:]
    last = MutatingArrayLike(lambda: mutate(arrays[target]), np.ones(3))
    with pytest.raises(ValueError, match="resized"):
        opt.step([arrays["dense"], RowGrad(arrays["indices"], arrays["values"]), last])
    assert compute_state_fingerprint(opt)[0][1:] == before


@pytest.mark.parametrize("mutate", MUTATIONS.values(), ids=MUTATIONS)
def test_parameter_mutated_by_schedule_raises(mutate):
    param = np.ones(50_000)
    opt = fastopt.Adam(param, lambda step: mutate(param) or 0.1)
    with pytest.raises(ValueError, match="resized"):
        opt.step(np.ones(50_000))


def test_load_state_dict_from_schedule_raises():
    opt = fastopt.Adam([np.ones(3)])
    saved = opt.state_dict()
    opt.step([np.ones(3)])
    opt.lr = lambda step: opt.load_state_dict(saved)
    before = compute_state_fingerprint(opt)
    with pytest.raises(RuntimeError, match="schedule"):
        opt.step([np.ones(3)])
    assert compute_state_fingerprint(opt) == before
