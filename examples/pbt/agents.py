"""Rollout collection, discounted returns, actor-critic losses and evaluation for the three RL agents.

An environment has `action_count`; `reset()`, which returns an observation; and `step(action)`, which returns
`(observation, reward, done)`. An agent has `create_recurrent_state(env_count)`, and maps an `AgentInput` and
its recurrent state to a tuple of outputs, logits first, and the next recurrent state. The leading axes of a
rollout's tensors are `(time, env)`.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from experiment import TEST_SEED, System, seed_torch

import fastopt.torch

VALIDATION_EPISODE_COUNT, TEST_EPISODE_COUNT = 32, 500
VALUE_LOSS_WEIGHT = 0.5


class AgentInput(NamedTuple):
    observation: torch.Tensor
    last_action: torch.Tensor
    mask: torch.Tensor  # 0 at the first step of an episode, and 1 afterwards.


class Rollout(NamedTuple):
    """Consecutive steps. `inputs` and `outputs` have one more step than `rewards`, for bootstrapping."""

    inputs: AgentInput
    outputs: tuple
    rewards: torch.Tensor

    @property
    def actions(self):
        return self.inputs.last_action[1:]

    @property
    def not_done(self):
        return self.inputs.mask[1:]


def stack_steps(steps):
    """Stack a list of tuples of tensors into one tuple of tensors with a leading time axis."""
    return tuple(map(torch.stack, zip(*steps, strict=True)))


class RolloutCollector:
    """Runs an agent in `env_count` environments, each of which resets when its episode ends."""

    def __init__(self, agent, create_env, env_count, rng):
        self.agent, self.rng = agent, rng
        self.recurrent_state = agent.create_recurrent_state(env_count)
        self.envs = [create_env(int(seed)) for seed in rng.integers(2**31, size=env_count)]
        self.observations = np.array([env.reset() for env in self.envs])
        self._update_input(np.zeros(env_count, np.int64), np.zeros(env_count, np.float32))

    def _update_input(self, actions, mask):
        arrays = self.observations.astype(np.float32), actions, mask
        self.agent_input = AgentInput(*map(torch.from_numpy, arrays))

    def step(self, env_indices=None):
        """Step the environments in `env_indices`, or all. Return the agent's outputs and the rewards."""
        outputs, self.recurrent_state = self.agent(self.agent_input, self.recurrent_state)
        logits = outputs[0].detach().numpy()
        if not np.isfinite(logits).all():
            raise FloatingPointError("the policy has diverged: its logits are not finite")
        actions = (logits + self.rng.gumbel(size=logits.shape)).argmax(axis=1)
        rewards, mask = np.zeros(len(actions), np.float32), np.ones(len(actions), np.float32)
        action_list = actions.tolist()
        for index in range(len(self.envs)) if env_indices is None else env_indices:
            observation, rewards[index], done = self.envs[index].step(action_list[index])
            if done:
                observation, mask[index] = self.envs[index].reset(), 0
            self.observations[index] = observation
        self._update_input(actions, mask)
        return outputs, rewards

    def collect_rollout(self, length):
        self.recurrent_state = tuple(tensor.detach() for tensor in self.recurrent_state)
        inputs, outputs, rewards = [self.agent_input], [], []
        for _ in range(length):
            step_outputs, step_rewards = self.step()
            inputs.append(self.agent_input)
            outputs.append(step_outputs)
            rewards.append(step_rewards)
        with torch.no_grad():
            outputs.append(self.agent(self.agent_input, self.recurrent_state)[0])
        return Rollout(
            AgentInput(*stack_steps(inputs)), stack_steps(outputs), torch.from_numpy(np.array(rewards))
        )

    def iterate_rollouts(self, total_steps, length):
        """Yield rollouts of up to `length` steps until the environments have taken `total_steps` in all."""
        steps_per_env = math.ceil(total_steps / len(self.envs))
        for start in range(0, steps_per_env, length):
            yield self.collect_rollout(min(length, steps_per_env - start))


@torch.no_grad()
def evaluate_agent(agent, create_env, episode_count, rng):
    """Return the mean total reward of `episode_count` new episodes."""
    collector = RolloutCollector(agent, create_env, episode_count, rng)
    active_indices, total_reward = np.arange(episode_count), 0.0
    while len(active_indices):
        total_reward += collector.step(active_indices.tolist())[1].sum(dtype=float)
        active_indices = active_indices[collector.agent_input.mask.numpy()[active_indices] > 0]
    return total_reward / episode_count


def compute_returns(rewards, not_done, bootstrap_value, discount):
    """Return the n-step returns. An episode that outlasts the rollout ends in `bootstrap_value`."""
    rewards, discounts = rewards.numpy(), discount * not_done.numpy()
    returns, next_return = np.empty_like(rewards), bootstrap_value.detach().numpy()
    for step in reversed(range(len(rewards))):
        returns[step] = next_return = rewards[step] + discounts[step] * next_return
    return torch.from_numpy(returns)


def compute_value_loss(values, rewards, not_done, discount):
    """Return the detached advantages and the critic's loss. `values` has one more step than `rewards`."""
    errors = compute_returns(rewards, not_done, values[-1], discount) - values[:-1]
    return errors.detach(), VALUE_LOSS_WEIGHT * errors.square().mean()


def compute_policy_loss(logits, actions, advantages, entropy_cost):
    """Return the policy gradient loss with an entropy bonus. `logits` has one more step than `actions`."""
    log_probs = logits[:-1].log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return -(log_probs.gather(-1, actions[..., None])[..., 0] * advantages + entropy_cost * entropy).mean()


class RandomAgent:
    """The uniformly random policy."""

    def __init__(self, action_count):
        self.action_count = action_count

    def create_recurrent_state(self, env_count):
        return ()

    def __call__(self, agent_input, recurrent_state):
        return (torch.zeros(len(agent_input.observation), self.action_count),), ()


class AgentSystem(System):
    """An RL system, whose state is `(agent, optimizer)`.

    A subclass defines `create_agent(observation_shape, action_count)` and `train`.
    """

    score_name = "mean episode reward"

    def __init__(self, create_env, steps_per_round):
        self.create_env, self.steps_per_round = create_env, steps_per_round

    def init(self, config, rng):
        seed_torch(rng)
        env = self.create_env(0)
        agent = self.create_agent(env.reset().shape, env.action_count)
        return agent, fastopt.torch.RMSprop(agent.parameters(), alpha=0.99, eps=1e-5, clip_norm=0.5)

    def evaluate(self, state, config, rng):
        return evaluate_agent(state[0].eval(), self.create_env, VALIDATION_EPISODE_COUNT, rng)

    def test(self, state, config):
        rng = np.random.default_rng(TEST_SEED)
        return evaluate_agent(state[0].eval(), self.create_env, TEST_EPISODE_COUNT, rng)

    def compute_baselines(self):
        agent, rng = RandomAgent(self.create_env(0).action_count), np.random.default_rng(TEST_SEED)
        return {"Random policy": evaluate_agent(agent, self.create_env, TEST_EPISODE_COUNT, rng)}
