from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from curvrl.envs import make_vec_env
from curvrl.envs.factory import make_env
from curvrl.envs.making.wrappers import named_wrappers
from curvrl.envs.worlds.action_repeat import TERMINAL_MASK
from curvrl.errors import UserError


class Safe(toy_envs.Clock):
    """Returns six values, as Safety-Gymnasium does. The cost is ten times the step within the episode."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward, 10.0 * self.age, *rest


class Converter(gym.Wrapper):
    def step(self, action):
        observation, reward, cost, terminated, truncated, info = super().step(action)
        assert "cost" not in info  # Safety-Gymnasium's converter would warn
        return observation, reward, terminated, truncated, info | {"cost": cost}


class KeepsSix(gym.Wrapper):
    def step(self, action):
        observation, reward, cost, *rest = super().step(action)
        return observation, reward, cost, *rest


class Halved(gym.ObservationWrapper):
    def observation(self, observation):
        return observation / 2


@pytest.mark.parametrize("wrapper", [None, Converter, KeepsSix, Halved, named_wrappers(frame_stack=2)])
@pytest.mark.parametrize("env_id", [Safe, "Safe-v0", lambda: KeepsSix(Safe())])
def test_the_third_of_six_values_is_the_cost(env_id, wrapper, monkeypatch):
    monkeypatch.setitem(gym.registry, "Safe-v0", EnvSpec("Safe-v0", Safe))
    options = {"wrapper_class": wrapper, "action_repeat": 2, "env_kwargs": {"max_episode_steps": 3}}
    with closing(make_vec_env(env_id, 2, workers=1, **options)) as env:
        env.reset()
        infos = [env.step(np.zeros((2, 1)))[3][1] for _ in range(2)]
    assert [info["cost"] for info in infos] == [30, 30] and infos[1]["episode"]["r"] == 3


def test_a_wrapper_that_expects_five_values_is_told_of_the_converter():
    class ExpectsFive(gym.Wrapper):
        def step(self, action):
            observation, reward, terminated, truncated, info = super().step(action)
            return observation, reward, terminated, truncated, info

    with closing(make_vec_env(Safe, wrapper_class=ExpectsFive)) as env, pytest.raises(UserError, match="converter"):
        env.reset()
        env.step(np.zeros((1, 1)))


class Turns(gym.Env):
    """Only the action that equals the step within the episode is legal. Episodes are truncated after two steps."""

    action_space = spaces.Discrete(3)

    def __init__(self, place):
        self.place = place
        self.observation_space = spaces.Dict({"action_mask" if place == "observation" else "x": spaces.MultiBinary(3)})

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return self.show("reset")

    def step(self, action):
        assert action == self.age
        self.age += 1
        observation, info = self.show("step")
        return observation, 1.0, False, self.age == 2, info

    def show(self, method):
        mask = np.eye(3, dtype=np.int8)[self.age]
        info = {"action_mask": mask} if self.place in ("info", method) else {}
        return dict.fromkeys(self.observation_space, mask), info


def vector(mode, is_wrapped, num_envs, place):
    env = SyncVectorEnv([partial(Turns, place)] * num_envs, autoreset_mode=mode)
    return gym.vector.VectorWrapper(env) if is_wrapped else env


@pytest.mark.parametrize("place", ["observation", "info"])
@pytest.mark.parametrize(
    "make, wrapper",
    [
        (Turns, None),
        (Turns, gym.wrappers.FlattenObservation),
        (Turns, named_wrappers(frame_stack=2)),
        *((partial(vector, mode, False), None) for mode in AutoresetMode),
        (partial(vector, AutoresetMode.NEXT_STEP, True), None),
    ],
)
def test_an_action_mask_key_is_a_mask(make, wrapper, place):
    with closing(make_vec_env(make, 2, workers=1, env_kwargs={"place": place}, wrapper_class=wrapper)) as env:
        env.reset()
        assert env.has_attr("action_masks")
        terminal_masks = []
        for _ in range(6):
            masks = env.action_masks()
            np.testing.assert_array_equal(env.env_method("action_masks"), masks)
            infos = env.step(masks.argmax(1))[3]
            terminal_masks += [info[TERMINAL_MASK].tolist() for info in infos if "episode" in info]
    assert terminal_masks == [[False, False, True]] * (4 if env.can_idle else 6)


@pytest.mark.parametrize("place", ["observation", "info"])
def test_a_single_env_gets_a_mask_method(place):
    with make_env(Turns, place=place) as env:
        env.reset()
        infos = [env.step(env.get_wrapper_attr("action_masks")().argmax())[4] for _ in range(2)]
    assert infos[1][TERMINAL_MASK].tolist() == [False, False, True]


@pytest.mark.parametrize("place, message", [("reset", "every reset and step"), ("step", "but not of reset")])
def test_a_mask_in_only_some_infos_is_refused(place, message):
    with closing(make_vec_env(Turns, env_kwargs={"place": place})) as env, pytest.raises(UserError, match=message):
        env.reset()
        env.step(np.zeros(1, int))
        env.action_masks()
