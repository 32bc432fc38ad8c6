"""The components of the PBT paper's five systems match reference calculations in plain loops."""

import itertools
import math

import numpy as np
import pytest

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close


def create_random_mask(*shape):
    return (torch.rand(shape) > 0.25).float()


def compute_reference_return(rewards, not_done, bootstrap_value, discount):
    total = 0.0
    for step, (reward, is_not_done) in enumerate(zip(rewards, not_done, strict=True)):
        total += discount**step * float(reward)
        if not is_not_done:
            return total
    return total + discount ** len(rewards) * float(bootstrap_value)


class CounterEnv:
    """An episode has three steps. The observation and the reward are the step count."""

    action_count = 2

    def __init__(self, seed):
        self.step_count = 0

    def reset(self):
        self.step_count = 0
        return np.zeros((1, 1, 1))

    def step(self, action):
        self.step_count += 1
        return np.full((1, 1, 1), self.step_count), self.step_count, self.step_count == 3


def test_returns_stop_at_episode_end(import_example):
    rewards, not_done, bootstrap_values = torch.randn(9, 4), create_random_mask(9, 4), torch.randn(4)
    actual = import_example("agents").compute_returns(rewards, not_done, bootstrap_values, 0.9)
    for step, env in np.ndindex(9, 4):
        expected = compute_reference_return(
            rewards[step:, env], not_done[step:, env], bootstrap_values[env], 0.9
        )
        assert actual[step, env] == pytest.approx(expected, abs=1e-5)


def test_policy_loss_matches_torch_categorical(import_example):
    logits, actions, advantages = torch.randn(6, 3, 4), torch.randint(4, (5, 3)), torch.randn(5, 3)
    policy = torch.distributions.Categorical(logits=logits[:5])
    expected = -(policy.log_prob(actions) * advantages).mean() - 0.1 * policy.entropy().mean()
    assert_close(import_example("agents").compute_policy_loss(logits, actions, advantages, 0.1), expected)


def test_rollouts_are_contiguous_and_evaluation_counts_each_episode_once(import_example, rng):
    agents = import_example("agents")
    first, second = agents.RolloutCollector(agents.RandomAgent(2), CounterEnv, 2, rng).iterate_rollouts(14, 4)
    assert first.inputs.observation[:, 0].flatten().tolist() == [0, 1, 2, 0, 1]
    assert (first.rewards[:, 0].tolist(), first.not_done[:, 0].tolist()) == ([1, 2, 3, 1], [1, 1, 0, 1])
    assert second.rewards[:, 0].tolist() == [2, 3, 1]
    assert agents.evaluate_agent(agents.RandomAgent(2), CounterEnv, 5, rng) == 6


def test_a3c_actors_update_shared_weights_and_rmsprop_state(import_example, rng):
    system = import_example("a3c").A3C("breakout", 960, actor_count=3)
    agent, optimizer = state = system.init({}, rng)
    initial_weight = agent.heads.weight.detach().clone()
    system.train(state, {"lr": 1e-3, "entropy_cost": 0.01, "unroll": 5}, rng)
    assert (agent.heads.bias.grad, torch.equal(initial_weight, agent.heads.weight)) == (None, False)
    assert optimizer.state[agent.heads.bias]["square_avg"].min() > 0
    # Each actor takes 4 steps, and a data race may lose an increment.
    assert 4 < optimizer.state[agent.heads.bias]["step"] <= 12


def test_a3c_round_raises_if_actor_fails(import_example, rng):
    system = import_example("a3c").A3C("breakout", 320, actor_count=2)
    state = system.init({}, rng)
    state[0].heads.bias.detach().fill_(math.nan)
    with pytest.raises(RuntimeError, match="an actor failed"):
        system.train(state, {"lr": 1e-3, "entropy_cost": 0.01, "unroll": 5}, rng)


def test_cached_maze_observations_match_minigrid(import_example, rng):
    mazes = import_example("mazes")
    env, reference_env = mazes.MazeEnv("DoorKey-5x5", 3), mazes.gymnasium.make("MiniGrid-DoorKey-5x5-v0")
    observation, (expected, _), success_count = env.reset(), reference_env.reset(seed=3), 0
    for action in rng.integers(5, size=3000):
        np.testing.assert_array_equal(observation, mazes.encode_observation(expected["image"]))
        observation, reward, done = env.step(action)
        expected, expected_reward, terminated, truncated, _ = reference_env.step([0, 1, 2, 3, 5][action])
        assert (reward, done) == (expected_reward, terminated or truncated)
        success_count += terminated
        if done:
            observation, (expected, _) = env.reset(), reference_env.reset()
    assert success_count


def test_pixel_control_targets(import_example):
    observations, masks = torch.rand(6, 3, 2, 2, 4), create_random_mask(6, 3)
    last_q_values = torch.randn(3, 5, 2, 2)
    inputs = import_example("agents").AgentInput(observations, None, masks)
    actual = import_example("unreal").compute_pixel_targets(inputs, last_q_values)
    for start, env, row, column in np.ndindex(5, 3, 2, 2):
        cell, mask = observations[:, env, row, column], masks[:, env]
        changes = [
            sum(abs(cell[step + 1] - cell[step])) / 4 if mask[step + 1] else 0 for step in range(start, 5)
        ]
        bootstrap_value = max(last_q_values[env, :, row, column])
        expected = compute_reference_return(changes, mask[start + 1 :], bootstrap_value, 0.9)
        assert actual[start, env, row, column] == pytest.approx(expected, abs=1e-5)


def test_replay_buffer_samples_recent_sequences_and_balances_rewards(import_example, rng):
    agents, unreal = import_example("agents"), import_example("unreal")
    # Each observation is its step index, and an episode lasts ten steps.
    steps = torch.arange(41.0)[:, None].expand(-1, 2)
    inputs = agents.AgentInput(steps, steps.long(), (steps % 10 > 0).float())
    rewards = steps * (steps % 10 == 9)
    buffer = unreal.ReplayBuffer(agents.AgentInput(*(tensor[0] for tensor in inputs)), capacity=17)
    for start in range(0, 40, 5):
        rollout_inputs = agents.AgentInput(*(tensor[start : start + 6] for tensor in inputs))
        buffer.add_rollout(agents.Rollout(rollout_inputs, (), rewards[start : start + 5]))
    samples = [buffer.sample_sequences(4, rng) for _ in range(100)]
    assert {int(sampled_inputs.observation[0, 0]) for sampled_inputs, _ in samples} == set(range(23, 37))
    for sampled_inputs, sampled_rewards in samples:
        assert (sampled_inputs.observation.diff(dim=0) == 1).all()
        assert_close(sampled_rewards, rewards[sampled_inputs.observation[:-1].long(), 0])
    observations, reward_labels = buffer.sample_reward_histories(200, rng)
    assert (observations.diff(dim=0) == 1).all()
    assert (observations[0] // 10 == observations[-1] // 10).all()
    assert reward_labels.tolist() == (observations[-1] % 10 == 9).tolist()
    assert reward_labels.sum() == 100


@pytest.mark.parametrize("name", ["unreal", "feudal"])
def test_new_episode_resets_recurrent_state(name, import_example):
    agent = import_example(name).Agent((2, 2, 3), 4).eval()
    zero_state = agent.create_recurrent_state(2)
    random_state = [torch.randn_like(tensor) for tensor in zero_state]
    agent_input = import_example("agents").AgentInput(
        torch.rand(2, 2, 2, 3), torch.tensor([1, 2]), torch.tensor([0.0, 1.0])
    )
    logits = [agent(agent_input, state)[0][0] for state in (zero_state, random_state)]
    assert [torch.equal(*pair) for pair in zip(*logits, strict=True)] == [True, False]


def test_dilated_lstm_matches_round_robin_lstms(import_example):
    dilated_lstm, reference_lstm = import_example("feudal").DilatedLSTM(3, 5), torch.nn.LSTMCell(3, 5)
    reference_lstm.load_state_dict(dilated_lstm.state_dict())
    queues, states = torch.zeros(2, 4, 2, 5), [(torch.zeros(2, 5),) * 2] * 4
    for step, inputs in enumerate(torch.randn(11, 2, 3)):
        output, *queues = dilated_lstm(inputs, *queues)
        states[step % 4] = reference_lstm(inputs, states[step % 4])
        assert_close(output, sum(hidden for hidden, _ in states))


def test_manager_loss_gradient(import_example):
    feudal = import_example("feudal")
    latents, goals = (torch.randn(10, 3, 5, requires_grad=True) for _ in range(2))
    not_done, advantages = create_random_mask(9, 3), torch.randn(9, 3)
    unit_goals = goals / goals.norm(dim=-1, keepdim=True)
    feudal.compute_manager_loss(latents, unit_goals, not_done, advantages).backward()
    expected = torch.zeros_like(goals)
    for start, env in np.ndindex(9, 3):
        end = start
        while end < min(start + feudal.HORIZON, 9) and not_done[end, env]:
            end += 1
        if end > start:
            delta, goal = (latents[end, env] - latents[start, env]).detach(), goals[start, env].detach()
            cosine_grad = (delta - goal * (delta @ goal) / (goal @ goal)) / (delta.norm() * goal.norm())
            expected[start, env] = -advantages[start, env] * cosine_grad / 27
    assert_close(goals.grad, expected)
    assert latents.grad is None


def test_intrinsic_reward_and_worker_gradient_isolation(import_example, rng):
    feudal, mazes = import_example("feudal"), import_example("mazes")
    agent = feudal.Agent((7, 7, 6), 5).eval()
    collector = import_example("agents").RolloutCollector(
        agent, lambda seed: mazes.MazeEnv("DoorKey-6x6", seed), 2, rng
    )
    outputs = feudal.AgentOutputs(*collector.collect_rollout(9).outputs)
    for step in range(10):
        cosines = (
            torch.cosine_similarity(outputs.latent[step] - outputs.latent[start], outputs.goal[start])
            for start in range(max(0, step - feudal.HORIZON), step)
        )
        assert_close(outputs.intrinsic_reward[step], sum(cosines, torch.zeros(2)) / feudal.HORIZON)
    (outputs.logits.sum() + outputs.worker_values.sum()).backward()
    assert agent.worker.weight_ih.grad.any()
    assert agent.manager.weight_ih.grad is None


def test_read_entries_drops_annotations_and_duplicates(import_example, tmp_path):
    lines = [
        "# Das ist so. :: It is so.",
        "Tür {f} | Die Tür klemmt. [ugs.]; Sie klemmt. :: door | The door’s stuck (again).; It sticks.",
        "Die Tür klemmt. :: The door jams.",
        "Ich heiße … | Die Tür klemmt. | {f} :: My name is … | a stuck door | nothing",
        "Er/Sie malt gern. :: He/She likes to paint.",
        "Wer ist da? :: Who is there?",
    ]
    (tmp_path / "de-en").write_text("\n".join(lines), "utf-8")
    entries = import_example("translation").read_entries(tmp_path / "de-en")
    assert entries == [
        ([("die tür klemmt.", "the door's stuck."), ("sie klemmt.", "the door's stuck.")], [("tür", "door")]),
        ([], []),
        ([], [("ich heiße …", "my name is …")]),
        ([], [("er/sie malt gern.", "he/she likes to paint.")]),
        ([("wer ist da?", "who is there?")], []),
    ]


def test_splits_share_no_entry(import_example):
    translation = import_example("translation")
    entries = [
        translation.Entry([(index, "a"), (index, "b")] * (index < 100), [(index, "c")])
        for index in range(150)
    ]
    phrases, *splits = translation.split_entries(entries)
    assert [len(split) for split in splits] == [180, 10, 10]
    assert sum(len({index for index, _ in split}) for split in splits) == 100
    assert {index for index, _ in phrases} == {index for index, _ in splits[0]} | set(range(100, 150))


def test_filter_drops_phrases_with_several_unknown_words(import_example):
    phrases = [("die tür", "the door"), ("das tor", "the door"), ("tor", "door"), ("tor", "gate")]
    sentences = [("die tür klemmt.", "the door's stuck.")]
    assert import_example("translation").filter_rare_phrases(phrases, sentences) == [phrases[0], phrases[2]]


def test_transformer_masks_padding_and_future_tokens(import_example):
    model, no_dropout = import_example("translation").Transformer(20), (0, 0, 0)
    sources, targets = [[1, 5, 6, 7, 2], [1, 8, 2]], [[1, 9, 2], [1, 10, 11, 12, 2]]
    losses = []
    for source, target in zip(sources, targets, strict=True):  # One prefix at a time needs no mask.
        for length in range(1, len(target)):
            hidden = model.decode(torch.tensor([target[:length]]), model.encode(torch.tensor([source])))
            losses.append(-(model.token_embeddings @ hidden[0, -1]).log_softmax(0)[target[length]])
    padded = [torch.tensor([row + [0] * (5 - len(row)) for row in rows]) for rows in (sources, targets)]
    assert_close(model.compute_loss(*padded, no_dropout), sum(losses) / len(losses))
    for dropouts in set(itertools.permutations([0.5, 0, 0])):
        assert model.compute_loss(*padded, dropouts) != model.compute_loss(*padded, no_dropout)


def test_attention_matches_torch(import_example):
    translation = import_example("translation")
    attention = translation.Attention()
    reference = torch.nn.MultiheadAttention(translation.MODEL_SIZE, translation.HEAD_COUNT, batch_first=True)
    reference.out_proj = attention.output
    reference.in_proj_weight.data = torch.cat([attention.query.weight, attention.key_value.weight])
    reference.in_proj_bias.data = torch.cat([attention.query.bias, attention.key_value.bias])
    x, memory = torch.randn(2, 3, translation.MODEL_SIZE), torch.randn(2, 4, translation.MODEL_SIZE)
    is_padding = torch.tensor([[False, False, True, True], [False, False, False, True]])
    expected, _ = reference(attention.norm(x), memory, memory, key_padding_mask=is_padding)
    assert_close(attention(x, memory, ~is_padding[:, None, None], 0), expected)


def test_inception_score(import_example):
    compute_score, logits = import_example("gan").compute_inception_score, torch.randn(7, 4).double()
    probs = logits.softmax(1).numpy()
    divergences = [row @ np.log(row / probs.mean(0)) for row in probs]
    assert compute_score(logits) == pytest.approx(math.exp(np.mean(divergences)))
    assert compute_score(1000 * torch.eye(10)) == pytest.approx(10)
    assert compute_score(1000 * torch.eye(10)[[3] * 5]) == pytest.approx(1)


def test_critic_loss_gradient_for_linear_critic(import_example):
    gan, critic = import_example("gan"), torch.nn.Linear(5, 1)
    real, fake, weight = torch.randn(8, 5), torch.randn(8, 5), critic.weight.detach()
    gan.compute_critic_loss(critic, real, fake, torch.rand(8, 1)).backward()
    penalty_grad = 2 * gan.PENALTY_WEIGHT * (weight.norm() - 1) * weight / weight.norm()
    assert_close(critic.weight.grad, fake.mean(0) - real.mean(0) + penalty_grad)
