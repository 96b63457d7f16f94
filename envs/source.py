"""The environment's settings as plain values, from which an agent or a command builds its environments."""

from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, Literal

import gymnasium as gym
from pydantic import Field, PositiveInt, field_validator

from curvrl.common.settings import Settings
from curvrl.envs.factory import make_env, make_vec_env
from curvrl.envs.making.admission import File, admit
from curvrl.envs.making.entries import remember
from curvrl.envs.making.origins import Code
from curvrl.envs.making.wrappers import named_wrappers
from curvrl.errors import require

if TYPE_CHECKING:
    from curvrl.envs.pool.vec_env import ShardedVecEnv


class Source(Settings):
    """The settings that describe an environment: its name, options and wrappers.

    Use `parse` for what the user typed, which is trusted to name any function. Use `from_file` for settings that were
    read from a file, which are checked before anything is imported.
    """

    env: str
    """A Gymnasium id. Or module:NAME or file.py:NAME, for an id that it registers or a function that makes an env."""
    env_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the environment."""
    wrappers: tuple[str | dict[str, dict[str, Any]], ...] = ()
    """Wrappers as module:Class, innermost first. In a config file, {module:Class: {argument: value}}."""
    frame_stack: int = Field(1, ge=1, le=64)
    """The number of latest observations that the policy sees."""
    action_repeat: PositiveInt = 1
    """Holds each action for this many of the simulator's steps. Steps then count decisions, and rewards are summed."""
    log_info: tuple[str, ...] = ()
    """Numbers in the environment's info, whose mean over an episode is logged as info/KEY."""
    workers: PositiveInt | None = None
    """Processes that step the environments. By default, one for each core."""
    code: dict[str, dict[Literal["folder", "sha256"], str]] = Field(
        default_factory=dict, json_schema_extra={"flag": False}
    )
    """For each of the user's own modules named above: its folder and a hash of its contents."""
    _file: File | None = None

    @field_validator("code")
    @classmethod
    def _require_whole_origins(cls, code: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
        require(all(len(origin) == 2 for origin in code.values()), "Each needs a folder and a sha256")
        return code

    @staticmethod
    def from_file(values: Mapping[str, Any], path: str | Path | None = None) -> "Source":
        """Build from the settings of the checkpoint or run folder at `path`. Imports nothing until envs are made."""
        source = Source.parse({name: value for name, value in values.items() if name in Source.model_fields})
        source._file = _file_at(path)
        return source

    def with_typed(self, typed: Mapping[str, Any]) -> "Source":
        """A validated copy, overridden by the settings that the user has just typed.

        If they name a different environment, the wrappers are kept and the old `env_options` are dropped.
        """
        values = self.plain()
        given = Source.parse({"env": self.env, **typed}).plain()
        typed = {name: given[name] for name in typed}
        options = values["env_options"] if is_same_name(given["env"], self.env) else {}
        values |= typed | {"env_options": options | given["env_options"]}
        return Source.parse(admit(values, typed, self._file) if self._file else values)

    def make_envs(self, count: int, seed: int | None) -> "ShardedVecEnv":
        """A VecEnv of `count` environments."""
        env, wrapper = self._parts()
        options: dict[str, Any] = {"env_kwargs": self.env_options, "wrapper_class": wrapper, "info_keys": self.log_info}
        return make_vec_env(env, count, seed, workers=self.workers, action_repeat=self.action_repeat, **options)

    def one(self) -> gym.Env:
        """A single environment, with its wrappers."""
        name, wrapper = self._parts()
        return make_env(name, self.action_repeat, wrapper, **self.env_options)

    def _parts(self) -> tuple[str, Callable[[gym.Env], gym.Env] | None]:
        """The environment's name, resolved to the files that `code` records, and the function that wraps it."""
        code = self.with_typed({}).code if self._file else self.code
        places = {where: Code(where, origin["folder"]).enter() for where, origin in code.items()}

        def resolve(text: str) -> str:
            where, colon, name = text.rpartition(":")
            return places.get(where, where) + colon + name

        wrappers = [
            resolve(entry) if isinstance(entry, str) else {resolve(name): options for name, options in entry.items()}
            for entry in self.wrappers
        ]
        return resolve(self.env), named_wrappers(wrappers, self.frame_stack)


def admit_provider(values: Mapping[str, Any], path: str | Path | None = None) -> None:
    """Make the providers named in a file's settings importable, or refuse them. Call this before building them."""
    named: dict[str, Any] = {}
    for setting in ("provider", "critic_provider"):
        if values.get(setting):
            named |= {setting: str(values[setting]), f"{setting}_options": dict(values.get(f"{setting}_options", {}))}
    admit(named | {"code": Source.from_file(values).code}, {}, _file_at(path))


def trust_env(flags: Mapping[str, Any]) -> None:
    """Record the environment and its options that the user has just typed, so that the file opened next may name them.

    A checkpoint of format 1 lacks its spaces, so its environment is made as soon as it is read.
    """
    if flags.get("env"):
        remember(Source.parse({name: flags[name] for name in ("env", "env_options") if name in flags}).plain())


def _file_at(path: str | Path | None) -> File:
    place = Path(path).resolve() if path else None
    return File(place.parent if place and not place.is_dir() else place)


def is_same_name(first: str, second: str) -> bool:
    """Whether two names differ at most in the folder of their file."""

    def short(text: str) -> tuple[str, str]:
        where, _, name = text.rpartition(":")
        return PurePath(where).stem if where.endswith(".py") else where, name

    return short(first) == short(second)
