"""Images and recurrence: the encoders, how they are replayed, and what they cost in memory and in waits for a GPU."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from driving import AtRolloutEnd, collect, sampler
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from simulated_gpu import DEVICE, simulated_gpu
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack
from torch import nn
from torch.testing import assert_close
from toy_envs import Anything, Recall

from curvrl.agents import TRPO
from curvrl.agents.algorithms.minibatches import encoder_inputs, shuffled
from curvrl.agents.buffers import samplers
from curvrl.agents.buffers.samplers import RowSequences
from curvrl.agents.models.images import ChannelStatistics, ImageShape
from curvrl.agents.natural_step.fisher import linearise
from curvrl.agents.recipe.constants import ENCODER
from curvrl.dense.gru import gru_sequence
from curvrl.envs import make_vec_env
from curvrl.errors import UserError

SMALL = {"actor_layers": (16,), "critic_layers": (16,), "batch_size": 32, "seed": 0}
FEW_FEATURES = {"features_extractor_kwargs": {"features_dim": 16}}
GRID = spaces.Box(0, 1, (6, 6, 2), bool)
FRAME = spaces.Box(0, 255, (36, 40), np.uint8)
FRAME_BYTES = 36 * 40
CHOICE = spaces.Discrete(3)


class Spot(gym.Env):
    """Shows one lit cell, and pays 1 for naming the half of the grid that it is in."""

    observation_space = GRID
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        row, self.column, channel = self.np_random.integers(GRID.shape)
        grid = np.zeros(GRID.shape, bool)
        grid[row, self.column, channel] = True
        return grid, {}

    def step(self, action):
        reward = float(action == (self.column >= 3))
        return self.reset()[0], reward, True, False, {}


def agent_on(observations, policy="CnnPolicy", **settings):
    env = make_vec_env(lambda: Anything(observations, CHOICE), 4, 0, workers=1)
    return TRPO(policy, env, **SMALL | {"n_steps": 16} | settings)


def has_convolutions(agent):
    return any(isinstance(module, nn.Conv2d) for module in agent.policy.modules())


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((10, 10, 4), bool, (1, 10, 10, 4)),
        ((7, 7, 3), np.uint8, (1, 7, 7, 3)),
        ((4, 84, 84), np.uint8, (4, 84, 84, 1)),
        ((3, 48, 64, 3), np.float32, (3, 48, 64, 3)),
        ((10, 10, 10), bool, (1, 10, 10, 10)),
        ((6, 7), np.int8, (1, 6, 7, 1)),
        ((8, 17), np.float32, None),
        ((4, 100), np.uint8, None),
        ((147,), np.uint8, None),
    ],
)
def test_an_images_plane_is_found_on_any_axes(shape, dtype, expected):
    image = ImageShape.of(shape, dtype)
    assert (image and dataclasses.astuple(image)) == expected


@pytest.mark.parametrize(
    ("policy", "space", "settings", "expected"),
    [
        ("CnnPolicy", GRID, {}, True),
        ("MlpPolicy", GRID, {}, False),
        ("MlpPolicy", GRID, {"convolutions": True}, True),
        ("MlpPolicy", spaces.Dict({"view": GRID, "heading": CHOICE}), {}, True),
        ("CnnPolicy", GRID, {"convolutions": False}, False),
        ("CnnPolicy", GRID, {"gradient": "score", "convolutions": True}, True),
    ],
)
def test_the_policys_name_or_a_setting_decides_on_convolutions(policy, space, settings, expected):
    assert has_convolutions(agent_on(space, policy, **settings).learn(64)) == expected


def test_convolutions_on_a_vector_are_refused():
    with pytest.raises(UserError, match="needs a grid or a frame"):
        agent_on(spaces.Box(0, 1, (5,)), convolutions=True)


def test_channel_statistics_are_those_of_all_batches():
    images = torch.rand(30, 2, 5, 5) * torch.tensor([1.0, 200])[:, None, None]
    statistics = ChannelStatistics(2, 1.0)
    for batch in images.split(7):
        statistics.update(batch)
    var, mean = torch.var_mean(statistics(images), (0, 2, 3), correction=0)
    assert_close((mean, var), (torch.zeros(2), torch.ones(2)), atol=1e-4, rtol=0)


def test_a_grid_is_learned_through_convolutions():
    env = make_vec_env(Spot, 16, 0, workers=1)
    agent = TRPO("CnnPolicy", env, policy_kwargs=FEW_FEATURES, learning_starts=256, **SMALL).learn(2500)
    assert agent.gradient == "pathwise" and evaluate_policy(agent, env, 160)[0] > 0.95


@pytest.mark.parametrize("settings", [{"policy_kwargs": FEW_FEATURES}, {"policy": "MlpLstmPolicy", "memory": 4}])
def test_an_encoder_is_trained_by_the_critics_losses_alone(settings):
    agent = agent_on(GRID, learning_starts=64, actor_starts=0, **settings).learn(128)
    trainer = agent.trainer

    def weights(module):
        return nn.utils.parameters_to_vector(module.parameters())

    encoder, actor = weights(trainer.learner.encoder), weights(trainer.policy.actor)
    trainer.learner.update_actor(sampler(agent), trainer.schedule(), is_logged=False)
    assert torch.equal(weights(trainer.learner.encoder), encoder)
    assert not torch.equal(weights(trainer.policy.actor), actor)
    trainer.learner.update(trainer.schedule(), np.random.default_rng(0))
    assert not torch.equal(weights(trainer.learner.encoder), encoder)


@pytest.mark.parametrize(
    ("policy", "observations", "actions"),
    [("CnnPolicy", FRAME, spaces.Box(-1, 1, (2,))), ("MlpLstmPolicy", GRID, spaces.MultiDiscrete([2, 3]))],
)
def test_an_encoder_learns_offline_and_its_weights_transfer(policy, observations, actions, tmp_path, monkeypatch):
    monkeypatch.setattr("curvrl.agents.imitation.cloning._MOST_CHECKS", 2)

    def new_agent():
        env = make_vec_env(lambda: Anything(observations, actions), 2, 0, workers=1)
        return TRPO(policy, env, n_steps=40, convolutions=True, policy_kwargs=FEW_FEATURES, **SMALL)

    logger = new_agent()
    collect(logger)
    logger.save_replay_buffer(tmp_path / "log.npz")
    agent = new_agent().add_transitions(tmp_path / "log.npz")
    first_filters = agent.policy.features_extractor.images[0].layers[0].weight.clone()
    agent.learn_offline(10).save(tmp_path / "model")
    assert not torch.equal(agent.policy.features_extractor.images[0].layers[0].weight, first_filters)
    heir = new_agent()
    heir.set_parameters(tmp_path / "model.zip")
    seen = np.stack([observations.sample() for _ in range(9)])
    np.testing.assert_array_equal(heir.predict(seen, deterministic=True)[0], agent.predict(seen, deterministic=True)[0])


def test_half_of_the_environments_act_deterministically_late_in_a_run():
    def deterministic_share(callback):
        return callback.model.trainer.collector.is_deterministic.mean()

    callback = AtRolloutEnd(deterministic_share)
    agent_on(GRID, policy_kwargs=FEW_FEATURES).learn(5 * 64, callback)
    assert callback.results == [0, 0, 0, 0, 0.5]


def test_the_gru_and_its_gradients_are_torchs():
    reference = nn.GRU(5, 4).double()
    state_layer = nn.Linear(4, 12).double()
    state_layer.weight, state_layer.bias = reference.weight_hh_l0, reference.bias_hh_l0
    inputs = torch.randn(7, 3, 5, dtype=torch.float64, requires_grad=True)
    state = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    projected = nn.functional.linear(inputs, reference.weight_ih_l0, reference.bias_ih_l0)
    ours = gru_sequence(projected, state, state_layer)
    expected = reference(inputs, state[None])[0]
    assert_close(ours, expected)
    sources = [inputs, state, *reference.parameters()]
    weights = torch.randn_like(ours)
    assert_close(torch.autograd.grad(ours, sources, weights), torch.autograd.grad(expected, sources, weights))


def recurrent_agent(delay):
    """Returns an agent that has collected some episodes of `delay + 1` steps, and has made no update."""
    env = make_vec_env(Recall, 2, 0, workers=1, env_kwargs={"delay": delay})
    agent = TRPO("MlpLstmPolicy", env, memory=4, n_steps=100, normalize_observations=False, **SMALL)
    for _ in range(3):
        collect(agent)
    return agent


@pytest.mark.parametrize("delay", [9, 149])
def test_every_transition_is_replayed_equally_often_by_a_recurrent_policy(delay):
    buffer = recurrent_agent(delay).trainer.buffer
    runs, is_trained = samplers.chunks(buffer, 200_000, 48, 16, recency=1, rng=np.random.default_rng(0))
    counts = np.unique(runs.rows[is_trained], return_counts=True)[1]
    assert len(counts) == buffer.size() and 0.75 < counts.min() / counts.mean() < counts.max() / counts.mean() < 1.25


def test_replayed_hidden_states_are_those_of_the_rollout_also_in_minibatches():
    agent = recurrent_agent(149)
    replay = sampler(agent)
    runs, is_valid = dataclasses.replace(replay, rng=np.random.default_rng(0))._runs(300, 1)
    sequences = replay.sequences(300, 1)
    stored = torch.tensor(agent.trainer.buffer.read("states", runs.after))
    assert_close(sequences.features[1:-1, :, -4:][is_valid[1:]], stored[1:][is_valid[1:]], atol=1e-5, rtol=0)
    for group in shuffled(sequences, 3, 100, replay.rng):
        features = agent.trainer.learner.encoder(encoder_inputs(sequences, group))
        assert_close(features, sequences.features.flatten(0, 1)[group])


def stacked_frames(stacking):
    if stacking == "gymnasium":
        return make_vec_env(lambda: FrameStackObservation(Anything(FRAME, CHOICE), 4), 2, 0, workers=1)
    frame = spaces.Box(0, 255, (*FRAME.shape, 1), np.uint8)
    return VecFrameStack(make_vec_env(lambda: Anything(frame, CHOICE), 2, 0, workers=1), 4)


def frame_agent(stacking="gymnasium"):
    return TRPO("CnnPolicy", stacked_frames(stacking), n_steps=50, policy_kwargs=FEW_FEATURES, **SMALL)


def all_observations(buffer):
    return buffer.read("observations", np.arange(buffer.first, buffer.total))


@pytest.mark.parametrize("stacking", ["gymnasium", "sb3"])
def test_each_frame_is_stored_once_however_it_is_stacked(stacking, tmp_path):
    agent = frame_agent(stacking)
    seen = collect(agent).observations
    buffer = agent.trainer.buffer
    stored = buffer.read("observations", buffer.recent[-1])
    np.testing.assert_array_equal(
        agent.trainer.policy.flat(stored.reshape(100, *stored.shape[2:])), seen.reshape(100, 4, 36, 40)
    )
    assert buffer.columns["observations"].added_bytes.sum() <= (len(buffer) + 1) * FRAME_BYTES

    agent.save_replay_buffer(tmp_path / "replay.npz")
    assert (tmp_path / "replay.npz").stat().st_size < 1.1 * len(buffer) * FRAME_BYTES
    other = frame_agent(stacking)
    other.load_replay_buffer(tmp_path / "replay.npz")
    np.testing.assert_array_equal(all_observations(other.trainer.buffer), all_observations(buffer))
    logged = frame_agent(stacking)
    logged.add_transitions(tmp_path / "replay.npz")
    assert logged.trainer.buffer.size() == buffer.size() == 100


def test_frames_stay_within_the_memory_limit_and_the_newest_are_kept(monkeypatch, tmp_path):
    unlimited = frame_agent().learn(600)
    unlimited.save_replay_buffer(tmp_path / "replay.npz")
    limit = 300 * FRAME_BYTES
    monkeypatch.setattr("curvrl.agents.buffers.replay.MOST_BYTES", limit)
    monkeypatch.setattr("curvrl.agents.buffers.frames._RECENT_BYTES", limit // 4)
    loaded = frame_agent()
    monkeypatch.setattr("curvrl.agents.files.replay._ROWS_PER_WRITE", 64)
    loaded.load_replay_buffer(tmp_path / "replay.npz")
    for buffer in (frame_agent().learn(600).trainer.buffer, loaded.trainer.buffer):
        planes = {plane for plane in buffer.columns["observations"].planes.flat if plane}
        assert 0.5 * limit < len(planes) * FRAME_BYTES <= limit
        np.testing.assert_array_equal(
            all_observations(buffer), all_observations(unlimited.trainer.buffer)[-len(buffer) :]
        )


@pytest.mark.parametrize("settings", [{}, {"memory": 3}])
def test_an_on_policy_update_in_parts_is_that_of_the_whole_batch(settings, monkeypatch):
    env = make_vec_env(lambda: Anything(GRID, spaces.Box(-1, 1, (2,))), 6, 0, workers=1)
    agent = TRPO(
        "CnnPolicy", env, gradient="score", convolutions=True, n_steps=7, policy_kwargs=FEW_FEATURES, **settings
    )
    collect(agent)
    policy, buffer = agent.trainer.policy, agent.trainer.buffer
    inputs, _ = samplers.actor_batch(policy, buffer, RowSequences.of(buffer, buffer.recent[-1]))

    def results():
        torch.manual_seed(0)
        actor = linearise(policy, inputs)
        vector = torch.randn_like(actor.params)
        gradient = actor.vjp(tuple(torch.randn_like(output) for output in actor.outputs))
        products = [actor.fisher_of(rows)(vector) for rows in (None, torch.tensor([4, 0, 1]))]
        return actor.outputs, gradient, products, actor.outputs_at(actor.params + vector / 10)

    whole = results()
    few_values = dataclasses.replace(ENCODER, values_per_pass=72 * 14, kept_passes=1)
    monkeypatch.setattr("curvrl.agents.models.in_parts.ENCODER", few_values)
    monkeypatch.setattr("curvrl.agents.natural_step.fisher.ENCODER", few_values)
    rows_per_pass = []
    policy.network.pi_features_extractor.register_forward_hook(lambda _, __, out: rows_per_pass.append(len(out)))
    assert_close(results(), whole, atol=1e-4, rtol=1e-4)
    assert max(rows_per_pass) == 14


@pytest.mark.parametrize("settings", [{}, {"memory": 4}])
def test_the_critics_steps_never_wait_for_a_gpu(settings):
    with simulated_gpu() as gpu:
        options = {"critic_provider_options": {"refresh_every": 10**6}, "learning_starts": 64, "device": DEVICE}
        agent = agent_on(GRID, policy_kwargs=FEW_FEATURES, **options, **settings).learn(64)
        trainer = agent.trainer
        trainer.policy.network.optimizer.provider._state["step"] = 1025  # past the early updates of the factors

        def waits_in(critic_steps):
            gpu.waits.clear()
            schedule = dataclasses.replace(
                trainer.schedule(), critic_steps=critic_steps, actor_steps=1, actor_starts=10**6
            )
            trainer.learner._reviewed_at = schedule.steps
            trainer.update_with(schedule, np.random.default_rng(0))
            return len(gpu.waits)

        assert 0 < waits_in(2) == waits_in(12)
