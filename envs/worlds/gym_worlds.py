"""Adapters between Gymnasium environments and `Worlds`, in both directions."""

import gc
import inspect
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from curvrl.envs.worlds.action_repeat import ActionRepeat
from curvrl.envs.worlds.base import Info, Start, Step, Worlds
from curvrl.envs.worlds.batches import row, stack
from curvrl.envs.worlds.chains import fold
from curvrl.envs.worlds.episodes import Tally, layers, tally, time_limit
from curvrl.envs.worlds.isolation import WATCHED_STEPS, Scope, entered, is_known
from curvrl.errors import UserError, require


class Isolated(gym.Wrapper):
    """Runs an environment in its own `Scope`, which a seeded reset also seeds. Construct it inside that scope."""

    def __init__(self, env: gym.Env, scope: Scope) -> None:
        super().__init__(env)
        self.scope = scope
        self._steps = 0
        scope.is_needed = not all(_uses_no_globals(layer) for layer in layers(env))
        if scope.is_needed:
            scope.read(*(part for layer in layers(env) for part in _code_objects(layer)))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Start:
        if seed is not None:
            self.scope.seed(seed)
        start = self.run(self.env.reset, seed=seed, options=options)
        if not (isinstance(start, tuple | list) and len(start) == 2 and isinstance(start[1], dict | None)):
            raise UserError(f"The environment's reset must return (observation, info), not {start!r:.80}.")
        return start[0], start[1] or {}

    def step(self, action: Any) -> Any:
        self._steps += 1
        if self._steps == WATCHED_STEPS:
            self.scope.settle()
        return self.run(self.env.step, action)

    def render(self) -> Any:
        try:
            return self.run(self.env.render)
        except gym.error.DependencyNotInstalled as error:
            raise UserError(f"Cannot draw the environment: {error}") from error

    def close(self) -> None:
        with self.scope:
            self.env.close()
            if self.scope.clients.uses_default and hasattr(self.env.unwrapped, "__del__"):
                self.env = gym.Env()  # finalise it now: later, a disconnect in __del__ would hit another client
                gc.collect()
        self.scope.clients.close()

    def get_wrapper_attr(self, name: str) -> Any:
        value = self.run(self.env.get_wrapper_attr, name)
        return partial(self.run, value) if inspect.ismethod(value) else value

    def run(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call `function` inside this environment's scope."""
        with self.scope:
            return function(*arguments, **keywords)


class GymWorlds(Worlds):
    """Environments that are stepped in turn. Use them inside a `Scope`, which protects the caller's state."""

    def __init__(self, envs: Sequence[Isolated]) -> None:
        self.count = len(envs)
        self._envs = envs
        self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space
        self._tallies = [tally(env) for env in envs]
        self._step_functions = [env.env.step for env in envs]
        self._needs_scope = any(env.scope.is_needed for env in envs)
        self._steps = 0
        self._swaps_random = False
        if envs[0].has_wrapper_attr("action_masks"):
            self._mask_functions = [env.env.get_wrapper_attr("action_masks") for env in envs]
            self.action_masks = self._masks

    def reset(self, index: int, seed: int | None = None, options: Info | None = None) -> Start:
        start = self._envs[index].reset(seed=seed, options=options)
        self._swaps_random |= self._envs[index].scope.may_draw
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
            self._steps += 1
            if self._steps == WATCHED_STEPS:
                self._settle()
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
        for env in self._envs:
            env.close()

    def _masks(self) -> list[Any]:
        if self._needs_scope:
            return self._call_in_scopes(self._envs, self._mask_functions)
        return [get_mask() for get_mask in self._mask_functions]

    def _terminal_masks(self, indices: list[int]) -> dict[int, Any]:
        return {index: self._envs[index].run(self._mask_functions[index]) for index in indices}

    def _settle(self) -> None:
        """Turn off the scopes that have proved unnecessary, and the shard's scope if all of them have."""
        for env in self._envs:
            env.scope.settle()
        self._needs_scope = entered[-1].is_needed = any(env.scope.is_needed for env in self._envs)

    def _call_in_scopes(
        self, envs: Sequence[Isolated], calls: Sequence[Callable[..., Any]], *arguments: Any
    ) -> list[Any]:
        """Run each call in its environment's scope, with that environment's row of the arguments."""
        # Swapping the state of `random` costs as much as a CartPole step. So environments that neither refer to it nor
        # draw from it in their first steps share the shard's state, until that state is seen to change.
        self._swaps_random |= entered[-1].may_draw
        with_random = self._swaps_random or self._steps < WATCHED_STEPS
        shard_state = random.getstate() if with_random and not self._swaps_random else None
        results = []
        for env, call, *env_arguments in zip(envs, calls, *arguments, strict=True):
            env.scope.enter(with_random)
            results.append(call(*env_arguments))
            env.scope.leave(with_random)
        if shard_state is not None:
            random.setstate(shard_state)
            self._swaps_random = any(env.scope.may_draw for env in envs)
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
        return env.run(env.env.get_wrapper_attr, name)

    def _set(self, indices: list[int], name: str, value: Any) -> None:
        for index in indices:
            env = self._envs[index]
            env.run(env.env.set_wrapper_attr, name, value)
            env.run(env.scope.read, value)  # it may be code
            self._needs_scope |= env.scope.is_needed
            self._swaps_random |= env.scope.may_draw
        self._step_functions = [env.env.step for env in self._envs]

    def _call(self, indices: list[int], name: str, arguments: Sequence[Any], keywords: Info) -> list[Any]:
        if name in ("reset", "render"):
            return super()._call(indices, name, arguments, keywords)
        return [self._envs[index].run(self._get(index, name), *arguments, **keywords) for index in indices]

    def _is_wrapped(self, index: int, wrapper_class: type) -> bool:
        return any(isinstance(layer, wrapper_class) for layer in layers(self._envs[index]))


class WorldView(gym.Env):
    """The first world of a `Worlds` as a Gymnasium environment. Any others silently take the same actions."""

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


def wrapped(env: gym.Env, wrapper: Callable[[gym.Env], gym.Env]) -> gym.Env:
    """Apply `wrapper`. As in Stable-Baselines3, episode statistics are taken beneath it."""
    result = wrapper(Tally(env))
    require(isinstance(result, gym.Env), f"A wrapper must return a gymnasium.Env, not {result!r:.80}.")
    return result


def _code_objects(layer: gym.Env) -> list[Any]:
    """The objects whose code a layer runs: the layer and, if its class is known, the callables that it holds."""
    if isinstance(layer, WorldView):
        return [layer.worlds]
    return [layer, *(value for value in vars(layer).values() if callable(value))] if is_known(layer) else [layer]


def _uses_no_globals(layer: gym.Env) -> bool:
    return all(part._is_known() if isinstance(part, Worlds) else is_known(part) for part in _code_objects(layer))


def _is_never_drawn(env: gym.Env) -> bool:
    """Whether no layer can need a frame during a step, as a wrapper that shows or records frames does."""
    plain = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker, ActionRepeat)
    *wrappers, core = layers(env)
    return all(type(wrapper) in plain for wrapper in wrappers) and is_known(core) and not isinstance(core, WorldView)
