"""An environment as plain values, from which an agent or a command makes its worlds."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym
from pydantic import Field, PositiveInt

from curvrl.common.settings import Settings
from curvrl.envs.factory import make_env, make_vec_env
from curvrl.envs.making.wrappers import named_wrappers

if TYPE_CHECKING:
    from curvrl.envs.pool.vec_env import ShardedVecEnv


class Source(Settings):
    env: str
    """A Gymnasium id. Or module:NAME or file.py:NAME, for an id that it registers or a function that makes a world."""
    env_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the environment."""
    wrappers: tuple[str | dict[str, dict[str, Any]], ...] = ()
    """Gymnasium wrappers as module:Class, innermost first. In a config file, {module:Class: {argument: value}}."""
    frame_stack: int = Field(1, ge=1, le=64)
    """The number of latest observations that the policy sees."""
    log_info: tuple[str, ...] = ()
    """Numbers in the environment's info, whose mean over an episode is logged as info/KEY."""
    workers: PositiveInt | None = None
    """Processes that step the environments. By default, one for each core."""

    def worlds(self, count: int, seed: int | None) -> "ShardedVecEnv":
        wrapper = named_wrappers(self.wrappers, self.frame_stack)
        options: dict[str, Any] = {"env_kwargs": self.env_options, "wrapper_class": wrapper, "info_keys": self.log_info}
        return make_vec_env(self.env, count, seed, workers=self.workers, **options)

    def one(self) -> gym.Env:
        env, wrapper = make_env(self.env, **self.env_options), named_wrappers(self.wrappers, self.frame_stack)
        return env if wrapper is None else wrapper(env)
