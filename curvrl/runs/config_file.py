"""Settings as people write them: YAML, JSON or TOML files, and `name=value` on the command line."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from curvrl.errors import UserError, require
from curvrl.files import atomic_write, read_text

_MAX_BYTES = 1_000_000


def read_settings(path: Path) -> dict[str, Any]:
    """A file's settings. Names may be spelled as their flags are, in any letter case."""
    text = read_text(path, _MAX_BYTES)
    try:
        values = tomllib.loads(text) if path.suffix.lower() == ".toml" else _yaml().load(text)
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"Cannot read {path}{place}: {getattr(error, 'problem', error)}") from None
    require(isinstance(values, dict), f"{path} must hold settings, such as 'env: CartPole-v1', one on each line.")
    settings: dict[str, Any] = {}
    for key, value in values.items():
        name = str(key).strip().lower().replace("-", "_")
        require(name not in settings, f"{path} gives {name} twice.")
        settings[name] = value
    return settings


def write_settings(path: Path, settings: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        _yaml().dump(dict(settings), file)


def parse_pairs(pairs: Iterable[str], *, lists: bool = False) -> dict[str, Any]:
    """`name=value` pairs whose values are YAML. With `lists`, each has several, apart by commas."""
    values = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        require(name and equals and text, f"Write {pair!r} as name=value.")
        try:
            values[name.replace("-", "_")] = _yaml().load(f"[{text}]" if lists else text)
        except YAMLError:
            raise UserError(f"Cannot read the value in {pair!r}. Put text in quotes and lists in brackets.") from None
    return values


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)  # YAML 1.2, where 1e-3 is a number and `off` is a word
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml
