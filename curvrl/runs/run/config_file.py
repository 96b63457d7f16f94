"""Reading and writing settings: YAML, JSON or TOML files, and `name=value` pairs on the command line."""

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
_SETTING_WITH_LITERAL_OFF = "shrinkage"
_TOML_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_TOO_DEEP_TOML_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_TOML_KEY_PART}\.){{{MAX_DEPTH}}}", re.MULTILINE)
#: ruamel lets some of Python's own errors through, as for `!!bool maybe`.
_PARSE_ERRORS = (YAMLError, ArithmeticError, AssertionError, LookupError, RecursionError, TypeError, ValueError)


def read_settings(path: Path) -> dict[str, Any]:
    """Read a file's settings. Names may use hyphens, as their flags do, and any letter case."""
    text = read_text(path, _MAX_BYTES)
    try:
        values = _to_plain_values(_load_toml(text) if path.suffix.lower() == ".toml" else yaml_text.load(text))
    except _PARSE_ERRORS as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        reason = " ".join(str(getattr(error, "problem", error)).split())[:300]
        hint = ". The file has no-break spaces, which look like spaces but are not." if "\xa0" in text else ""
        raise UserError(f"Cannot read {path}{place}: {reason}{hint}") from None
    require(isinstance(values, dict), f"{path} must hold settings, such as 'env: CartPole-v1', one on each line.")
    settings: dict[str, Any] = {}
    for key, value in values.items():
        setting, dot, option_name = str(key).strip().replace("-", "_").partition(".")
        name = setting.lower() + dot + option_name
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
    """Parse `name=value` pairs. With `lists`, each value is a comma-separated list, and repeated names extend it."""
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
    """Parse a command-line value as YAML."""
    if text.startswith("#"):  # a colour, not a comment
        return text
    try:
        return _to_plain_values(yaml_text.load(text), name)
    except _PARSE_ERRORS:
        raise UserError(f"Cannot read the value {text!r}. Put text in quotes and lists in brackets.") from None


def _load_toml(text: str) -> dict[str, Any]:
    if _TOO_DEEP_TOML_KEY.search(text):  # tomllib's memory grows with the square of a key's parts
        raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH}")
    return tomllib.loads(text)


def _to_plain_values(value: Any, name: str = "", depth: int = 0) -> Any:
    """Convert parsed values to types that a checkpoint can hold: resolve words such as `yes`, and make dates text."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH}")
    if isinstance(value, dict):
        mapping = {}
        for key, item in value.items():
            plain_key = str(key) if isinstance(key, str) else _to_plain_values(key, "", depth + 1)
            mapping[plain_key] = _to_plain_values(item, str(key), depth + 1)
        return mapping
    if isinstance(value, list | tuple):
        return type(value)(_to_plain_values(item, name, depth + 1) for item in value)
    if isinstance(value, Unquoted):
        if value == "off" and name.endswith(_SETTING_WITH_LITERAL_OFF):
            return str(value)
        return WORDS.get(value, str(value))
    if isinstance(value, set | bytes):
        raise ValueError(f"{name or 'it'} holds {type(value).__name__}, and may hold numbers, text, lists and mappings")
    if isinstance(value, int) and value.bit_length() > _MAX_BITS:
        raise ValueError(f"{name or 'it'} holds a number that is too large")
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value
