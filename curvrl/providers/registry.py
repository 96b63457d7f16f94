"""Building providers by name, and describing them for saved files."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from curvrl.errors import UserError, require, require_choice, require_keywords
from curvrl.providers.adacurv import AdaCurv
from curvrl.providers.adam import Adam
from curvrl.providers.base import Provider
from curvrl.providers.cg import CG
from curvrl.providers.ekfac import EKFAC
from curvrl.providers.kfac import KFAC
from curvrl.providers.shp import SHP

BUILT_IN: dict[str, tuple[type[Provider], dict[str, Any]]] = {
    "cg": (CG, {}),
    "adacurv-adam": (AdaCurv, {"form": "adam"}),
    "adacurv-amsgrad": (AdaCurv, {"form": "amsgrad"}),
    "adacurv-adagrad": (AdaCurv, {"form": "adagrad"}),
    "shp": (SHP, {}),
    "kfac": (KFAC, {}),
    "ekfac": (EKFAC, {}),
    "adam": (Adam, {}),
}
_TYPE_DESCRIPTIONS = {float: "a number", int: "a whole number", bool: "true or false"}


def make_provider(provider: str | Provider, options: Mapping[str, Any] | None = None) -> Provider:
    """A provider from a built-in name or `module:Class`, given `options`. An instance passes through."""
    options = dict(options or {})
    if isinstance(provider, Provider):
        require(not options, f"Give {', '.join(options)} to the provider's constructor: it is already built.")
        return provider
    require(
        isinstance(provider, str),
        f"A provider is a name, 'module:Class' or an instance of curvrl.providers.Provider, not {provider!r}.",
    )
    if ":" in provider:
        provider_class = _import_class(provider)
        require_keywords(f"option of {provider}", options, provider_class)
        return provider_class(**options)
    require_choice("provider", provider, BUILT_IN)
    provider_class, fixed_options = BUILT_IN[provider]
    require_keywords(f"option of {provider}", options, provider_class)
    if options.get("shrinkage") is False:  # YAML parses `off` as False
        options["shrinkage"] = "off"
    hints = get_type_hints(provider_class)
    converted = {name: _converted_option(name, value, hints[name]) for name, value in options.items()}
    return provider_class(**fixed_options | converted)


def describe(provider: Provider) -> tuple[str, dict[str, Any]] | None:
    """The name and options from which `make_provider` rebuilds a built-in provider; None for any other."""
    for name, (provider_class, fixed_options) in BUILT_IN.items():
        if type(provider) is provider_class and dataclasses.is_dataclass(provider):
            options = dataclasses.asdict(provider)
            if fixed_options.items() <= options.items():
                return name, {key: value for key, value in options.items() if key not in fixed_options}
    return None


def _import_class(path: str) -> type[Provider]:
    try:
        provider_class = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot load the provider {path!r}: {error}. Write it as module:Class.") from error
    require(
        isinstance(provider_class, type) and issubclass(provider_class, Provider),
        f"{path} must be a subclass of curvrl.providers.Provider.",
    )
    return provider_class


def _converted_option(name: str, value: Any, option_type: type) -> Any:
    """Convert `value` if the option is a float, int or bool. Other options pass through."""
    try:
        return TypeAdapter(option_type).validate_python(value) if option_type in _TYPE_DESCRIPTIONS else value
    except ValidationError:
        raise UserError(f"{name} must be {_TYPE_DESCRIPTIONS[option_type]}, not {value!r}.") from None
