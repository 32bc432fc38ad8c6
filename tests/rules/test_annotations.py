"""Users' annotations may name what only a type checker imports."""

from typing import TYPE_CHECKING

import numpy as np
import pytest
from scipy.optimize import minimize

import fastopt
import fastopt.scipy
from fastopt import tune

if TYPE_CHECKING:
    from numpy.typing import NDArray


def test_subclass_accepts_unresolvable_annotations():
    class HalfRateSGD(fastopt.SGD):
        def __init__(self, params: NDArray, lr: float = 1.0):
            super().__init__(params, lr / 2)

    HalfRateSGD([weights := np.ones(2)]).step([np.ones(2)])
    np.testing.assert_array_equal(weights, 0.5)


@pytest.mark.peers
def test_formula_accepts_unresolvable_annotations():
    @fastopt.define_rule(lr=0.25)
    def PlainSGD(p: NDArray, g: NDArray, t: int, lr: float) -> NDArray:
        return p - lr * g

    PlainSGD([weights := np.ones(2)]).step([np.ones(2)])
    np.testing.assert_array_equal(weights, 0.75)


def test_objective_accepts_unresolvable_annotations():
    def objective(config: NDArray):
        return config["x"]

    assert tune.grid_search(objective, {"x": [1, 2]}, mode="max").best_score == 2


def test_callback_accepts_unresolvable_annotations():
    iterates = []

    def callback(x: NDArray):
        iterates.append(x)

    result = minimize(
        lambda x: (x @ x, 2 * x), np.ones(2), jac=True, method=fastopt.scipy.Adam, callback=callback
    )
    assert len(iterates) == result.nit > 0
