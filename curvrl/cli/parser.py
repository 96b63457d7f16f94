"""An argument parser that builds its flags from a settings class and reports mistakes in one line."""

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
    """A parser that returns only the flags that were typed, so that they can override a file or a preset.

    A repeated list flag accumulates its values. For any other repeated flag the last value wins, and a note says so.
    """

    def __init__(self, program: str, description: str | None) -> None:
        self._accumulating_flags: set[str] = set()
        self._dict_flags: set[str] = set()
        self._list_flags: set[str] = set()
        super().__init__(program, description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse's default pattern mistakes -1e-3 for a flag

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See: {self.prog} --help")

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        if options.get("nargs") in ("+", "*"):
            options.setdefault("action", "extend")
        action = super().add_argument(*names, **options)
        if options.get("action") in ("extend", "append"):
            self._accumulating_flags.add(action.dest)
        return action

    def add_settings(self, settings: type[Settings], skip: Collection[str] = (), positional: str = "") -> None:
        """Add a flag for each field of `settings` except those in `skip`. The field `positional` takes no flag."""
        for name, field in settings.model_fields.items():
            if name in skip or field.json_schema_extra == {"flag": False}:
                continue
            field_type = alternatives(field.annotation)[0]
            options: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
            if field_type is bool:
                options = {"action": "store_true" if field.default is False else argparse.BooleanOptionalAction}
            elif get_origin(field_type) is Literal:
                options["metavar"] = "|".join(get_args(field_type))
            elif get_origin(field_type) is tuple:
                is_one_value = name.endswith("layers") or ... not in get_args(field_type)  # a shape or a pair
                options |= {"nargs": "+", "action": "store" if is_one_value else "extend"}
                if name != positional:
                    self._list_flags.add(name)
            elif get_origin(field_type) is dict:
                options = {"nargs": "+", "metavar": "NAME=VALUE"}
                self._dict_flags.add(name)
            default = " ".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
            has_default = isinstance(default, str | int | float) and default is not False and default != ""
            help_text = f"{field.description or ''}{f' [{default}]' if has_default else ''}".replace("%", "%%")
            self.add_argument(name if name == positional else f"--{name.replace('_', '-')}", help=help_text, **options)

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Parse `arguments` and return the values that were given, by setting name."""
        actions = self._option_string_actions
        flags = [argument.partition("=")[0] for argument in arguments if argument.startswith("--") and argument != "--"]
        for flag in flags:
            if flag not in actions:
                raise unknown_name("flag", flag, actions)
        given = vars(self.parse_args(arguments))
        counts = Counter(actions[flag] for flag in flags if actions[flag].dest not in self._accumulating_flags)
        if repeated := [action.option_strings[0] for action, count in counts.items() if count > 1]:
            print(f"note: {', '.join(repeated)} given more than once. The last value counts.", file=sys.stderr)
        for name in given.keys() & self._dict_flags:
            given[name] = parse_pairs(given[name])
        for name in given.keys() & self._list_flags:
            given[name] = _parse_list_items(given[name])
        return given


def _parse_list_items(texts: Sequence[str]) -> list[Any]:
    """Parse a list flag's items, which may be written in brackets and braces as in a YAML file."""
    values = [parse_value(text) if text.startswith(("[", "{")) else text for text in texts]
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def choose(program: str, kind: str, choices: Mapping[str, str], arguments: Sequence[str]) -> tuple[str, Sequence[str]]:
    """Split off the subcommand's name and return it with the remaining arguments.

    The caller then imports only that subcommand, which keeps --help fast.
    """
    require(arguments, f"Name a {kind}: {', '.join(choices)}. See: {program} --help")
    if arguments[0] in ("-h", "--help"):
        print(f"usage: {program} {kind.upper()} [--help] ...\n")
        print("\n".join(f"  {name:<10} {text}" for name, text in choices.items()))
        raise SystemExit(0)
    require_choice(kind, arguments[0], choices)
    return arguments[0], arguments[1:]
