"""The Stable-Baselines3 section of docs/torch.md."""

import re
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.usefixtures("one_torch_thread"),
    pytest.mark.filterwarnings("ignore"),
]

PAGE = (Path(__file__).parents[2] / "docs" / "torch.md").read_text(encoding="utf-8")


def test_documented_ppo_matches_default_and_resumes(tmp_path):
    import torch
    from stable_baselines3 import PPO

    import fastopt.torch

    namespace = {"fastopt": fastopt}
    exec(re.search(r"## Stable-Baselines3.*?```py\n(.*?)```", PAGE, re.DOTALL)[1], namespace)
    model = namespace["model"]
    expected = PPO("MlpPolicy", "CartPole-v1", n_steps=128, seed=0).learn(256)
    torch.testing.assert_close(model.policy.state_dict(), expected.policy.state_dict(), rtol=0, atol=1e-6)

    model.save(tmp_path / "model")
    loaded = PPO.load(tmp_path / "model").policy.optimizer
    assert type(loaded) is fastopt.torch.Adam
    assert loaded.step_count == model.policy.optimizer.step_count > 0

    without_eps = PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"optimizer_class": fastopt.torch.Adam})
    assert (without_eps.policy.optimizer.defaults["eps"], loaded.param_groups[0]["eps"]) == (1e-8, 1e-5)
