"""Adapters between Gymnasium environments and `Worlds`, in both directions."""

import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from curvrl.envs.worlds.action_repeat import ActionRepeat
from curvrl.envs.worlds.base import Info, Start, Step, Worlds
from curvrl.envs.worlds.batches import row, stack
from curvrl.envs.worlds.chains import fold
from curvrl.envs.worlds.client_guard import ClientGuard
from curvrl.envs.worlds.clients import NotConnected
from curvrl.envs.worlds.episodes import layers, tally, time_limit
from curvrl.envs.worlds.isolation import Scope, is_known
from curvrl.errors import UserError

#: The name under which a VecEnv's `has_attr` and `env_method` find `Isolated.call_for_each`.
CALL_FOR_EACH = "call_for_each"


class Isolated(gym.Wrapper):
    """Runs an environment in its own `Scope`, which a seeded reset also seeds."""

    def __init__(self, env: gym.Env, scope: Scope) -> None:
        super().__init__(env)
        self.scope = scope
        scope.is_needed = _runs_user_code(env)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Start:
        if seed is not None:
            self.scope.seed(seed)
        start = self.run(self.env.reset, seed=seed, options=options)
        if not (isinstance(start, tuple | list) and len(start) == 2 and isinstance(start[1], dict | None)):
            raise UserError(f"The environment's reset must return (observation, info), not {start!r:.80}.")
        return start[0], start[1] or {}

    def step(self, action: Any) -> Any:
        return self.run(self.env.step, action)

    def render(self) -> Any:
        try:
            return self.run(self.env.render)
        except gym.error.DependencyNotInstalled as error:
            raise UserError(f"Cannot draw the environment: {error}") from error

    def close(self) -> None:
        with suppress(NotConnected):  # it is disconnected already
            self.run(self.env.close)

    def get_wrapper_attr(self, name: str) -> Any:
        if name == CALL_FOR_EACH:
            return self.call_for_each
        value = self.run(self.env.get_wrapper_attr, name)
        return partial(self.run, value) if inspect.ismethod(value) else value

    def call_for_each(self, name: str, argument_lists: Sequence[Sequence[Any]]) -> list[Any]:
        """Call a method once for each list of arguments. Entering the scope only once is far quicker."""
        return self.run(lambda: list(itertools.starmap(self.env.get_wrapper_attr(name), argument_lists)))

    def run(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call `function` inside this environment's scope."""
        with self.scope:
            return function(*arguments, **keywords)


class SingleEnv(Isolated):
    """An isolated environment outside any shard, which therefore has a `ClientGuard` of its own."""

    def __init__(self, env: gym.Env, scope: Scope, guard: ClientGuard) -> None:
        super().__init__(env, scope)
        self._guard = guard
        self._has_started = False

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Start:
        with self._guard.running() if self._has_started else self._guard.starting():
            start = super().reset(seed=seed, options=options)
        self._has_started = True
        return start

    def close(self) -> None:
        super().close()
        self._guard.release([self])


class GymWorlds(Worlds):
    """Environments that are stepped in turn. Use them inside a `Scope`, which protects the caller's state."""

    def __init__(self, envs: Sequence[Isolated], guard: ClientGuard) -> None:
        self.count = len(envs)
        self._guard = guard
        self._envs = envs
        self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space
        self._tallies = [tally(env) for env in envs]
        self._step_functions = [env.env.step for env in envs]
        self._needs_scope = any(env.scope.is_needed for env in envs)
        if envs[0].has_wrapper_attr("action_masks"):
            self._mask_functions = [env.env.get_wrapper_attr("action_masks") for env in envs]
            self.action_masks = self._masks

    def reset(self, index: int, seed: int | None = None, options: Info | None = None) -> Start:
        start = self._envs[index].reset(seed=seed, options=options)
        if episode_tally := self._tallies[index]:
            episode_tally.finished = None
        return start

    def reset_ended(self, indices: list[int]) -> dict[int, Start]:
        if not self._needs_scope:
            return {index: self._envs[index].env.reset() for index in indices}
        envs = [self._envs[index] for index in indices]
        return dict(zip(indices, self._call_in_scopes(envs, [env.env.reset for env in envs]), strict=True))

    def step(self, actions: Any) -> Step:
        if isinstance(actions, dict | tuple):
            actions = [row(actions, index) for index in range(self.count)]
        if self._needs_scope:
            results = self._call_in_scopes(self._envs, self._step_functions, actions)
        else:
            results = list(map(operator.call, self._step_functions, actions))
        try:
            observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
            infos_by_index = {index: dict(info) for index, info in enumerate(infos) if info} if any(infos) else {}
        except (TypeError, ValueError):
            raise UserError(
                "The environment's step must return (observation, reward, terminated, truncated, info), "
                f"not {results[0]!r:.80}."
            ) from None
        return Step(list(observations), rewards, terminated, truncated, infos_by_index)

    def render(self, index: int) -> Any:
        return self._envs[index].render()

    def close(self) -> None:
        self._tallies = []
        self._mask_functions = []
        self._step_functions = []
        close_envs(self._envs, self._guard)

    def _masks(self) -> list[Any]:
        if self._needs_scope:
            return self._call_in_scopes(self._envs, self._mask_functions)
        return [get_mask() for get_mask in self._mask_functions]

    def _terminal_masks(self, indices: list[int]) -> dict[int, Any]:
        return {index: self._envs[index].run(self._mask_functions[index]) for index in indices}

    def _call_in_scopes(
        self, envs: Sequence[Isolated], calls: Sequence[Callable[..., Any]], *arguments: Any
    ) -> list[Any]:
        """Run each call in its environment's scope, with that environment's row of the arguments."""
        results = []
        for env, call, *env_arguments in zip(envs, calls, *arguments, strict=True):
            env.scope.enter()
            results.append(call(*env_arguments))
            env.scope.leave()
        return results

    def _is_known(self) -> bool:
        return not self._needs_scope

    def _can_cut(self) -> bool:
        return all(getattr(layer, "allow_early_resets", True) for layer in layers(self._envs[0]))  # SB3's Monitor

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        """Turn the render mode off. With one, LunarLander simulates its exhaust and takes ten times as long."""
        rendering_envs = [
            env.unwrapped for env in self._envs if env.render_mode == "rgb_array" and _is_never_drawn(env.env)
        ]
        for env in rendering_envs:
            env.render_mode = None
        try:
            yield
        finally:
            for env in rendering_envs:
                env.render_mode = "rgb_array"

    def _episode(self, index: int, counted: Info, reported: Any) -> Info | None:
        episode = super()._episode(index, counted, reported)
        episode_tally = self._tallies[index]
        if episode_tally is None or episode is None:
            return episode
        finished = episode_tally.finished
        episode_tally.finished = None
        return finished and episode | finished

    def _fold_beneath(self, function: Callable[..., Any]) -> list[Any]:
        return [fold(env.env, function) for env in self._envs]

    def _time_limit(self) -> int | None:
        return fold(self._envs[0], time_limit)

    def _get(self, index: int, name: str) -> Any:
        env = self._envs[index]
        return CALL_FOR_EACH if name == CALL_FOR_EACH else env.run(env.env.get_wrapper_attr, name)

    def _set(self, indices: list[int], name: str, value: Any) -> None:
        for index in indices:
            env = self._envs[index]
            env.run(env.env.set_wrapper_attr, name, value)
            env.scope.is_needed = _runs_user_code(env.env)  # the value may be a function
            self._needs_scope |= env.scope.is_needed
        self._step_functions = [env.env.step for env in self._envs]

    def _call(self, indices: list[int], name: str, arguments: Sequence[Any], keywords: Info) -> list[Any]:
        if name == CALL_FOR_EACH:
            return [self._envs[index].call_for_each(*arguments) for index in indices]
        if name in ("reset", "render"):
            return super()._call(indices, name, arguments, keywords)
        return [self._envs[index].run(self._get(index, name), *arguments, **keywords) for index in indices]

    def _is_wrapped(self, index: int, wrapper_class: type) -> bool:
        return any(isinstance(layer, wrapper_class) for layer in layers(self._envs[index]))


class FirstEnvView(gym.Env):
    """The first environment of a `Worlds` as a Gymnasium environment. Any others silently take the same actions."""

    def __init__(self, worlds: Worlds) -> None:
        self.worlds = worlds
        self.observation_space = worlds.observation_space
        self.action_space = worlds.action_space
        self.metadata = worlds.metadata
        self.render_mode = worlds.render_mode
        if hasattr(worlds, "action_masks"):
            self.action_masks = lambda: np.asarray(worlds.action_masks()[0])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "worlds":
            raise AttributeError(name)
        return self.worlds._get(0, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if name in vars(self) or not hasattr(self.worlds, name):
            return super().set_wrapper_attr(name, value, force=force)
        self.worlds._set(list(range(self.worlds.count)), name, value)
        return True

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Start:
        super().reset(seed=seed)
        observation, info = self.worlds.reset_all([seed] * self.worlds.count, [options] * self.worlds.count)[0]
        return row(stack(self.observation_space, [observation], 1), 0), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        count = self.worlds.count
        step = Step(*self.worlds.step(np.array([action] * count)))
        observation = row(stack(self.observation_space, step.observations, count), 0)
        result = float(step.rewards[0]), bool(step.terminated[0]), bool(step.truncated[0]), dict(step.infos.get(0, {}))
        if others := [index for index in range(1, count) if step.terminated[index] or step.truncated[index]]:
            self.worlds.reset_ended(others)
        return observation, *result

    def render(self) -> Any:
        return self.worlds.render(0)

    def close(self) -> None:
        self.worlds.close()

    def _fold_beneath(self, function: Callable[..., Any]) -> list[Any]:
        return [fold(self.worlds, function)]


def close_envs(envs: Sequence[Isolated], guard: ClientGuard) -> None:
    for env in envs:
        env.close()
    guard.release(envs)


def _runs_user_code(env: gym.Env) -> bool:
    """Whether any layer, or a function that one holds, is neither Gymnasium's nor ours."""
    *_, core = layers(env)
    if isinstance(core, FirstEnvView) and not core.worlds._is_known():
        return True
    functions = [value for layer in layers(env) for value in vars(layer).values() if callable(value)]
    return not all(map(is_known, [*layers(env), *functions]))


def _is_never_drawn(env: gym.Env) -> bool:
    """Whether no layer can need a frame during a step, as a wrapper that shows or records frames does."""
    plain = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker, ActionRepeat)
    *wrappers, core = layers(env)
    return all(type(wrapper) in plain for wrapper in wrappers) and is_known(core) and not isinstance(core, FirstEnvView)
