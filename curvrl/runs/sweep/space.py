"""The settings that a search varies, and over what."""

from collections.abc import Mapping
from typing import Any

from curvrl.common.settings import Settings
from curvrl.envs.making.admission import File
from curvrl.errors import UserError, import_extra, require
from curvrl.runs.run.config import DATA_SOURCES, PLACEMENT
from curvrl.runs.run.given import NAMES, admitted, require_trusted_sources
from curvrl.runs.sweep.grid import job_settings, with_values

#: For each setting, a list of its values, or the fields of a `_Range`.
Space = dict[str, Any]

#: The default space multiplies and divides each default by its factor: the value itself, or its distance from 1.
_FACTORS = {"target_kl": 5, "provider_options.damping": 5, "learning_rate": 4, "n_steps": 4}
_FACTORS_FROM_ONE = {"gamma": 4, "gae_lambda": 3}
SEARCHED = (*_FACTORS, *_FACTORS_FROM_ONE)
_FIXED = ("env", "seed", "steps", "eval_episodes", "code", *PLACEMENT)
_TRUST_FLAG = "--trust-space"


class _Range(Settings):
    low: int | float
    high: int | float
    log: bool = False


def around(recipe: Mapping[str, Any]) -> Space:
    """Return the default search space, centred on a run's flattened settings."""
    space: Space = {}
    for name, factor in _FACTORS.items():
        if isinstance(value := recipe.get(name), int | float) and value > 0:
            space[name] = {"low": _rounded(value / factor), "high": _rounded(value * factor), "log": True}
            if name == "n_steps":
                space[name] |= {"low": min(max(int(value) // factor, 2), value), "high": value * factor}
    for name, factor in _FACTORS_FROM_ONE.items():
        if isinstance(value := recipe.get(name), float) and 0 < value < 1:
            low = max(1 - (1 - value) * factor, 0.0)
            high = 1 - (1 - value) / factor
            space[name] = {"low": round(low, 6), "high": round(high, 6)}
    return space


def checked(space: Mapping[str, Any], start: Mapping[str, Any], is_trusted: bool = False) -> Space:
    """Validate a user's space: every listed value and both ends of every range must be valid settings.

    Unless the user has said that it `is_trusted`, it may name only the code that any file may.
    """
    result: Space = {}
    for name, values in space.items():
        if isinstance(values, dict) and name.endswith("_options"):
            result |= checked({f"{name}.{option}": item for option, item in values.items()}, start, is_trusted)
            continue
        require(name.partition(".")[0] not in _FIXED, f"A search keeps its {name} fixed. Take it out of the space.")
        format_hint = (
            f"In a space, give {name} a list such as [1, 2] or a range such as {{low: 0.1, high: 1.0, log: true}}."
        )
        require(values and isinstance(values, list | dict), format_hint)
        if isinstance(values, dict):
            try:
                bounds = _Range.parse(values)
            except UserError:
                raise UserError(format_hint) from None
            require(bounds.low < bounds.high, f"The range of {name} must have its low below its high.")
            require(bounds.low > 0 or not bounds.log, f"The range of {name} is logarithmic, so it must be above 0.")
            values = bounds.model_dump()
        for value in values if isinstance(values, list) else (values["low"], values["high"]):
            settings = job_settings(with_values(start, {name: value}))
            if name.partition(".")[0] in (*NAMES, *DATA_SOURCES) and not is_trusted:
                _require_allowed(settings)
            parsed = settings.get(name, value)
            # Give the bound its setting's type, so that gamma from 0 to 1 is a float range and not two integers.
            if isinstance(values, dict) and isinstance(parsed, int | float):
                values |= {end: type(parsed)(values[end]) for end in ("low", "high") if values[end] == value}
        result[name] = values
    require(result, "The space names no setting.")
    return result


def _require_allowed(settings: Mapping[str, Any]) -> None:
    """Refuse the code in `settings` that a file may not name."""
    admitted(settings, {}, File(starts_anew=True, trust_flag=_TRUST_FLAG))
    require_trusted_sources(settings, _TRUST_FLAG)


def distributions(space: Space) -> dict[str, Any]:
    """Convert the space to Optuna distributions. Listed values are sampled by index, since they may be lists."""
    optuna_distributions = import_extra("optuna", "tune").distributions
    result = {}
    for name, values in space.items():
        if isinstance(values, list):
            result[name] = optuna_distributions.CategoricalDistribution(range(len(values)))
        else:
            is_whole = isinstance(values["low"], int) and isinstance(values["high"], int)
            distribution = optuna_distributions.IntDistribution if is_whole else optuna_distributions.FloatDistribution
            result[name] = distribution(**values)
    return result


def values_of(space: Space, drawn: Mapping[str, Any]) -> dict[str, Any]:
    """Convert Optuna's samples to settings: indices become listed values, and floats are rounded within range."""
    values = {}
    for name, draw in drawn.items():
        domain = space[name]
        if isinstance(domain, list):
            values[name] = domain[draw]
        elif isinstance(draw, float):
            values[name] = min(max(_rounded(draw), domain["low"]), domain["high"])
        else:
            values[name] = draw
    return values


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
