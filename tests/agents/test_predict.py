"""`predict` runs in NumPy for a few observations. It must give what the torch network gives, whatever has changed."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from toy_envs import Anything

from curvrl.agents import TRPO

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
def test_sampled_actions_have_torchs_distribution_and_follow_its_seed(gradient, actions):
    agent = agent_for(actions, gradient=gradient)
    same = np.tile(SEEN[0], (4000, 1))
    in_torch = flat(actions, agent.predict(same)[0])
    in_numpy = flat(actions, np.concatenate([agent.predict(part)[0] for part in np.split(same, 10)]))
    tolerance = 0.1 * in_torch.std(0)
    assert (np.abs(in_numpy.mean(0) - in_torch.mean(0)) < tolerance).all()
    assert (np.abs(in_numpy.std(0) - in_torch.std(0)) < tolerance).all()

    def seeded_actions():
        agent.set_random_seed(3)
        return flat(actions, agent.predict(SEEN)[0])

    np.testing.assert_array_equal(seeded_actions(), seeded_actions())


@BOTH_LEARNERS
def test_a_recurrent_policys_masked_actions_and_states_are_torchs(gradient, monkeypatch):
    agent = agent_for(MIXED, "MlpLstmPolicy", gradient=gradient, memory=4)
    state = (np.random.default_rng(1).uniform(-1, 1, (7, 4)),)
    arguments = SEEN, state, np.arange(7) % 3 == 0, True, np.tile([True, False, True], (7, 1))
    actions, (next_state,) = agent.predict(*arguments)
    monkeypatch.setattr("curvrl.agents.policy.predicting._MOST_NUMPY_ROWS", 0)
    expected_actions, (expected_state,) = agent.predict(*arguments)
    np.testing.assert_allclose(flat(MIXED, actions), flat(MIXED, expected_actions), atol=1e-5)
    np.testing.assert_allclose(next_state, expected_state, atol=1e-5)


@pytest.mark.parametrize("observation", [np.array([0, np.nan, 0]), np.zeros(6), np.zeros((2, 2, 3))])
def test_a_bad_observation_is_refused(observation):
    with pytest.raises(ValueError, match=r"NaN|Unexpected observation shape"):
        agent_for(spaces.Discrete(3)).predict(observation, deterministic=True)
