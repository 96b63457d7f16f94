"""YAML that is read leniently and within size limits, and written so that every value round-trips."""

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
_STR_TAG = "tag:yaml.org,2002:str"
_TUPLE_TAG = "tag:yaml.org,2002:python/tuple"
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
    """A string that was written without quotes, and so may be one of `WORDS`."""


def load(text: str) -> Any:
    _require_small(text)
    return _yaml().load(text)


def dump(values: Mapping[str, Any], file: BinaryIO) -> None:
    _yaml().dump(dict(values), file)


def _require_small(text: str) -> None:
    """Refuse a document that is too deep or too large once its aliases are expanded, before building any of it."""
    values = characters = 0
    open_collections: list[tuple[str | None, int, int]] = []
    sizes: dict[str | None, tuple[int, int]] = {}
    for event in _yaml().parse(text):
        if isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, values, characters))
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, values_before, characters_before = open_collections.pop()
            sizes[anchor] = values - values_before, characters - characters_before
        elif isinstance(event, events.ScalarEvent):
            sizes[event.anchor] = 1, len(event.value)
            values += 1
            characters += len(event.value)
        elif isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, *_ in open_collections):
                raise ValueError(f"the alias *{event.anchor} holds itself")
            alias_values, alias_characters = sizes.get(event.anchor, (0, 0))
            values += alias_values
            characters += alias_characters
        if len(open_collections) > MAX_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH}")
        if values > MAX_VALUES or characters > MAX_LETTERS:
            raise ValueError(f"with its aliases written out, it is past the limit of {MAX_VALUES:,} values or 2 MB")


class _Constructor(SafeConstructor):
    def text(self, node: Any) -> str:
        # JSON writes an emoji as two escapes, which ruamel leaves apart.
        text = self.construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return text if node.style else Unquoted(text)

    def flatten_mapping(self, node: Any) -> Any:
        """Read `{a:1}` as the pair that the user meant. Without a space, YAML takes it for a key with no value."""
        for index, (key, value) in enumerate(node.value if node.flow_style else ()):
            if isinstance(key, ScalarNode) and not key.style and value.value == "" and not value.style:
                halves = key.value.split(":")
                if len(halves) == 2 and all(halves):
                    tags = [self.resolver.resolve(ScalarNode, half, (True, False)) for half in halves]
                    node.value[index] = tuple(map(ScalarNode, tags, halves))
        return super().flatten_mapping(node)

    def convert_tuple(self, node: Any) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node, deep=True))


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> Any:
        if not text.isprintable():
            style = '"'
        elif text in WORDS:
            style = "'"
        else:
            style = None
        return self.represent_scalar(_STR_TAG, text, style=style)

    def convert_tuple(self, items: tuple[Any, ...]) -> Any:
        return self.represent_sequence(_TUPLE_TAG, items, flow_style=True)


for _tag in ("str", "timestamp", "value", "merge"):  # the last two are a lone = and << in a value's place
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.text)
_Constructor.add_constructor(_TUPLE_TAG, _Constructor.convert_tuple)
_Representer.add_representer(str, _Representer.text)
_Representer.add_representer(tuple, _Representer.convert_tuple)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.width = MAX_LETTERS  # never fold lines: a folded line can be read back with an extra space
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml
