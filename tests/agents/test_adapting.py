"""What the agent chooses from the spaces and from what a run measures."""

import dataclasses
import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from toy_envs import Clock

from curvrl.agents import TRPO
from curvrl.agents.exploration.noise import Noise
from curvrl.agents.recipe.adapting import Horizon
from curvrl.envs import Step, Worlds, make_vec_env
from curvrl.envs.pool.rollout import Rollout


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
    return TRPO("MlpPolicy", env, gradient="score", n_steps=64, n_critic_updates=2, seed=0, **settings).learn(30 * 2048)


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


@pytest.mark.parametrize("recovery, is_long", [(1200, False), (4000, True)])
def test_later_steps_that_lag_for_an_episode_are_no_sign_of_greed_though_worlds_restart_often(recovery, is_long):
    steps = np.arange(4000)[:, None]
    lengths = np.repeat([1000, 100], [4, 12])
    ages = steps % lengths
    rewards = np.where(ages < 50, steps >= 400, steps >= recovery).astype(float)
    horizon = Horizon()
    for own, dones in zip(np.split(rewards, 250), np.split(ages == lengths - 1, 250), strict=True):
        horizon.watch(Rollout(None, None, None, None, own, dones, np.zeros_like(dones), None, None, []), 0.98)
    assert horizon.is_long == is_long


class SlipperyPond(Pond):
    def step(self, actions):
        return super().step(actions)._replace(terminated=(self.age == 290) & (np.arange(self.count) == 0))


def test_where_an_episode_can_terminate_better_first_steps_are_no_sign_of_greed():
    env = make_vec_env(SlipperyPond, 32, 0, workers=1)
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=64, n_critic_updates=2, seed=0).learn(30 * 2048)
    assert agent.rollout_buffer.gamma <= 0.997


def test_what_is_given_of_the_horizon_holds_and_the_rest_still_adapts():
    buffer = fish(gae_lambda=0.9).rollout_buffer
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
def test_a_robot_that_can_fall_looks_further_ahead(ending, settings, expected):
    agent = TRPO("MlpPolicy", Effort(price=0, ending=ending), n_steps=8, planned_steps=16, **settings).learn(24)
    assert (agent.trainer.schedule().gamma, agent.trainer.schedule().gae_lambda) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("limit", "given", "expected"), [(8, None, 0.95), (80, None, 0.975), (500, None, 0.995), (8, 0.99, 0.99)]
)
def test_q_looks_no_further_than_half_the_time_limit(limit, given, expected):
    env = make_vec_env("Pendulum-v1", 1, workers=1, env_kwargs={"max_episode_steps": limit})
    agent = TRPO("MlpPolicy", env, gamma=given, planned_steps=256).learn(768)
    assert agent.trainer.schedule().gamma == pytest.approx(expected)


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


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 0.85), ({"is_dict": True}, 0.85), ({"correlations": (0.1, 0.7, 1)}, 0.4), ({"correlations": (-0.5,)}, 0)],
)
def test_the_noise_lasts_as_long_as_the_observations_do(options, expected, tmp_path):
    env = make_vec_env(Drift, 128, workers=1, env_kwargs=options)
    settings = {"effort": 0.01, "actor_layers": (), "critic_layers": (), "anneal": False}
    TRPO("MlpPolicy", env, n_steps=32, seed=0, **settings).learn(8192).save(tmp_path / "model")
    trainer = TRPO.load(tmp_path / "model").trainer
    assert trainer.scheduler.persistence == pytest.approx(expected, abs=0.03)

    now = dataclasses.replace(trainer.scheduler.schedule(trainer.recipe, trainer.task, (8192, 8448), 0), explorers=0)
    noise = Noise().draw(trainer.policy, (200, 64), now, np.random.default_rng(0))[..., :5]
    lasting = sum(math.exp(-(1 - expected) / (span * expected**2 + 1e-9)) for span in (0.3, 1.2, 5)) / 4
    assert (noise.var(), np.mean(noise[1:] * noise[:-1])) == pytest.approx((1, lasting), abs=0.05)


class Bumps(Drift):
    """All numbers but the first are 0, except at a rare step."""

    def seen(self, state):
        return np.where((state > 2.5) | (np.arange(len(self.kept)) == 0), state, 0)


def test_rare_blips_do_not_shorten_the_noise():
    env = make_vec_env(Bumps, 128, workers=1, env_kwargs={"correlations": (0.85, 0, 0, 0)})
    agent = TRPO("MlpPolicy", env, n_steps=32, effort=0.01, seed=0).learn(4096)
    assert agent.trainer.scheduler.persistence == pytest.approx(0.85, abs=0.05)


class Effort(Clock):
    def __init__(self, count=8, price=0.5, ending="terminated"):
        super().__init__(ending)
        self.action_space, self.price = gym.spaces.Box(-3, 3, (count,)), price

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - self.price * np.square(action / 3).sum(), *rest


class Prize(Effort):
    """An episode lasts `length` steps, and the last of each of the first `count` pays a prize."""

    def __init__(self, count, length=4, unit=1, **options):
        super().__init__(2, **options)
        self.left, self.length, self.unit = count, length, unit
        self.observation_space = gym.spaces.Box(0, length, (1,))

    def step(self, action):
        observation, reward, *_ = super().step(action)
        is_over = self.age == self.length
        self.left -= is_over
        reward = self.unit * (reward - 0.1 * np.abs(action).sum() + 100 * (is_over and self.left >= 0))
        return observation, reward, is_over and self.ending == "terminated", is_over and self.ending == "truncated", {}


@pytest.mark.parametrize(
    ("prizes", "unit", "share"), [(0, 1, 1), (0, 1e6, 1), (5, 1, 0.75), (5, 1e-6, 0.75), (20, 1, 1 / 8)]
)
def test_a_price_on_effort_does_not_end_the_search_for_a_prize(prizes, unit, share):
    env = Prize(prizes, unit=unit, ending="truncated")
    agent = TRPO("MlpPolicy", env, planned_steps=10**7, seed=0).learn(512)
    assert agent.trainer.schedule().explorers == pytest.approx(share, abs=1e-3)


@pytest.mark.parametrize(("ending", "share"), [("truncated", 1 - 0.2 / 0.75), ("terminated", 1 - 0.2 / 0.25)])
def test_blind_choices_last_longer_where_no_fall_punishes_them(ending, share):
    env, prices = Clock(ending), itertools.cycle([1, 1, 1, 2])
    env.action_space = gym.spaces.Discrete(3)
    env = gym.wrappers.TransformReward(env, lambda _: -next(prices))
    trainer = TRPO("MlpPolicy", env, planned_steps=2560, seed=0).learn(768).trainer
    assert trainer.schedule().explorers == pytest.approx(share)


@pytest.mark.parametrize(
    ("prizes", "ending", "settings", "first_step"),
    [
        (9999, "truncated", {"planned_steps": 60_000}, 3000),
        (9999, "truncated", {"planned_steps": 10**7}, 10_000),
        (9999, "truncated", {}, 1000),
        (9999, "truncated", {"planned_steps": 10**7, "anneal": False}, 1000),
        (9999, "terminated", {"planned_steps": 10**7}, 1000),
        (5, "truncated", {"planned_steps": 10**7}, 1000),
    ],
)
def test_where_nothing_terminates_the_actor_lets_q_look_around_first(prizes, ending, settings, first_step):
    agent = TRPO("MlpPolicy", Prize(prizes, ending=ending), n_steps=1000, effort=0.01, seed=0, **settings)

    def weights():
        return [torch.nn.utils.parameters_to_vector(own.parameters()).detach() for own in (actor, critic)]

    actor, critic = agent.policy.action_net, agent.trainer.critic.last_layers(agent.trainer.policy)[0]
    for steps in range(1000, first_step + 1, 1000):
        before = weights()
        agent.learn(1000, reset_num_timesteps=False)
        assert [not own.equal(then) for own, then in zip(weights(), before, strict=True)] == [steps == first_step, True]


def test_an_actor_that_has_set_off_does_not_wait_again():
    agent = TRPO("MlpPolicy", Prize(9999, ending="truncated"), n_steps=1000, effort=0.01, seed=0).learn(1000)
    agent.trainer.begin(1000, 10**7, is_whole=False, planned=None)
    assert agent.trainer.schedule().kl_bound > 0


@pytest.mark.parametrize(
    ("prizes", "length", "can_fall", "horizon"),
    [(0, 4, True, 20), (0, 27, True, 27), (0, 100, True, 50), (999, 100, False, 50)],
)
def test_the_first_horizon_reaches_no_further_than_a_fall_and_a_prize_is_none(prizes, length, can_fall, horizon):
    env = gym.wrappers.TransformReward(Prize(prizes, length), lambda reward: max(reward, 1))
    env = gym.wrappers.TransformObservation(env, np.zeros_like, env.observation_space)  # the slowest pace
    now = TRPO("MlpPolicy", env, planned_steps=10**7, seed=0).learn(256).trainer.schedule()
    assert now.can_fall == can_fall and 1 / (1 - now.gamma) == pytest.approx(horizon, rel=0.01)


@pytest.mark.parametrize(
    ("options", "settings", "is_cut"),
    [
        ({}, {"adapt_noise": True}, True),
        ({"price": 0.2}, {"adapt_noise": True}, False),
        ({"ending": "truncated"}, {"adapt_noise": True}, False),
        ({}, {}, False),
    ],
)
def test_noise_that_makes_an_early_end_best_is_cut_to_cost_half_of_the_reward(options, settings, is_cut, capsys):
    agent = TRPO(
        "MlpPolicy",
        make_vec_env(Effort, 4, workers=1, env_kwargs=options),
        gradient="score",
        seed=0,
        verbose=1,
        **settings,
    )
    agent.learn(1)
    assert ("its log std falls" in capsys.readouterr().out) == is_cut
    expected = math.log(0.5 / (0.5 * 8)) / 2 if is_cut else agent.log_std_init
    assert agent.trainer.scheduler.noise_target == pytest.approx(expected + math.log(0.2), abs=0.03)


def test_on_policy_weights_bring_back_the_score_gradient(tmp_path):
    earlier = PPO("MlpPolicy", Effort(13))
    torch.nn.init.normal_(earlier.policy.action_net.weight, std=0.1)
    earlier.save(tmp_path / "ppo")
    agent = TRPO("MlpPolicy", Effort(13))
    agent.set_parameters(tmp_path / "ppo")
    assert agent.recipe.gradient == "score" and agent.n_steps == 2048
    ours, theirs = (evaluate_policy(own, agent.get_env(), 1)[0] for own in (agent, earlier))
    assert ours == pytest.approx(theirs) and ours < 3.99


@pytest.mark.parametrize(("kept", "horizons", "trace", "hold"), [(0.1, (33, 50), 0.3, 2), (0.72, (36, 107), 0.72, 4)])
def test_qs_horizons_and_an_explorers_holds_follow_that_pace(kept, horizons, trace, hold):
    env = make_vec_env(Drift, 128, workers=1, env_kwargs={"correlations": (kept,) * 4, "max_episode_steps": 1000})
    trainer = TRPO("MlpPolicy", env, n_steps=32, effort=0.01, critic_layers=(), stagger=False).learn(4096).trainer
    first, last = (trainer.scheduler.schedule(trainer.recipe, trainer.task, (at, at + 1), 0) for at in (0, 4096))
    assert [1 / (1 - now.gamma) for now in (first, last)] == pytest.approx(horizons, rel=0.1)
    assert first.gae_lambda == pytest.approx(trace, abs=0.03)

    noise = Noise().draw(trainer.policy, (400, 8), dataclasses.replace(first, explorers=1), np.random.default_rng(0))
    assert max(len(list(run)) for _, run in itertools.groupby(noise[:, 0, 0])) == hold
