"""A run's settings from files and flags together. Flags may name anything, and files only what `admit` lets them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from curvrl.agents.recipe.settings import PROVIDERS, merge
from curvrl.common.exact import spelled
from curvrl.common.typed import is_kept, keep
from curvrl.envs.making.admission import File, admit
from curvrl.envs.making.entries import entries
from curvrl.envs.source import is_same_name
from curvrl.errors import require
from curvrl.runs.run.config import TrainConfig
from curvrl.runs.run.config_file import read_settings
from curvrl.runs.run.folder import BEST, LATEST, STATUS

#: What a resumed run may be given again, to vouch for it or to say where its file is now.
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
    """Those of `--config` under the flags. A sweep's `axes` are typed too, and each may meet the file's options."""
    is_a_runs = path is not None and any(path.with_name(name).exists() for name in (LATEST, BEST, STATUS))
    file = File(path.parent.resolve() if path and is_a_runs else None, is_written=not is_a_runs, starts_anew=True)
    values = merge(read_settings(path) if path else {}, flags)
    varied = {name: own for name, own in (axes or {}).items() if name in ("env", "wrappers", *PROVIDERS) and own}
    code: dict[str, Any] = {}
    for point in [{name: value} for name, own in varied.items() for value in own] or [{}]:
        typed = {name: own[0] for name, own in varied.items()} | point
        code |= admitted(merge(values, typed), {**flags, **typed}, file).get("code", {})
    values = {name: value for name, value in values.items() if name != "code"} | ({"code": code} if code else {})
    if "imitate" in flags:
        keep_start(values)
    _require_safe_start(values)
    return values


def resumed_settings(saved: Mapping[str, Any], changes: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A run's own under `changes`, of which the `NAMES` must be the run's."""
    before = TrainConfig.parse(saved).plain()
    values = {**saved, **changes, "code": before["code"]}
    values |= {name: before[name] | dict(changes[name]) for name in changes if name.endswith("_options")}
    old, new = (list(entries(own)) for own in (before, TrainConfig.parse(values).plain()))
    for setting in ("env", "wrappers", *PROVIDERS):
        ours, theirs = ([entry for entry in own if entry.setting == setting] for own in (old, new))
        is_same = len(ours) == len(theirs) and all(
            is_same_name(one.text, other.text) and spelled(one.options) == spelled(other.options)
            for one, other in zip(ours, theirs, strict=True)
        )
        require(
            is_same,
            f"A resumed run keeps its {setting}, with the options. Start a new run with --init-from to change it.",
        )
    if not (folder / LATEST).exists():
        _require_safe_start(values)
    return admitted(values, changes, File(folder.resolve()))


def admitted(values: Mapping[str, Any], typed: Mapping[str, Any], file: File) -> dict[str, Any]:
    """`values` with the origins of their code. They may lack an environment, as a sweep's do."""
    checked = TrainConfig.parse({"env": "", **{name: values[name] for name in NAMES if name in values}}).plain()
    code = admit(checked, typed, file).get("code")
    return {name: value for name, value in values.items() if name != "code"} | ({"code": code} if code else {})


def keep_start(values: Mapping[str, Any]) -> None:
    if teacher := values.get("imitate"):
        keep("imitate", str(Path(str(teacher)).absolute()))


def _require_safe_start(values: Mapping[str, Any]) -> None:
    """Files of weights and of demonstrations are data, but a teacher's module is code."""
    teacher = str(values.get("imitate") or "")
    require(
        ":" not in teacher or Path(teacher).is_file() or is_kept("imitate", str(Path(teacher).absolute())),
        f"A file names the teacher {teacher!r:.200}, which is code.\n"
        f"If you trust it, give it to a new run yourself: --config FILE --imitate {teacher}",
    )
