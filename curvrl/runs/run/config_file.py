"""Settings as people write them: YAML, JSON or TOML files, and `name=value` on the command line."""

import datetime
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAMLError

from curvrl.common.files import atomic_write, read_text
from curvrl.errors import UserError, require
from curvrl.runs.run import yaml_text
from curvrl.runs.run.yaml_text import MAX_DEPTH, WORDS, Unquoted

_MAX_BYTES = 1_000_000
_MAX_BITS = 512
_TAKES_OFF_AS_A_WORD = "shrinkage"
_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_PART}\.){{{MAX_DEPTH}}}", re.MULTILINE)
#: ruamel lets some of Python's own errors through, as for `!!bool maybe`.
_UNREADABLE = (YAMLError, ArithmeticError, AssertionError, LookupError, RecursionError, TypeError, ValueError)


def read_settings(path: Path) -> dict[str, Any]:
    """A file's settings. Names may be spelled as their flags are, in any letter case."""
    text = read_text(path, _MAX_BYTES)
    try:
        values = _plain(_toml(text) if path.suffix.lower() == ".toml" else yaml_text.load(text))
    except _UNREADABLE as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        reason = " ".join(str(getattr(error, "problem", error)).split())[:300]
        hint = ". The file has no-break spaces, which look like spaces but are not." if "\xa0" in text else ""
        raise UserError(f"Cannot read {path}{place}: {reason}{hint}") from None
    require(isinstance(values, dict), f"{path} must hold settings, such as 'env: CartPole-v1', one on each line.")
    settings: dict[str, Any] = {}
    for key, value in values.items():
        outer, dot, inner = str(key).strip().replace("-", "_").partition(".")
        name = outer.lower() + dot + inner
        require(name not in settings, f"{path} gives {name} twice.")
        if name.endswith("_options") and isinstance(value, dict):
            options = {str(option).replace("-", "_"): item for option, item in value.items()}
            require(len(options) == len(value), f"{path} gives one of its {name} twice.")
            value = options
        settings[name] = value
    return settings


def write_settings(path: Path, settings: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        yaml_text.dump(settings, file)


def parse_pairs(pairs: Iterable[str], *, lists: bool = False) -> dict[str, Any]:
    """`name=value` pairs. With `lists`, each has several values, apart by commas, and a name's repeats add more."""
    values: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        require(name and equals and text, f"Write {pair!r} as name=value.")
        name = name.replace("-", "_")
        if lists:
            values[name] = values.get(name, []) + parse_value(f"[{text}]", name)
        else:
            value = parse_value(text, name)
            require(name not in values or values[name] == value, f"{name} is given twice, with different values.")
            values[name] = value
    return values


def parse_value(text: str, name: str = "") -> Any:
    """A value on the command line, spelled as in a YAML file."""
    if text.startswith("#"):  # a colour, not a comment
        return text
    try:
        return _plain(yaml_text.load(text), name)
    except _UNREADABLE:
        raise UserError(f"Cannot read the value {text!r}. Put text in quotes and lists in brackets.") from None


def _toml(text: str) -> dict[str, Any]:
    if _LONG_KEY.search(text):  # tomllib's memory grows with the square of a key's parts
        raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH}")
    return tomllib.loads(text)


def _plain(value: Any, name: str = "", depth: int = 0) -> Any:
    """With its words read, and with dates as text. A checkpoint can hold all that is left."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH}")
    if isinstance(value, dict):
        return {
            str(key) if isinstance(key, str) else _plain(key, "", depth + 1): _plain(item, str(key), depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(_plain(item, name, depth + 1) for item in value)
    if isinstance(value, Unquoted):
        return str(value) if value == "off" and name.endswith(_TAKES_OFF_AS_A_WORD) else WORDS.get(value, str(value))
    if isinstance(value, set | bytes):
        raise ValueError(f"{name or 'it'} holds {type(value).__name__}, and may hold numbers, text, lists and mappings")
    if isinstance(value, int) and value.bit_length() > _MAX_BITS:
        raise ValueError(f"{name or 'it'} holds a number that is too large")
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value
