import numpy as np
import pytest
from matplotlib import image
from numpy.testing import assert_allclose

import autograd_model
import matrix_factorization
import network
import optimizer_paths


def test_autograd_model():
    assert autograd_model.main() > 0.98


def test_matrix_factorization():
    assert matrix_factorization.main() < 1.2 * matrix_factorization.NOISE


@pytest.mark.parametrize("sizes", [(9, 4), (9, 33, 20, 4)], ids=str)
def test_fused_network_matches_plain_loss_and_gradients(sizes, rng):
    params = [param + rng.normal(0, 0.1, param.shape) for param in network.init_params(sizes, rng)]
    batch = rng.standard_normal((25, 9)), rng.integers(4, size=25)
    loss, grads = network.compute_fused_loss_and_grad(params, batch)
    plain_loss, plain_grads = network.compute_loss_and_grad(params, batch)
    assert loss == pytest.approx(plain_loss, rel=1e-13)
    for grad, expected in zip(grads, plain_grads, strict=True):
        assert_allclose(np.asarray(grad), expected, rtol=0, atol=1e-14)


def test_optimizer_paths(tmp_path):
    steps = optimizer_paths.main(tmp_path / "paths.png")
    assert list(steps) == optimizer_paths.ORDER.split()
    assert all(min(row.values()) <= optimizer_paths.STEPS for row in steps.values())
    assert steps["Momentum"]["Ravine"] < steps["SGD"]["Ravine"]
    assert steps["Adam"]["Plateau"] < steps["Momentum"]["Plateau"]
    assert image.imread(tmp_path / "paths.png").std() > 0.1
