"""Settings as people write them: YAML, JSON or TOML files, and `name=value` on the command line."""

import datetime
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.representer import SafeRepresenter

from curvrl.common.files import atomic_write, read_text
from curvrl.errors import UserError, require

_MAX_BYTES = 1_000_000
_TEXT, _TUPLE = "tag:yaml.org,2002:str", "tag:yaml.org,2002:python/tuple"
#: YAML 1.2 reads 1e-3 as a number, but these as text, and an environment would take the text "no" for true.
_WORDS: dict[str, bool | None] = {"None": None} | {
    spelling: meaning
    for word, meaning in {"yes": True, "on": True, "no": False, "off": False}.items()
    for spelling in (word, word.title(), word.upper())
}
_TAKES_OFF_AS_A_WORD = "shrinkage"


def read_settings(path: Path) -> dict[str, Any]:
    """A file's settings. Names may be spelled as their flags are, in any letter case."""
    text = read_text(path, _MAX_BYTES)
    try:
        values = _plain(tomllib.loads(text) if path.suffix.lower() == ".toml" else _yaml().load(text))
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        reason = " ".join(str(getattr(error, "problem", error)).split())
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
        _yaml().dump(dict(settings), file)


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
        return _plain(_yaml().load(text), name)
    except (YAMLError, ValueError, TypeError, RecursionError):
        raise UserError(f"Cannot read the value {text!r}. Put text in quotes and lists in brackets.") from None


class _Unquoted(str):
    pass


class _Constructor(SafeConstructor):
    def text(self, node: Any) -> str:
        return node.value if node.style else _Unquoted(node.value)

    def fixed_list(self, node: Any) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node, deep=True))


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def fixed_list(self, items: tuple[Any, ...]) -> Any:
        return self.represent_sequence(_TUPLE, items, flow_style=True)

    def text(self, text: str) -> Any:
        return self.represent_scalar(_TEXT, text, style="'" if text in _WORDS else None)


_Constructor.add_constructor(_TEXT, _Constructor.text)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.text)
_Constructor.add_constructor(_TUPLE, _Constructor.fixed_list)
_Representer.add_representer(str, _Representer.text)
_Representer.add_representer(tuple, _Representer.fixed_list)


def _plain(value: Any, name: str = "") -> Any:
    """With its words read, and with dates as text, which is all that a checkpoint can hold."""
    if isinstance(value, dict):
        return {
            str(key) if isinstance(key, str) else _plain(key): _plain(item, str(key)) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(_plain(item, name) for item in value)
    if isinstance(value, _Unquoted):
        return str(value) if value == "off" and name.endswith(_TAKES_OFF_AS_A_WORD) else _WORDS.get(value, str(value))
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.Representer = _Constructor, _Representer
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml
