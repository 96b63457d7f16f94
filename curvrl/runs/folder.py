"""The files of a run folder, and who may write them."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from curvrl.errors import UserError, require
from curvrl.files import PARTIAL_SUFFIX, atomic_write

CONFIG, LATEST, BEST, STATUS, LOCK = "config.yaml", "latest.ckpt", "best.ckpt", "status.json", ".lock"


@dataclass(frozen=True)
class Status:
    """How far a run is. `evaluation` is the one at its end."""

    steps: int = 0
    total: int = 0
    seconds: float = 0.0
    training_return: float | None = None
    finished: bool = False
    evaluation: dict[str, float] | None = None

    @staticmethod
    def read(folder: Path) -> "Status":
        """The checkpoint is the record, so a folder with no readable status just counts as unfinished."""
        try:
            return Status(**json.loads((folder / STATUS).read_bytes()))
        except (OSError, TypeError, ValueError):
            return Status()

    def write(self, folder: Path) -> None:
        with atomic_write(folder / STATUS) as file:
            file.write(json.dumps(dataclasses.asdict(self)).encode() + b"\n")


def contents(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if path.name != LOCK and path.suffix != PARTIAL_SUFFIX]


def require_empty(folder: Path) -> None:
    require(not folder.is_file(), f"{folder} is a file. Choose another --out.")
    advice = f", or go on with --resume {folder}" if (folder / CONFIG).exists() else ""
    require(not contents(folder), f"{folder} is not empty, and is never overwritten. Choose another --out{advice}.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system frees the lock however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another process is writing {folder}. Wait for it, or stop it first.") from None
    with lock:
        for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()
        yield
