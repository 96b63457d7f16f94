"""Flags made from a settings class, with mistakes reported in a line."""

import argparse
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

from curvrl.errors import UserError, require, require_choice, unknown_name
from curvrl.runs.config_file import parse_pairs
from curvrl.settings import Settings


class Parser(argparse.ArgumentParser):
    """Gives only the flags that were typed, so that they can be laid over a file or a preset."""

    def __init__(self, program: str, description: str | None) -> None:
        super().__init__(program, description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False)
        self._with_pairs: list[str] = []

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See: {self.prog} --help")

    def add_settings(self, settings: type[Settings], skip: Collection[str] = (), positional: str = "") -> None:
        for name, field in settings.model_fields.items():
            if name in skip:
                continue
            kind: Any = field.annotation
            shape: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
            if get_origin(kind) in (Union, types.UnionType):
                if type(None) in get_args(kind) and field.default is not None:
                    shape["type"] = lambda text: None if text.lower() in ("none", "null") else text
                kind = get_args(kind)[0]
            if kind is bool:
                shape = {"action": "store_true" if field.default is False else argparse.BooleanOptionalAction}
            elif get_origin(kind) is Literal:
                shape["metavar"] = "|".join(get_args(kind))
            elif get_origin(kind) is tuple:
                shape["nargs"] = "+"
            elif get_origin(kind) is dict:
                shape = {"nargs": "+", "action": "extend", "metavar": "NAME=VALUE"}
                self._with_pairs.append(name)
            shown = " ".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
            has_default = isinstance(shown, str | int | float) and shown is not False
            text = f"{field.description or ''}{f' [{shown}]' if has_default else ''}".replace("%", "%%")
            self.add_argument(name if name == positional else f"--{name.replace('_', '-')}", help=text, **shape)

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        for argument in arguments:
            flag = argument.partition("=")[0]
            if flag.startswith("--") and flag != "--" and flag not in self._option_string_actions:
                raise unknown_name("flag", flag, self._option_string_actions)
        given = vars(self.parse_args(arguments))
        return {name: parse_pairs(value) if name in self._with_pairs else value for name, value in given.items()}


def choose(program: str, kind: str, choices: Mapping[str, str], arguments: Sequence[str]) -> tuple[str, Sequence[str]]:
    """The first argument and the rest. Only the chosen one is then imported, which keeps help quick."""
    require(arguments, f"Name a {kind}: {', '.join(choices)}. See: {program} --help")
    if arguments[0] in ("-h", "--help"):
        print(f"usage: {program} {kind.upper()} [--help] ...\n")
        print("\n".join(f"  {name:<10} {text}" for name, text in choices.items()))
        raise SystemExit(0)
    require_choice(kind, arguments[0], choices)
    return arguments[0], arguments[1:]
