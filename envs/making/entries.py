"""The importable names in a run's settings, and the record of which files they meant when the user typed them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from curvrl.common import typed
from curvrl.envs.making.origins import Code
from curvrl.errors import require


@dataclass(frozen=True)
class Entry:
    """An environment, a wrapper or a provider. `setting` is env, wrappers, provider or critic_provider."""

    setting: str
    text: str
    options: Mapping[Any, Any]

    @property
    def where(self) -> str:
        """The module or file before the colon. Empty for a plain id."""
        return self.text.rpartition(":")[0]

    @property
    def name(self) -> str:
        return self.text.rpartition(":")[2]

    def facts(self, code: Code | None) -> list[tuple[Any, ...]]:
        """The records that mark this name as typed by the user. One survives a move of its file, the other an edit."""
        if code is None:
            return [(self.setting, self.text)]
        place = str(code.files.get("")), [str(root) for root in code.finder.roots]
        return [(self.setting, self.name, code.digest), (self.setting, self.name, place)]

    def option_fact(self, name: Any) -> tuple[Any, ...]:
        """The record that marks this option and its value as typed by the user."""
        return self.setting, self.name, name, self.options[name]


def entries(values: Mapping[str, Any]) -> Iterator[Entry]:
    """Every environment, provider and wrapper that validated settings name."""
    for setting in ("env", "provider", "critic_provider"):
        if values.get(setting) is not None:
            yield Entry(setting, values[setting], values.get(f"{setting}_options", {}))
    for wrapper in values.get("wrappers", ()):
        for text, options in ({wrapper: {}} if isinstance(wrapper, str) else wrapper).items():
            yield Entry("wrappers", text, options)


def code_of(entry: Entry, values: Mapping[str, Any]) -> Code | None:
    """The user's files behind an entry: from their recorded folder, or else as found from the working directory."""
    origin = values.get("code", {}).get(entry.where)
    return Code(entry.where, origin["folder"]) if origin else Code.typed(entry.where)


def pinned(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the settings whose `code` has the origin of each of the user's files.

    An origin that is not yet recorded is resolved from the working directory.
    """
    recorded = values.get("code", {})
    origins = {
        entry.where: recorded.get(entry.where) or code.origin()
        for entry in entries(values)
        if (code := code_of(entry, values))
    }
    return {name: value for name, value in values.items() if name != "code"} | ({"code": origins} if origins else {})


def remember(values: Mapping[str, Any]) -> None:
    """Record these names and options as trusted, so that files may use them from now on."""
    for entry in entries(values):
        for fact in entry.facts(code_of(entry, values)) if entry.where else ():
            typed.keep(*fact)
        for name, value in entry.options.items():
            if list(texts_in(value)):  # nothing else can be refused
                typed.keep(*entry.option_fact(name))


def require_unchanged(values: Mapping[str, Any]) -> None:
    for where, origin in values.get("code", {}).items():
        is_same = Code(where, origin["folder"]).digest == origin["sha256"]
        require(is_same, f"{where}, or a file that it imports, has changed since the command began.")


def texts_in(value: Any) -> Iterator[str]:
    """Every string in a value, with the keys of its mappings."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from texts_in(item)


def as_text(value: Any) -> str:
    """Format a value as one line of YAML."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_text(key)}: {as_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        tag = "!!python/tuple " if isinstance(value, tuple) else ""
        return tag + "[" + ", ".join(map(as_text, value)) + "]"
    return json.dumps(value, default=repr)
