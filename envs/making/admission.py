"""Checks settings read from a possibly untrusted file: finds the code behind each name and refuses any other code."""

import shlex
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from curvrl.common.outline import Outline
from curvrl.common.typed import keep, was_typed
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
_PLAYBACK_OPTIONS = ("render_mode", "max_episode_steps")


@dataclass(frozen=True)
class File:
    """Where settings were read.

    Attributes:
        run: the folder that holds the run's files, where that is known.
        is_written: whether a person seems to have written it, not a run. It may then also name environment factories.
        starts_anew: whether the settings start a new run, which may use code that has been edited since.
    """

    run: Path | None = None
    is_written: bool = False
    starts_anew: bool = False


def admit(values: Mapping[str, Any], typed: Mapping[str, Any], file: File) -> dict[str, Any]:
    """Check the names and options in `values`, and return them with `code` set to the files' current origins.

    `typed` holds the settings that the user has just given, which are trusted. Raises a UserError for what is refused.
    """
    recorded = values.get("code", {})
    origins = dict(typed.get("code", {}))
    ordered = sorted(entries(values), key=lambda entry: entry.setting not in typed)
    for entry in ordered:
        is_typed = entry.setting in typed
        is_function = False
        if entry.where in origins:
            code: Code | None = Code(entry.where, origins[entry.where]["folder"])
        else:
            code = Code.typed(entry.where) if is_typed else _recorded_code(entry, values, file)
        if entry.where and not is_typed:
            is_function = _admit_name(entry, code, values, file)
        typed_options = typed.get(f"{entry.setting}_options", {})
        if not (is_typed and entry.setting == "wrappers"):
            _admit_options(entry, [name for name in entry.options if name not in typed_options], is_function, values)
        if code:
            origins.setdefault(entry.where, code.origin())
            code.enter()
            if is_typed and recorded.get(entry.where, {}).get("folder") == code.folder:
                keep("edit", recorded[entry.where], code.digest)
    admitted = pinned({**values, "code": origins})
    remember(admitted)
    return admitted


def _recorded_code(entry: Entry, values: Mapping[str, Any], file: File) -> Code | None:
    """Find the files that the run was trained on: where they were, or where they have been moved to."""
    origin = values.get("code", {}).get(entry.where)
    local_code = Code.typed(entry.where)
    folders = [file.run, *file.run.parents] if file.run and entry.where else []
    near_run = [code for folder in folders if (code := Code(entry.where, str(folder))).files]
    remedy = f"To use the file that you mean, type it: {flag(entry.setting, values)}"
    if origin is None:
        if (
            local_code
            and folders
            and local_code.folder == str(Path.cwd())
            and not Path(entry.where).expanduser().is_absolute()
        ):
            unrecorded = f"This run does not record which {entry.where} it was trained on"
            if near_run and near_run[0].digest != local_code.digest:
                raise UserError(f"{unrecorded}, and there is another in {near_run[0].folder}.\n{remedy}")
            if not near_run and not _was_typed(entry, local_code):
                warnings.warn(f"{unrecorded}. Taking the one in {local_code.folder}.", stacklevel=2)
        return local_code
    at_origin = Code(entry.where, origin["folder"])
    # Files near a run may have been downloaded with it, so they count only if the user has typed them before.
    for code in filter(None, (at_origin, local_code, *(code for code in near_run if _was_typed(entry, code)))):
        if code.files and code.digest == origin["sha256"]:
            return code
    if not at_origin.files:
        if local_code is None and not entry.where.endswith(".py") and Outline().find(entry.where):
            warnings.warn(f"{entry.where} is no longer in {at_origin.folder}. Taking the installed one.", stacklevel=2)
            return None
        raise UserError(
            f"This run's {entry.where} is no longer in {at_origin.folder}, and no other is known to be it.\n{remedy}"
        )
    changed = f"{at_origin.files['']}, or a file that it imports, has changed since the run was trained"
    if not was_typed("edit", origin, at_origin.digest):
        require(file.starts_anew, f"{changed}.\n{remedy}")
        warnings.warn(f"{changed}. The new run takes it as it is now.", stacklevel=2)
    return at_origin


def _admit_name(entry: Entry, code: Code | None, values: Mapping[str, Any], file: File) -> bool:
    """Raise a UserError unless the entry's name may be loaded.

    Returns True if it is allowed only because the user once typed it, and so may be any function of any package.
    """
    if code and _was_typed(entry, code):
        return False
    exists = code or Outline().find(entry.where) or Outline().is_loaded(entry.where)
    require(exists, f"Cannot load {entry.text!r:.200}: there is no module or file {entry.where!r:.200} here.")
    remedy = f"If you trust it, type it: {flag(entry.setting, values)}"
    if entry.setting == "env":
        remedy += f" (in Python, TRPO.load(path, env={entry.text!r}))"
    is_inside_run = code and file.run and any(path.is_relative_to(file.run) for path in code.files.values())
    require(not is_inside_run, f"{entry.where!r} lies among the run's own files, so it was not run.\n{remedy}")
    if is_class_or_id(entry, code) or (file.is_written and is_maker(entry, code)):
        return False
    require(
        _was_typed(entry, code),
        f"A file names {entry.text!r:.200}, which is not {_KINDS[entry.setting]}, so it was not run.\n{remedy}",
    )
    return True


def _admit_options(entry: Entry, names: list[Any], of_a_function: bool, values: Mapping[str, Any]) -> None:
    """Raise a UserError for an option that could run code or write files, unless the user has typed it before."""
    for name in names:
        is_plain = (not of_a_function or name in _PLAYBACK_OPTIONS) and is_plain_option(entry, name)
        if not is_plain and not was_typed(*entry.option_fact(name)):
            pair = shlex.join(
                [f"--{entry.setting.replace('_', '-')}-options", f"{name}={as_text(entry.options[name])}"]
            )
            raise UserError(
                f"A file gives {entry.text!r:.200} the option {name!r:.80}, which may run code or write files.\n"
                f"If you trust it, type it: {flag('wrappers', values) if entry.setting == 'wrappers' else pair}"
            )


def _was_typed(entry: Entry, code: Code | None) -> bool:
    """Whether the user has typed this name, for this code, before."""
    return any(was_typed(*fact) for fact in entry.facts(code))
