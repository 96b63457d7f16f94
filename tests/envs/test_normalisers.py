import sys
from contextlib import closing

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecCheckNan

from curvrl.envs import make_vec_env
from curvrl.envs.worlds.normalisers import bypass_normalisers

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # importing this in a worker would load torch
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
BOTH = {"observations", "rewards"}


class Large(gym.Env):
    """Observes 100 times its step count, and gives a reward of 50 for each of 3 steps."""

    observation_space = gym.spaces.Box(-999, 999, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.age += 1
        return np.float32([100, -100]) * self.age, 50.0, self.age == 3, False, {}


def cleanrl():
    env = wrappers.NormalizeObservation(wrappers.ClipAction(Large()))
    env = wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


def vector_wrapped():
    env = vector.NormalizeObservation(SyncVectorEnv([Large] * 2))
    env = vector.TransformObservation(env, lambda obs: obs.clip(-10, 10))
    return vector.RecordEpisodeStatistics(vector.ClipReward(vector.NormalizeReward(env), -10, 10))


FORMS = {
    "ours": lambda: make_vec_env(lambda: Monitor(cleanrl()), 2, workers=1),
    "workers": lambda: VecCheckNan(make_vec_env(cleanrl, 2, workers=2)),
    "wrapper_class": lambda: make_vec_env(cleanrl, 2, workers=1, wrapper_class=Monitor),
    "sync": lambda: make_vec_env(SyncVectorEnv([lambda: wrappers.RecordEpisodeStatistics(cleanrl())] * 2)),
    "async": lambda: make_vec_env(vector.ClipReward(AsyncVectorEnv([cleanrl] * 2), -5, 5)),
    "same step": lambda: make_vec_env(SyncVectorEnv([cleanrl] * 2, autoreset_mode=AutoresetMode.SAME_STEP)),
    "vector wrappers": lambda: make_vec_env(vector_wrapped()),
    "dummy": lambda: VecCheckNan(DummyVecEnv([cleanrl] * 2)),
    "subprocess": lambda: SubprocVecEnv([cleanrl] * 2, "fork"),
}


def second_step(env):
    env.reset()
    observations, rewards, _, _ = [env.step(np.zeros((env.num_envs, 1))) for _ in range(2)][-1]
    return observations[-1].tolist(), rewards[-1]


@pytest.mark.parametrize("form", FORMS)
def test_returns_are_raw_and_running_normalisers_and_their_clips_can_be_bypassed(form):
    with closing(FORMS[form]()) as env:
        if form not in ("dummy", "subprocess"):
            env.reset()
            infos = [info for _ in range(8) for info in env.step(np.zeros((2, 1)))[3]]
            assert [(info["episode"]["r"], info["episode"]["l"]) for info in infos if "episode" in info] == [
                (150, 3)
            ] * 4
        obs, reward = second_step(env)
        assert np.abs(obs).max() < 10 and reward <= 10
        assert bypass_normalisers(env, observations=False) == {"rewards"}
        obs, reward = second_step(env)
        assert np.abs(obs).max() < 10 and reward == 50
        assert bypass_normalisers(env) == bypass_normalisers(env) == BOTH
        assert second_step(env) == ([200, -200], 50)


def test_a_frozen_normaliser_and_its_clip_stay():
    def frozen():
        env = wrappers.NormalizeObservation(Large())
        env.obs_rms.mean[:] = 195
        env.update_running_mean = False
        return wrappers.TransformObservation(env, lambda obs: obs.clip(-10, 10), None)

    env = make_vec_env(frozen)
    assert bypass_normalisers(env) == bypass_normalisers(object()) == set()
    assert second_step(env) == ([5, -10], 50)


@pytest.mark.parametrize(
    "function, expected",
    [(lambda r: max(-3, min(r, 3)), 20), (np.tanh, 20), (lambda r: 2 * r, 40), (np.sign, 1), (lambda r: -r, -20)],
)
def test_only_a_clip_above_the_normaliser_is_bypassed(function, expected):
    normalised = wrappers.NormalizeReward(wrappers.ClipReward(Large(), 0, 20))
    env = DummyVecEnv([lambda: wrappers.TransformReward(normalised, function)])
    assert bypass_normalisers(env) == {"rewards"}
    assert second_step(env)[1] == expected
