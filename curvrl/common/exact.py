"""JSON serialisation and comparison of settings that preserve the types of keys and values."""

import json
from collections.abc import Mapping
from typing import Any

_TUPLE = "!tuple"
_DICT = "!dict"


def dumps(value: Any, indent: int | None = None) -> str:
    """Serialise as JSON. Tuples, and dictionaries with non-string keys, are tagged so that `loads` restores them."""
    return json.dumps(_encode(value), indent=indent)


def loads(text: str | bytes) -> Any:
    """Invert `dumps`. Raises ValueError for any text that `dumps` cannot have written."""
    try:
        return json.loads(text, object_hook=_decode)
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from error


def spelled(value: Any) -> str:
    """Return a canonical string for comparing settings. Unlike `==`, it tells 1 from True and equates NaNs."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{spelled(key)}: {spelled(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(map(spelled, value)))
    return repr(value)


def differing(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Return the sorted names whose values differ, including those that only one mapping has."""
    return sorted(name for name in {*before, *after} if spelled(before.get(name, ...)) != spelled(after.get(name, ...)))


def _encode(value: Any) -> Any:
    if isinstance(value, dict):
        if all(isinstance(key, str) and key not in (_TUPLE, _DICT) for key in value):
            return {key: _encode(item) for key, item in value.items()}
        return {_DICT: [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item) for item in value]
        return items if isinstance(value, list) else {_TUPLE: items}
    return value


def _decode(node: dict[str, Any]) -> Any:
    if _TUPLE in node:
        return tuple(node[_TUPLE])
    return dict(node[_DICT]) if _DICT in node else node
