"""UNREAL (Jaderberg et al. 2017) in a MiniGrid maze, with and without PBT.

An LSTM actor-critic also learns three auxiliary tasks from a replay buffer: pixel control, which maximizes
the change in each cell of the observation; reward prediction from three observations; and value replay.
"""

import math
from functools import partial

import numpy as np
import torch
from agents import (
    AgentInput,
    AgentSystem,
    RolloutCollector,
    compute_policy_loss,
    compute_returns,
    compute_value_loss,
)
from experiment import compare_methods, create_parser
from mazes import MazeEnv, add_maze_argument
from torch import nn
from torch.nn import functional

from fastopt import tune

ENV_COUNT, HIDDEN_SIZE, DISCOUNT = 32, 64, 0.95
REPLAY_CAPACITY = 500  # Steps per environment.
PIXEL_DISCOUNT, PIXEL_LOSS_WEIGHT, REWARD_LOSS_WEIGHT = 0.9, 0.1, 0.1
HISTORY_LENGTH = 3  # The number of observations from which a reward is predicted.


class Agent(nn.Module):
    def __init__(self, observation_shape, action_count):
        super().__init__()
        self.action_count, self.grid_shape = action_count, observation_shape[:2]
        self.encoder = nn.Sequential(
            nn.Flatten(-3), nn.Linear(math.prod(observation_shape), HIDDEN_SIZE), nn.ReLU()
        )
        self.lstm = nn.LSTMCell(HIDDEN_SIZE + action_count, HIDDEN_SIZE)
        self.heads = nn.Linear(HIDDEN_SIZE, action_count + 1)
        self.pixel_head = nn.Linear(HIDDEN_SIZE, (action_count + 1) * math.prod(self.grid_shape))
        self.reward_head = nn.Sequential(
            nn.Linear(HISTORY_LENGTH * HIDDEN_SIZE, HIDDEN_SIZE), nn.ReLU(), nn.Linear(HIDDEN_SIZE, 2)
        )

    def create_recurrent_state(self, env_count):
        return torch.zeros(env_count, HIDDEN_SIZE), torch.zeros(env_count, HIDDEN_SIZE)

    def forward(self, agent_input, recurrent_state):
        recurrent_state = self._step_lstm(self._encode_input(agent_input), agent_input.mask, recurrent_state)
        return self.predict_logits_and_value(recurrent_state[0]), recurrent_state

    def run_sequence(self, inputs, recurrent_state):
        """Return the LSTM's outputs for a sequence of `inputs`, in shape `(time, env, HIDDEN_SIZE)`."""
        outputs = []
        for features, mask in zip(self._encode_input(inputs), inputs.mask, strict=True):
            recurrent_state = self._step_lstm(features, mask, recurrent_state)
            outputs.append(recurrent_state[0])
        return torch.stack(outputs)

    def _encode_input(self, agent_input):
        last_action = functional.one_hot(agent_input.last_action, self.action_count)
        return torch.cat(
            [self.encoder(agent_input.observation), last_action * agent_input.mask[..., None]], -1
        )

    def _step_lstm(self, features, mask, recurrent_state):
        hidden, cell = recurrent_state
        return self.lstm(features, (hidden * mask[:, None], cell * mask[:, None]))

    def predict_logits_and_value(self, hidden):
        heads = self.heads(hidden)
        return heads[..., 1:], heads[..., 0]

    def predict_pixel_q_values(self, hidden):
        """Return the dueling head's Q-values, in shape `(time, env, action, row, column)`."""
        maps = self.pixel_head(hidden).unflatten(-1, (-1, *self.grid_shape))
        value, advantages = maps[:, :, :1], maps[:, :, 1:]
        return value + advantages - advantages.mean(2, keepdim=True)

    def predict_reward(self, observations):
        """Return the logits of zero and nonzero reward. The leading axes are `(HISTORY_LENGTH, batch)`."""
        return self.reward_head(self.encoder(observations).transpose(0, 1).flatten(1))


class ReplayBuffer:
    """A ring buffer of the last `capacity` inputs of each environment, and of the reward after each."""

    def __init__(self, example_input, capacity):
        self.capacity, self.step_count = capacity, 0
        self.inputs = AgentInput(*(tensor.new_zeros(capacity, *tensor.shape) for tensor in example_input))
        self.rewards = torch.zeros(capacity, len(example_input.mask))

    def add_rollout(self, rollout):
        indices = (self.step_count + torch.arange(len(rollout.rewards))) % self.capacity
        for buffer, tensor in zip(self.inputs, rollout.inputs, strict=True):
            buffer[indices] = tensor[:-1]
        self.rewards[indices] = rollout.rewards
        self.step_count += len(indices)

    def _get_start_steps(self, length):
        """Return the steps at which a stored sequence of `length` steps can start."""
        return np.arange(max(0, self.step_count - self.capacity), self.step_count - length + 1)

    def _read_sequences(self, start_steps, env_indices, length):
        step_indices = (start_steps + np.arange(length)[:, None]) % self.capacity
        index = torch.from_numpy(step_indices), torch.tensor(env_indices)
        return AgentInput(*(buffer[index] for buffer in self.inputs)), self.rewards[index]

    def sample_sequences(self, length, rng):
        """Return `length` consecutive inputs of each environment, and the rewards between them."""
        env_indices = np.arange(self.rewards.shape[1])
        start_steps = rng.choice(self._get_start_steps(length), len(env_indices))
        inputs, rewards = self._read_sequences(start_steps, env_indices, length)
        return inputs, rewards[:-1]

    def sample_reward_histories(self, count, rng):
        """Return sequences of `HISTORY_LENGTH` observations, and whether a reward followed each.

        No sequence crosses an episode boundary. If the buffer has any reward, half of them precede one.
        """
        start_steps, mask = self._get_start_steps(HISTORY_LENGTH), self.inputs.mask.numpy()
        later_masks = [mask[(start_steps + offset) % self.capacity] for offset in range(1, HISTORY_LENGTH)]
        is_valid = np.all(later_masks, axis=0)
        is_rewarded = self.rewards.numpy()[(start_steps + HISTORY_LENGTH - 1) % self.capacity] != 0
        pools = [np.flatnonzero(is_valid & is_rewarded), np.flatnonzero(is_valid & ~is_rewarded)]
        pools = [pool for pool in pools if len(pool)]
        samples = np.concatenate([rng.choice(pool, count // len(pools)) for pool in pools])
        start_indices, env_indices = np.unravel_index(samples, is_valid.shape)
        inputs, rewards = self._read_sequences(start_steps[start_indices], env_indices, HISTORY_LENGTH)
        return inputs.observation, (rewards[-1] != 0).long()


def compute_pixel_targets(inputs, last_q_values):
    """Return n-step Q-learning targets. A cell's reward is the mean absolute change of its channels."""
    not_done = inputs.mask[1:, :, None, None]
    changes = inputs.observation.diff(dim=0).abs().mean(-1) * not_done  # A reset does not count as a change.
    return compute_returns(changes, not_done, last_q_values.amax(1), PIXEL_DISCOUNT)


def compute_auxiliary_loss(agent, replay_buffer, length, rng):
    inputs, rewards = replay_buffer.sample_sequences(length + 1, rng)
    hidden = agent.run_sequence(inputs, agent.create_recurrent_state(rewards.shape[1]))
    _, values = agent.predict_logits_and_value(hidden)
    _, value_replay_loss = compute_value_loss(values, rewards, inputs.mask[1:], DISCOUNT)

    q_values = agent.predict_pixel_q_values(hidden)
    action_q_values = q_values[:-1].take_along_dim(inputs.last_action[1:, :, None, None, None], 2)[:, :, 0]
    pixel_loss = functional.mse_loss(action_q_values, compute_pixel_targets(inputs, q_values[-1]))

    observations, reward_labels = replay_buffer.sample_reward_histories(ENV_COUNT, rng)
    reward_loss = functional.cross_entropy(agent.predict_reward(observations), reward_labels)
    return value_replay_loss + PIXEL_LOSS_WEIGHT * pixel_loss + REWARD_LOSS_WEIGHT * reward_loss


class Unreal(AgentSystem):
    space = {
        "lr": tune.loguniform(1e-4, 1e-2),
        "entropy_cost": tune.loguniform(5e-4, 2e-2),
        "unroll": tune.randint(5, 50),
    }
    create_agent = Agent

    def __init__(self, game, steps_per_round, use_auxiliary_tasks):
        super().__init__(partial(MazeEnv, game), steps_per_round)
        self.name = f"unreal-{game}{'' if use_auxiliary_tasks else '-no-auxiliary'}"
        self.use_auxiliary_tasks = use_auxiliary_tasks

    def train(self, state, config, rng):
        agent, optimizer = state
        optimizer.param_groups[0]["lr"] = config["lr"]
        collector = RolloutCollector(agent, self.create_env, ENV_COUNT, rng)
        # Each round starts with an empty buffer, which keeps it out of the saved state.
        replay_buffer = ReplayBuffer(collector.agent_input, REPLAY_CAPACITY)
        for rollout in collector.iterate_rollouts(self.steps_per_round, config["unroll"]):
            logits, values = rollout.outputs
            advantages, loss = compute_value_loss(values, rollout.rewards, rollout.not_done, DISCOUNT)
            loss += compute_policy_loss(logits, rollout.actions, advantages, config["entropy_cost"])
            if self.use_auxiliary_tasks:
                replay_buffer.add_rollout(rollout)
                if replay_buffer.step_count > config["unroll"]:
                    loss += compute_auxiliary_loss(agent, replay_buffer, config["unroll"], rng)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return state, None


def main(argv=None):
    parser = create_parser(__doc__, population=8, paper_population=40, rounds=30, steps=12_800)
    add_maze_argument(parser, "DoorKey-6x6")
    parser.add_argument("--no-auxiliary", action="store_true", help="train the plain LSTM actor-critic")
    args = parser.parse_args(argv)
    return compare_methods(Unreal(args.game, args.steps, not args.no_auxiliary), args)


if __name__ == "__main__":
    main()
