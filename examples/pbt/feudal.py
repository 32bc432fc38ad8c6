"""Feudal Networks (Vezhnevets et al. 2017) in a MiniGrid maze with sparse reward, with and without PBT.

A manager outputs goals, which are directions in a latent state space, and learns to predict advantageous
transitions. A worker acts, and gets an intrinsic reward for following the goals. No gradient flows from the
worker to the manager.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from agents import AgentSystem, RolloutCollector, compute_policy_loss, compute_value_loss
from experiment import compare_methods, create_parser, seed_torch
from mazes import MazeEnv, add_maze_argument
from torch import nn
from torch.nn import functional

from fastopt import tune

ENV_COUNT, ROLLOUT_LENGTH = 32, 16
HIDDEN_SIZE, LATENT_SIZE, EMBEDDING_SIZE = 64, 32, 16
HORIZON = 4  # The number of steps for which a goal holds, and the dilation of the manager's LSTM.
MANAGER_DISCOUNT, WORKER_DISCOUNT = 0.99, 0.95
RANDOM_GOAL_PROBABILITY = 0.05


class AgentOutputs(NamedTuple):
    logits: torch.Tensor
    worker_values: torch.Tensor  # The last axis holds the extrinsic and the intrinsic value.
    manager_value: torch.Tensor
    latent: torch.Tensor
    goal: torch.Tensor
    intrinsic_reward: torch.Tensor  # For the transition into this step.


def append_to_queue(queue, item):
    """Return `queue` without its oldest entry along axis 0, and with `item` as its newest."""
    return torch.cat([queue[1:], item[None]])


def compute_cosine(displacements, goals):
    """Return the cosine similarity with `goals`, whose norm is 1 or 0. It is 0 if either vector is 0."""
    return (functional.normalize(displacements, dim=-1) * goals).sum(-1)


class DilatedLSTM(nn.LSTMCell):
    """An LSTM with a queue of states, of which each step updates the oldest. The output is their sum."""

    def forward(self, inputs, hidden_queue, cell_queue):
        hidden, cell = super().forward(inputs, (hidden_queue[0], cell_queue[0]))
        hidden_queue = append_to_queue(hidden_queue, hidden)
        return hidden_queue.sum(0), hidden_queue, append_to_queue(cell_queue, cell)


class Agent(nn.Module):
    def __init__(self, observation_shape, action_count, use_manager=True):
        super().__init__()
        self.use_manager = use_manager
        self.encoder = nn.Linear(math.prod(observation_shape), HIDDEN_SIZE)
        self.latent_projection = nn.Linear(HIDDEN_SIZE, LATENT_SIZE)
        self.manager = DilatedLSTM(LATENT_SIZE, LATENT_SIZE)
        self.manager_value = nn.Linear(LATENT_SIZE, 1)
        self.worker = nn.LSTMCell(HIDDEN_SIZE, HIDDEN_SIZE)
        self.action_embeddings = nn.Linear(HIDDEN_SIZE, action_count * EMBEDDING_SIZE)
        # A bias would let the worker ignore the goals.
        self.goal_embedding = nn.Linear(LATENT_SIZE, EMBEDDING_SIZE, bias=False)
        self.worker_values = nn.Linear(HIDDEN_SIZE + EMBEDDING_SIZE, 2)

    def create_recurrent_state(self, env_count):
        """Return the worker's LSTM state, then queues of the manager's LSTM states, latents and goals."""
        return *torch.zeros(2, env_count, HIDDEN_SIZE), *torch.zeros(4, HORIZON, env_count, LATENT_SIZE)

    def forward(self, agent_input, recurrent_state):
        mask = agent_input.mask[:, None]
        hidden, cell, hidden_queue, cell_queue, latents, goals = (tensor * mask for tensor in recurrent_state)
        features = self.encoder(agent_input.observation.flatten(1)).relu()

        latent = self.latent_projection(features).relu()
        manager_output, hidden_queue, cell_queue = self.manager(latent, hidden_queue, cell_queue)
        goal, latent = functional.normalize(manager_output, dim=-1), latent.detach()
        intrinsic_reward = compute_cosine(latent - latents, goals).mean(0)
        latents = append_to_queue(latents, latent)
        goals = append_to_queue(goals, self._select_worker_goal(goal.detach()))

        hidden, cell = self.worker(features, (hidden, cell))
        goal_embedding = self.goal_embedding(goals.sum(0))
        action_embeddings = self.action_embeddings(hidden).unflatten(1, (-1, EMBEDDING_SIZE))
        logits = (action_embeddings * goal_embedding[:, None]).sum(-1)
        worker_values = self.worker_values(torch.cat([hidden, goal_embedding.detach()], 1))
        manager_value = self.manager_value(manager_output)[:, 0]
        outputs = AgentOutputs(logits, worker_values, manager_value, latent, goal, intrinsic_reward)
        return outputs, (hidden, cell, hidden_queue, cell_queue, latents, goals)

    def _select_worker_goal(self, goal):
        """Return the manager's `goal`, at times a random one in training, or without a manager a constant."""
        if not self.use_manager:
            return torch.full_like(goal, LATENT_SIZE**-0.5)
        if not self.training:
            return goal
        random_goal = functional.normalize(torch.randn_like(goal), dim=-1)
        return torch.where(torch.rand(len(goal), 1) < RANDOM_GOAL_PROBABILITY, random_goal, goal)


def compute_manager_loss(latents, goals, not_done, advantages):
    """Return the loss of the transition policy gradient.

    A transition spans `HORIZON` steps, or fewer where the episode or the rollout ends.
    """
    end_latents = latents
    for _ in range(HORIZON):
        advanced = torch.where(not_done[..., None] > 0, end_latents[1:], latents[:-1])
        end_latents = torch.cat([advanced, latents[-1:]])
    return -(advantages * compute_cosine((end_latents - latents)[:-1].detach(), goals[:-1])).mean()


def compute_loss(rollout, config, use_manager):
    outputs, rewards, not_done = AgentOutputs(*rollout.outputs), rollout.rewards, rollout.not_done
    extrinsic_values, intrinsic_values = outputs.worker_values.unbind(-1)
    advantages, loss = compute_value_loss(extrinsic_values, rewards, not_done, WORKER_DISCOUNT)
    if use_manager:
        # This scale limits the intrinsic return to 1, like the extrinsic return.
        intrinsic_rewards = (1 - WORKER_DISCOUNT) * outputs.intrinsic_reward[1:]
        intrinsic_advantages, intrinsic_value_loss = compute_value_loss(
            intrinsic_values, intrinsic_rewards, not_done, WORKER_DISCOUNT
        )
        advantages = advantages + config["intrinsic_weight"] * intrinsic_advantages
        manager_advantages, manager_value_loss = compute_value_loss(
            outputs.manager_value, rewards, not_done, MANAGER_DISCOUNT
        )
        manager_loss = compute_manager_loss(outputs.latent, outputs.goal, not_done, manager_advantages)
        loss += intrinsic_value_loss + manager_value_loss + manager_loss
    return loss + compute_policy_loss(outputs.logits, rollout.actions, advantages, config["entropy_cost"])


class Feudal(AgentSystem):
    space = {
        "lr": tune.loguniform(1e-4, 1e-2),
        "entropy_cost": tune.loguniform(5e-4, 2e-2),
        "intrinsic_weight": tune.uniform(0, 1),
    }

    def __init__(self, game, steps_per_round, use_manager):
        super().__init__(partial(MazeEnv, game), steps_per_round)
        self.name, self.use_manager = f"feudal-{game}{'' if use_manager else '-no-manager'}", use_manager

    def create_agent(self, observation_shape, action_count):
        return Agent(observation_shape, action_count, self.use_manager)

    def train(self, state, config, rng):
        agent, optimizer = state
        seed_torch(rng)
        optimizer.param_groups[0]["lr"] = config["lr"]
        collector = RolloutCollector(agent.train(), self.create_env, ENV_COUNT, rng)
        for rollout in collector.iterate_rollouts(self.steps_per_round, ROLLOUT_LENGTH):
            compute_loss(rollout, config, self.use_manager).backward()
            optimizer.step()
            optimizer.zero_grad()
        return state, None


def main(argv=None):
    parser = create_parser(__doc__, population=8, paper_population=80, rounds=25, steps=12_800)
    add_maze_argument(parser, "DoorKey-6x6")
    parser.add_argument("--no-manager", action="store_true", help="give the worker one constant goal")
    args = parser.parse_args(argv)
    return compare_methods(Feudal(args.game, args.steps, not args.no_manager), args)


if __name__ == "__main__":
    main()
