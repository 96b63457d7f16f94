"""The files of a run folder, its status, and the lock that gives it a single writer."""

import dataclasses
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from curvrl.common.files import PARTIAL_SUFFIX, atomic_write
from curvrl.errors import UserError, require

CONFIG = "config.yaml"
LATEST = "latest.ckpt"
BEST = "best.ckpt"
STATUS = "status.json"
LOCK = ".lock"
REPLAY_FILE = re.compile(r"replay-\d+-\d+\.np[yz]")
OWN_FILE = re.compile(
    rf".+\.ckpt|{REPLAY_FILE.pattern}|(config|best)\.yaml|(status|search)\.json|events\.out\.tfevents\.\d{{6}}\.curvrl"
)
_LEFTOVER = re.compile(rf"\.({OWN_FILE.pattern})\.\d+{re.escape(PARTIAL_SUFFIX)}")  # of a write that was killed


@dataclass(frozen=True)
class Status:
    """A run's progress, as stored in status.json.

    Attributes:
        evaluation: the result of the final evaluation.
        offline: the gradient steps that are done, and their total. None unless the run is still learning offline.
    """

    steps: int = 0
    total: int = 0
    seconds: float = 0.0
    training_return: float | None = None
    finished: bool = False
    evaluation: dict[str, Any] | None = None
    reward_per_step: float | None = None
    offline: tuple[int, int] | None = None

    @staticmethod
    def read(folder: Path) -> "Status":
        """Read the folder's status. A missing or damaged one counts as unfinished: the checkpoint is what matters."""
        try:
            return _STATUS.validate_json((folder / STATUS).read_bytes())
        except (OSError, ValueError):
            return Status()

    def write(self, folder: Path) -> None:
        with atomic_write(folder / STATUS) as file:
            file.write(json.dumps(dataclasses.asdict(self)).encode() + b"\n")


_STATUS = TypeAdapter(Status)


def contents(folder: Path) -> list[Path]:
    """List the folder's entries, except the lock and the temporary files of interrupted writes."""
    return [path for path in folder.glob("*") if path.name != LOCK and not _LEFTOVER.fullmatch(path.name)]


def require_empty(folder: Path) -> None:
    require(not folder.is_file(), f"{folder} is a file. Choose another --out.")
    advice = f", or go on with --resume {folder}" if (folder / CONFIG).exists() else ""
    require(not contents(folder), f"{folder} is not empty, and is never overwritten. Choose another --out{advice}.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder for writing, and delete leftovers of interrupted writes.

    The operating system frees the lock however the process ends.
    """
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / LOCK
    is_foreign = path.is_symlink() or (path.exists() and path.stat().st_size > 0)  # filelock 3 would empty it
    require(not is_foreign, f"{path} is another program's file. Move it, or choose another folder.")
    try:
        lock = FileLock(path).acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another process is writing {folder}. Wait for it, or stop it first.") from None
    with lock:
        for leftover in folder.iterdir():
            if _LEFTOVER.fullmatch(leftover.name):
                leftover.unlink()
        yield
