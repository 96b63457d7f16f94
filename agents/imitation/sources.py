"""Opens whatever is given as a source of logged steps or of a teacher's actions."""

import os
import re
from typing import Any

import numpy as np

from curvrl.agents.files.locating import MissingFile
from curvrl.agents.imitation.data_files import npz_arrays, open_data
from curvrl.agents.imitation.demonstrations import Demonstrations
from curvrl.agents.imitation.formats import logs_of
from curvrl.agents.imitation.names import code_named, find_path
from curvrl.agents.imitation.reading import read_logs
from curvrl.agents.imitation.teachers import load_teacher
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.envs.making.names import find_callable, load_module
from curvrl.errors import import_extra, require

__all__ = ["Demonstrations", "logged_steps", "opened"]

_MINARI_ID = re.compile(r"[-\w][-\w/]*-v\d+")


def logged_steps(source: Any, agent: Algorithm) -> Demonstrations:
    """Return any source of logged steps as checked `Demonstrations`. Refuses a teacher, and imports no code."""
    if isinstance(source, str | os.PathLike):
        require(
            not code_named(os.fspath(source)),
            f"There is no file {source}. Logged steps come from a file or a Minari data set, and never from code.",
        )
    data = opened(source, agent)
    require(isinstance(data, Demonstrations), "This is a policy, but logged steps are needed. imitate takes a policy.")
    return data


def opened(source: Any, agent: Algorithm) -> Any:
    """Return `source` as checked `Demonstrations`, or as an object with `predict`."""
    if isinstance(source, str | os.PathLike):
        source = _open_by_name(os.fspath(source), agent)
    if isinstance(source, np.lib.npyio.NpzFile):
        source = npz_arrays(source)
    return source if hasattr(source, "predict") else read_logs(logs_of(source), agent)


def _open_by_name(text: str, agent: Algorithm) -> Any:
    """Open a file or folder. Failing that, `text` may be `module:name`, or the id of a local Minari data set."""
    if path := find_path(text):
        data = open_data(path, agent.trainer.policy.parts)
        return load_teacher(path, agent) if data is None else data
    if code := code_named(text):
        module_name, name = code
        module = load_module(module_name, f"the teacher {text!r}")
        source = find_callable(module, name) or getattr(module, name, None)
        require(source is not None, f"{module_name} has no {name}.")
        return source() if callable(source) else source
    if not _MINARI_ID.fullmatch(text):
        raise MissingFile(f"There is no file or folder {text}.")
    minari = import_extra("minari", "minari")
    require(
        text in minari.list_local_datasets(),
        f"There is no file or Minari data set {text}. For the second: minari download {text}",
    )
    return minari.load_dataset(text)
