"""Reading users' text files, choosing safe file names, and writing files atomically."""

import codecs
import errno
import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from curvrl.errors import UserError, require

PARTIAL_SUFFIX = ".partial"
_RETRY_DELAYS = [0.01 * 2**attempt for attempt in range(9)]  # five seconds in all
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class NotText(UserError):
    """A file's bytes are not valid in its encoding."""


def read_text(path: Path, max_bytes: int) -> str:
    return read_encoded(path, max_bytes)[0]


def read_encoded(path: Path, max_bytes: int, encoding: str | None = None) -> tuple[str, str]:
    """Return a file's text and the name of the encoding in which it was read."""
    require(path.is_file(), f"There is no file {path}.")
    require(path.stat().st_size <= max_bytes, f"{path} is larger than the limit of {max_bytes / 1e6:,.0f} MB.")
    return decode(path.read_bytes(), path, encoding)


def decode(data: bytes, path: Path, encoding: str | None = None) -> tuple[str, str]:
    """Return the text of the file `path`, whose bytes are `data`, and the name of its encoding.

    A byte-order mark decides the encoding. Without one it is `encoding` if given, else UTF-8, else Windows-1252.

    Raises:
        LookupError: if `encoding` is not the name of a text encoding.
    """
    names = [codecs.lookup(encoding).name] if encoding else ["utf-8", "cp1252"]
    names = next(([name] for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), names)
    for name in names:
        with suppress(UnicodeError):
            return data.decode(name).removeprefix("\ufeff"), name
    raise NotText(f"{path} is not text in {' or '.join(names)}.")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing so that a kill or a full disk leaves its previous version intact.

    The data goes to a temporary file that replaces `path` at the end. Errors name `path`, not the temporary file.
    """
    partial = path.with_name(f".{path.name[:48]}.{os.getpid()}{PARTIAL_SUFFIX}")  # a name has at most 255 bytes
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace_with_retries(partial, path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides it in a RuntimeError
        if not isinstance(cause, OSError) or cause.filename not in (None, str(partial)):
            raise
        reason = cause.strerror or repr(cause)
        raise OSError(cause.errno or errno.EIO, f"{reason}, so this file was not written", str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _replace_with_retries(new: Path, path: Path) -> None:
    """Rename `new` to `path`, retrying on `PermissionError`.

    Windows refuses while another process has `path` open, and a sweep opens each run's status twice a second.
    """
    for pause in _RETRY_DELAYS:
        with suppress(PermissionError):
            new.replace(path)
            return
        time.sleep(pause)
    new.replace(path)


def file_name(text: str) -> str:
    """Turn `text` into a safe single component of a path."""
    return re.sub(r"[^\w.=,+-]+", "-", text).strip(".-") or "run"


def unused_folder(wanted: Path) -> Path:
    """Return the first of `wanted`, `wanted-2`, `wanted-3`, ... that does not exist."""
    numbered = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([wanted], numbered) if not path.exists())
