"""What the name of a source stands for: a file, a pickle or code. It imports no torch, so commands can check early."""

import os
import re
from pathlib import Path

from curvrl.errors import require

HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")
PICKLE_SUFFIXES = (".pkl", ".pickle")
DATA_SUFFIXES = (".npz", *HDF5_SUFFIXES, *PICKLE_SUFFIXES)
_MODULE_AND_NAME = re.compile(r"(.*):([^\W\d][\w.]*)")  # a slash follows the colon of a Windows drive


def find_path(text: str) -> Path | None:
    """The file or folder that `text` names, if there is one. Any suffix but a pickle's may be left out."""
    expanded = Path(text).expanduser() if text.startswith(("~/", f"~{os.sep}")) else text
    candidates = (Path(f"{expanded}{suffix}") for suffix in ("", ".zip", *DATA_SUFFIXES))
    path = next(filter(os.path.exists, candidates), None)
    require(
        path is None or path == Path(expanded) or not is_pickle(path),
        f"There is no file {text}. If you mean {path}, give its full name: a pickle is opened only on request.",
    )
    return path


def is_pickle(path: Path) -> bool:
    return path.suffix.lower() in PICKLE_SUFFIXES


def code_named(text: str) -> tuple[str, str] | None:
    """The module and the name in `module:NAME`. None if `text` has another form, or is the name of a file."""
    match = _MODULE_AND_NAME.fullmatch(text)
    return (match[1], match[2]) if match and not os.path.isfile(text) else None  # noqa: PTH113, as it never raises
