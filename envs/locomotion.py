"""PyBullet's locomotion benchmark, with observations and rewards computed for many worlds at once."""

from typing import Any

import gymnasium as gym
import numpy as np

from curvrl.envs.bullet import check_render_mode
from curvrl.envs.robots import Robot
from curvrl.envs.walker import STEP_SECONDS, Walker
from curvrl.envs.worlds import Info, Step, Worlds
from curvrl.errors import require

_HEIGHT, _VELOCITY, _PITCH = 0, slice(3, 6), 7
_ANGLES, _SPEEDS = slice(8, None, 2), slice(9, None, 2)


class LocomotionWorlds(Worlds):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 60}  # noqa: RUF012

    def __init__(
        self, robot: Robot, count: int, *, render_mode: str | None = None, max_episode_steps: int = 1000
    ) -> None:
        check_render_mode(render_mode)
        require(max_episode_steps >= 1, f"max_episode_steps must be at least 1, not {max_episode_steps}.")
        self.count, self.render_mode, self.max_episode_steps = count, render_mode, max_episode_steps
        self._robot = robot
        self._walkers = [Walker(robot) for _ in range(count)]
        self._generators = [np.random.default_rng() for _ in range(count)]
        self._forbidden_feet = [robot.feet.index(name) for name in robot.keep_off_floor]

        first = self._walkers[0]
        self._sensed = 8 + 2 * len(first.joints)
        self._size = self._sensed + len(robot.feet)
        self.action_space = gym.spaces.Box(-1, 1, (len(first.joints),), np.float32)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self._size,), np.float32)
        self._scale = np.ones(self._sensed)
        self._scale[_VELOCITY], self._scale[_SPEEDS] = 0.3, 0.1
        self._scale[_ANGLES] = 2 / (first.limits[:, 1] - first.limits[:, 0])
        self._origin = np.zeros((count, self._sensed))  # the height is that at the episode's start
        self._origin[:, _ANGLES] = first.limits.mean(axis=1)
        self._distance = np.zeros(count)
        self._contacts = np.zeros((count, len(robot.feet)), bool)
        self._age = np.zeros(count, int)

    def reset(self, index: int, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        if seed is not None:
            self._generators[index] = np.random.default_rng(seed)
        walker = self._walkers[index]
        walker.reset(self._generators[index].uniform(-0.1, 0.1, len(walker.joints)).tolist())
        readings = np.array([walker.sense()])
        self._distance[index], self._origin[index, _HEIGHT] = readings[0, :2]
        self._contacts[index], self._age[index] = False, 0
        return self._observe(readings, slice(index, index + 1))[0].clip(-5, 5), {}

    def step(self, actions: np.ndarray) -> Step:
        actions = np.asarray(actions, float)
        torques = self._walkers[0].full_torque * actions.clip(-1, 1)
        contacts, rows = [], []
        for walker, torque in zip(self._walkers, torques.tolist(), strict=True):
            contacts.append(walker.advance(torque))
            rows.append(walker.sense())
        readings = np.array(rows)
        unclipped = self._observe(readings, slice(None))
        observations = unclipped.clip(-5, 5)

        alive = observations[:, _HEIGHT] + self._origin[:, _HEIGHT] > self._robot.min_height
        alive &= np.abs(readings[:, 1 + _PITCH]) < self._robot.max_pitch
        if self._forbidden_feet:
            alive &= ~self._contacts[:, self._forbidden_feet].any(axis=1)
        joints = unclipped[:, : self._sensed]
        electricity = 2 * np.abs(actions * joints[:, _SPEEDS]) + 0.1 * actions * actions
        costs = electricity / actions.shape[1] + 0.1 * (np.abs(joints[:, _ANGLES]) > 0.99)
        progress = (self._distance - readings[:, 0]) / STEP_SECONDS
        rewards = (2.0 * alive - 1) + progress - costs.sum(axis=1)

        # As in the benchmark, contacts reach the observation and the bonus one step late.
        self._contacts, self._distance = np.array(contacts), readings[:, 0]
        self._age += 1
        return Step(observations, rewards, ~alive & self._robot.falls, self._age >= self.max_episode_steps, {})

    def render(self, index: int) -> np.ndarray:
        return self._walkers[index].photograph()

    def close(self) -> None:
        for walker in self._walkers:
            walker.client.close()

    def _observe(self, readings: np.ndarray, worlds: slice) -> np.ndarray:
        observations = np.empty((len(readings), self._size), np.float32)
        observations[:, : self._sensed] = (readings[:, 1:] - self._origin[worlds]) * self._scale
        observations[:, self._sensed :] = self._contacts[worlds]
        return observations
