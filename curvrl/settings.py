"""Validated settings, from which the commands also make their flags and their help."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from curvrl.errors import UserError, require_choice

DEVICE_PATTERN = r"^(auto|cpu|cuda(:\d+)?)$"


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Like the constructor, but the first mistake becomes a one-line `UserError`."""
        for name in values:
            require_choice("setting", name, cls.model_fields)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            if first["type"] == "missing":
                raise UserError(f"The setting {name} is required: give --{name.replace('_', '-')}.") from None
            raise UserError(f"{name} cannot be {first['input']!r}: {first['msg']}.") from None


def flat_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each option under a name of its own, such as `provider_options.damping`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return flat
