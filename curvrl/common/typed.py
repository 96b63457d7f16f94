"""A record of what this user has typed on this machine, such as the names of code that they trust.

Each fact is stored as an empty file whose name is the fact's hash, so the folder reveals nothing.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from curvrl.common.exact import spelled

#: Facts that could not be written to the state folder. They still hold for this process.
_UNSAVED: set[Path] = set()


def keep(*fact: Any) -> None:
    """Record that the user has typed `fact`."""
    path = _path(fact)
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch()
    except OSError:
        _UNSAVED.add(path)


def was_typed(*fact: Any) -> bool:
    """Return whether `keep` has recorded `fact`."""
    path = _path(fact)
    with suppress(OSError):
        return path in _UNSAVED or path.is_file()
    return False


def _path(fact: tuple[Any, ...]) -> Path:
    folder = os.environ.get("CURVRL_STATE_DIR") or platformdirs.user_state_dir("curvrl", appauthor=False)
    return Path(folder, "typed", hashlib.sha256(spelled(fact).encode()).hexdigest())
