import pickle
import random
import sys
from contextlib import closing

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import vector
from stable_baselines3.common.atari_wrappers import StickyActionEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecCheckNan, VecNormalize

from curvrl.envs import make_vec_env
from curvrl.envs.worlds.actions import action_map

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # importing this in a worker would load torch
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
UNIT = spaces.Box(-1, 1, (2,))
SHARED = np.random.default_rng(0)


class Mirror(gym.Env):
    """Returns the action that it received as its observation."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(np.float32([10, -0.3]), np.float32([20, 0.9]))
    position = 0.0

    def get_action_meanings(self):
        return ["NOOP"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return np.float32(action), 0.0, False, False, {}


def rescaled():
    return wrappers.ClipAction(wrappers.RescaleAction(Mirror(), np.float32(-1), np.float32(1)))


class Gears(gym.ActionWrapper):
    calls = 0

    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Discrete(3, start=-1)

    def action(self, action):
        self.calls += 1
        return np.float32([action**2, action / 2])


class Normalised(gym.ActionWrapper):
    action_space = UNIT

    def action(self, action):
        space = self.env.action_space
        return np.clip(space.low + (action + 1) / 2 * (space.high - space.low), space.low, space.high)


class Strict(Normalised):
    def action(self, action):
        assert action in UNIT
        return super().action(action)


class Shaped(gym.Wrapper):
    """Leaves actions alone, but draws random numbers and needs a real environment's state and info."""

    def reset(self, **keywords):
        start = self.env.reset(**keywords)
        self.start = self.unwrapped.position
        return start

    def step(self, action):
        obs, reward, *flags, info = self.env.step(action)
        return obs + np.random.rand(), reward + info["bonus"], *flags, info


class Halved(gym.Wrapper):
    def step(self, action):
        return self.env.step(np.clip(action, [11, 0], [15, 0.1]) / 2)


class Limited(gym.Wrapper):
    def step(self, action):
        return self.env.step(np.clip(action, -1, 1))


def scaled(env, gain):
    return wrappers.TransformAction(env, lambda action: gain * action, UNIT)


class Smoothed(gym.Wrapper):
    """Updates its state only after a line that needs the real environment."""

    last = 0.0

    def step(self, action):
        *result, info = self.env.step((action + self.last) / 2)
        info["position"] = self.unwrapped.position
        self.last = action
        return *result, info


class Delayed(gym.Wrapper):
    last = np.zeros(2)

    def step(self, action):
        action, self.last = self.last, action
        return self.env.step(action)


class Logged(gym.Wrapper):
    log = []  # noqa: RUF012

    def step(self, action):
        self.log.append(action)
        return super().step(action)


def mapped(steps, action):
    for step in steps:
        if "table" in step:
            action = step["table"][action]
        elif "clip" in step:
            action = np.clip(action, *step["clip"])
        else:
            action = action * step["affine"][0] + step["affine"][1]
    return action


def vector_wrapped():
    return vector.ClipAction(vector.RescaleAction(SyncVectorEnv([Mirror] * 2), np.float32(-1), np.float32(1)))


EXPRESSED = {
    "ours": lambda: make_vec_env(rescaled, 2, workers=1),
    "workers": lambda: VecCheckNan(make_vec_env(rescaled, 2, workers=2, wrapper_class=Gears)),
    "dummy": lambda: DummyVecEnv([lambda: Monitor(rescaled())]),
    "subprocess": lambda: SubprocVecEnv([rescaled] * 2, "fork"),
    "async": lambda: make_vec_env(vector.TransformAction(AsyncVectorEnv([rescaled] * 2), lambda a: -3 * a)),
    "vector wrappers": lambda: make_vec_env(vector_wrapped()),
    "step": lambda: make_vec_env(Mirror, wrapper_class=Halved),
    "function": lambda: make_vec_env(lambda: wrappers.TransformAction(Mirror(), lambda a: np.maximum(a, 0) + 7, UNIT)),
    "scaled and clipped": lambda: make_vec_env(lambda: Normalised(Mirror())),
    "outside a space": lambda: make_vec_env(
        lambda: wrappers.TransformAction(Normalised(Mirror()), lambda a: 3 * a, UNIT)
    ),
    "a clip between scales": lambda: make_vec_env(
        lambda: scaled(wrappers.TransformAction(scaled(Mirror(), 0.5), lambda a: a.clip(-1, 1), UNIT), 3)
    ),
    "step that clips between scales": lambda: make_vec_env(lambda: scaled(Limited(scaled(Mirror(), 0.5)), 3)),
    "strict": lambda: make_vec_env(lambda: Strict(Mirror())),
    "bins": lambda: make_vec_env(lambda: wrappers.DiscretizeAction(Mirror(), (2, 5))),
    "bins apart": lambda: make_vec_env(lambda: wrappers.DiscretizeAction(Mirror(), (2, 5), multidiscrete=True)),
}


@pytest.mark.parametrize("form", EXPRESSED)
def test_action_map_predicts_the_action_that_reaches_the_environment(form):
    if form.startswith("bins") and not hasattr(wrappers, "DiscretizeAction"):
        pytest.skip("an older Gymnasium")
    with closing(EXPRESSED[form]()) as env:
        mapping = action_map(env, may_call_step=form.startswith("step"))
        assert mapping["space"] == Mirror.action_space
        env.reset(), env.action_space.seed(1)
        for _ in range(20):
            action = env.action_space.sample()
            reached = env.step(np.array([action] * env.num_envs))[0][0]
            np.testing.assert_allclose(mapped(mapping["steps"], action), reached, rtol=1e-5, atol=1e-6)


def test_wrappers_that_leave_actions_alone_give_no_map():
    env = VecNormalize(make_vec_env(lambda: Monitor(wrappers.TransformAction(Mirror(), np.float32, None))))
    assert action_map(env) is action_map(object()) is None
    assert action_map(Shaped(Mirror()), may_call_step=True) is None


def test_a_custom_step_is_called_only_on_request_and_only_with_actions_of_its_space(monkeypatch):
    monkeypatch.setattr(Logged, "log", [])
    env = make_vec_env(lambda: wrappers.RescaleAction(Logged(Mirror()), np.float32(-1), np.float32(1)))
    assert action_map(env) == {"unchecked": "Logged"} and not Logged.log
    np.testing.assert_allclose(mapped(action_map(env, may_call_step=True)["steps"], np.zeros(2)), [15, 0.3], rtol=1e-6)
    assert Logged.log and all(action in Mirror.action_space for action in Logged.log)


def test_a_wrapper_that_needs_the_environments_state_is_refused_unless_it_declares_that_it_changes_no_action():
    class Watching(gym.Wrapper):
        def step(self, action):
            self.before = self.unwrapped.position
            return self.env.step(action)

    assert action_map(Watching(Mirror()), may_call_step=True) == {"refused": "Watching"}
    Watching.changes_actions = False
    assert action_map(Watching(Mirror())) is None


def changing(function, **methods):
    """An `ActionWrapper` subclass called "Own", with `function` as its `action` method."""
    return type("Own", (gym.ActionWrapper,), {"action": function, **methods})


def smoothed(self, action):
    self.last = 0.1 * getattr(self, "last", action) + 0.9 * action
    return self.last


def drawing_a_gain(self, **keywords):
    self.gain = self.np_random.uniform()
    return self.env.reset(**keywords)


@pytest.mark.parametrize(
    "wrapper, name",
    [
        (lambda env: wrappers.StickyAction(env, 0.001), "StickyAction"),
        (Delayed, "Delayed"),
        (Smoothed, "Smoothed"),
        (lambda env: StickyActionEnv(env, 0.001), "StickyActionEnv"),
        (lambda env: wrappers.TransformAction(env, lambda a: a + env.position, None), "TransformAction"),
        (lambda env: wrappers.TransformAction(env, np.tanh, UNIT), "TransformAction"),
        (lambda env: wrappers.TransformAction(env, lambda a: a + 0 * env.np_random.random(), None), "TransformAction"),
        (changing(lambda self, a: a[::-1]), "Own"),
        (changing(lambda self, a: a * (np.abs(a) > 0.01)), "Own"),
        (changing(lambda self, a: a + self.unwrapped.position), "Own"),
        (changing(lambda self, a: a * (np.random.rand() + random.random() > 1e-3)), "Own"),
        (changing(lambda self, a: a + SHARED.normal(0, 0.01)), "Own"),
        (changing(smoothed), "Own"),
        (changing(lambda self, a: a * self.gain, reset=drawing_a_gain), "Own"),
    ],
)
def test_inexpressible_wrappers_are_refused_and_left_unchanged(wrapper, name):
    env = DummyVecEnv([lambda: wrappers.ClipAction(wrapper(Mirror()))])
    env.seed(0), env.reset()

    def state():
        attributes = {
            key: value for key, value in vars(env.envs[0].env).items() if not callable(value) and key != "env"
        }
        attributes.pop("_saved_kwargs", None)
        return pickle.dumps((attributes, env.envs[0].np_random, random.getstate(), np.random.get_state()))

    before = state()
    assert action_map(env, may_call_step=True) == {"refused": name}
    assert state() == before


def test_differing_envs_and_action_changing_vec_env_wrappers_are_refused():
    class Doubled(VecCheckNan):
        def step_async(self, actions):
            self.venv.step_async(2 * actions)

    class Forwarding(VecCheckNan):
        def step_async(self, actions):
            self.venv.step_async(actions)

    assert action_map(Forwarding(DummyVecEnv([Mirror])), may_call_step=True) is None
    envs = [lambda gain=gain: wrappers.TransformAction(Mirror(), lambda a: gain * a, UNIT) for gain in (2, 3)]
    assert action_map(DummyVecEnv(envs)) == {"refused": "TransformAction"}
    assert action_map(Doubled(DummyVecEnv([Mirror])), may_call_step=True) == {"refused": "Doubled"}
    env = Gears(Mirror())
    assert action_map(env)["steps"][-1]["table"].tolist() == [[1, -0.5], [0, 0], [1, 0.5]] and env.calls == 0
