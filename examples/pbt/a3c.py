"""A3C (Mnih et al. 2016) on MinAtar (Young and Tian 2019), with and without PBT.

Each member forks actor processes. An actor copies the shared weights, collects a rollout, and applies its
gradient to the shared weights and the shared RMSprop state without locking.
"""

import copy
import math
import os
import traceback
import warnings
from functools import partial

import minatar
import torch
from agents import AgentSystem, RolloutCollector, compute_policy_loss, compute_value_loss
from experiment import compare_methods, create_parser, parse_positive_int
from torch import nn

from fastopt import tune

ENVS_PER_ACTOR, HIDDEN_SIZE, DISCOUNT = 16, 128, 0.99
MAX_EPISODE_STEPS = 2500


class MinAtarEnv:
    def __init__(self, game, seed):
        self.env = minatar.Environment(game)
        self.env.seed(seed)
        self._actions = self.env.minimal_action_set()
        self.action_count = len(self._actions)

    def reset(self):
        self.env.reset()
        self._step_count = 0
        return self.env.state()

    def step(self, action):
        reward, terminated = self.env.act(self._actions[action])
        self._step_count += 1
        return self.env.state(), reward, terminated or self._step_count == MAX_EPISODE_STEPS


class Agent(nn.Module):
    """An MLP that outputs the policy's logits and the value."""

    def __init__(self, observation_shape, action_count):
        super().__init__()
        self.body = nn.Linear(math.prod(observation_shape), HIDDEN_SIZE)
        self.heads = nn.Linear(HIDDEN_SIZE, action_count + 1)

    def create_recurrent_state(self, env_count):
        return ()

    def forward(self, agent_input, recurrent_state):
        heads = self.heads(self.body(agent_input.observation.flatten(-3)).relu())
        return (heads[..., 1:], heads[..., 0]), ()


def run_actor(shared_agent, optimizer, create_env, step_count, config, rng):
    """Take `step_count` environment steps, and update `shared_agent` after each rollout."""
    local_agent = copy.deepcopy(shared_agent)
    local_params, shared_params = list(local_agent.parameters()), list(shared_agent.parameters())
    collector = RolloutCollector(local_agent, create_env, ENVS_PER_ACTOR, rng)
    # Acting needs no autograd graph: one forward pass over the whole rollout is cheaper.
    for rollout in torch.no_grad()(collector.iterate_rollouts)(step_count, config["unroll"]):
        (logits, values), _ = local_agent(rollout.inputs, ())
        advantages, value_loss = compute_value_loss(values, rollout.rewards, rollout.not_done, DISCOUNT)
        loss = value_loss + compute_policy_loss(logits, rollout.actions, advantages, config["entropy_cost"])
        for shared_param, grad in zip(shared_params, torch.autograd.grad(loss, local_params), strict=True):
            shared_param.grad = grad
        optimizer.step()
        for local_param, shared_param in zip(local_params, shared_params, strict=True):
            local_param.detach().copy_(shared_param.detach())


def fork_process(function, *args):
    """Call `function(*args)` in a child process, and return the child's pid.

    `multiprocessing` cannot do this in a Dask worker, which is a daemon process.
    """
    # Python warns that the child inherits none of the parent's threads.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if child_pid := os.fork():
            return child_pid
    try:
        torch.set_num_threads(1)  # Otherwise torch would wait for the threads that the fork did not copy.
        function(*args)
        os._exit(0)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


class A3C(AgentSystem):
    space = {
        "lr": tune.loguniform(1e-4, 2e-2),
        "entropy_cost": tune.loguniform(1e-3, 1e-1),
        "unroll": tune.randint(5, 50),
    }
    create_agent = Agent

    def __init__(self, game, steps_per_round, actor_count):
        super().__init__(partial(MinAtarEnv, game), steps_per_round)
        self.name, self.actor_count = f"a3c-{game}", actor_count

    def train(self, state, config, rng):
        agent, optimizer = state
        optimizer.param_groups[0]["lr"] = config["lr"]
        agent.share_memory()
        optimizer.share_memory()
        steps_per_actor = math.ceil(self.steps_per_round / self.actor_count)
        actor_args = agent, optimizer, self.create_env, steps_per_actor, config
        pids = [fork_process(run_actor, *actor_args, actor_rng) for actor_rng in rng.spawn(self.actor_count)]
        exit_codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        if any(exit_codes):
            raise RuntimeError(f"an actor failed: the exit codes are {exit_codes}")
        return state, None


def main(argv=None):
    parser = create_parser(__doc__, population=8, paper_population=30, rounds=20, steps=50_000)
    games = ["asterix", "breakout", "freeway", "seaquest", "space_invaders"]
    parser.add_argument("--game", choices=games, default="breakout", help="the MinAtar game (%(default)s)")
    parser.add_argument(
        "--actors", type=parse_positive_int, default=2, help="actor processes per member (%(default)s)"
    )
    args = parser.parse_args(argv)
    return compare_methods(A3C(args.game, args.steps, args.actors), args)


if __name__ == "__main__":
    main()
