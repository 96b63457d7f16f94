"""Wrappers given by name in the settings, frame stacking, and keeping an observation's action mask."""

import inspect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from curvrl.envs.making.names import callables, find_callable, load_module
from curvrl.envs.multiagent.game import is_game
from curvrl.envs.worlds.base import MASK_KEY, Info, Start
from curvrl.envs.worlds.batches import row, stack
from curvrl.errors import UserError, require, require_keywords, unknown_name

_Wrapper = tuple[str, Callable[..., gym.Env], dict[str, Any]]


def named_wrappers(
    entries: Sequence[str | Mapping[str, Any]] = (), frame_stack: int = 1
) -> Callable[[gym.Env], gym.Env] | None:
    """A `wrapper_class` for `make_vec_env`, or None if there is nothing to wrap.

    Args:
        entries: each `"module:Class"` or `{"module:Class": {arguments}}`, the innermost first.
        frame_stack: how many of the latest observations are stacked, after the other wrappers.
    """
    require(isinstance(entries, list | tuple), f"The wrappers must be a list, not {entries!r:.80}.")
    require(
        isinstance(frame_stack, int) and frame_stack >= 1,
        f"frame_stack must be a whole number of at least 1, not {frame_stack!r}.",
    )
    wrappers = [_find(entry) for entry in entries]
    if frame_stack > 1:
        wrappers.append(("frame_stack", FrameStack, {"count": frame_stack}))
    return partial(_apply, wrappers) if wrappers else None


def _find(entry: Any) -> _Wrapper:
    """Resolve one entry to (name, wrapper, arguments), and check the arguments against the wrapper's signature."""
    name: Any = entry
    arguments: Any = None
    if isinstance(entry, Mapping) and len(entry) == 1:
        name, arguments = next(iter(entry.items()))
    require(
        isinstance(name, str) and ":" in name and isinstance(arguments, Mapping | None),
        f"A wrapper is written module:Class, or {{module:Class: {{argument: value}}}}, not {entry!r:.80}.",
    )
    where, _, attribute = name.rpartition(":")
    module = load_module(where, f"the wrapper {name!r}")
    arguments = dict(arguments or {})
    wrapper = find_callable(module, attribute)
    if wrapper is None:
        raise unknown_name(f"wrapper in {where}", attribute, callables(module))
    require_keywords(f"argument of {name}", arguments, wrapper)
    try:
        inspect.signature(wrapper).bind(None, **arguments)
    except TypeError as error:
        raise UserError(f"The wrapper {name}: {error}. Write it as {{{name}: {{argument: value}}}}.") from None
    return name, wrapper, arguments


def _apply(wrappers: list[_Wrapper], env: gym.Env) -> gym.Env:
    has_several_agents = is_game(env)
    for name, wrapper, arguments in wrappers:
        try:
            env = wrap_game(env, partial(wrapper, **arguments)) if has_several_agents else wrapper(env, **arguments)
        except UserError:
            raise
        except (AssertionError, LookupError, NotImplementedError, TypeError, ValueError, gym.error.Error) as error:
            raise UserError(f"The wrapper {name} does not fit this environment: {error!r:.300}") from error
        require(
            has_several_agents or isinstance(env, gym.Env),
            f"The wrapper {name} must return a gymnasium.Env, not {env!r:.80}.",
        )
    return env


def wrap_game(game: Any, wrapper: Callable[[Any], Any]) -> Any:
    """Apply a wrapper to a PettingZoo environment. It must be one of PettingZoo's kind."""
    function = wrapper.func if isinstance(wrapper, partial) else wrapper
    advice = "Several agents need a wrapper of PettingZoo's kind, such as one of SuperSuit's"
    is_gymnasiums = inspect.isclass(function) and issubclass(function, gym.Wrapper)
    require(not is_gymnasiums, f"{advice}, but {getattr(function, '__name__', function)} is a gymnasium.Wrapper.")
    wrapped = wrapper(game)
    require(is_game(wrapped), f"{advice}, but this one returns {wrapped!r:.80}.")
    return wrapped


class MaskInInfo(gym.Wrapper):
    """Copies the observation's action mask into the info, where it survives wrappers that change the observation."""

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Start:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, {**(info or {}), MASK_KEY: observation[MASK_KEY]}

    def step(self, action: Any) -> Any:
        observation, *rest, info = self.env.step(action)
        return observation, *rest, {**(info or {}), MASK_KEY: observation[MASK_KEY]}


def keeping_mask(env: gym.Env) -> gym.Env:
    """Wrap `env` in `MaskInInfo` if its observation has an action mask."""
    has_mask = isinstance(env.observation_space, spaces.Dict) and MASK_KEY in env.observation_space.spaces
    return MaskInInfo(env) if has_mask else env


class FrameStack(gym.Wrapper):
    """Stacks the last `count` observations, oldest first: along an image's channels, and otherwise the last axis.

    An episode starts with copies of its first observation.
    """

    def __init__(self, env: gym.Env, count: int) -> None:
        super().__init__(env)
        self.observation_space = _stacked_space(env.observation_space, count)
        self._frames: deque[Any] = deque(maxlen=count)
        self._count = count

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Start:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._push(observation, self._count), info

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        return self._push(observation, 1), *rest

    def _push(self, observation: Any, times: int) -> Any:
        """Append an observation `times` times, and return the stack."""
        space = self.env.observation_space
        self._frames.extend([row(stack(space, [observation], 1), 0)] * times)  # a copy: the env may reuse its array
        return _joined(space, self._frames)


def _joined(space: Any, frames: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _joined(part, [frame[key] for frame in frames]) for key, part in space.items()}
    is_image = isinstance(space, spaces.Box) and space.dtype == np.uint8
    if not space.shape or (is_image and len(space.shape) == 2):
        return np.stack(frames, axis=-1)
    has_channels_first = is_image and len(space.shape) == 3 and np.argmin(space.shape) == 0  # as SB3 guesses
    return np.concatenate(frames, axis=0 if has_channels_first else -1)


def _stacked_space(space: Any, count: int) -> spaces.Space:
    def repeated(value: Any) -> np.ndarray:
        return _joined(space, [value] * count)

    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _stacked_space(part, count)) for key, part in space.items()])
    if isinstance(space, spaces.Box):
        return spaces.Box(repeated(space.low), repeated(space.high), dtype=space.dtype)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return spaces.MultiDiscrete(repeated(sizes), start=repeated(space.start))
    require(
        isinstance(space, spaces.MultiBinary),
        f"Observations of {type(space).__name__} cannot be stacked. Name a wrapper that turns them into numbers.",
    )
    shape = repeated(np.zeros(space.shape)).shape
    return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
