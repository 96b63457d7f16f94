"""Reading users' text files, and naming and writing ours safely."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import charset_normalizer

from curvrl.errors import UserError, require

PARTIAL_SUFFIX = ".partial"


def read_text(path: Path, max_bytes: int) -> str:
    require(path.is_file(), f"There is no file {path}.")
    require(path.stat().st_size <= max_bytes, f"{path} is larger than the limit of {max_bytes / 1e6:,.0f} MB.")
    text = charset_normalizer.from_path(path).best()
    if text is None:
        raise UserError(f"{path} is not a text file.")
    return str(text)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write so that a kill or a full disk leaves the previous version of the file intact."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def file_name(text: str) -> str:
    """`text` as one harmless part of a path."""
    return re.sub(r"[^\w.=,+-]+", "-", text).strip(".-") or "run"


def unused_folder(wanted: Path) -> Path:
    numbered = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([wanted], numbered) if not path.exists())
