"""Settings that the agent adapts to the spaces and to measurements made during a run."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from toy_envs import Clock

from curvrl.agents import TRPO
from curvrl.agents.recipe.adapting import Horizon
from curvrl.envs import Step, Worlds, make_vec_env
from curvrl.envs.pool.rollout import Rollout


class Pond(Worlds):
    """The action is the share of fish that is caught. With slow `regrowth`, overfishing lowers later rewards."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Box(0, 1, (1,))
    max_episode_steps = 300

    def __init__(self, count, regrowth=0.005):
        self.count = count
        self.regrowth = regrowth
        self.stock = np.ones(count)
        self.age = np.zeros(count)

    def reset(self, index, seed=None, options=None):
        self.stock[index] = 1
        self.age[index] = 0
        return np.ones(1), {}

    def step(self, actions):
        catch = self.stock * (actions[:, 0] + 1) * 0.005
        self.stock = np.minimum(self.stock - catch + self.regrowth * self.stock, 1)
        self.age = self.age + 1
        return Step(self.stock[:, None], catch, np.zeros(self.count, bool), self.age >= self.max_episode_steps)


def trained_on_pond(regrowth=0.005, **settings):
    env = make_vec_env(Pond, 32, 0, workers=1, env_kwargs={"regrowth": regrowth})
    return TRPO("MlpPolicy", env, gradient="score", n_steps=64, n_critic_updates=2, seed=0, **settings).learn(30 * 2048)


@pytest.mark.slow
def test_a_policy_that_empties_the_pond_gets_a_long_horizon_and_keeps_it(tmp_path):
    agent = trained_on_pond()
    agent.save(tmp_path / "model")
    loaded = TRPO.load(tmp_path / "model", agent.env).learn(1, reset_num_timesteps=False)
    for model in (agent, loaded):
        assert (model.rollout_buffer.gamma, model.rollout_buffer.gae_lambda) == (0.999, 0.98)
    assert TRPO.load(tmp_path / "model", agent.env, gamma=0.9).learn(1).rollout_buffer.gamma == 0.9


@pytest.mark.filterwarnings("ignore:The observation never changes")
@pytest.mark.slow
def test_gamma_follows_its_schedule_if_the_pond_cannot_be_emptied():
    assert trained_on_pond(regrowth=0.05).rollout_buffer.gamma < 0.993


@pytest.mark.parametrize("recovery, is_long", [(1200, False), (4000, True)])
def test_early_resets_do_not_raise_gamma(recovery, is_long):
    steps = np.arange(4000)[:, None]
    lengths = np.repeat([1000, 100], [4, 12])
    ages = steps % lengths
    rewards = np.where(ages < 50, steps >= 400, steps >= recovery).astype(float)
    horizon = Horizon()
    for rollout_rewards, dones in zip(np.split(rewards, 250), np.split(ages == lengths - 1, 250), strict=True):
        horizon.watch(
            Rollout(None, None, None, None, rollout_rewards, dones, np.zeros_like(dones), None, None, []), 0.98
        )
    assert horizon.is_long == is_long


class SlipperyPond(Pond):
    """A `Pond` whose first environment terminates at step 290."""

    def step(self, actions):
        return super().step(actions)._replace(terminated=(self.age == 290) & (np.arange(self.count) == 0))


def test_higher_early_rewards_do_not_raise_gamma_if_episodes_can_terminate():
    env = make_vec_env(SlipperyPond, 32, 0, workers=1)
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=64, n_critic_updates=2, seed=0).learn(30 * 2048)
    assert agent.rollout_buffer.gamma <= 0.997


def test_a_given_gae_lambda_is_kept_while_gamma_adapts():
    buffer = trained_on_pond(gae_lambda=0.9).rollout_buffer
    assert (buffer.gamma, buffer.gae_lambda) == (0.999, 0.9)


@pytest.mark.filterwarnings("ignore:Every reward", "ignore:The observation never")
@pytest.mark.parametrize(
    ("ending", "settings", "expected"),
    [
        ("truncated", {"gradient": "score"}, (0.993, 0.92)),
        ("terminated", {"gradient": "score", "gamma": 0.9}, (0.9, 0.92)),
        ("terminated", {"gradient": "score"}, (0.997, 0.92)),
    ],
)
def test_terminations_raise_gamma_unless_it_is_given(ending, settings, expected):
    agent = TRPO("MlpPolicy", Effort(price=0, ending=ending), n_steps=8, planned_steps=16, **settings).learn(24)
    assert (agent.trainer.schedule().gamma, agent.trainer.schedule().gae_lambda) == pytest.approx(expected)


class Effort(Clock):
    """A `Clock` with `count` continuous actions, whose squares are subtracted from the reward at `price`."""

    def __init__(self, count=8, price=0.5, ending="terminated"):
        super().__init__(ending)
        self.action_space = gym.spaces.Box(-3, 3, (count,))
        self.price = price

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - self.price * np.square(action / 3).sum(), *rest


@pytest.mark.parametrize(
    ("options", "settings", "is_narrowed"),
    [
        ({}, {"adapt_noise": True}, True),
        ({"price": 0.2}, {"adapt_noise": True}, False),
        ({"ending": "truncated"}, {"adapt_noise": True}, False),
        ({}, {}, False),
    ],
)
def test_noise_that_makes_early_termination_best_is_reduced_to_cost_half_of_the_reward(
    options, settings, is_narrowed, capsys
):
    agent = TRPO(
        "MlpPolicy",
        make_vec_env(Effort, 4, workers=1, env_kwargs=options),
        gradient="score",
        seed=0,
        verbose=1,
        **settings,
    )
    agent.learn(1)
    assert ("its log std falls" in capsys.readouterr().out) == is_narrowed
    expected = math.log(0.5 / (0.5 * 8)) / 2 if is_narrowed else agent.log_std_init
    assert agent.trainer.scheduler.noise_target == pytest.approx(expected + math.log(0.2), abs=0.03)


def test_loading_ppo_weights_selects_the_on_policy_learner(tmp_path):
    ppo = PPO("MlpPolicy", Effort(13))
    torch.nn.init.normal_(ppo.policy.action_net.weight, std=0.1)
    ppo.save(tmp_path / "ppo")
    agent = TRPO("MlpPolicy", Effort(13))
    agent.set_parameters(tmp_path / "ppo")
    assert agent.recipe.gradient == "score" and agent.n_steps == 2048
    our_return, ppo_return = (evaluate_policy(model, agent.get_env(), 1)[0] for model in (agent, ppo))
    assert our_return == pytest.approx(ppo_return) and our_return < 3.99
