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
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, ser_json_inf_nan="constants", use_attribute_docstrings=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """From the values of flags or of a file, spelled alike. The first mistake becomes a one-line `UserError`."""
        for name in values:
            require_choice("setting", name, cls.model_fields)
        typed = {name: _typed(name, value, cls.model_fields[name].annotation) for name, value in values.items()}
        try:
            return cls.model_validate(typed)
        except ValidationError as error:
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ").rstrip(".")
            if not first["loc"]:  # a rule about several settings
                raise UserError(f"{reason}.") from None
            name = str(first["loc"][0])
            if first["type"] == "missing":
                raise UserError(f"The setting {name} is required: give --{name.replace('_', '-')}.") from None
            raise UserError(f"{name} cannot be {first['input']!r}: {reason}.") from None

    def plain(self, *, only_given: bool = False) -> dict[str, Any]:
        """As files hold them. Options stay exactly as they are, where JSON's types would turn their keys to text."""
        values = self.model_dump(exclude_unset=only_given)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def flat_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each option under a name of its own, such as `provider_options.damping`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def alternatives(annotation: Any) -> list[Any]:
    """The types that a setting may have, without their constraints."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [kind for part in get_args(annotation) for kind in alternatives(part)]
    return [annotation]


def _typed(name: str, value: Any, annotation: Any) -> Any:
    """Read the spellings that pydantic does not, and refuse the one that it would misread."""
    kinds = alternatives(annotation)
    words = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
    if isinstance(value, bool):
        spelled = [word for word in words if word in (("yes", "on") if value else ("no", "off"))]
        require(bool in kinds or not {int, float} & set(kinds), f"{name} is a number, and cannot be yes or no.")
        return spelled[0] if spelled and bool not in kinds else value
    if isinstance(value, str) and not {str, Path} & set(kinds) and value not in words:
        if type(None) in kinds and value.lower() in ("none", "null", "~"):
            return None
        if int in kinds:
            with suppress(ValueError):
                return int(value)
            with suppress(ValueError):
                return float(value)  # 1e6, which pydantic takes if it is whole
    if get_origin(kinds[0]) is tuple and value is not None:
        items = value if isinstance(value, list | tuple) else [value]
        return [_typed(name, item, get_args(kinds[0])[0]) for item in items]
    return {} if value is None and get_origin(annotation) is dict else value
