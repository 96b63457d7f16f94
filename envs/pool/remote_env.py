"""A single environment that runs in a worker."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym

from curvrl.envs.pool.placement import Pool
from curvrl.envs.worlds.base import Info, Start
from curvrl.envs.worlds.batches import row


class RemoteEnv(gym.Env):
    """The one environment of a pool. Its public attributes and methods are read, set and called where it runs."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._close = weakref.finalize(self, pool.close)
        pool.wait_until_made()
        for name in ("observation_space", "action_space", "metadata", "render_mode"):
            vars(self)[name] = self._ask("ask", "_get", name)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Start:
        observations, infos = self._pool.reset([seed], [options or {}])[0]
        return row(observations, 0), infos[0]

    def step(self, action: Any) -> Any:
        return self._call("step", action)

    def render(self) -> Any:
        return self._call("render")

    def close(self) -> None:
        self._close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._call, name) if self._ask("has_method", name) else self._ask("ask", "_get", name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            self._ask("set", name, value)
        if name.startswith("_") or name in vars(self):
            super().__setattr__(name, value)

    def _call(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self._ask("call", name, arguments, keywords)

    def _ask(self, method: str, *arguments: Any) -> Any:
        return self._pool.ask_envs([0], method, *arguments)[0]

    def _fold_beneath(self, function: Callable[..., Any]) -> list[Any]:
        return self._pool.ask_shards("fold", function)
