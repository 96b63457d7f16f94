"""Environments that cost next to nothing, so that a time is the library's own. A large one has ten times the inputs."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

SIZES = ("small", "large")


class Drift(gym.Env):
    """A point that the actions steer toward the origin. A hard push has a cost."""

    def __init__(self, size: int) -> None:
        self.observation_space: gym.Space = Box(-3, 3, (size,))
        self.action_space: gym.Space = Box(-1, 1, (4,))
        self._mixing = np.random.default_rng(0).normal(0, 0.1, (4, size)).astype(np.float32)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, self._mixing.shape[1]).astype(np.float32)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.place = np.clip(self.place + np.float32(action) @ self._mixing, -3, 3)
        return self.observe(), self.reward(), False, False, {"cost": float(abs(action[0]) > 0.5)}

    def observe(self) -> Any:
        return self.place

    def reward(self) -> float:
        return -float(self.place @ self.place)


class Goal(Drift):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        goal = Box(-3, 3, (2,))
        self.observation_space = Dict(observation=self.observation_space, achieved_goal=goal, desired_goal=goal)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        gym.Env.reset(self, seed=seed)
        self.goal = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return super().reset()

    def observe(self) -> Any:
        return {"observation": self.place, "achieved_goal": self.place[:2], "desired_goal": self.goal}

    def reward(self) -> float:
        return float(self.compute_reward(self.place[:2], self.goal, {}))

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        return (np.linalg.norm(achieved - desired, axis=-1) < 0.2) - 1.0


class Pushes(Drift):
    """An action is a push along one axis."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.action_space = Discrete(8)
        self._pushes = np.vstack([np.eye(4), -np.eye(4)])
        self.last_action = 0

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.last_action = action
        return super().step(self._pushes[action])


class Masked(Pushes):
    def action_masks(self) -> np.ndarray:
        return np.arange(8) != self.last_action


class Frames(Pushes):
    """The point is seen as a square in a picture."""

    def __init__(self, size: int) -> None:
        super().__init__(2)
        self.observation_space = Box(0, 255, (size, size, 1), np.uint8)

    def observe(self) -> Any:
        frame = np.zeros(self.observation_space.shape or (), np.uint8)
        row, column = ((self.place + 3) / 7 * len(frame)).astype(int)
        frame[row : row + 4, column : column + 4] = 255
        return frame


def env_id(name: str, size: str) -> str:
    return f"{__name__}:{name}-{size}-v0"


for kind, sizes in {Drift: (12, 120), Goal: (12, 120), Masked: (12, 120), Frames: (40, 126)}.items():
    for label, size in zip(SIZES, sizes, strict=True):
        gym.register(f"{kind.__name__}-{label}-v0", kind, max_episode_steps=100, kwargs={"size": size})
