"""Turns an id, a name, a function, a class or an instance into a factory of `Worlds`."""

import dataclasses
import importlib.util
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeGuard

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from curvrl.envs.making.names import callables, find_callable, load_module
from curvrl.envs.making.wrappers import keeping_mask, wrap_game
from curvrl.envs.multiagent.game import is_game, is_parallel
from curvrl.envs.multiagent.simultaneous import AgentWorlds, NeedsVecEnv, SimultaneousMoves
from curvrl.envs.multiagent.turns import TurnTaking
from curvrl.envs.robots.walkers import ROBOTS
from curvrl.envs.worlds.action_repeat import ActionRepeat
from curvrl.envs.worlds.base import Worlds
from curvrl.envs.worlds.client_guard import ClientGuard
from curvrl.envs.worlds.costs import accepting_costs, wrapped
from curvrl.envs.worlds.episodes import with_time_limit
from curvrl.envs.worlds.gym_worlds import FirstEnvView, GymWorlds, Isolated, SingleEnv, close_envs
from curvrl.envs.worlds.isolation import Scope
from curvrl.envs.worlds.vector import VectorWorlds
from curvrl.errors import UserError, require, require_keywords, unknown_name

_REFERENCE_PACKAGE = "pybullet_envs_gymnasium"


@dataclass(frozen=True)
class EnvFactory:
    """A picklable factory of environments, which can be called in this process or in a worker.

    Attributes:
        kind: what `create` is: "worlds" for a subclass of `Worlds`, "vector" for a function of `num_envs`, and
            "other" for anything else, whose kind shows only in what it returns.
        limit, render_mode: options that `create` does not take, and that are applied to what it returns.
        is_known: whether it makes one of Gymnasium's environments or ours.
        is_ready_made: whether `create` returns a batch that the user has made, which stays in this process.
        is_single: whether to make one Gymnasium environment, even of a batch.
    """

    name: str
    create: Callable[..., Any]
    kind: Literal["worlds", "vector", "other"]
    options: dict[str, Any]
    limit: int | None = None
    render_mode: str | None = None
    wrapper: Callable[[gym.Env], gym.Env] | None = None
    is_known: bool = False
    is_ready_made: bool = False
    is_single: bool = False
    action_repeat: int = 1

    @property
    def runs_user_code(self) -> bool:
        return self.wrapper is not None or not self.is_known

    def __call__(self, seeds: Sequence[int | None], guard: ClientGuard) -> Worlds:
        """Make an environment for each seed, unless `create` returns a batch that fixes its own size.

        Call this inside `guard.starting()`.
        """
        if self.kind != "other" and self.wrapper is None and not self.is_single:
            scope = Scope(seeds[0], self.runs_user_code)
            with scope:
                created = self._make(len(seeds), seeds[0])
                if self._stays_a_batch(created):
                    created._scope = scope
                    return created
                created.close()
        envs: list[Isolated] = []
        with ExitStack() as on_failure:
            on_failure.callback(close_envs, envs, guard)
            for seed in seeds:
                copy = self._make_copy(seed)
                if isinstance(copy, Worlds):
                    on_failure.pop_all()
                    return copy
                envs.append(copy)
                guard.has_copies = len(seeds) > 1
                guard.check()
            on_failure.pop_all()
        return (AgentWorlds if isinstance(envs[0].env, SimultaneousMoves) else GymWorlds)(envs, guard)

    def single(self) -> gym.Env:
        """Make one isolated environment in this process, with its wrappers."""
        scope = Scope(None, self.runs_user_code)
        guard = ClientGuard("unchecked" if self.is_ready_made else "unknown")
        with guard.starting(), scope:
            return SingleEnv(self._wrap(self._make(1, None)), scope, guard)

    def _make_copy(self, seed: int | None) -> Isolated | Worlds:
        """Make one environment, or the batch that `create` turns out to return."""
        scope = Scope(seed, self.runs_user_code)
        with scope:
            created = self._make(1, seed)
            if self._stays_a_batch(created) and self.kind == "other":
                created._scope = scope
                created._is_whole = True
                return created
            return Isolated(self._wrap(created), scope)

    def _stays_a_batch(self, created: gym.Env | Worlds) -> TypeGuard[Worlds]:
        """Whether `created` is a batch that can be used as it is, without wrapping single environments.

        A vector environment cannot repeat actions as a batch: the discarded steps would spoil its episode counts.
        """
        can_repeat = self.action_repeat == 1 or not isinstance(created, VectorWorlds)
        return isinstance(created, Worlds) and self.wrapper is None and can_repeat and not self.is_single

    def _make(self, count: int, seed: int | None) -> gym.Env | Worlds:
        create = partial(self.create, count) if self.kind == "worlds" else self.create
        if self.kind == "vector":
            seeded = {"seed": seed % 2**30} if seed is not None and "seed" in _parameters(create) else {}
            create = partial(create, num_envs=count, **seeded)
        try:
            created = create(**self.options)
        except (ImportError, gym.error.DependencyNotInstalled) as error:
            raise UserError(f"Cannot load the environment {self.name!r}: {error}") from error
        except (LookupError, TypeError, ValueError) as error:
            chosen = {name: value for name, value in self.options.items() if name != "render_mode"}
            if not chosen or isinstance(error, UserError):  # a fault in its own code needs the traceback
                raise
            raise UserError(f"{self.name} cannot be made with the options {chosen}: {error!r}") from error
        require(
            isinstance(created, gym.Env | VectorEnv | Worlds) or is_game(created),
            f"{self.name} must give a gymnasium.Env, a gymnasium VectorEnv, a PettingZoo environment or curvrl's "
            f"Worlds, not {created!r:.80}.",
        )
        if self.render_mode is not None and getattr(created, "render_mode", None) != self.render_mode:
            require(
                self.render_mode == "rgb_array" and "rgb_array" in created.metadata.get("render_modes", ()),
                f"{self.name} takes no render_mode, so it cannot be shown as {self.render_mode!r}.",
            )
            getattr(created, "unwrapped", created).render_mode = self.render_mode
        return VectorWorlds(created) if isinstance(created, VectorEnv) else created

    def _wrap(self, created: gym.Env | Worlds) -> gym.Env:
        """Apply the time limit, the action repeat and the user's wrapper to a single environment."""
        if is_game(created):
            return self._adapt_game(created)
        if isinstance(created, Worlds):
            require(
                created.count == 1 or self.wrapper is None,
                f"A wrapper takes one environment, but {self.name} makes {created.count} at once. "
                "Wrap them where they are made, or make them in a function of num_envs.",
            )
            require(
                created.count == 1 or self.action_repeat == 1 or not isinstance(created, VectorWorlds),
                f"action_repeat takes one environment at a time, but {self.name} makes {created.count} at once. "
                "Make them in a function of num_envs.",
            )
            created = FirstEnvView(created)
        env = accepting_costs(created)
        if self.limit is not None:
            env = with_time_limit(env, self.limit)
        if self.action_repeat > 1:
            env = ActionRepeat(env, self.action_repeat)
        return env if self.wrapper is None else wrapped(keeping_mask(env), self.wrapper)

    def _adapt_game(self, game: Any) -> gym.Env:
        """Apply the user's wrapper to a PettingZoo environment, and then our adapter and the time limit."""
        require(
            self.action_repeat == 1,
            f"action_repeat does not suit several agents. Wrap {self.name} in SuperSuit's frame_skip_v0.",
        )
        if self.wrapper is not None:
            game = wrap_game(game, self.wrapper)
        if not is_parallel(game):
            return TurnTaking(game) if self.limit is None else with_time_limit(TurnTaking(game), self.limit)
        if self.is_single:
            game.close()
            raise NeedsVecEnv(f"The agents of {self.name} move at once, so it is no single Gymnasium environment.")
        return SimultaneousMoves(game, self.limit)


def is_ready_made(env: Any) -> bool:
    """Whether `env` is an instance that `make_vec_env` takes as it is, since it cannot make more of it."""
    return isinstance(env, Worlds | VectorEnv) or is_game(env)


def find_factory(env: Any, options: dict[str, Any]) -> EnvFactory:
    """Resolve `env` and its options to a `EnvFactory`. Raises a UserError for an unknown name or option."""
    limit = options.get("max_episode_steps")
    require(
        limit is None or (isinstance(limit, int | np.integer) and (limit >= 1 or limit == -1)),
        f"max_episode_steps must be a whole number of at least 1, not {limit!r}.",
    )
    name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    if is_ready_made(env):
        return dataclasses.replace(_from_function(name, lambda: env, options, "other"), is_ready_made=True)
    require(
        isinstance(env, str) or callable(env),
        f"An environment is given by its id, or by a function or class that makes it, not as {env!r:.80}.",
    )
    if isinstance(env, str) and env in ROBOTS:
        from curvrl.envs.robots.locomotion import LocomotionWorlds

        options = _with_render_mode(LocomotionWorlds, options)
        robots = _from_function(name, partial(LocomotionWorlds, ROBOTS[env]), options, "worlds")
        return dataclasses.replace(robots, is_known=True)
    target = _look_up(env) if isinstance(env, str) else env
    if isinstance(target, EnvSpec):
        return _from_spec(target, options)
    inner = target.func if isinstance(target, partial) else target
    if inspect.isclass(inner) and issubclass(inner, Worlds):
        missing = ", ".join(sorted(inner.__abstractmethods__))
        require(not missing, f"{name} must define: {missing}.")
        return _from_function(name, target, _with_render_mode(target, options), "worlds")
    is_vector = "num_envs" in _parameters(target) and not (inspect.isclass(inner) and issubclass(inner, gym.Env))
    options = _with_render_mode(target, options) if isinstance(env, str) else options
    return _from_function(name, target, options, "vector" if is_vector else "other")


def _from_function(name: str, create: Any, options: dict[str, Any], kind: Any) -> EnvFactory:
    options = dict(options)
    parameters = _parameters(create)
    limit = None if "max_episode_steps" in parameters else options.pop("max_episode_steps", None)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if takes_any and limit is not None and kind != "vector":
        create = partial(_create_with_limit, create, limit)
    render_mode = None if takes_any or "render_mode" in parameters else options.pop("render_mode", None)
    require_keywords(f"option of {name}", options, create)
    return EnvFactory(name, create, kind, options, None if limit == -1 else limit, render_mode)


def _create_with_limit(create: Callable[..., Any], limit: int, /, *count: int, **options: Any) -> Any:
    """Call `create` with `max_episode_steps`, or without it if that is refused.

    A function that takes any keywords may pass them to `gym.make`, where the limit can also lengthen the episodes.
    """
    try:
        return create(*count, max_episode_steps=limit, **options)
    except TypeError as error:
        if "max_episode_steps" not in str(error):
            raise
        return create(*count, **options)


def _from_spec(spec: EnvSpec, options: dict[str, Any]) -> EnvFactory:
    entry = spec.entry_point or spec.vector_entry_point
    require(entry is not None, f"The environment {spec.id!r} was registered without an entry point.")
    try:  # workers never run the user's script, so a class defined there is pickled by value
        creator: Any = load_env_creator(entry) if isinstance(entry, str) else entry
    except (ImportError, AttributeError, gym.error.DependencyNotInstalled) as error:
        raise UserError(f"Cannot load the environment {spec.id!r}: {error}") from error
    if spec.entry_point is None or (inspect.isclass(creator) and issubclass(creator, Worlds)):
        limit = {"max_episode_steps": spec.max_episode_steps} if spec.max_episode_steps else {}
        return dataclasses.replace(find_factory(creator, spec.kwargs | limit | options), name=spec.id)
    require_keywords(f"option of {spec.id}", options.keys() - {"max_episode_steps"}, creator)
    # The shard checks shapes and the order of calls itself.
    bare = dataclasses.replace(spec, entry_point=creator, disable_env_checker=True, order_enforce=False)
    drawable = options if "render_mode" in spec.kwargs else _with_render_mode(creator, options, spec.kwargs)
    is_known = isinstance(entry, str) and entry.startswith(("gymnasium.", "curvrl.")) and not spec.additional_wrappers
    return EnvFactory(spec.id, partial(_make, bare, options), "other", drawable, is_known=is_known)


def _make(spec: EnvSpec, user_options: dict[str, Any], /, **options: Any) -> gym.Env:
    """Call `gym.make`. If it refuses the options that were added for rendering, retry with only the user's."""
    make: Any = _make_bullet if "BulletEnv" in spec.id else gym.make
    try:
        return make(spec, **options)
    except TypeError:
        if options.keys() == user_options.keys():
            raise
        return make(spec, **user_options)  # it passed render_mode on to something that takes none


def _make_bullet(spec: EnvSpec, **options: Any) -> gym.Env:
    from curvrl.envs.robots.bullet import quiet

    with quiet():  # these connect, noisily, in their first reset
        env = gym.make(spec, **options)
        env.reset(seed=0)
    return env


def _with_render_mode(
    creator: Any, options: dict[str, Any], registered: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The options, with `rgb_array` as the render mode where the class has it and they name none."""
    metadata = getattr(creator, "metadata", None)
    takes_mode = any(
        parameter.name == "render_mode" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in _parameters(creator).values()
    )
    if "render_mode" in options or not (takes_mode and isinstance(metadata, dict)):
        return options
    if "rgb_array" not in metadata.get("render_modes", ()):
        return options
    # These options keep the task the same as it is without a render mode.
    headless_options = metadata.get("curvrl_unwatched_options", {})
    defaults = {name: value for name, value in headless_options.items() if name not in (registered or ())}
    return {"render_mode": "rgb_array"} | defaults | options


def _look_up(text: str) -> Any:
    """The registered spec, or the function or class, that `text` names."""
    require(not text.endswith(".py"), f"Name an id, function or class of that file after a colon: {text}:NAME")
    where, _, name = text.rpartition(":")
    has_reference = importlib.util.find_spec(_REFERENCE_PACKAGE) is not None
    if not where and name not in gym.registry and has_reference:
        load_module(_REFERENCE_PACKAGE, f"the environment {text!r}")
    module = load_module(where, f"the environment {text!r}") if where else None
    if target := gym.registry.get(name) or (module and find_callable(module, name)):
        return target
    is_package = module is not None and hasattr(module, "__path__")
    require(
        not (is_package and name.isidentifier() and importlib.util.find_spec(f"{where}.{name}")),
        f"{where}.{name} is a module. Name its function after the colon, as in {where}.{name}:env.",
    )
    error = unknown_name("environment", name, [*(callables(module) if module else ()), *ROBOTS, *gym.registry])
    if "BulletEnv" in name and not has_reference:
        raise UserError(f"{error}. The other PyBullet tasks need: pip install pybullet-envs-gymnasium")
    raise error


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)
