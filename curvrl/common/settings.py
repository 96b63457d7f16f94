"""Validated settings, from which the commands also make their flags and their help."""

import types
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError

from curvrl.errors import UserError, require, require_choice

DEVICE_PATTERN = r"^(auto|cpu|cuda(:\d+)?)$"


class Settings(BaseModel):
    """Base class for immutable, validated settings. A field's docstring is its flag's help text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, ser_json_inf_nan="constants", use_attribute_docstrings=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate values from flags or a file, which share one syntax. The first error is a one-line `UserError`."""
        for name in values:
            require_choice("setting", name, cls.model_fields)
        coerced = {name: _coerce(name, value, cls.model_fields[name].annotation) for name, value in values.items()}
        try:
            return cls.model_validate(coerced)
        except ValidationError as error:
            first_error = error.errors()[0]
            reason = first_error["msg"].removeprefix("Value error, ").rstrip(".")
            if not first_error["loc"]:  # a rule about several settings
                raise UserError(f"{reason}.") from None
            name = str(first_error["loc"][0])
            if first_error["type"] == "missing":
                raise UserError(f"The setting {name} is required: give --{name.replace('_', '-')}.") from None
            raise UserError(f"{name} cannot be {first_error['input']!r}: {reason}.") from None

    def plain(self, *, only_given: bool = False) -> dict[str, Any]:
        """Return the settings as a dictionary for writing to a file.

        Option dictionaries stay exactly as they are; pydantic's JSON mode would turn their keys into strings.
        """
        values = self.model_dump(exclude_unset=only_given)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def flat_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten option dictionaries into dotted names, such as `provider_options.damping`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def alternatives(annotation: Any) -> list[Any]:
    """Return the member types of a union annotation, without their `Annotated` constraints."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [kind for part in get_args(annotation) for kind in alternatives(part)]
    return [annotation]


def _coerce(name: str, value: Any, annotation: Any) -> Any:
    """Convert the spellings that pydantic does not accept, and refuse a bool that it would read as a number."""
    kinds = alternatives(annotation)
    literals = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
    if isinstance(value, bool):
        matching_literals = [word for word in literals if word in (("yes", "on") if value else ("no", "off"))]
        require(bool in kinds or not {int, float} & set(kinds), f"{name} is a number, and cannot be yes or no.")
        return matching_literals[0] if matching_literals and bool not in kinds else value
    if isinstance(value, str) and not {str, Path} & set(kinds) and value not in literals:
        if type(None) in kinds and value.lower() in ("none", "null", "~"):
            return None
        if int in kinds:
            with suppress(ValueError):
                return int(value)
            with suppress(ValueError):
                return float(value)  # such as 1e6, which pydantic accepts as an int if it is whole
    if get_origin(kinds[0]) is tuple and value is not None:
        items = value if isinstance(value, list | tuple) else [value]
        return [_coerce(name, item, get_args(kinds[0])[0]) for item in items]
    return {} if value is None and get_origin(annotation) is dict else value
