"""Which code and options the settings in a file may name. The file may be a stranger's.

A file may name what the user has typed on this machine. Otherwise it may name only a registered id, or an environment,
wrapper or provider class of Gymnasium, of curvrl, or of a module that the program has already imported.
"""

import inspect
import re
import shlex
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from curvrl.common.typed import keep, was_typed
from curvrl.envs.making.entries import Entry, as_text, entries, pinned, remember, texts_in
from curvrl.envs.making.modules import ModuleFinder
from curvrl.envs.making.names import load_module
from curvrl.envs.making.origins import Code
from curvrl.envs.worlds.base import Worlds
from curvrl.errors import UserError, require

#: The modules that are imported for a file, though the user never typed them.
_SAFE_MODULE = re.compile(r"(gymnasium\.(envs|wrappers)|curvrl\.(envs|providers))(\.\w+)*")
#: Text without these characters is a plain word. With one, it could be `module:name`, `module.name` or a path.
_CODE_OR_PATH = re.compile(r"[.:/\\~]")
_PROVIDER_CLASS = ("curvrl.providers.base", "Provider")  # by name, because importing it loads torch


@dataclass(frozen=True)
class File:
    """Where settings were read, and what for.

    Attributes:
        run: the folder that holds the run's files, where that is known.
        starts_anew: whether the settings start a new run, which may use code that has been edited since.
        is_for_sweep: whether the command is `sweep`, whose flags are --envs and --providers.
        trust_flag: the flag that a refusal advises, if the file's settings cannot be given as flags.
    """

    run: Path | None = None
    starts_anew: bool = False
    is_for_sweep: bool = False
    trust_flag: str = ""


@dataclass(frozen=True)
class _Verdict:
    """What is allowed of one entry. `code` is the user's files behind it, or None for an id or an installed module."""

    entry: Entry
    code: Code | None
    is_name_allowed: bool
    refused_options: list[Any]


def admit(values: Mapping[str, Any], typed: Mapping[str, Any], file: File) -> dict[str, Any]:
    """Check the names and options in `values`, and return them with `code` set to the files' current origins.

    `typed` holds the settings that the user has just given, which are trusted. Raises a UserError for what is refused.
    """
    recorded = values.get("code", {})
    origins = dict(typed.get("code", {}))
    verdicts = []
    for entry in sorted(entries(values), key=lambda entry: entry.setting not in typed):
        if entry.where in origins:
            code: Code | None = Code(entry.where, origins[entry.where]["folder"])
        else:
            code = Code.typed(entry.where) if entry.setting in typed else _recorded_code(entry, values, file)
        verdicts.append(_judge(entry, code, typed))
        if code and verdicts[-1].is_name_allowed:
            origins.setdefault(entry.where, code.origin())
            code.enter()
            if entry.setting in typed and recorded.get(entry.where, {}).get("folder") == code.folder:
                keep("edit", recorded[entry.where], code.digest)
    _require_allowed(verdicts, typed, file)
    admitted = pinned({**values, "code": origins})
    remember(admitted)
    return admitted


def _judge(entry: Entry, code: Code | None, typed: Mapping[str, Any]) -> _Verdict:
    is_typed = entry.setting in typed
    is_name_allowed = is_typed or not entry.where or _was_typed(entry, code) or _is_known(entry, code)
    is_built_in_provider = entry.setting.endswith("provider") and not entry.where  # it checks its options itself
    if is_built_in_provider or (is_typed and entry.setting == "wrappers"):
        return _Verdict(entry, code, is_name_allowed, [])
    refused_options = []
    for name, value in entry.options.items():
        texts = list(texts_in(value))
        if not texts or name in typed.get(f"{entry.setting}_options", {}) or was_typed(*entry.option_fact(name)):
            continue
        # A name that is refused is typed next, and may then be given words. Evaluation sets render_mode itself.
        may_be_word = is_typed or not is_name_allowed or name == "render_mode" or _takes_words(entry, code)
        if not may_be_word or any(_CODE_OR_PATH.search(text) for text in texts):
            refused_options.append(name)
    return _Verdict(entry, code, is_name_allowed, refused_options)


def _was_typed(entry: Entry, code: Code | None) -> bool:
    """Whether the user has typed this name, for this code, before."""
    return any(was_typed(*fact) for fact in entry.facts(code))


def _is_known(entry: Entry, code: Code | None) -> bool:
    """Whether the entry is an id or a class of its kind, in a module that is imported already or is safe to import."""
    if entry.where.endswith(".py"):
        return False
    if _SAFE_MODULE.fullmatch(entry.where):
        load_module(entry.where, repr(entry.text))
    if (module := sys.modules.get(entry.where)) is None:
        return False
    if code and code.files.get("") != Path(vars(module).get("__file__") or "").resolve():
        return False  # another module of the same name
    if entry.setting == "env" and entry.name in gym.registry:
        return True
    target = vars(module).get(entry.name)  # a module's __getattr__ may import others
    if not inspect.isclass(target):
        return False
    if entry.setting == "env":
        return issubclass(target, gym.Env | VectorEnv | Worlds) and not issubclass(target, gym.Wrapper)
    if entry.setting == "wrappers":
        return issubclass(target, gym.Wrapper)
    return any((base.__module__, base.__name__) == _PROVIDER_CLASS for base in target.__mro__)


def _takes_words(entry: Entry, code: Code | None) -> bool:
    """Whether a file may give plain words to an entry whose name is allowed.

    Not to a function of an installed package, which may do anything, or to a wrapper that may take a word as the name
    of a file to write.
    """
    if code or not entry.where:
        return True
    if entry.setting == "wrappers":
        return entry.where.startswith("gymnasium.wrappers") and entry.name != "RecordVideo"
    load_module(entry.where, repr(entry.text))
    return _is_known(entry, code)


def _require_allowed(verdicts: Sequence[_Verdict], typed: Mapping[str, Any], file: File) -> None:
    """Raise a UserError that names all that is refused, with the flags that allow all of it at once."""
    refusals = [verdict for verdict in verdicts if not verdict.is_name_allowed or verdict.refused_options]
    if not refusals:
        return
    causes = []
    for verdict in refusals:
        entry = verdict.entry
        exists = verdict.code or not entry.where or entry.where in sys.modules or ModuleFinder().find(entry.where)
        require(exists, f"Cannot load {entry.text!r:.200}: there is no module or file {entry.where!r:.200} here.")
        if not verdict.is_name_allowed:
            causes.append(f"the code {entry.text!r:.200}")
        causes += [f"text for the option {name!r:.80} of {entry.text!r:.200}" for name in verdict.refused_options]
    flags = file.trust_flag or " ".join(
        _flags_to_type([verdict for verdict in verdicts if verdict.entry.setting == setting], typed, file)
        for setting in dict.fromkeys(verdict.entry.setting for verdict in refusals)
    )
    elsewhere = [code.folder for verdict in refusals if (code := verdict.code) and not _is_found_from_here(code)]
    go_there = f"go to {elsewhere[0]} and " if elsewhere else ""
    hint = "" if file.starts_anew or refusals[0].is_name_allowed else _python_hint(refusals[0].entry)
    raise UserError(
        f"A file gives {', and '.join(causes)}. You have not typed that on this machine, so it was not run.\n"
        f"If you trust it, {go_there}type it: {flags}{hint}"
    )


def _flags_to_type(verdicts: Sequence[_Verdict], typed: Mapping[str, Any], file: File) -> str:
    """The flags that allow one setting, given the verdicts on all its entries. Only `wrappers` has more than one."""
    entry = verdicts[0].entry
    flags = []
    if entry.text and entry.setting not in typed:
        flags.append(_flag([verdict.entry for verdict in verdicts], file))
    if entry.setting != "wrappers" and verdicts[0].refused_options:
        pairs = [f"{name}={as_text(entry.options[name])}" for name in verdicts[0].refused_options]
        flags.append(shlex.join([f"--{entry.setting.replace('_', '-')}-options", *pairs]))
    return " ".join(flags)


def _python_hint(entry: Entry) -> str:
    """How a program that has no flags can allow the entry's name."""
    if entry.setting == "env":
        return f" (in Python, TRPO.load(path, env={entry.text!r}))"
    return "" if entry.where.endswith(".py") else f" (in Python, first import {entry.where})"


def _is_found_from_here(code: Code) -> bool:
    """Whether its name, if typed in the working folder, means these same files."""
    local_code = Code.typed(code.where)
    return local_code is not None and local_code.files == code.files


def _flag(of_setting: Sequence[Entry], file: File) -> str:
    """The command-line flag that names these entries, which are all those of one setting."""
    setting = of_setting[0].setting
    plural = "s" if file.is_for_sweep and setting in ("env", "provider") else ""
    items = [
        as_text({entry.text: entry.options}) if setting == "wrappers" and entry.options else entry.text
        for entry in of_setting
    ]
    return shlex.join([f"--{setting.replace('_', '-')}{plural}", *items])


def _recorded_code(entry: Entry, values: Mapping[str, Any], file: File) -> Code | None:
    """Find the files that the run was trained on: where they were, or where they have been moved to."""
    origin = values.get("code", {}).get(entry.where)
    local_code = Code.typed(entry.where)
    folders = [file.run, *file.run.parents] if file.run and entry.where else []
    near_run = [code for folder in folders if (code := Code(entry.where, str(folder))).files]
    flag = _flag([other for other in entries(values) if other.setting == entry.setting], file)
    remedy = f"To use the file that you mean, type it: {flag}"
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
            if not near_run and not _was_typed(entry, local_code) and _is_known(entry, local_code):
                warnings.warn(f"{unrecorded}. Taking the one in {local_code.folder}.", stacklevel=2)
        return local_code
    at_origin = Code(entry.where, origin["folder"])
    # Files near a run may have been downloaded with it, so they count only if the user has typed them before.
    for code in filter(None, (at_origin, local_code, *(code for code in near_run if _was_typed(entry, code)))):
        if code.files and code.digest == origin["sha256"]:
            return code
    if not at_origin.files:
        if local_code is None and not entry.where.endswith(".py") and ModuleFinder().find(entry.where):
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
