"""Reading users' text files, and naming and writing ours safely."""

import errno
import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import charset_normalizer

from curvrl.errors import UserError, require

PARTIAL_SUFFIX = ".partial"
_PAUSES = [0.01 * 2**attempt for attempt in range(9)]  # five seconds in all
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


class NotText(UserError):
    """A file's bytes fit none of the encodings."""


def read_text(path: Path, max_bytes: int) -> str:
    return read_encoded(path, max_bytes)[0]


def read_encoded(path: Path, max_bytes: int, encoding: str | None = None) -> tuple[str, str]:
    """A file's text, and the name of the encoding in which it was read."""
    require(path.is_file(), f"There is no file {path}.")
    require(path.stat().st_size <= max_bytes, f"{path} is larger than the limit of {max_bytes / 1e6:,.0f} MB.")
    # Tables are not prose, so the sample for judging that is cut to nothing: an encoding that fits every byte wins.
    text = charset_normalizer.from_path(
        path,
        cp_isolation=[encoding] if encoding else _ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=99,
        preemptive_behaviour=False,
    ).best()
    if text is None:
        raise NotText(f"{path} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}.")
    return str(text), text.encoding.replace("_", "-")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write so that a kill or a full disk leaves the previous version of the file intact. A failure names `path`."""
    partial = path.with_name(f".{path.name[:48]}.{os.getpid()}{PARTIAL_SUFFIX}")  # a name has at most 255 bytes
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides it in a RuntimeError
        if not isinstance(cause, OSError) or cause.filename not in (None, str(partial)):
            raise
        reason = cause.strerror or repr(cause)
        raise OSError(cause.errno or errno.EIO, f"{reason}, so this file was not written", str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _replace(new: Path, path: Path) -> None:
    """Windows refuses while another process has `path` open, as a sweep has a run's status twice a second."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            new.replace(path)
            return
        time.sleep(pause)
    new.replace(path)


def file_name(text: str) -> str:
    """`text` as one harmless part of a path."""
    return re.sub(r"[^\w.=,+-]+", "-", text).strip(".-") or "run"


def unused_folder(wanted: Path) -> Path:
    numbered = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([wanted], numbered) if not path.exists())
