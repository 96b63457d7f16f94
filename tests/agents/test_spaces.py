"""Nested observations, mixed actions, recurrent policies, and observations that only the critic sees."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from driving import RecordRewards, collect
from gymnasium import spaces
from sb3_contrib.common.maskable.distributions import MaskableBernoulliDistribution
from stable_baselines3.common.evaluation import evaluate_policy
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence
from torch.testing import assert_close
from toy_envs import Anything, Order, Recall
from toy_providers import NAMES

from curvrl.agents import TRPO
from curvrl.agents.buffers.samplers import RowSequences, actor_batch
from curvrl.agents.natural_step.fisher import linearise
from curvrl.envs import make_vec_env
from curvrl.envs.pool.spaces import leaf, leaves, nested

VECTOR = spaces.Box(-1, 1, (2,))
MIXED = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 4, (2,)), spaces.MultiBinary(2)])
NESTED = spaces.Dict({"a": spaces.Tuple([spaces.Discrete(3), VECTOR]), "b": spaces.Dict({"c": spaces.MultiBinary(2)})})
SMALL = {"actor_layers": (3,), "critic_layers": (3,), "n_steps": 12, "n_critic_updates": 2, "seed": 0}
OFF_POLICY = {
    "gradient": "pathwise",
    "target_kl": None,
    "learning_starts": 96,
    "batch_size": 32,
    "critic_layers": (16,),
}


def kl_of_mixed(outputs):
    """Returns the mean KL from a detached copy of the distribution over `MIXED`. Its Hessian is the Fisher matrix."""

    def distributions(head_outputs, log_std):
        return (
            Normal(head_outputs[:, :2], log_std.exp()),
            Categorical(logits=head_outputs[:, 2:5, None].mT),
            Bernoulli(logits=head_outputs[:, 5:]),
        )

    pairs = zip(distributions(*(output.detach() for output in outputs)), distributions(*outputs), strict=True)
    return sum(kl_divergence(old, new).sum(1) for old, new in pairs).mean()


def by_torchs_gru(network, buffer):
    """Returns the actor's outputs by torch's `GRUCell`, with the hidden state cleared where an episode starts.

    The shape is (steps * envs, outputs).
    """
    body = network.mlp_extractor
    outputs = []
    cell = torch.nn.GRUCell(2, body.size)
    weights = {"weight_ih": body.of_features.weight, "bias_ih": body.of_features.bias}
    weights |= {"weight_hh": body.of_state.weight, "bias_hh": body.of_state.bias}
    state = torch.zeros(buffer.n_envs, body.size)
    for obs, starts in zip(torch.tensor(buffer.observations), torch.tensor(buffer.episode_starts), strict=True):
        features = network.extract_features(obs)
        state = torch.func.functional_call(cell, weights, (features, state * (1 - starts[:, None])))
        outputs.append(network.action_net(body.policy_net(torch.cat([features, state], 1))))
    return torch.cat(outputs)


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
    runs = RowSequences.of(trainer.buffer, trainer.buffer.recent[-1])
    actor = linearise(trainer.policy, actor_batch(trainer.policy, trainer.buffer, runs)[0])
    if memory:
        head_outputs = by_torchs_gru(network, buffer)
    else:
        features = network.extract_features(torch.tensor(buffer.observations).flatten(0, 1))
        head_outputs = network.action_net(network.mlp_extractor.forward_actor(features))
    parameters = actor.layout.parameters
    kl_gradient = torch.autograd.grad(kl_of_mixed((head_outputs, network.log_std)), parameters, create_graph=True)
    kl_gradient = torch.cat([part.flatten() for part in kl_gradient])
    rows = (torch.autograd.grad(entry, parameters, retain_graph=True, materialize_grads=True) for entry in kl_gradient)
    hessian = torch.stack([actor.layout.join(row) for row in rows])
    vector = torch.randn(len(kl_gradient))
    assert_close(actor.fisher_of(None)(vector), hessian @ vector, atol=1e-4, rtol=1e-4)


def random_space(rng, depth=2):
    if depth and rng.random() < 0.8:
        parts = [random_space(rng, depth - 1) for _ in range(rng.integers(1, 4))]
        return spaces.Tuple(parts) if rng.random() < 0.5 else spaces.Dict(list(zip("zya", parts, strict=False)))
    shape = tuple(rng.integers(1, 3, rng.integers(3)).tolist())
    start = int(rng.integers(-3, 3))
    return [
        spaces.Box(start, start + 0.7, shape),
        spaces.Box(start, start + 5, shape, np.int32),
        spaces.Discrete(int(rng.integers(1, 4)), start=start),
        spaces.MultiDiscrete(np.full(shape or 1, 3), start=np.full(shape or 1, start)),
        spaces.MultiBinary(shape or 2),
    ][rng.integers(5)]


@pytest.mark.parametrize("seed", range(12))
def test_any_spaces_train_and_export_with_legal_actions(seed, tmp_path):
    rng = np.random.default_rng(seed)
    env = Anything(random_space(rng), action_space := random_space(rng))  # it checks each action
    provider = NAMES[seed % len(NAMES)]
    hidden_size = 2 if seed % 3 == 0 else 0
    learner = {"learning_starts": 12, "batch_size": 8} if seed % 2 else {"gradient": "score"}
    agent = TRPO("MlpPolicy", env, provider=provider, memory=hidden_size, **learner, **SMALL).learn(24)
    obs = env.observation_space.sample()
    assert action_space.contains(agent.predict(obs)[0])
    if seed < 4:  # exporting is slow
        agent.export(tmp_path / "policy.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
        inputs = [np.asarray(leaf(obs, path), part.dtype)[None] for path, part in leaves(env.observation_space)]
        if agent.memory:
            inputs.append(np.zeros((1, 2), np.float32))
        outputs = session.run(
            None, {node.name: value for node, value in zip(session.get_inputs(), inputs, strict=True)}
        )
        action = nested(action_space, (output[0] for output in outputs))
        expected = agent.predict(obs, deterministic=True)[0]
        np.testing.assert_allclose(
            spaces.flatten(action_space, action), spaces.flatten(action_space, expected), atol=1e-5
        )


@pytest.mark.parametrize("gradient", ["score", "pathwise"])
def test_a_nested_observation_trains_the_same_weights_as_its_flattened_form(gradient):
    def weights(wrap):
        env = make_vec_env(lambda: wrap(Anything(NESTED, VECTOR)), 8, 0, workers=1)
        agent = TRPO("MlpPolicy", env, gradient=gradient, **SMALL | {"n_steps": 64}).learn(1536)
        assert agent.trainer.policy.is_compiled
        return list(agent.policy.parameters())

    assert_close(weights(lambda env: env), weights(gym.wrappers.FlattenObservation), atol=0, rtol=0)


@pytest.mark.parametrize("part", [spaces.Text(5), spaces.Graph(VECTOR, None)])
def test_text_and_graphs_are_refused_by_their_key(part):
    with pytest.raises(ValueError, match="mission"):
        TRPO("MlpPolicy", Anything(spaces.Dict({"outer": spaces.Dict({"mission": part})}), VECTOR))


class Switches(gym.Env):
    """Each switch pays if it is on. The masks force one of the first two on, and the other off."""

    observation_space = VECTOR

    def __init__(self, with_dial=False):
        switches = spaces.MultiBinary(3)
        self.action_space = spaces.Tuple([switches, VECTOR]) if with_dial else switches

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.allowed = np.vstack([self.np_random.permutation(np.eye(2, dtype=bool)), [True, True]])
        return np.float32(self.np_random.uniform(-1, 1, 2)), {}

    def action_masks(self):
        return self.allowed.ravel()

    def step(self, action):
        switches = action[0] if isinstance(action, tuple) else action
        assert self.allowed[range(3), switches.astype(int)].all(), "an illegal action"
        return self.reset()[0], float(switches.sum()), True, False, {}


class OwnActivation(torch.nn.Tanh):
    """Has no NumPy form, so that torch collects."""

    def forward(self, values):
        return values.tanh()


@pytest.mark.parametrize(
    ("with_dial", "settings", "callback"),
    [
        (False, {}, None),
        (False, {"provider": "ekfac", "ent_coef": 0.01}, RecordRewards),
        (False, {"policy_kwargs": {"activation_fn": OwnActivation}}, None),
        (True, {"memory": 2}, None),
        (False, OFF_POLICY, None),
        (True, OFF_POLICY | {"memory": 2, "policy_kwargs": {"activation_fn": OwnActivation}}, RecordRewards),
    ],
)
def test_masked_binary_actions_are_legal_and_the_free_one_is_learned(with_dial, settings, callback):
    env = make_vec_env(lambda: Switches(with_dial), 8, 0, workers=1)
    agent = TRPO("MlpPolicy", env, **SMALL | {"gradient": "score", "target_kl": 0.05} | settings)
    agent.learn(1536, callback and callback())
    masks = np.tile([[0, 1, 1, 0, 1, 1], [1, 0, 0, 1, 1, 1]], (100, 1))
    actions = agent.predict(np.zeros((200, 2), np.float32), action_masks=masks)[0]
    switches = np.array([action[0] for action in actions]) if with_dial else actions
    assert (switches[:, :2] == masks[:, [1, 3]]).all() and switches[:, 2].mean() > 0.75


def test_masked_binary_actions_have_maskable_ppos_distribution_and_export_with_their_masks(tmp_path):
    agent = TRPO("MlpPolicy", make_vec_env(Switches, 2, 0, workers=1), gradient="score", **SMALL)
    torch.nn.init.normal_(agent.policy.action_net.weight)
    collect(agent)
    policy = agent.trainer.policy
    buffer = agent.trainer.buffer
    rows = buffer.recent[-1].ravel()
    obs = buffer.read("observations", rows)
    actions = torch.tensor(buffer.read("actions", rows))
    masks = np.stack([actions == 0, actions == 1], 2) | [[False], [False], [True]]
    logits = policy.outputs(policy.inputs(obs))[0]
    expected = MaskableBernoulliDistribution(3).proba_distribution(torch.stack([0 * logits, logits], 2))
    expected.apply_masking(masks)
    outputs = policy.outputs(policy.inputs(obs, buffer.read("masks", rows)))
    assert_close(policy.head.log_prob(outputs, actions), expected.log_prob(actions))
    assert_close(torch.tensor(buffer.read("log_probs", rows)), expected.log_prob(actions), atol=1e-5, rtol=0)
    assert_close(policy.head.entropy(outputs), expected.entropy())

    agent.export(tmp_path / "policy.onnx")
    inputs = {"observation": obs, "action_masks": masks.reshape(-1, 6)}
    exported = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)[0]
    np.testing.assert_array_equal(exported, expected.mode())


@pytest.mark.parametrize(
    ("settings", "steps"), [({"gradient": "score"}, 12_000), ({"critic_layers": (32, 32), "batch_size": 64}, 4000)]
)
def test_mixed_discrete_and_continuous_actions_reach_the_optimum(settings, steps):
    env = make_vec_env(Order, 8, 0, workers=1)
    agent = TRPO("MlpPolicy", env, n_steps=32, seed=0, **settings).learn(steps)
    assert evaluate_policy(agent, env, 200)[0] > 0.95


@pytest.mark.parametrize(
    ("settings", "steps"), [({"gradient": "score"}, 5000), ({"critic_layers": (16,), "batch_size": 64}, 2000)]
)
def test_a_recurrent_policy_recalls_a_cue_in_python_and_in_onnx(settings, steps, tmp_path):
    env = make_vec_env(Recall, 16, 0, workers=1)
    agent = TRPO("MlpLstmPolicy", env, n_steps=16, memory=8, actor_layers=(8,), seed=0, **settings).learn(steps)
    assert evaluate_policy(agent, env, 64)[0] == 1
    agent.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    state = np.zeros((16, 8), np.float32)
    obs = env.reset()
    for _ in range(4):
        actions, state = session.run(None, {"observation": obs, "state": state})
        obs, rewards, dones, _ = env.step(actions)
    assert dones.all() and rewards.all()


@pytest.mark.parametrize("gradient", ["score", "pathwise"])
def test_critic_only_keys_change_values_but_no_action(gradient):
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
    assert [node.name for node in session.get_inputs()] == ["0/seen", "2"]
    assert "truth" not in session.get_modelmeta().custom_metadata_map["observation_space"]


@pytest.mark.parametrize(("is_mixed", "expected"), [(True, (2, 0.9)), (False, (0, 0.5))])
def test_mixed_actions_end_a_run_with_deterministic_environments_and_a_wider_action_gap(is_mixed, expected):
    actions = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (1,))]) if is_mixed else spaces.Discrete(3)
    trainer = TRPO("MlpPolicy", Anything(spaces.Box(0, 1, (1,)), actions)).trainer
    trainer.begin(0, 1000, True, None)
    trainer.steps = 900, 1000
    schedule = trainer.schedule()
    assert (schedule.deterministic_every, schedule.action_gap) == pytest.approx(expected)
