"""What this user has typed on this machine: for each fact an empty file, whose name is a hash and tells nothing."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from curvrl.common.exact import spelled

#: Where the folder cannot be written, a fact still holds for this process.
_UNSAVED: set[Path] = set()


def keep(*fact: Any) -> None:
    path = _path(fact)
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch()
    except OSError:
        _UNSAVED.add(path)


def is_kept(*fact: Any) -> bool:
    path = _path(fact)
    with suppress(OSError):
        return path in _UNSAVED or path.is_file()
    return False


def _path(fact: tuple[Any, ...]) -> Path:
    folder = os.environ.get("CURVRL_STATE_DIR") or platformdirs.user_state_dir("curvrl", appauthor=False)
    return Path(folder, "typed", hashlib.sha256(spelled(fact).encode()).hexdigest())
