"""Saves and loads the replay buffer: as one file, or beside a run's checkpoints as one file of new rows per save."""

import io
import re
import warnings
from contextlib import nullcontext
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from curvrl.agents.buffers.frames import PackedFrames, with_frames
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.files.archive import FORMAT, checked_zip, read_archive, report_as_damaged, write_archive
from curvrl.agents.files.migrate import migrate_replay
from curvrl.agents.goals.methods import info_paths
from curvrl.agents.trainer import Trainer
from curvrl.common.files import atomic_write
from curvrl.envs.pool.spaces import leaf, leaves
from curvrl.envs.worlds.batches import map_arrays
from curvrl.errors import UserError, require

_FILE = re.compile(r"replay-(\d{1,15})-(\d{1,15})\.np[yz]")
_ROWS_PER_WRITE = 1024  # so that a file's frames are unpacked a few at a time


def save_buffer(trainer: Trainer, path: str | Path | io.BufferedIOBase) -> None:
    """Write the whole replay buffer to one file."""
    buffer = _replay_buffer(trainer)
    contents = {"first_row": buffer.first, "columns": _columns(buffer, buffer.first)}
    if isinstance(path, io.IOBase):
        write_archive(path, FORMAT, contents)  # type: ignore[arg-type]
        return
    target = Path(path) if Path(path).suffix else Path(f"{path}.npz")
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(target) as file:
        write_archive(file, FORMAT, contents)


def load_buffer(trainer: Trainer, path: str | Path | io.BufferedIOBase) -> None:
    """Replace the replay buffer by a file's, keeping the newest rows that fit. A refused file changes nothing."""
    buffer = _replay_buffer(trainer)
    if not isinstance(path, io.IOBase):
        candidates = Path(path), Path(f"{path}.npz"), Path(f"{path}.pkl")
        path = next((candidate for candidate in candidates if candidate.is_file()), candidates[0])
    with (
        path.open("rb") if isinstance(path, Path) else nullcontext(path) as file,
        report_as_damaged(path, "a replay buffer that curvrl saved for these spaces"),
    ):
        version, contents = read_archive(checked_zip(file))  # type: ignore[arg-type]
        require(version <= FORMAT, f"{path} is in format {version}, from a newer curvrl. Upgrade curvrl to read it.")
        first = int(contents["first_row"])
        count = len(contents["columns"].get("gaps", ()))
        columns = _checked_columns(contents["columns"], count, trainer) if count else {}
    has_costs = "costs" in columns or not count or trainer.recipe.cost_limit is None
    require(has_costs, f"{path} holds no costs, which an agent with a cost_limit needs.")
    buffer.clear(first)
    if count:
        _append_rows(buffer, first, first + count, columns)
        _drop_dangling_steps(buffer)


def save_replay(buffer: ReplayBuffer, folder: Path, saved: int) -> int:
    """Write the rows from number `saved` on, delete obsolete files, and return where the next file starts."""
    start = max(saved, buffer.first)
    path = folder / f"replay-{max(saved, buffer.first)}-{buffer.total}.npz"
    if start < buffer.total - len(buffer.latest):
        with atomic_write(path) as file:
            write_archive(file, FORMAT, _columns(buffer, start))
    for first, end, existing in _replay_files(folder):
        is_overwritten = end <= buffer.first
        is_abandoned = first >= start and buffer.total > start  # written after the checkpoint that the run resumed from
        if existing != path and (is_overwritten or is_abandoned):
            existing.unlink()
    return max(buffer.total - len(buffer.latest), saved)  # each environment's latest row still lacks its step


def load_replay(trainer: Trainer, folder: Path, total: int) -> None:
    """Load the rows numbered below `total` from a run's folder, and warn if many are missing."""
    buffer = trainer.buffer
    n_loaded = 0
    files = [(first, end, path) for first, end, path in _replay_files(folder) if first < total]
    buffer.first = buffer.total = files[0][0] if files else total
    for first, end, path in files:
        try:
            with report_as_damaged(path, "a replay of this run"):
                columns = _read_columns(path, end - first, trainer)
                n_loaded += _append_rows(buffer, first, min(end, total), columns)
        except UserError as error:
            raise UserError(f"{error} Delete it, and the run goes on with less replay.") from None
    if buffer.columns:
        buffer.total = max(min(end, total) for _, end, _ in files)
        _drop_dangling_steps(buffer)
    room = len(buffer) if buffer.is_full else buffer.capacity or buffer.buffer_size
    if min(n_loaded, len(buffer)) < 0.99 * min(total, room) or buffer.total < total:
        warnings.warn(
            f"{folder} has only {min(n_loaded, len(buffer)):,} rows of this run's replay, which goes on with those.",
            stacklevel=2,
        )


def _replay_buffer(trainer: Trainer) -> ReplayBuffer:
    require(trainer.buffer.buffer_size, 'The on-policy learner (gradient="score") has no replay buffer.')
    return trainer.buffer


def _columns(buffer: ReplayBuffer, start: int) -> dict[str, Any]:
    """Return the rows from `start` on, as plain arrays."""
    columns = {name: buffer.read_packed(name, np.arange(start, buffer.total)) for name in buffer.columns}
    if "infos" in columns:
        columns["infos"] = _pack_infos(columns["infos"])
    return columns


def _append_rows(buffer: ReplayBuffer, first: int, end: int, columns: dict[str, Any]) -> int:
    """Write the rows numbered from `first` to `end`, and return how many of them fit in the buffer."""
    row_size = buffer.row_bytes(map_arrays(lambda column: column[:1], columns), axes=1)
    for start in range(first, end, _ROWS_PER_WRITE):
        stop = min(start + _ROWS_PER_WRITE, end)
        buffer.extend(max(stop, buffer.total), max(stop, buffer.total), row_size)
        start = max(start, buffer.first)
        buffer.write(np.arange(start, stop), **map_arrays(itemgetter(slice(start - first, stop - first)), columns))
        buffer.drop_excess_frames(stop)
    return end - max(first, buffer.first)


def _drop_dangling_steps(buffer: ReplayBuffer) -> None:
    """Mark transitions whose next observation was not saved, so that they are never sampled."""
    rows = np.arange(buffer.first, buffer.total)
    buffer.write(rows[buffer.after(rows) >= buffer.total], gaps=0)


def _read_columns(path: Path, count: int, trainer: Trainer) -> dict[str, Any]:
    policy = trainer.policy
    if path.suffix == ".npy":
        rows = np.array(np.load(path, mmap_mode="r"))
        columns: Any = migrate_replay(rows, trainer.recipe.n_envs, policy.observation_space.shape or ())
    else:
        with path.open("rb") as file:
            columns = read_archive(checked_zip(file))[1]
    return _checked_columns(columns, count, trainer)


def _checked_columns(columns: dict[str, Any], count: int, trainer: Trainer) -> dict[str, Any]:
    """Check that the columns hold `count` finite rows of the policy's shapes, and unpack their infos."""
    policy = trainer.policy
    infos = columns.pop("infos", None)
    columns["observations"] = with_frames(columns["observations"])
    arrays: list[np.ndarray | PackedFrames] = []
    map_arrays(arrays.append, columns)
    shapes = [
        (leaf(columns["observations"], path).shape[1:], space.shape) for path, space in leaves(policy.observation_space)
    ]
    shapes += [
        (columns["actions"].shape[1:], (policy.parts.size,)),
        *((columns[name].shape[1:], ()) for name in ("rewards", "gaps", "terminated")),
    ]
    are_finite = all(isinstance(array, PackedFrames) or np.isfinite(array).all() for array in arrays)
    is_valid = are_finite and all(len(array) == count for array in arrays) and (columns["gaps"] >= 0).all()
    if not is_valid or any(actual != wanted for actual, wanted in shapes):
        raise ValueError("It does not fit.")
    return columns if infos is None else columns | {"infos": _unpack_infos(infos, count)}


def _replay_files(folder: Path) -> list[tuple[int, int, Path]]:
    """Return the first row, the end row and the path of each replay file in the folder, in order."""
    return sorted(
        (int(match[1]), int(match[2]), path) for path in folder.iterdir() if (match := _FILE.fullmatch(path.name))
    )


def _pack_infos(infos: np.ndarray) -> dict[str, Any]:
    """Pack the numbers and strings in the infos as arrays: for each entry and shape, its rows and their values."""
    groups: dict[Any, tuple[list[int], list[np.ndarray]]] = {}
    for row, info in enumerate(infos):
        for path in info_paths(info or {}):
            try:
                array = np.asarray(leaf(info, path))
            except ValueError:  # a ragged list
                continue
            if not array.dtype.hasobject and all(isinstance(key, str) for key in path):
                rows, values = groups.setdefault((path, array.shape, array.dtype.kind), ([], []))
                rows.append(row)
                values.append(array)
    parts = [(list(path), np.array(rows), np.array(values)) for (path, *_), (rows, values) in groups.items()]
    return {"parts": parts}


def _unpack_infos(packed: dict[str, Any], count: int) -> np.ndarray:
    infos = np.array([{} for _ in range(count)])
    for path, rows, values in packed["parts"]:
        *outer_keys, last_key = [path] if isinstance(path, str) else path  # format 3 has no nested entries
        for row, value in zip(rows.tolist(), values, strict=True):
            entries = infos[row]
            for key in outer_keys:
                entries = entries.setdefault(key, {})
            entries[last_key] = value
    return infos
