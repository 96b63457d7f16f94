"""What the agent chooses from the spaces and from what a run measures."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from toy_envs import Clock

from curvrl.agents import TRPO
from curvrl.envs import Step, Worlds, make_vec_env


class Pond(Worlds):
    """The action is the share of fish that is caught. With slow `regrowth`, greed pays only for a while."""

    action_space, observation_space, max_episode_steps = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(0, 1, (1,)), 300

    def __init__(self, count, regrowth=0.005):
        self.count, self.regrowth, self.stock, self.age = count, regrowth, np.ones(count), np.zeros(count)

    def reset(self, index, seed=None, options=None):
        self.stock[index], self.age[index] = 1, 0
        return np.ones(1), {}

    def step(self, actions):
        catch = self.stock * (actions[:, 0] + 1) * 0.005
        self.stock, self.age = np.minimum(self.stock - catch + self.regrowth * self.stock, 1), self.age + 1
        return Step(self.stock[:, None], catch, np.zeros(self.count, bool), self.age >= self.max_episode_steps)


def fish(regrowth=0.005, **settings):
    env = make_vec_env(Pond, 32, 0, workers=1, env_kwargs={"regrowth": regrowth})
    return TRPO("MlpPolicy", env, n_steps=64, n_critic_updates=2, seed=0, **settings).learn(30 * 2048)


def test_a_policy_that_empties_the_pond_gets_a_long_horizon_and_keeps_it(tmp_path):
    agent = fish()
    agent.save(tmp_path / "model")
    again = TRPO.load(tmp_path / "model", agent.env).learn(1, reset_num_timesteps=False)
    for own in (agent, again):
        assert (own.rollout_buffer.gamma, own.rollout_buffer.gae_lambda) == (0.999, 0.98)
    assert TRPO.load(tmp_path / "model", agent.env, gamma=0.9).learn(1).rollout_buffer.gamma == 0.9


@pytest.mark.filterwarnings("ignore:The observation never changes")
def test_a_pond_that_cannot_be_emptied_keeps_the_schedule():
    assert fish(regrowth=0.05).rollout_buffer.gamma < 0.993


def test_what_is_given_of_the_horizon_holds_and_the_rest_still_adapts():
    buffer = fish(gae_lambda=0.9).rollout_buffer
    assert (buffer.gamma, buffer.gae_lambda) == (0.999, 0.9)


@pytest.mark.parametrize(("ending", "horizon"), [("terminated", 200), ("truncated", 1 / 0.007)])
@pytest.mark.filterwarnings("ignore:Every reward")
def test_by_the_end_the_horizon_is_half_the_age_at_which_episodes_terminate(ending, horizon):
    class Fuse(Pond):
        max_episode_steps = 400

        def step(self, actions):
            step = super().step(actions)._replace(rewards=np.ones(self.count))
            return step._replace(terminated=step.truncated & (ending == "terminated"))

    env = make_vec_env(Fuse, 100, workers=1)
    agent = TRPO("MlpPolicy", env, n_steps=100, n_critic_updates=0, sub_sampling_factor=50, planned_steps=60_000)
    assert 1 / (1 - agent.learn(70_000).rollout_buffer.gamma) == pytest.approx(horizon, rel=0.15)


class Drift(Worlds):
    """Each observed number has a known correlation with its next value. A reset draws it afresh."""

    max_episode_steps = 10

    def __init__(self, count, correlations=(0.85,), actions=5, is_dict=False):
        self.count, self.kept, self.is_dict = count, np.array(correlations), is_dict
        self.random, self.state = np.random.default_rng(0), np.zeros((count, len(correlations)))
        numbers = gym.spaces.Box(-np.inf, np.inf, self.kept.shape)
        self.observation_space = gym.spaces.Dict({"numbers": numbers}) if is_dict else numbers
        self.action_space = gym.spaces.Box(-1, 1, (actions,))

    def seen(self, state):
        shown = np.where(self.kept == 1, 3.0, state)
        return {"numbers": shown} if self.is_dict else shown

    def reset(self, index, seed=None, options=None):
        self.state[index] = self.random.normal(size=len(self.kept))
        return self.seen(self.state[index]), {}

    def step(self, actions):
        self.state = self.kept * self.state + np.sqrt(1 - self.kept**2) * self.random.normal(size=self.state.shape)
        return Step(self.seen(self.state), actions[:, 0], np.zeros(self.count, bool), np.zeros(self.count, bool))


def drift(options, **settings):
    env = make_vec_env(Drift, 128, workers=1, env_kwargs=options)
    policy = "MultiInputPolicy" if options.get("is_dict") else "MlpPolicy"
    return TRPO(policy, env, n_steps=32, n_critic_updates=0, sub_sampling_factor=20, seed=0, **settings).learn(8192)


@pytest.mark.parametrize(
    ("options", "settings", "expected"),
    [
        ({}, {}, 0.85),
        ({"is_dict": True}, {}, 0.85),
        ({"correlations": (0.0, 0.85, 0.99, 1, 1, 1)}, {}, 0.85),
        ({"correlations": (0.3,)}, {}, 0.8),
        ({"correlations": (0.97,)}, {}, 0.92),
        ({"actions": 4}, {}, 0.92),
        ({}, {"use_sde": True}, 0.92),
        ({}, {"gae_lambda": 0.95}, 0.95),
    ],
)
def test_lambda_falls_to_the_persistence_of_the_observations_where_the_noise_is_brief(options, settings, expected):
    assert drift(options, **settings).rollout_buffer.gae_lambda == pytest.approx(expected, abs=0.015)


def test_the_shorter_lambda_is_told_and_saved_and_yields_to_a_given_one(tmp_path, capsys):
    agent = drift({"correlations": (0.3,)}, verbose=1)
    assert capsys.readouterr().out.count("gae_lambda falls to 0.8.") == 1
    agent.save(tmp_path / "model")
    for given, expected in (({}, 0.8), ({"gae_lambda": 0.9}, 0.9)):
        again = TRPO.load(tmp_path / "model", agent.env, **given).learn(1, reset_num_timesteps=False)
        assert again.rollout_buffer.gae_lambda == expected


class Effort(Clock):
    def __init__(self, count=8, price=0.5, ending="terminated"):
        super().__init__(ending)
        self.action_space, self.price = gym.spaces.Box(-3, 3, (count,)), price

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - self.price * np.square(action / 3).sum(), *rest


@pytest.mark.parametrize(
    ("options", "settings", "is_cut"),
    [
        ({}, {}, True),
        ({"price": 0.2}, {}, False),
        ({"ending": "truncated"}, {}, False),
        ({}, {"log_std_init": 0}, False),
    ],
)
def test_noise_that_makes_an_early_end_best_is_cut_to_cost_half_of_the_reward(options, settings, is_cut, capsys):
    agent = TRPO("MlpPolicy", make_vec_env(Effort, 4, workers=1, env_kwargs=options), seed=0, verbose=1, **settings)
    agent.learn(1)
    assert ("its log std falls" in capsys.readouterr().out) == is_cut
    expected = math.log(0.5 / (0.5 * 8)) / 2 if is_cut else agent.log_std_init
    assert agent.trainer.course.noise_target == pytest.approx(expected + math.log(0.35), abs=0.03)


@pytest.mark.parametrize(
    ("inputs", "settings", "bound"), [(40, {}, 0.08), (80, {}, 0.04), (999, {}, 0.01), (80, {"preset": "plain"}, 0.08)]
)
def test_many_inputs_shorten_the_step(inputs, settings, bound):
    env = Effort(8)
    env.observation_space = gym.spaces.Box(-1, 1, (inputs,))
    assert TRPO("MlpPolicy", env, **settings).target_kl == pytest.approx(bound)


def test_on_policy_weights_bring_back_the_score_gradient(tmp_path):
    earlier = PPO("MlpPolicy", Effort(13))
    torch.nn.init.normal_(earlier.policy.action_net.weight, std=0.1)
    earlier.save(tmp_path / "ppo")
    agent = TRPO("MlpPolicy", Effort(13))
    agent.set_parameters(tmp_path / "ppo")
    assert agent.recipe.gradient == "score" and agent.n_steps == 2048
    ours, theirs = (evaluate_policy(own, agent.get_env(), 1)[0] for own in (agent, earlier))
    assert ours == pytest.approx(theirs) and ours < 3.99
