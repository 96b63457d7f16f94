"""Nested observations, mixed actions, a memory, and a critic that sees more."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from driving import collect
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence
from torch.testing import assert_close
from toy_envs import Anything, Order, Recall
from toy_providers import NAMES

from curvrl.agents import TRPO
from curvrl.agents.buffers.samplers import Runs, actor_batch
from curvrl.agents.natural_step.fisher import linearise
from curvrl.envs import make_vec_env
from curvrl.envs.pool.spaces import leaf, leaves, nested

VECTOR = spaces.Box(-1, 1, (2,))
MIXED = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 4, (2,)), spaces.MultiBinary(2)])
NESTED = spaces.Dict({"a": spaces.Tuple([spaces.Discrete(3), VECTOR]), "b": spaces.Dict({"c": spaces.MultiBinary(2)})})
SMALL = {"actor_layers": (3,), "critic_layers": (3,), "n_steps": 12, "n_critic_updates": 2, "seed": 0}


def kl_of_mixed(outputs):
    def parts(last, log_std):
        return (
            Normal(last[:, :2], log_std.exp()),
            Categorical(logits=last[:, 2:5, None].mT),
            Bernoulli(logits=last[:, 5:]),
        )

    pairs = zip(parts(*(own.detach() for own in outputs)), parts(*outputs), strict=True)
    return sum(kl_divergence(old, new).sum(1) for old, new in pairs).mean()


def by_torchs_gru(network, buffer):
    """The actor's outputs, world by world, with the state cleared where an episode starts."""
    body = network.mlp_extractor
    found = []
    cell = torch.nn.GRUCell(2, body.size)
    weights = {"weight_ih": body.of_features.weight, "bias_ih": body.of_features.bias}
    weights |= {"weight_hh": body.of_state.weight, "bias_hh": body.of_state.bias}
    state = torch.zeros(buffer.n_envs, body.size)
    for seen, starts in zip(torch.tensor(buffer.observations), torch.tensor(buffer.episode_starts), strict=True):
        seen = network.extract_features(seen)
        state = torch.func.functional_call(cell, weights, (seen, state * (1 - starts[:, None])))
        found.append(network.action_net(body.policy_net(torch.cat([seen, state], 1))))
    return torch.cat(found)


@pytest.mark.parametrize("memory", [0, 3])
def test_the_fisher_matrix_is_the_dense_hessian_of_the_kl(memory):
    agent = TRPO(
        "MlpPolicy",
        make_vec_env(lambda: Anything(VECTOR, MIXED), 2, workers=1),
        gradient="score",
        memory=memory,
        **SMALL,
    )
    network = agent.policy
    trainer = agent.trainer
    torch.nn.init.normal_(network.action_net.weight)
    buffer = collect(agent)
    actor = linearise(
        trainer.policy,
        actor_batch(trainer.policy, trainer.buffer, Runs.of(trainer.buffer, trainer.buffer.recent[-1]))[0],
    )
    if memory:
        last = by_torchs_gru(network, buffer)
    else:
        features = network.extract_features(torch.tensor(buffer.observations).flatten(0, 1))
        last = network.action_net(network.mlp_extractor.forward_actor(features))
    parameters = actor.layout.parameters
    slope = torch.autograd.grad(kl_of_mixed((last, network.log_std)), parameters, create_graph=True)
    slope = torch.cat([part.flatten() for part in slope])
    rows = (torch.autograd.grad(own, parameters, retain_graph=True, materialize_grads=True) for own in slope)
    dense = torch.stack([actor.layout.join(own) for own in rows])
    vector = torch.randn(len(slope))
    assert_close(actor.fisher_of(None)(vector), dense @ vector, atol=1e-4, rtol=1e-4)


def random_space(random, depth=2):
    if depth and random.random() < 0.8:
        parts = [random_space(random, depth - 1) for _ in range(random.integers(1, 4))]
        return spaces.Tuple(parts) if random.random() < 0.5 else spaces.Dict(list(zip("zya", parts, strict=False)))
    shape = tuple(random.integers(1, 3, random.integers(3)).tolist())
    start = int(random.integers(-3, 3))
    return [
        spaces.Box(start, start + 0.7, shape),
        spaces.Box(start, start + 5, shape, np.int32),
        spaces.Discrete(int(random.integers(1, 4)), start=start),
        spaces.MultiDiscrete(np.full(shape or 1, 3), start=np.full(shape or 1, start)),
        spaces.MultiBinary(shape or 2),
    ][random.integers(5)]


@pytest.mark.parametrize("seed", range(12))
def test_any_spaces_train_and_export_with_legal_actions(seed, tmp_path):
    random = np.random.default_rng(seed)
    env = Anything(random_space(random), actions := random_space(random))  # it checks each action
    agent = TRPO(
        "MlpPolicy", env, gradient="score", provider=NAMES[seed % len(NAMES)], memory=2 * (seed % 3 == 0), **SMALL
    ).learn(24)
    seen = env.observation_space.sample()
    assert actions.contains(agent.predict(seen)[0])
    if seed < 4:  # exporting is slow
        agent.export(tmp_path / "policy.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
        inputs = [np.asarray(leaf(seen, path), part.dtype)[None] for path, part in leaves(env.observation_space)]
        inputs += [np.zeros((1, 2), np.float32)] * bool(agent.memory)
        found = session.run(None, {own.name: value for own, value in zip(session.get_inputs(), inputs, strict=True)})
        action = nested(actions, (own[0] for own in found))
        wanted = agent.predict(seen, deterministic=True)[0]
        np.testing.assert_allclose(spaces.flatten(actions, action), spaces.flatten(actions, wanted), atol=1e-5)


@pytest.mark.parametrize("gradient", ["score", "pathwise"])
def test_a_nested_observation_gives_its_flat_twins_weights(gradient):
    def weights(wrap):
        env = make_vec_env(lambda: wrap(Anything(NESTED, VECTOR)), 8, 0, workers=1)
        agent = TRPO("MlpPolicy", env, gradient=gradient, **SMALL | {"n_steps": 64}).learn(1536)
        assert agent.trainer.policy.compiled_layout
        return list(agent.policy.parameters())

    assert_close(weights(lambda env: env), weights(gym.wrappers.FlattenObservation), atol=0, rtol=0)


@pytest.mark.parametrize("part", [spaces.Text(5), spaces.Graph(VECTOR, None)])
def test_text_and_graphs_are_refused_by_their_key(part):
    with pytest.raises(ValueError, match="mission"):
        TRPO("MlpPolicy", Anything(spaces.Dict({"outer": spaces.Dict({"mission": part})}), VECTOR))


def test_a_choice_and_a_quantity_reach_the_optimum():
    env = make_vec_env(Order, 8, 0, workers=1)
    agent = TRPO("MlpPolicy", env, n_steps=32, seed=0).learn(12_000)
    assert evaluate_policy(agent, env, 200)[0] > 0.95


def test_a_memory_recalls_a_cue_in_python_and_in_onnx(tmp_path):
    env = make_vec_env(Recall, 16, 0, workers=1)
    agent = TRPO("MlpLstmPolicy", env, n_steps=16, memory=8, actor_layers=(8,), seed=0).learn(5000)
    assert evaluate_policy(agent, env, 64)[0] == 1
    agent.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    state = np.zeros((16, 8), np.float32)
    seen = env.reset()
    for _ in range(4):
        actions, state = session.run(None, {"observation": seen, "state": state})
        seen, rewards, dones, _ = env.step(actions)
    assert dones.all() and rewards.all()


@pytest.mark.parametrize("gradient", ["score", "pathwise"])
def test_keys_for_the_critic_change_values_but_no_action(gradient):
    env = make_vec_env(lambda: Anything(spaces.Dict({"seen": VECTOR, "truth": VECTOR}), VECTOR), 8, workers=1)
    agent = TRPO("MlpPolicy", env, gradient=gradient, critic_only=["truth"], **SMALL | {"n_steps": 128}).learn(2048)
    batch = {"seen": np.full((2, 2), 0.5, np.float32), "truth": np.float32([[-1, 1], [1, 0]])}
    actions = agent.predict(batch, deterministic=True)[0]
    values = agent.policy.predict_values(agent.trainer.policy.tensors(batch))
    np.testing.assert_array_equal(*actions)
    np.testing.assert_array_equal(agent.predict({"seen": batch["seen"]}, deterministic=True)[0], actions)
    assert values[0] != values[1]
    with pytest.raises(ValueError, match="truth"):
        TRPO("MlpPolicy", env, critic_only=["trvth"])


def test_an_exported_file_does_not_describe_what_only_the_critic_sees(tmp_path):
    space = spaces.Tuple([spaces.Dict({"seen": VECTOR, "truth": VECTOR}), VECTOR, VECTOR])
    TRPO("MlpPolicy", Anything(space, VECTOR), critic_only=["0/truth", "1"]).export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert [own.name for own in session.get_inputs()] == ["0/seen", "2"]
    assert "truth" not in session.get_modelmeta().custom_metadata_map["observation_space"]
