"""`predict` runs in NumPy for a few observations. It must give what the torch network gives, whatever has changed."""

import copy
import json
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from launch import ENVIRONMENT, read_checkpoint, write_checkpoint
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import set_random_seed
from torch import nn
from toy_envs import Anything

from curvrl.agents import TRPO
from curvrl.agents.files.numpy_policy import NumpyPolicy
from curvrl.errors import UserError
from curvrl.runs.policy import load_policy

VECTOR = spaces.Box(-3, 5, (3,))
WIDE = spaces.Box(-4, 6, (2,))
MIXED = spaces.Dict({"a": spaces.Discrete(3, start=1), "b": WIDE, "c": spaces.MultiBinary(2)})
SEEN = np.random.default_rng(0).uniform(-3, 5, (7, 3))
BOTH_LEARNERS = pytest.mark.parametrize("gradient", ["score", "pathwise"])


def agent_for(actions, policy="MlpPolicy", **settings):
    """Returns an agent with statistics, and with weights large enough for the actions to depend on the observation."""
    agent = TRPO(policy, Anything(VECTOR, actions), n_steps=20, seed=0, **settings).learn(20)
    nn.init.normal_(agent.policy.action_net.weight, std=0.1)
    return agent


def flat(space, actions):
    return np.array([spaces.flatten(space, action) for action in actions], float)


def by_torch(agent):
    return ActorCriticPolicy.predict(agent.policy, SEEN, deterministic=True)[0]


def leave_to_torch(agent):
    agent.policy.action_net.register_forward_hook(lambda *_: None)
    assert agent.trainer.policy.live_actor.current() is None


CHANGES = {
    "a weight, behind autograd's back": lambda policy: policy.action_net.weight.data.mul_(2),
    "a weight's memory": lambda policy: setattr(policy.action_net.bias, "data", policy.action_net.bias.data + 1),
    "a parameter": lambda policy: setattr(policy.action_net, "bias", nn.Parameter(policy.action_net.bias + 1)),
    "a layer": lambda policy: policy.mlp_extractor.policy_net.__setitem__(1, nn.Sigmoid()),
    "a layer without a NumPy form": lambda policy: policy.mlp_extractor.policy_net.append(nn.Softmax(1)),
    "the statistics": lambda policy: policy.features_extractor.normaliser.var.mul_(4),
    "a hook": lambda policy: policy.action_net.register_forward_hook(lambda _, __, outputs: -outputs),
    "a method": lambda policy: setattr(policy, "_predict", lambda obs, deterministic: torch.zeros(len(obs), 2)),
}


@BOTH_LEARNERS
@pytest.mark.parametrize("change", CHANGES)
def test_predictions_follow_any_change_of_the_network(gradient, change):
    agent = agent_for(WIDE, gradient=gradient)
    before = agent.predict(SEEN, deterministic=True)[0]
    assert agent.trainer.policy.live_actor.current() is not None
    np.testing.assert_allclose(before, by_torch(agent), atol=1e-5)
    CHANGES[change](agent.policy)
    after = agent.predict(SEEN, deterministic=True)[0]
    np.testing.assert_allclose(after, by_torch(agent), atol=1e-5)
    assert np.abs(after - before).max() > 0.01


def test_a_copy_predicts_with_its_own_weights():
    agent = agent_for(MIXED, gradient="score")
    before = flat(MIXED, agent.predict(SEEN, deterministic=True)[0])
    other = copy.deepcopy(agent.policy)
    other.action_net.weight.data.neg_()
    assert not np.allclose(flat(MIXED, other.predict(SEEN, deterministic=True)[0]), before)
    np.testing.assert_array_equal(flat(MIXED, agent.predict(SEEN, deterministic=True)[0]), before)


@BOTH_LEARNERS
@pytest.mark.parametrize("actions", [WIDE, MIXED], ids=["box", "mixed"])
def test_sampled_actions_have_torchs_distribution_and_follow_the_seed(gradient, actions, tmp_path):
    agent = agent_for(actions, gradient=gradient)
    agent.save(tmp_path / "model")
    same = np.tile(SEEN[0], (4000, 1))

    def seeded_actions(policy):
        set_random_seed(3)
        return flat(actions, policy.predict(same)[0])

    samples = []
    for policy in (agent, load_policy(tmp_path / "model")):
        samples.append(seeded_actions(policy))
        np.testing.assert_array_equal(seeded_actions(policy), samples[-1])
    leave_to_torch(agent)
    in_torch = seeded_actions(agent)
    tolerance = 0.1 * in_torch.std(0)
    for in_numpy in samples:
        assert (np.abs(in_numpy.mean(0) - in_torch.mean(0)) < tolerance).all()
        assert (np.abs(in_numpy.std(0) - in_torch.std(0)) < tolerance).all()


@BOTH_LEARNERS
def test_a_recurrent_policys_masked_actions_and_states_are_torchs(gradient):
    agent = agent_for(MIXED, "MlpLstmPolicy", gradient=gradient, memory=4)
    state = (np.random.default_rng(1).uniform(-1, 1, (7, 4)),)
    arguments = SEEN, state, np.arange(7) % 3 == 0, True, np.tile([True, False, True], (7, 1))
    actions, (next_state,) = agent.predict(*arguments)
    leave_to_torch(agent)
    expected_actions, (expected_state,) = agent.predict(*arguments)
    np.testing.assert_allclose(flat(MIXED, actions), flat(MIXED, expected_actions), atol=1e-5)
    np.testing.assert_allclose(next_state, expected_state, atol=1e-5)


@pytest.mark.parametrize("observation", [np.array([0, np.nan, 0]), np.zeros(6), np.zeros((2, 2, 3))])
def test_a_bad_observation_is_refused(observation, tmp_path):
    agent = agent_for(spaces.Discrete(3))
    agent.save(tmp_path / "model")
    for policy in (agent, load_policy(tmp_path / "model")):
        with pytest.raises(ValueError, match=r"NaN|Unexpected observation shape"):
            policy.predict(observation, deterministic=True)


def test_an_action_does_not_depend_on_the_others_in_a_small_batch():
    agent = agent_for(WIDE)
    one_by_one = [agent.predict(observation, deterministic=True)[0] for observation in SEEN]
    np.testing.assert_array_equal(agent.predict(SEEN, deterministic=True)[0], one_by_one)


def test_a_large_batch_gets_torchs_actions():
    agent = agent_for(WIDE)
    observations = np.random.default_rng(0).normal(size=(700, 3))
    expected = ActorCriticPolicy.predict(agent.policy, observations, deterministic=True)[0]
    np.testing.assert_allclose(agent.predict(observations, deterministic=True)[0], expected, atol=1e-4)


def test_a_loaded_policy_can_be_pickled_and_needs_no_schedule(tmp_path):
    agent = agent_for(WIDE, actor_activation="silu", learning_rate=lambda remaining: remaining)
    agent.save(tmp_path / "model")
    copied = pickle.loads(pickle.dumps(load_policy(tmp_path / "model")))
    assert isinstance(copied, NumpyPolicy)  # the pickled schedule must not send it to torch
    np.testing.assert_allclose(copied.predict(SEEN, deterministic=True)[0], by_torch(agent), atol=1e-5)


def test_a_loaded_policy_takes_a_batch_of_discrete_values_as_a_column(tmp_path):
    env = gym.Env()
    env.observation_space = spaces.Dict(place=spaces.Box(-1, 1, (3,)), mode=spaces.Discrete(3))
    env.action_space = WIDE
    env.reset = lambda **_: (env.observation_space.sample(), {})
    TRPO("MultiInputPolicy", env, seed=0).save(tmp_path / "model")
    policy = load_policy(tmp_path / "model")
    modes = np.arange(len(SEEN)) % 3
    from_column, from_row = (
        policy.predict({"place": SEEN, "mode": values}, deterministic=True)[0] for values in (modes[:, None], modes)
    )
    np.testing.assert_array_equal(from_column, from_row)


ACTING = """
import sys
from curvrl.runs.policy import load_policy

print(load_policy("run").predict([1.0, 0.0], deterministic=True)[0].tolist())
assert not {"torch", "stable_baselines3", "numba", "pybullet"} & sys.modules.keys()
"""


def test_a_run_acts_without_the_libraries_that_trained_it(curvrl, tmp_path):
    curvrl("train --env toy_envs:Point --n-envs 1 --workers 1 --steps 32 --eval-episodes 1 --out run")
    printed = subprocess.check_output([sys.executable, "-c", ACTING], cwd=tmp_path, env=ENVIRONMENT)
    expected = ActorCriticPolicy.predict(TRPO.load("run").policy, np.array([1.0, 0.0]), deterministic=True)[0]
    np.testing.assert_allclose(json.loads(printed), expected, atol=1e-6)


@pytest.mark.parametrize(
    "damage",
    [
        lambda saved: saved["actor"]["layers"].pop(0),
        lambda saved: saved["actor"]["layers"][0][0].fill(np.inf),
        lambda saved: saved["actor"]["layers"].insert(1, ("eval", [])),
        lambda saved: saved["agent"]["spaces"].__setitem__(1, {"Discrete": {"n": 10**10}}),
    ],
    ids=["shapes", "weights", "activation", "space"],
)
def test_a_damaged_copy_of_the_actor_is_refused(damage, tmp_path):
    path = tmp_path / "model.ckpt"
    agent_for(WIDE).save(path)
    saved = read_checkpoint(path)
    damage(saved)
    write_checkpoint(path, saved)
    with pytest.raises(UserError, match="damaged"):
        load_policy(path)
