"""Tiny environments whose best policy is known."""

import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ACTION_SPACES = {
    "box": spaces.Box(-1, 1, (2,)),
    "discrete": spaces.Discrete(3),
    "multi-discrete": spaces.MultiDiscrete([2, 4]),
    "multi-binary": spaces.MultiBinary(3),
}
OBSERVATION_SPACES = {
    "vector": spaces.Box(-1, 1, (2,)),
    "dict": spaces.Dict({"cue": spaces.Discrete(2), "rest": spaces.Box(-1, 1, (2,))}),
    "image": spaces.Box(0, 255, (36, 36, 1), np.uint8),
    "small-image": spaces.Box(0, 255, (7, 7, 3), np.uint8),
    "counts": spaces.Box(0, 255, (2,), np.uint8),
}


class Echo(gym.Env):
    """Shows one of two cues and pays for repeating it in every part of the action. The best return is 0."""

    def __init__(self, actions="box", observations="vector"):
        self.action_space = ACTION_SPACES.get(actions) if isinstance(actions, str) else actions
        self.observation_space = OBSERVATION_SPACES[observations]
        self.kind = observations

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._show(), {}

    def step(self, action):
        if isinstance(self.action_space, spaces.Box):
            error = np.abs(action - (self.cue - 0.5)).mean()
        else:
            error = np.mean(action != self.cue)
        return self._show(), -float(error), True, False, {"is_success": error < 0.2}

    def _show(self):
        self.cue = int(self.np_random.integers(2))
        if self.observation_space.dtype == np.uint8:
            return np.full(self.observation_space.shape, 255 * self.cue, np.uint8)
        noise = self.np_random.uniform(-0.1, 0.1, 2).astype(np.float32)
        return {"cue": self.cue, "rest": noise} if self.kind == "dict" else noise + np.float32(self.cue - 0.5)


class Clock(gym.Env):
    """Pays 1 a step for 4 steps, whatever is done. At step `fail_at` it goes wrong in the way named."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Box(-9, 9, (1,))

    def __init__(self, ending="truncated", fault=None, fail_at=0):
        self.ending, self.fault, self.fail_at, self.steps = ending, fault, fail_at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age, self.steps = self.age + 1, self.steps + 1
        fault = self.fault if self.steps > self.fail_at else None
        if fault == "exit":
            os._exit(3)
        if fault == "raise":
            raise KeyError("the clock broke")
        observation = np.float32([np.nan if fault == "observation" else self.age])
        over = self.age == 4
        reward = np.nan if fault == "reward" else 1.0
        return observation, reward, over and self.ending == "terminated", over and self.ending == "truncated", {}


gym.register("Echo-v0", "toy_envs:Echo")
gym.register("Clock-v0", "toy_envs:Clock")
