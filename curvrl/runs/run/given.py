"""Combining a run's settings from files and flags.

Flags may name any code. A file may name only the code that `admit` allows.
"""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from curvrl.agents.imitation.names import code_named, is_pickle
from curvrl.agents.recipe.settings import PROVIDERS, merge
from curvrl.common.exact import spelled
from curvrl.common.typed import keep, was_typed
from curvrl.envs.making.admission import File, admit
from curvrl.envs.making.entries import entries
from curvrl.envs.source import is_same_name
from curvrl.errors import require
from curvrl.runs.run.config import DATA_SOURCES, TrainConfig
from curvrl.runs.run.config_file import read_settings
from curvrl.runs.run.folder import BEST, LATEST, STATUS

#: Settings that name code. A resumed run may be given them again, to mark the code as trusted or to give its new path.
NAMES = (
    "env",
    "env_options",
    "wrappers",
    "provider",
    "provider_options",
    "critic_provider",
    "critic_provider_options",
    "code",
)


def new_settings(
    path: Path | None, flags: Mapping[str, Any], axes: Mapping[str, Sequence[Any]] | None = None
) -> dict[str, Any]:
    """Return a new run's settings: those of the config file at `path`, overridden by `flags`.

    A sweep's `axes` count as typed too. Each of their values is checked together with the file's options.
    """
    is_in_run_folder = path is not None and any(path.with_name(name).exists() for name in (LATEST, BEST, STATUS))
    run_folder = path.parent.resolve() if path and is_in_run_folder else None
    file = File(run_folder, starts_anew=True, is_for_sweep=axes is not None)
    values = merge(read_settings(path) if path else {}, flags)
    varied = {
        name: choices for name, choices in (axes or {}).items() if name in ("env", "wrappers", *PROVIDERS) and choices
    }
    first_choices = {name: choices[0] for name, choices in varied.items()}
    points = [{name: value} for name, choices in varied.items() for value in choices]
    code: dict[str, Any] = {}
    for point in points or [{}]:
        typed = first_choices | point
        code |= admitted(merge(values, typed), {**flags, **typed}, file).get("code", {})
    values = {name: value for name, value in values.items() if name != "code"} | ({"code": code} if code else {})
    trust_sources(flags)
    require_trusted_sources(values)
    return values


def resumed_settings(saved: Mapping[str, Any], changes: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return a resumed run's `saved` settings with `changes` applied. Those in `NAMES` must match the run's."""
    before = TrainConfig.parse(saved).plain()
    values = {**saved, **changes, "code": before["code"]}
    values |= {name: before[name] | dict(changes[name]) for name in changes if name.endswith("_options")}
    old_entries = list(entries(before))
    new_entries = list(entries(TrainConfig.parse(values).plain()))
    for setting in ("env", "wrappers", *PROVIDERS):
        old = [entry for entry in old_entries if entry.setting == setting]
        new = [entry for entry in new_entries if entry.setting == setting]
        is_same = len(old) == len(new) and all(
            is_same_name(old_entry.text, new_entry.text) and spelled(old_entry.options) == spelled(new_entry.options)
            for old_entry, new_entry in zip(old, new, strict=True)
        )
        require(
            is_same,
            f"A resumed run keeps its {setting}, with the options. Start a new run with --init-from to change it.",
        )
    if not (folder / LATEST).exists():
        require_trusted_sources(values)
    return admitted(values, changes, File(folder.resolve()))


def admitted(values: Mapping[str, Any], typed: Mapping[str, Any], file: File) -> dict[str, Any]:
    """Check that the code that `values` name is allowed, and return them with its origins under "code".

    They may lack an environment, as a sweep's do.
    """
    checked = TrainConfig.parse({"env": "", **{name: values[name] for name in NAMES if name in values}}).plain()
    code = admit(checked, typed, file).get("code")
    return {name: value for name, value in values.items() if name != "code"} | ({"code": code} if code else {})


def trust_sources(values: Mapping[str, Any]) -> None:
    """Record that the user typed these `DATA_SOURCES`, so that a file may name them later."""
    for setting in DATA_SOURCES:
        if source := values.get(setting):
            keep(*_typed_fact(str(source)))


def require_trusted_sources(values: Mapping[str, Any], trust_flag: str | None = None) -> None:
    """Refuse a teacher's module or a pickle that only a file names. Weights and other logged steps are mere data."""
    for setting in DATA_SOURCES:
        source = str(values.get(setting) or "")
        is_code = setting == "imitate" and code_named(source)  # add_transitions imports none, even if it is typed
        if is_code or is_pickle(Path(source)):
            description = f"the teacher {source!r:.200}, which is code" if is_code else f"the pickle {source!r:.200}"
            flags = f"--config FILE --{setting.replace('_', '-')} {shlex.quote(source)}"
            remedy = f"type it: {trust_flag}" if trust_flag else f"give it to a new run yourself: {flags}"
            require(was_typed(*_typed_fact(source)), f"A file names {description}.\nIf you trust it, {remedy}")


def _typed_fact(source: str) -> tuple[str, str]:
    """A source that is trusted for one of `DATA_SOURCES` is trusted for both."""
    return "imitate", str(Path(source).absolute())
