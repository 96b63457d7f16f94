"""From an id, a name, a function, a class or an instance to the making of its worlds."""

import dataclasses
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeGuard

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from curvrl.envs.making.names import callables, find_callable, load_module
from curvrl.envs.robots.walkers import ROBOTS
from curvrl.envs.worlds.action_repeat import ActionRepeat
from curvrl.envs.worlds.base import Worlds
from curvrl.envs.worlds.episodes import with_time_limit
from curvrl.envs.worlds.gym_worlds import GymWorlds, Isolated, WorldView, wrapped
from curvrl.envs.worlds.isolation import Scope
from curvrl.envs.worlds.routing import routing
from curvrl.envs.worlds.vector import VectorWorlds
from curvrl.errors import UserError, require, require_keywords, unknown_name

_REFERENCE_PACKAGE = "pybullet_envs_gymnasium"


@dataclass(frozen=True)
class Source:
    """What makes worlds, in this process or another.

    Attributes:
        kind: `create` is a class of `Worlds`; a function of `num_envs`; or anything else, which shows what it is
            only by what it returns.
        limit, render_mode: options that `create` does not take, and that are applied to what it returns.
        is_gymnasiums: whether it makes one of Gymnasium's own environments, which needs no scope.
    """

    name: str
    create: Callable[..., Any]
    kind: Literal["worlds", "vector", "other"]
    options: dict[str, Any]
    limit: int | None = None
    render_mode: str | None = None
    wrapper: Callable[[gym.Env], gym.Env] | None = None
    is_gymnasiums: bool = False
    action_repeat: int = 1

    def __call__(self, count: int, seeds: Sequence[int | None] = ()) -> Worlds:
        """`count` worlds, unless it makes a batch whose size is its own."""
        seeds = seeds or [None] * count
        if self.kind != "other" and self.wrapper is None:
            with self._scope(seeds[0]) as scope:
                made = self._make(count, seeds[0])
                if self._stays_a_batch(made):
                    made._scope = scope
                    return made
                made.close()
        envs: list[Isolated] = []
        with ExitStack() as on_failure:
            for seed in seeds:
                with self._scope(seed) as scope:
                    made = self._make(1, seed)
                    if self._stays_a_batch(made) and self.kind == "other":
                        made._scope = scope
                        made._is_whole = True
                        return made
                    envs.append(Isolated(self._dress(made), scope))
                on_failure.callback(envs[-1].close)
            on_failure.pop_all()
        return GymWorlds(envs)

    def single(self) -> gym.Env:
        with self._scope(None) as scope:
            return Isolated(self._dress(self._make(1, None)), scope)

    def _stays_a_batch(self, made: gym.Env | Worlds) -> TypeGuard[Worlds]:
        """A vector environment keeps its own count of episodes, which discarded steps of a repeat would spoil."""
        can_repeat = self.action_repeat == 1 or not isinstance(made, VectorWorlds)
        return isinstance(made, Worlds) and self.wrapper is None and can_repeat

    def _code(self) -> list[Any]:
        parts = [self.create, self.wrapper, *self.options.values()]
        for part in parts:  # which grows
            if isinstance(part, partial):
                parts += [part.func, *part.args]
            elif isinstance(part, EnvSpec):
                parts.append(part.entry_point)
        return [part for part in parts if callable(part) and not isinstance(part, partial)]

    @contextmanager
    def _scope(self, seed: int | None) -> Iterator[Scope]:
        scope = Scope(seed, is_needed=self.wrapper is not None or not self.is_gymnasiums)
        with scope:
            if scope.is_needed and "pybullet" in sys.modules:
                scope.clients.begin()
                scope.read(*self._code())
            yield scope

    def _make(self, count: int, seed: int | None) -> gym.Env | Worlds:
        create = partial(self.create, count) if self.kind == "worlds" else self.create
        if self.kind == "vector":
            seeded = {"seed": seed % 2**30} if seed is not None and "seed" in _parameters(create) else {}
            create = partial(create, num_envs=count, **seeded)
        try:
            made = create(**self.options)
        except (ImportError, gym.error.DependencyNotInstalled) as error:
            raise UserError(f"Cannot load the environment {self.name!r}: {error}") from error
        except (LookupError, TypeError, ValueError) as error:
            chosen = {name: value for name, value in self.options.items() if name != "render_mode"}
            if not chosen or isinstance(error, UserError):  # a fault in its own code needs the traceback
                raise
            raise UserError(f"{self.name} cannot be made with the options {chosen}: {error!r}") from error
        require(
            isinstance(made, gym.Env | VectorEnv | Worlds),
            f"{self.name} must give a gymnasium.Env, a gymnasium VectorEnv or curvrl's Worlds, not {made!r:.80}.",
        )
        if self.render_mode is not None and made.render_mode != self.render_mode:
            require(
                self.render_mode == "rgb_array" and "rgb_array" in made.metadata.get("render_modes", ()),
                f"{self.name} takes no render_mode, so it cannot be shown as {self.render_mode!r}.",
            )
            getattr(made, "unwrapped", made).render_mode = self.render_mode
        return VectorWorlds(made) if isinstance(made, VectorEnv) else made

    def _dress(self, made: gym.Env | Worlds) -> gym.Env:
        if isinstance(made, Worlds):
            require(
                made.count == 1 or self.wrapper is None,
                f"A wrapper takes one world, but {self.name} makes {made.count} at once. "
                "Wrap them where they are made, or make them in a function of num_envs.",
            )
            require(
                made.count == 1 or self.action_repeat == 1 or not isinstance(made, VectorWorlds),
                f"action_repeat takes one environment at a time, but {self.name} makes {made.count} at once. "
                "Make them in a function of num_envs.",
            )
            made = WorldView(made)
        env = made if self.limit is None else with_time_limit(made, self.limit)
        if self.action_repeat > 1:
            env = ActionRepeat(env, self.action_repeat)
        return env if self.wrapper is None else wrapped(env, self.wrapper)


def find_source(env: Any, options: dict[str, Any]) -> Source:
    """Refuses unknown names and options."""
    limit = options.get("max_episode_steps")
    require(
        limit is None or (isinstance(limit, int | np.integer) and (limit >= 1 or limit == -1)),
        f"max_episode_steps must be a whole number of at least 1, not {limit!r}.",
    )
    name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    if isinstance(env, Worlds | VectorEnv):
        return _from_function(name, lambda: env, options, "other")
    require(
        isinstance(env, str) or callable(env),
        f"An environment is given by its id, or by a function or class that makes it, not as {env!r:.80}.",
    )
    if isinstance(env, str) and env in ROBOTS:
        from curvrl.envs.robots.locomotion import LocomotionWorlds

        options = _drawable(LocomotionWorlds, options)
        return _from_function(name, partial(LocomotionWorlds, ROBOTS[env]), options, "worlds")
    found = _look_up(env) if isinstance(env, str) else env
    if isinstance(found, EnvSpec):
        return _from_spec(found, options)
    inner = found.func if isinstance(found, partial) else found
    if inspect.isclass(inner) and issubclass(inner, Worlds):
        missing = ", ".join(sorted(inner.__abstractmethods__))
        require(not missing, f"{name} must define: {missing}.")
        return _from_function(name, found, _drawable(found, options), "worlds")
    is_vector = "num_envs" in _parameters(found) and not (inspect.isclass(inner) and issubclass(inner, gym.Env))
    options = _drawable(found, options) if isinstance(env, str) else options
    return _from_function(name, found, options, "vector" if is_vector else "other")


def _from_function(name: str, create: Any, options: dict[str, Any], kind: Any) -> Source:
    options = dict(options)
    parameters = _parameters(create)
    limit = None if "max_episode_steps" in parameters else options.pop("max_episode_steps", None)
    takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
    if takes_any and limit is not None and kind != "vector":
        create = partial(_offering_limit, create, limit)
    render_mode = None if takes_any or "render_mode" in parameters else options.pop("render_mode", None)
    require_keywords(f"option of {name}", options, create)
    return Source(name, create, kind, options, None if limit == -1 else limit, render_mode)


def _offering_limit(create: Callable[..., Any], limit: int, /, *count: int, **options: Any) -> Any:
    """What takes any keywords may hand them on, as to `gym.make`, where the limit can also lengthen the episodes."""
    try:
        return create(*count, max_episode_steps=limit, **options)
    except TypeError as error:
        if "max_episode_steps" not in str(error):
            raise
        return create(*count, **options)


def _from_spec(spec: EnvSpec, options: dict[str, Any]) -> Source:
    entry = spec.entry_point or spec.vector_entry_point
    require(entry is not None, f"The environment {spec.id!r} was registered without an entry point.")
    try:  # workers never run the user's script, so a class defined there has to travel by value
        with nullcontext() if _is_gymnasiums(entry) else routing():
            creator: Any = load_env_creator(entry) if isinstance(entry, str) else entry
    except (ImportError, AttributeError, gym.error.DependencyNotInstalled) as error:
        raise UserError(f"Cannot load the environment {spec.id!r}: {error}") from error
    if spec.entry_point is None or (inspect.isclass(creator) and issubclass(creator, Worlds)):
        limit = {"max_episode_steps": spec.max_episode_steps} if spec.max_episode_steps else {}
        return dataclasses.replace(find_source(creator, spec.kwargs | limit | options), name=spec.id)
    require_keywords(f"option of {spec.id}", options.keys() - {"max_episode_steps"}, creator)
    # The shard checks shapes and the order of calls itself.
    bare = dataclasses.replace(spec, entry_point=creator, disable_env_checker=True, order_enforce=False)
    drawable = options if "render_mode" in spec.kwargs else _drawable(creator, options, spec.kwargs)
    is_gymnasiums = _is_gymnasiums(entry) and not spec.additional_wrappers
    return Source(spec.id, partial(_make, bare, options), "other", drawable, is_gymnasiums=is_gymnasiums)


def _is_gymnasiums(entry: Any) -> bool:
    return isinstance(entry, str) and entry.startswith("gymnasium.")


def _make(spec: EnvSpec, chosen: dict[str, Any], /, **options: Any) -> gym.Env:
    make: Any = _make_bullet if "BulletEnv" in spec.id else gym.make
    try:
        return make(spec, **options)
    except TypeError:
        if options.keys() == chosen.keys():
            raise
        return make(spec, **chosen)  # it passed render_mode on to something that takes none


def _make_bullet(spec: EnvSpec, **options: Any) -> gym.Env:
    from curvrl.envs.robots.bullet import quiet

    with quiet():  # these connect, noisily, in their first reset
        env = gym.make(spec, **options)
        env.reset(seed=0)
    return env


def _drawable(creator: Any, options: dict[str, Any], registered: dict[str, Any] | None = None) -> dict[str, Any]:
    """The options, with `rgb_array` as the render mode where the class has it and they name none."""
    metadata = getattr(creator, "metadata", None)
    takes_mode = any(own.name == "render_mode" or own.kind is own.VAR_KEYWORD for own in _parameters(creator).values())
    if "render_mode" in options or not (takes_mode and isinstance(metadata, dict)):
        return options
    if "rgb_array" not in metadata.get("render_modes", ()):
        return options
    unwatched = metadata.get("curvrl_unwatched_options", {})  # what keeps it the task that it is without a mode
    return {"render_mode": "rgb_array"} | {k: v for k, v in unwatched.items() if k not in (registered or ())} | options


def _look_up(text: str) -> Any:
    """The registered spec, or the function or class, that `text` names."""
    require(not text.endswith(".py"), f"Name an id, function or class of that file after a colon: {text}:NAME")
    where, _, name = text.rpartition(":")
    has_reference = importlib.util.find_spec(_REFERENCE_PACKAGE) is not None
    if not where and name not in gym.registry and has_reference:
        load_module(_REFERENCE_PACKAGE, f"the environment {text!r}")
    module = None
    if where:
        with routing():  # so that what it imports from PyBullet is routed
            module = load_module(where, f"the environment {text!r}")
    if found := gym.registry.get(name) or (module and find_callable(module, name)):
        return found
    error = unknown_name("environment", name, [*(callables(module) if module else ()), *ROBOTS, *gym.registry])
    if "BulletEnv" in name and not has_reference:
        raise UserError(f"{error}. The other PyBullet tasks need: pip install pybullet-envs-gymnasium")
    raise error


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)
