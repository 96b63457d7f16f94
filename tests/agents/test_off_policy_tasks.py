"""Small tasks with known answers, on which an off-policy learner can go wrong.

The longer runs have small networks. `make test ARGS="-m slow"` runs them with the default ones, and the longest too.
"""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv
from toy_envs import Clock, Retirement

from curvrl.agents import TRPO
from curvrl.envs import Step, Worlds, make_vec_env

SMALL = {"actor_layers": (32, 32), "critic_layers": (32, 32)}
BOTH_SIZES = pytest.mark.parametrize(
    "layers", [pytest.param(SMALL, id="small"), pytest.param({}, id="default", marks=pytest.mark.slow)]
)


def trained(make, steps, layers=None, **options):
    env = make_vec_env(make, 16, 0, workers=1, env_kwargs=options)
    return TRPO("MlpPolicy", env, seed=0, **layers or {}).learn(steps)


class Batch(Worlds):
    """Worlds with two random numbers as their observation, which a subclass gives rewards."""

    observation_space = spaces.Box(-1, 1, (2,))
    max_episode_steps = 50

    def __init__(self, count):
        self.count = count
        self.rng = np.random.default_rng(0)
        self.obs = np.zeros((count, 2))
        self.age = np.zeros(count, int)

    def reset(self, index, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.obs[index] = self.rng.uniform(-1, 1, 2)
        self.age[index] = 0
        return self.obs[index].copy(), {}

    def step(self, actions):
        rewards = self.rewards(actions)
        self.obs = self.rng.uniform(-1, 1, self.obs.shape)
        self.age += 1
        return Step(self.obs, rewards, np.zeros(self.count, bool), self.age == self.max_episode_steps)


class Tracking(Batch):
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, count, offset):
        super().__init__(count)
        self.offset = offset

    def rewards(self, actions):
        return self.offset - np.square(actions - 0.7 * self.obs).mean(1)


@pytest.mark.parametrize(
    "offset", [pytest.param(100, marks=pytest.mark.slow), pytest.param(-100, marks=pytest.mark.slow), 1000]
)
@BOTH_SIZES
def test_an_offset_of_the_reward_changes_nothing(offset, layers):
    obs = np.random.default_rng(1).uniform(-1, 1, (500, 2))
    actions = trained(Tracking, 4000, layers, offset=offset).predict(obs, deterministic=True)[0]
    assert np.square(actions - 0.7 * obs).mean() < 0.03  # no learning gives 0.16


class Quitting(Clock):
    """Each step pays the offset. A positive action ends the episode."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def step(self, action):
        obs, _, _, truncated, info = super().step(action)
        return obs, self.offset, action[0] > 0, truncated, info


@pytest.mark.parametrize(("offset", "length"), [(100, 4), (-100, 1)])
@BOTH_SIZES
def test_an_offset_keeps_its_meaning_where_episodes_can_terminate(offset, length, layers):
    agent = trained(Quitting, 2000, layers, offset=offset)
    assert set(evaluate_policy(agent, agent.get_env(), 16, return_episode_rewards=True)[1]) == {length}


@BOTH_SIZES
@pytest.mark.slow
def test_illegal_actions_are_not_bootstrapped(layers):
    agent = trained(Retirement, 10_000, layers)
    env = Retirement()
    obs = env.reset()[0]
    total = 0
    for _ in range(20):
        obs, reward, *_ = env.step(agent.predict(obs, deterministic=True, action_masks=env.action_masks())[0])
        total += reward
    assert total >= 20


@pytest.mark.parametrize(
    ("make", "knows_last_mask"),
    [
        (lambda: make_vec_env(Retirement, 2, workers=1), True),
        (lambda: make_vec_env(Retirement, 2, workers=2), True),
        (Retirement, True),
        (lambda: DummyVecEnv([Retirement] * 2), False),
    ],
    ids=["batched", "in workers", "one environment", "SB3's vector"],
)
def test_every_bootstrapped_state_has_its_own_mask(make, knows_last_mask):
    buffer = TRPO("MlpPolicy", make(), n_steps=25, stagger=False, seed=0).learn(200).replay_buffer
    rows = np.arange(buffer.total)
    next_rows = buffer.usable_after(rows)
    next_rows = next_rows[next_rows > rows]
    time, has_retired = buffer.read("observations", next_rows).T
    np.testing.assert_array_equal(
        buffer.read("masks", next_rows), np.column_stack([1 - has_retired] * 2 + [has_retired])
    )
    assert (time == 1).any() == knows_last_mask


class Savings(Batch):
    """On each of 50 days, spend for 1 or save for 2, which is paid on the last day."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, index, seed=None, options=None):
        self.obs[index] = self.age[index] = 0
        return np.zeros(2), {}

    def step(self, actions):
        self.age += 1
        self.obs = np.column_stack([self.age / 50, self.obs[:, 1] + actions / 50])
        is_over = self.age == 50
        return Step(self.obs, 1 - actions + is_over * 100 * self.obs[:, 1], np.zeros(self.count, bool), is_over)


@pytest.mark.slow  # a small critic does not learn it
def test_a_reward_on_the_last_step_before_a_time_limit_is_worth_waiting_for():
    agent = trained(Savings, 30_000)
    assert evaluate_policy(agent, agent.get_env(), 16)[0] >= 85  # chance gives 75


class Gamble(Batch):
    """Action 0 pays 0.5 for sure. Action 1 pays `usual`, but `rare` with a probability of 0.2%."""

    action_space = spaces.Discrete(2)

    def __init__(self, count, usual, rare):
        super().__init__(count)
        self.usual = usual
        self.rare = rare

    def rewards(self, actions):
        return np.where(actions == 0, 0.5, np.where(self.rng.random(self.count) < 0.002, self.rare, self.usual))


@pytest.mark.filterwarnings("ignore:This run has not learned")
@pytest.mark.parametrize(("usual", "rare", "best"), [(0, 1000, 1), (1, -1000, 0)])
@BOTH_SIZES
@pytest.mark.slow
def test_a_rare_and_large_reward_counts_in_full(usual, rare, best, layers):
    obs = np.random.default_rng(1).uniform(-1, 1, (500, 2))
    actions = trained(Gamble, 30_000, layers, usual=usual, rare=rare).predict(obs, deterministic=True)[0]
    assert np.mean(actions == best) > 0.9


class FaintSignal(Batch):
    """The action that matches the first observation's sign pays 0.15 more, under noise of standard deviation 1."""

    action_space = spaces.Discrete(2)

    def rewards(self, actions):
        return 0.15 * (actions == (self.obs[:, 0] > 0)) + self.rng.normal(size=self.count)


@pytest.mark.filterwarnings("ignore:This run has not learned")
@pytest.mark.slow
@BOTH_SIZES
def test_a_faint_signal_in_noisy_rewards_is_learned(layers):
    """At the edge of what the learner can do: the small networks miss it on other seeds, and on some processors."""
    obs = np.random.default_rng(1).uniform(-1, 1, (500, 2))
    actions = trained(FaintSignal, 15_000, layers).predict(obs, deterministic=True)[0]
    assert np.mean(actions == (obs[:, 0] > 0)) > 0.8


@pytest.mark.parametrize(
    "policy_kwargs", [None, pytest.param({"net_arch": [128, 128]}, marks=pytest.mark.slow)], ids=str
)
def test_pendulum_is_learned_with_the_default_networks_or_the_users(policy_kwargs):
    env = make_vec_env("Pendulum-v1", 16, 0, workers=1)
    agent = TRPO("MlpPolicy", env, policy_kwargs=policy_kwargs, seed=0).learn(7000)
    assert evaluate_policy(agent, env, 32)[0] > -220


@pytest.mark.slow
def test_cartpole_is_learned():
    agent = trained("CartPole-v1", 10_000)
    assert evaluate_policy(agent, agent.get_env(), 16)[0] > 450


def test_values_are_in_the_rewards_units_under_an_offset():
    agent = TRPO("MlpPolicy", make_vec_env(Tracking, 16, 0, workers=1, env_kwargs={"offset": 100}), gamma=0.9, seed=0)
    values = agent.learn(2000).policy.predict_values(torch.zeros(1, 2))
    assert values.item() == pytest.approx(1000, abs=3)
