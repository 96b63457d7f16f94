"""YAML as people mean it, read within limits, and written so that each value comes back as it was."""

import math
from collections.abc import Mapping
from typing import Any, BinaryIO

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import SafeRepresenter

MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_LETTERS = 2_000_000
_TEXT = "tag:yaml.org,2002:str"
_TUPLE = "tag:yaml.org,2002:python/tuple"
#: YAML 1.2 reads 1e-3 as a number, but these as text, and an environment would take the text "no" for true.
WORDS: dict[str, bool | float | None] = {
    "None": None,
    "NaN": math.nan,
    "Infinity": math.inf,
    "-Infinity": -math.inf,
} | {
    spelling: meaning
    for word, meaning in {"yes": True, "on": True, "no": False, "off": False}.items()
    for spelling in (word, word.title(), word.upper())
}


class Unquoted(str):
    pass


def load(text: str) -> Any:
    _require_small(text)
    return _yaml().load(text)


def dump(values: Mapping[str, Any], file: BinaryIO) -> None:
    _yaml().dump(dict(values), file)


def _require_small(text: str) -> None:
    """Count what the aliases stand for, before anything is built of them."""
    values = letters = 0
    opened: list[tuple[str | None, int, int]] = []
    sizes: dict[str | None, tuple[int, int]] = {}
    for event in _yaml().parse(text):
        if isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, values, letters))
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, values_before, letters_before = opened.pop()
            sizes[anchor] = values - values_before, letters - letters_before
        elif isinstance(event, events.ScalarEvent):
            sizes[event.anchor] = 1, len(event.value)
            values = values + 1
            letters = letters + len(event.value)
        elif isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, *_ in opened):
                raise ValueError(f"the alias *{event.anchor} holds itself")
            more_values, more_letters = sizes.get(event.anchor, (0, 0))
            values = values + more_values
            letters = letters + more_letters
        if len(opened) > MAX_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH}")
        if values > MAX_VALUES or letters > MAX_LETTERS:
            raise ValueError(f"with its aliases written out, it is past the limit of {MAX_VALUES:,} values or 2 MB")


class _Constructor(SafeConstructor):
    def text(self, node: Any) -> str:
        # JSON writes an emoji as two escapes, which ruamel leaves apart.
        text = self.construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return text if node.style else Unquoted(text)

    def flatten_mapping(self, node: Any) -> Any:
        """In braces, `a:1` without a space is a key with no value to YAML, and a pair to whoever typed it."""
        for place, (key, value) in enumerate(node.value if node.flow_style else ()):
            if isinstance(key, ScalarNode) and not key.style and value.value == "" and not value.style:
                halves = key.value.split(":")
                if len(halves) == 2 and all(halves):
                    tags = [self.resolver.resolve(ScalarNode, half, (True, False)) for half in halves]
                    node.value[place] = tuple(map(ScalarNode, tags, halves))
        return super().flatten_mapping(node)

    def fixed_list(self, node: Any) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node, deep=True))


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> Any:
        return self.represent_scalar(
            _TEXT, text, style='"' if not text.isprintable() else "'" if text in WORDS else None
        )

    def fixed_list(self, items: tuple[Any, ...]) -> Any:
        return self.represent_sequence(_TUPLE, items, flow_style=True)


for _tag in ("str", "timestamp", "value", "merge"):  # the last two are a lone = and << in a value's place
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.text)
_Constructor.add_constructor(_TUPLE, _Constructor.fixed_list)
_Representer.add_representer(str, _Representer.text)
_Representer.add_representer(tuple, _Representer.fixed_list)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.Representer = _Representer
    yaml.default_flow_style, yaml.width = False, MAX_LETTERS  # a folded line can come back with another space
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml
