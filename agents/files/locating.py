"""Finds the file that a path of a run or a model refers to, and says what its name allows."""

import io
from pathlib import Path
from typing import Any

from curvrl.errors import UserError

LATEST = "latest.ckpt"
_PICKLE_FREE_SUFFIXES = (".ckpt", ".npz", ".safetensors")


def locate(path: Any) -> Any:
    """Return the file that `path` refers to: a run's latest checkpoint, the path itself, or as in SB3 `path.zip`."""
    if isinstance(path, io.IOBase):
        return path
    candidates = Path(path) / LATEST, Path(path), Path(f"{path}.zip")
    if (file := next((candidate for candidate in candidates if candidate.is_file()), None)) is None:
        raise MissingFile(f"There is no checkpoint, run folder or saved model {path}.")
    return file


class MissingFile(UserError, FileNotFoundError):
    """A UserError that is also a FileNotFoundError, which is what code written for SB3 catches."""


def may_pickle(path: Any) -> bool:
    """Whether the file may hold pickles. One with the suffix of a pickle-free format may not."""
    return not isinstance(path, Path) or path.suffix.lower() not in _PICKLE_FREE_SUFFIXES
