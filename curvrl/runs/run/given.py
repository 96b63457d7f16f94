"""Combining a run's settings from files and flags.

Flags may name any code. A file may name only the code that `admit` allows.
"""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from curvrl.agents.recipe.settings import PROVIDERS, merge
from curvrl.common.exact import spelled
from curvrl.common.typed import keep, was_typed
from curvrl.envs.making.admission import File, admit
from curvrl.envs.making.entries import entries
from curvrl.envs.source import is_same_name
from curvrl.errors import require
from curvrl.runs.run.config import TrainConfig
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
    if "imitate" in flags:
        trust_teacher(values)
    _require_trusted_teacher(values)
    _require_typed_pickle(str(values.get("imitate") or ""))
    return values


def _require_typed_pickle(source: str) -> None:
    """Refuse logged steps in a pickle that only a file names."""
    path = Path(source)
    require(
        path.suffix.lower() not in (".pkl", ".pickle") or was_typed("imitate", str(path.absolute())),
        f"A file names the pickle {source!r:.200}. If you trust it, give it yourself with --imitate.",
    )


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
        _require_trusted_teacher(values)
    return admitted(values, changes, File(folder.resolve()))


def admitted(values: Mapping[str, Any], typed: Mapping[str, Any], file: File) -> dict[str, Any]:
    """Check that the code that `values` name is allowed, and return them with its origins under "code".

    They may lack an environment, as a sweep's do.
    """
    checked = TrainConfig.parse({"env": "", **{name: values[name] for name in NAMES if name in values}}).plain()
    code = admit(checked, typed, file).get("code")
    return {name: value for name, value in values.items() if name != "code"} | ({"code": code} if code else {})


def trust_teacher(values: Mapping[str, Any]) -> None:
    """Record that the user typed the --imitate teacher, so that a file may name it later."""
    if teacher := values.get("imitate"):
        keep("imitate", str(Path(str(teacher)).absolute()))


def is_teacher_allowed(values: Mapping[str, Any]) -> bool:
    """Whether a file may name this teacher. Weights and demonstrations are data, but a module must have been typed."""
    teacher = str(values.get("imitate") or "")
    return ":" not in teacher or Path(teacher).is_file() or was_typed("imitate", str(Path(teacher).absolute()))


def _require_trusted_teacher(values: Mapping[str, Any]) -> None:
    teacher = str(values.get("imitate"))
    require(
        is_teacher_allowed(values),
        f"A file names the teacher {teacher!r:.200}, which is code.\n"
        f"If you trust it, give it to a new run yourself: --config FILE --imitate {shlex.quote(teacher)}",
    )
