"""Copying a run folder as bytes while the run goes on, for a machine that shares no disk with it."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from curvrl.common.files import atomic_write
from curvrl.runs.run.folder import LATEST, OWN_FILE, REPLAY_FILE, STATUS

#: Each file's inode, size and modification time, by its name. They change when it is written.
Stamps = dict[str, tuple[int, int, int]]


@dataclass
class Snapshot:
    """A folder's state. `stamps` lists every file, and `files` holds those changed since the previous snapshot."""

    stamps: Stamps = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    @staticmethod
    def take(folder: Path, before: Stamps | None = None) -> "Snapshot":
        """Read the files of `folder` whose stamps differ from those in `before`."""
        snapshot = Snapshot()
        tried = set[str]()
        # The status is read first and the checkpoint second, so no file claims more progress than later ones hold.
        # A file that the run deletes meanwhile may have been merged into a newer one, so the folder is listed again.
        names = [STATUS, LATEST]
        while names:
            for name in names:
                with suppress(FileNotFoundError), (folder / name).open("rb") as file:
                    snapshot.stamps[name] = _stamp(os.fstat(file.fileno()))
                    if snapshot.stamps[name] != (before or {}).get(name):
                        snapshot.files[name] = file.read()
            is_whole = bool(tried) and snapshot.stamps.keys() >= set(names)
            tried.update(names)
            names = [] if is_whole else sorted(_own_names(folder) - tried)
        return snapshot

    def put(self, folder: Path) -> Stamps:
        """Write the snapshot into `folder`, and return the stamps that the written files have there."""
        for name, data in reversed(self.files.items()):
            with atomic_write(folder / Path(name).name) as file:
                file.write(data)
        for name in filter(REPLAY_FILE.fullmatch, _own_names(folder) - self.stamps.keys()):
            (folder / name).unlink()
        return {name: _stamp((folder / Path(name).name).stat()) for name in self.files}


def _own_names(folder: Path) -> set[str]:
    """Return the names of the files in `folder` that curvrl writes."""
    return {path.name for path in folder.iterdir() if OWN_FILE.fullmatch(path.name)}


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
