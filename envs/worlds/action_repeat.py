"""Holding each action for several of the simulator's steps. Rewards and costs are summed."""

from typing import Any

import gymnasium as gym
import numpy as np

from curvrl.envs.worlds.base import Info, Step, Worlds
from curvrl.envs.worlds.batches import column, map_arrays, number, row, set_rows, stack

#: Info key for the action mask of a truncated episode's last observation.
TERMINAL_MASK = "terminal_action_mask"


class ActionRepeat(gym.Wrapper):
    """Repeats each action in a single environment, and stops early if the episode ends."""

    def __init__(self, env: gym.Env, repeat: int) -> None:
        super().__init__(env)
        self.repeat = repeat

    def step(self, action: Any) -> Any:
        total_reward = 0.0
        merged_info: Info = {}
        for _ in range(self.repeat):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total_reward += number(reward, "reward")
            merged_info = _merged(merged_info, info or {})
            if terminated or truncated:
                break
        return observation, total_reward, terminated, truncated, merged_info


def repeated_step(worlds: Worlds, actions: Any, repeat: int, steps_left: np.ndarray | None) -> Step:
    """Repeat actions in a batch of environments. An episode is also truncated after its `steps_left`, (envs,).

    All environments step together, so one whose episode ends early is reset and keeps stepping. Those extra steps are
    discarded.
    """
    shape = (worlds.count,)
    rewards = np.zeros(shape)
    terminated = np.zeros(shape, bool)
    is_over = np.zeros(shape, bool)
    infos: dict[int, Info] = {}
    last_observations = {}
    for count in range(1, repeat + 1):
        step = Step(*worlds.step(map_arrays(np.copy, actions)))
        observations = stack(worlds.observation_space, step.observations, worlds.count)
        rewards += np.where(is_over, 0, column(step.rewards, shape, float, "reward"))
        for index, info in step.infos.items():
            if not is_over[index]:
                infos[index] = _merged(infos.get(index, {}), info)
        terminates = column(step.terminated, shape, bool, "terminated")
        ends = terminates | column(step.truncated, shape, bool, "truncated")
        if steps_left is not None:
            ends |= steps_left == count
        terminated |= terminates & ~is_over
        if count < repeat and ends.any():
            for index in np.flatnonzero(ends & ~is_over).tolist():
                last_observations[index] = row(observations, index)
                if hasattr(worlds, "action_masks") and not terminated[index]:
                    mask = np.array(worlds._terminal_masks([index])[index])
                    infos[index] = infos.get(index, {}) | {TERMINAL_MASK: mask}
            worlds.reset_ended(np.flatnonzero(ends).tolist())
        is_over |= ends
    if last_observations:
        rows = stack(worlds.observation_space, list(last_observations.values()), len(last_observations))
        set_rows(observations, last_observations, rows)
    return Step(observations, rewards, terminated, is_over & ~terminated, infos)


def _merged(earlier: Info, later: Info) -> Info:
    """The later step's info, with the cost of both."""
    if "cost" not in earlier:
        return dict(later)
    cost = number(earlier["cost"], 'info["cost"]') + number(later.get("cost", 0), 'info["cost"]')
    return {**later, "cost": cost}
