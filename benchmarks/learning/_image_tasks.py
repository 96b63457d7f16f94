"""Tasks whose observations are grids or frames."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
from gymnasium import wrappers

#: A policy that never loses would otherwise play one game of MinAtar for ever.
LONGEST_GAME = 10_000


class ImageTask(NamedTuple):
    make_env: Callable[[], gym.Env]
    steps: int
    module: str
    episodes: int = 100


def minatar(game: str) -> gym.Env:
    from minatar.gym import BaseEnv

    return wrappers.TimeLimit(BaseEnv(game, use_minimal_action_set=True), LONGEST_GAME)


def minigrid(name: str) -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make(f"MiniGrid-{name}-v0"))


def filmed_pendulum() -> gym.Env:
    """Gymnasium's own picture, in grey at 48 pixels a side, and the last three of them."""
    env = wrappers.AddRenderObservation(gym.make("Pendulum-v1", render_mode="rgb_array"))
    return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(wrappers.ResizeObservation(env, (48, 48))), 3)


def pong() -> gym.Env:
    """With the usual preprocessing: each action lasts four frames, and the last four 84x84 pictures are stacked."""
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(gym.make("ale_py:PongNoFrameskip-v4")), 4)


TASKS = {
    "DoorKey-5x5": ImageTask(partial(minigrid, "DoorKey-5x5"), 30_000, "minigrid"),
    "DoorKey-8x8": ImageTask(partial(minigrid, "DoorKey-8x8"), 500_000, "minigrid"),
    "Breakout": ImageTask(partial(minatar, "breakout"), 1_000_000, "minatar"),
    "SpaceInvaders": ImageTask(partial(minatar, "space_invaders"), 1_000_000, "minatar"),
    "Asterix": ImageTask(partial(minatar, "asterix"), 1_000_000, "minatar"),
    "Pendulum": ImageTask(filmed_pendulum, 30_000, "cv2", episodes=20),
}
#: No setting was tuned on these.
HELD_OUT = {
    "LavaGapS7": ImageTask(partial(minigrid, "LavaGapS7"), 100_000, "minigrid"),
    "Freeway": ImageTask(partial(minatar, "freeway"), 1_000_000, "minatar", episodes=16),
    "Seaquest": ImageTask(partial(minatar, "seaquest"), 1_000_000, "minatar"),
}
PONG = ImageTask(pong, 2_500_000, "ale_py", episodes=16)
