"""Settings through JSON and through comparisons, with the types of their keys and values kept."""

import json
from collections.abc import Mapping
from typing import Any

_TUPLE = "!tuple"
_DICT = "!dict"


def dumps(value: Any, indent: int | None = None) -> str:
    """Plain JSON, except that a tuple, and a dictionary with a key that is no text, are marked."""
    return json.dumps(_marked(value), indent=indent)


def loads(text: str | bytes) -> Any:
    """Raises ValueError for whatever `dumps` cannot have written."""
    try:
        return json.loads(text, object_hook=_unmarked)
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from error


def spelled(value: Any) -> str:
    """Equal for equal settings: unlike `==`, it tells 1 from True, and takes NaN for NaN."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{spelled(key)}: {spelled(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(map(spelled, value)))
    return repr(value)


def differing(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return sorted(name for name in {*before, *after} if spelled(before.get(name, ...)) != spelled(after.get(name, ...)))


def _marked(value: Any) -> Any:
    if isinstance(value, dict):
        if all(isinstance(key, str) and key not in (_TUPLE, _DICT) for key in value):
            return {key: _marked(item) for key, item in value.items()}
        return {_DICT: [[_marked(key), _marked(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_marked(item) for item in value]
        return items if isinstance(value, list) else {_TUPLE: items}
    return value


def _unmarked(node: dict[str, Any]) -> Any:
    if _TUPLE in node:
        return tuple(node[_TUPLE])
    return dict(node[_DICT]) if _DICT in node else node
