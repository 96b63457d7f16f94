"""Flags made from a settings class, with mistakes reported in a line."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from curvrl.common.settings import Settings, alternatives
from curvrl.errors import UserError, require, require_choice, unknown_name
from curvrl.runs.run.config_file import parse_pairs, parse_value


class Parser(argparse.ArgumentParser):
    """Gives only the flags that were typed, so that they can be laid over a file or a preset.

    A flag that takes a list gathers the values of all its repeats. Any other overrides itself, with a note.
    """

    def __init__(self, program: str, description: str | None) -> None:
        self._gathering: set[str] = set()
        self._with_pairs: set[str] = set()
        self._with_lists: set[str] = set()
        super().__init__(program, description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse's own takes -1e-3 for a flag

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See: {self.prog} --help")

    def add_argument(self, *names: Any, **shape: Any) -> argparse.Action:
        if shape.get("nargs") in ("+", "*"):
            shape.setdefault("action", "extend")
        action = super().add_argument(*names, **shape)
        if shape.get("action") in ("extend", "append"):
            self._gathering.add(action.dest)
        return action

    def add_settings(self, settings: type[Settings], skip: Collection[str] = (), positional: str = "") -> None:
        for name, field in settings.model_fields.items():
            if name in skip or field.json_schema_extra == {"flag": False}:
                continue
            kind = alternatives(field.annotation)[0]
            shape: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
            if kind is bool:
                shape = {"action": "store_true" if field.default is False else argparse.BooleanOptionalAction}
            elif get_origin(kind) is Literal:
                shape["metavar"] = "|".join(get_args(kind))
            elif get_origin(kind) is tuple:
                is_one_value = name.endswith("layers") or ... not in get_args(kind)  # a shape or a pair
                shape |= {"nargs": "+", "action": "store" if is_one_value else "extend"}
                if name != positional:
                    self._with_lists.add(name)
            elif get_origin(kind) is dict:
                shape = {"nargs": "+", "metavar": "NAME=VALUE"}
                self._with_pairs.add(name)
            shown = " ".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
            has_default = isinstance(shown, str | int | float) and shown is not False and shown != ""
            text = f"{field.description or ''}{f' [{shown}]' if has_default else ''}".replace("%", "%%")
            self.add_argument(name if name == positional else f"--{name.replace('_', '-')}", help=text, **shape)

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        actions = self._option_string_actions
        flags = [argument.partition("=")[0] for argument in arguments if argument.startswith("--") and argument != "--"]
        for flag in flags:
            if flag not in actions:
                raise unknown_name("flag", flag, actions)
        given = vars(self.parse_args(arguments))
        counts = Counter(actions[flag] for flag in flags if actions[flag].dest not in self._gathering)
        if repeated := [action.option_strings[0] for action, count in counts.items() if count > 1]:
            print(f"note: {', '.join(repeated)} given more than once. The last value counts.", file=sys.stderr)
        for name in given.keys() & self._with_pairs:
            given[name] = parse_pairs(given[name])
        for name in given.keys() & self._with_lists:
            given[name] = _items(given[name])
        return given


def _items(texts: Sequence[str]) -> list[Any]:
    """A list's items, which may be written in brackets and braces as in a file."""
    values = [parse_value(text) if text.startswith(("[", "{")) else text for text in texts]
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def choose(program: str, kind: str, choices: Mapping[str, str], arguments: Sequence[str]) -> tuple[str, Sequence[str]]:
    """The first argument and the rest. Only the chosen one is then imported, which keeps help quick."""
    require(arguments, f"Name a {kind}: {', '.join(choices)}. See: {program} --help")
    if arguments[0] in ("-h", "--help"):
        print(f"usage: {program} {kind.upper()} [--help] ...\n")
        print("\n".join(f"  {name:<10} {text}" for name, text in choices.items()))
        raise SystemExit(0)
    require_choice(kind, arguments[0], choices)
    return arguments[0], arguments[1:]
