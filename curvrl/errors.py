"""Errors that the user can fix. The commands print them without a traceback."""

import difflib
import importlib
import inspect
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any


class UserError(ValueError):
    """A mistake in a setting, a name or a file. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """Training cannot go on: the environment, a worker or the provider has failed."""


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless `condition` is true."""
    if not condition:
        raise UserError(message)


def explain(error: BaseException) -> str:
    """Format an error as a message that is never empty. Errors other than curvrl's include their class name."""
    name = type(error).__name__
    text = str(error).strip()
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    if text and isinstance(error, UserError | TrainingError):
        return text
    return f"{name}: {text}" if text else name


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> UserError:
    """An error that lists the valid names nearest to `name`."""
    by_lower_case = {choice.lower(): choice for choice in valid}
    query = str(name).lower()
    nearest = [choice for choice in by_lower_case if query and query in choice][:3]
    nearest += difflib.get_close_matches(query, by_lower_case, n=3, cutoff=0.5)
    if nearest:
        hint = "Nearest: " + ", ".join([by_lower_case[choice] for choice in dict.fromkeys(nearest)][:4])
    else:
        choices = list(by_lower_case.values())
        hint = "Valid: " + (", ".join(choices[:12]) or "none") + (", ..." if len(choices) > 12 else "")
    return UserError(f"Unknown {kind} {name!r}. {hint}")


def require_choice(kind: str, name: object, valid: Iterable[str]) -> None:
    """Raise a `UserError` that suggests the nearest names unless `name` is in `valid`."""
    choices = list(valid)
    if name not in choices:
        raise unknown_name(kind, name, choices)


def require_keywords(kind: str, names: Iterable[str], function: Callable[..., Any]) -> None:
    """Refuse the names that `function` does not take as keywords."""
    parameters = inspect.signature(function).parameters.values()
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        for name in names:
            require_choice(kind, name, [parameter.name for parameter in parameters])


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise a `UserError` that names the pip extra to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"This needs {error.name}. In curvrl's folder, run: pip install '.[{extra}]'") from error
