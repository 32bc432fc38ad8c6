"""The NumPy examples of PBT learn, and write their plots."""

import matplotlib
import numpy as np
import pytest

import pbt_cartpole
import pbt_fashion_mnist
import pbt_toy
from fastopt import tune

matplotlib.use("agg")


def test_toy_problem_needs_exploration(tmp_path):
    scores = pbt_toy.main(["--seeds", "3", "--pictures", str(tmp_path)])
    assert scores["Grid search"] + scores["PBT without explore"] == pytest.approx([0.39] * 4)
    assert scores["PBT"] == pytest.approx([1.2] * 3, abs=1e-3)
    assert (tmp_path / "pbt_toy.png").exists()


def test_image_classifier_compares_methods_at_equal_compute(tmp_path):
    arguments = f"--digits --seeds 1 --population 5 --rounds 3 --pictures {tmp_path}"
    (pbt,), (search,), (cosine_search,) = pbt_fashion_mnist.main(arguments.split()).values()
    assert [record.config for record in search.history[:5]] == [record.config for record in pbt.history[:5]]
    assert 3 * len(search.history) >= len(pbt.history)
    assert min(search.test_score, cosine_search.test_score, pbt.test_score) > 0.7
    assert len(list(tmp_path.glob("*.png"))) == 2


@pytest.mark.slow
def test_actor_critic_learns_and_replays():
    (result,) = pbt_cartpole.main(["--seeds", "1", "--population", "5", "--rounds", "2"])["PBT"]
    assert result.test_score > 45  # A random policy lasts 22 steps.
    replayed = tune.replay(pbt_cartpole.init, pbt_cartpole.train, result)
    np.testing.assert_equal(replayed[0].params, result.best_state[0].params)


@pytest.mark.peers
def test_actor_critic_gradients_match_autograd(rng):
    import torch

    optimizer, envs = pbt_cartpole.init({}, rng)
    rollout = [envs.step(optimizer.params[0], rng) for _ in range(40)]
    actor, critic = (
        [torch.tensor(param, requires_grad=True) for param in params] for params in optimizer.params
    )

    def forward(params, x):
        return torch.relu(torch.from_numpy(x) @ params[0] + params[1]) @ params[2] + params[3]

    loss, returns = 0, forward(critic, envs.observations)[:, 0].detach()
    for observations, *arrays in reversed(rollout):
        actions, is_active, terminated = map(torch.from_numpy, arrays)
        policy = torch.distributions.Categorical(logits=forward(actor, observations))
        values = forward(critic, observations)[:, 0]
        returns = torch.where(is_active, 0.1 + 0.99 * ~terminated * returns, values.detach())
        advantages = returns - values
        losses = advantages**2 / 2 - advantages.detach() * policy.log_prob(actions) - 0.05 * policy.entropy()
        loss += losses[is_active].sum() / (40 * len(observations))
    loss.backward()
    actor_grads, critic_grads = pbt_cartpole.compute_gradients(
        *optimizer.params, rollout, envs.observations, 0.05
    )
    for grad, param in zip(actor_grads + critic_grads, actor + critic, strict=True):
        np.testing.assert_allclose(grad, param.grad, atol=2e-6)
