"""Tune an advantage actor-critic on Gymnasium's CartPole, with and without PBT."""

import gymnasium
import numpy as np

import fastopt
import network
from fastopt import tune
from pbt_comparison import Problem, compare_methods, create_parser

SPACE = {
    "lr": tune.loguniform(1e-5, 1e-2),
    "entropy_cost": tune.loguniform(1e-4, 1e-1),
    "unroll": tune.randint(5, 50),
}
ENV_COUNT, HIDDEN_SIZE, DISCOUNT = 8, 64, 0.99
# In much shorter rounds, a member that has stopped learning ranks as well as one that still learns.
STEPS_PER_ROUND = 1000
VALIDATION_EPISODE_COUNT, TEST_EPISODE_COUNT = 5, 100
REWARD_SCALE = 0.1  # It keeps the value targets small enough for a small network.


class VectorEnv:
    """Parallel environments. After an episode ends, that environment's next step is an inactive reset."""

    def __init__(self, env_count, rng):
        self.env = gymnasium.make_vec("CartPole-v1", env_count, vectorization_mode="vector_entry_point")
        self.observations, _ = self.env.reset(seed=int(rng.integers(2**31)))
        self.is_active = np.ones(env_count, bool)

    def step(self, actor, rng):
        """Sample actions from `actor`, and return `(observations, actions, is_active, terminated)`."""
        observations, is_active = self.observations, self.is_active
        logits = network.run_forward(actor, observations)[-1]
        actions = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        self.observations, _, terminated, truncated, _ = self.env.step(actions)
        self.is_active = ~(terminated | truncated)
        return observations, actions, is_active, terminated


def compute_gradients(actor, critic, rollout, last_observations, entropy_cost):
    """Return the gradients of `actor` and `critic` for a list of results of `VectorEnv.step`."""
    observations, actions, is_active, terminated = map(np.array, zip(*rollout, strict=True))
    values = network.run_forward(critic, np.concatenate([observations, last_observations[None]]))[-1][..., 0]
    returns = values.copy()
    for step in reversed(range(len(rollout))):
        # The step after a truncation is inactive, so the return bootstraps from the critic's value there.
        step_return = REWARD_SCALE + DISCOUNT * ~terminated[step] * returns[step + 1]
        returns[step] = np.where(is_active[step], step_return, values[step])
    observations, actions = observations[is_active], actions[is_active]
    advantages = (returns - values)[:-1][is_active][:, None]

    logits = network.run_forward(actor, observations)[-1]
    log_probs = logits - np.logaddexp(logits[:, :1], logits[:, 1:])
    probs = np.exp(log_probs)
    entropy = -(probs * log_probs).sum(axis=1, keepdims=True)
    logits_grad = advantages * (probs - np.eye(2)[actions]) + entropy_cost * probs * (log_probs + entropy)
    return [
        backpropagate(actor, observations, logits_grad / is_active.size),
        backpropagate(critic, observations, -advantages / is_active.size),
    ]


def backpropagate(params, x, output_grad):
    """Return the parameter gradients of an MLP with one hidden layer."""
    hidden = network.run_forward(params, x)[1]
    hidden_grad = (output_grad @ params[2].T) * (hidden > 0)
    return [x.T @ hidden_grad, hidden_grad.sum(axis=0), hidden.T @ output_grad, output_grad.sum(axis=0)]


def init(config, rng):
    actor, critic = (network.init_params([4, HIDDEN_SIZE, output_size], rng) for output_size in (2, 1))
    return fastopt.RMSprop([actor, critic], eps=1e-5, clip_norm=0.5), VectorEnv(ENV_COUNT, rng)


def train(state, config, rng):
    optimizer, envs = state
    optimizer.lr = config["lr"]
    actor, critic = optimizer.params
    for start in range(0, STEPS_PER_ROUND, config["unroll"]):
        rollout = [envs.step(actor, rng) for _ in range(min(config["unroll"], STEPS_PER_ROUND - start))]
        optimizer.step(compute_gradients(actor, critic, rollout, envs.observations, config["entropy_cost"]))
    return state, None


def measure_episode_length(state, episode_count, rng):
    """Return the mean length of `episode_count` new episodes, which is at most 500."""
    actor, envs = state[0].params[0], VectorEnv(episode_count, rng)
    is_running, lengths = np.ones(episode_count, bool), np.zeros(episode_count)
    while is_running.any():
        lengths += is_running
        envs.step(actor, rng)
        is_running &= envs.is_active
    return lengths.mean()


def evaluate(state, config, rng):
    """Score new episodes. Those of training are stale, since older weights produced most of them."""
    return measure_episode_length(state, VALIDATION_EPISODE_COUNT, rng)


def test(state, config):
    return measure_episode_length(state, TEST_EPISODE_COUNT, np.random.default_rng(2017))


def main(argv=None):
    # Costs are in environment steps.
    costs = ENV_COUNT * STEPS_PER_ROUND, lambda score: VALIDATION_EPISODE_COUNT * score
    problem = Problem("cartpole", SPACE, init, train, evaluate, test, *costs, tune.Race())
    return compare_methods(problem, create_parser(__doc__, population=15, rounds=5).parse_args(argv))


if __name__ == "__main__":
    main()
