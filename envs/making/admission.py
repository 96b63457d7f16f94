"""Settings from a file, which may be a stranger's: each name gets its own code, and nothing else is let run."""

import shlex
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from curvrl.common.outline import Outline
from curvrl.common.typed import is_kept, keep
from curvrl.envs.making.entries import Entry, as_text, entries, flag, pinned, remember
from curvrl.envs.making.origins import Code
from curvrl.envs.making.vetting import is_class_or_id, is_maker, is_plain_option
from curvrl.errors import UserError, require

_KINDS = {
    "env": "a registered id or an environment's class",
    "wrappers": "a wrapper's class",
    "provider": "a provider",
    "critic_provider": "a provider",
}
_ADDED_TO_PLAY = ("render_mode", "max_episode_steps")


@dataclass(frozen=True)
class File:
    """Where settings were read.

    Attributes:
        run: the folder that holds the run's files, where that is known.
        is_written: by a person, as far as can be told, and not by a run. It may also name functions that make worlds.
        starts_anew: the settings begin a new run, which may have code that was edited since.
    """

    run: Path | None = None
    is_written: bool = False
    starts_anew: bool = False


def admit(values: Mapping[str, Any], typed: Mapping[str, Any], file: File) -> dict[str, Any]:
    """`values` with their `code` as it is here and now, or a UserError. Of them, the user has just given `typed`."""
    recorded = values.get("code", {})
    origins = dict(typed.get("code", {}))
    ordered = sorted(entries(values), key=lambda entry: entry.setting not in typed)
    for entry in ordered:
        is_typed = entry.setting in typed
        is_function = False
        if entry.where in origins:
            code: Code | None = Code(entry.where, origins[entry.where]["folder"])
        else:
            code = Code.typed(entry.where) if is_typed else _own_code(entry, values, file)
        if entry.where and not is_typed:
            is_function = _admit_name(entry, code, values, file)
        given = typed.get(f"{entry.setting}_options", {})
        if not (is_typed and entry.setting == "wrappers"):
            _admit_options(entry, [name for name in entry.options if name not in given], is_function, values)
        if code:
            origins.setdefault(entry.where, code.origin())
            code.enter()
            if is_typed and recorded.get(entry.where, {}).get("folder") == code.folder:
                keep("edit", recorded[entry.where], code.digest)
    admitted = pinned({**values, "code": origins})
    remember(admitted)
    return admitted


def _own_code(entry: Entry, values: Mapping[str, Any], file: File) -> Code | None:
    """The files that the run was trained on: where they were, or where they have been moved to."""
    origin = values.get("code", {}).get(entry.where)
    near = Code.typed(entry.where)
    folders = [file.run, *file.run.parents] if file.run and entry.where else []
    around = [code for folder in folders if (code := Code(entry.where, str(folder))).files]
    remedy = f"To use the file that you mean, type it: {flag(entry.setting, values)}"
    if origin is None:
        if near and folders and near.folder == str(Path.cwd()) and not Path(entry.where).expanduser().is_absolute():
            doubt = f"This run does not record which {entry.where} it was trained on"
            if around and around[0].digest != near.digest:
                raise UserError(f"{doubt}, and there is another in {around[0].folder}.\n{remedy}")
            if not around and not _is_known(entry, near):
                warnings.warn(f"{doubt}. Taking the one in {near.folder}.", stacklevel=2)
        return near
    first = Code(entry.where, origin["folder"])
    # What lies around a run may have been downloaded with it.
    for code in filter(None, (first, near, *(code for code in around if _is_known(entry, code)))):
        if code.files and code.digest == origin["sha256"]:
            return code
    if not first.files:
        if near is None and not entry.where.endswith(".py") and Outline().find(entry.where):
            warnings.warn(f"{entry.where} is no longer in {first.folder}. Taking the installed one.", stacklevel=2)
            return None
        raise UserError(
            f"This run's {entry.where} is no longer in {first.folder}, and no other is known to be it.\n{remedy}"
        )
    changed = f"{first.files['']}, or a file that it imports, has changed since the run was trained"
    if not is_kept("edit", origin, first.digest):
        require(file.starts_anew, f"{changed}.\n{remedy}")
        warnings.warn(f"{changed}. The new run takes it as it is now.", stacklevel=2)
    return first


def _admit_name(entry: Entry, code: Code | None, values: Mapping[str, Any], file: File) -> bool:
    """Whether it is let through only for having been typed once, and may be any function of any package."""
    if code and _is_known(entry, code):
        return False
    is_here = code or Outline().find(entry.where) or Outline().is_loaded(entry.where)
    require(is_here, f"Cannot load {entry.text!r:.200}: there is no module or file {entry.where!r:.200} here.")
    remedy = f"If you trust it, type it: {flag(entry.setting, values)}"
    if entry.setting == "env":
        remedy += f" (in Python, TRPO.load(path, env={entry.text!r}))"
    came_with_it = code and file.run and any(path.is_relative_to(file.run) for path in code.files.values())
    require(not came_with_it, f"{entry.where!r} lies among the run's own files, so it was not run.\n{remedy}")
    if is_class_or_id(entry, code) or (file.is_written and is_maker(entry, code)):
        return False
    require(
        _is_known(entry, code),
        f"A file names {entry.text!r:.200}, which is not {_KINDS[entry.setting]}, so it was not run.\n{remedy}",
    )
    return True


def _admit_options(entry: Entry, names: list[Any], of_a_function: bool, values: Mapping[str, Any]) -> None:
    for name in names:
        is_plain = (not of_a_function or name in _ADDED_TO_PLAY) and is_plain_option(entry, name)
        if not is_plain and not is_kept(*entry.option_fact(name)):
            pair = shlex.join(
                [f"--{entry.setting.replace('_', '-')}-options", f"{name}={as_text(entry.options[name])}"]
            )
            raise UserError(
                f"A file gives {entry.text!r:.200} the option {name!r:.80}, which may run code or write files.\n"
                f"If you trust it, type it: {flag('wrappers', values) if entry.setting == 'wrappers' else pair}"
            )


def _is_known(entry: Entry, code: Code | None) -> bool:
    return any(is_kept(*fact) for fact in entry.facts(code))
