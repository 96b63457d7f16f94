"""The replay buffer on disk: in one file, or beside a run's checkpoints as the rows that were new at each save."""

import io
import re
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from curvrl.agents.buffers.replay import ReplayBuffer, row_bytes
from curvrl.agents.files.archive import checked_zip, damage_named, read_archive, write_archive
from curvrl.agents.files.migrate import FORMAT, migrate_replay
from curvrl.agents.trainer import Trainer
from curvrl.common.files import atomic_write
from curvrl.envs.pool.spaces import leaf, leaves
from curvrl.envs.worlds.batches import each
from curvrl.errors import UserError, require

_FILE = re.compile(r"replay-(\d{1,15})-(\d{1,15})\.np[yz]")


def save_buffer(trainer: Trainer, path: str | Path | io.BufferedIOBase) -> None:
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
    """If the file is refused, the present buffer stays. Of more rows than the buffer holds, the newest are kept."""
    buffer = _replay_buffer(trainer)
    if not isinstance(path, io.IOBase):
        names = Path(path), Path(f"{path}.npz"), Path(f"{path}.pkl")
        path = next((name for name in names if name.is_file()), names[0])
    with (
        path.open("rb") if isinstance(path, Path) else nullcontext(path) as file,
        damage_named(path, "a replay buffer that curvrl saved for these spaces"),
    ):
        version, contents = read_archive(checked_zip(file))  # type: ignore[arg-type]
        require(version <= FORMAT, f"{path} is in format {version}, from a newer curvrl. Upgrade curvrl to read it.")
        first = int(contents["first_row"])
        count = len(contents["columns"].get("gaps", ()))
        columns = _checked(contents["columns"], count, trainer) if count else {}
    has_costs = "costs" in columns or not count or trainer.recipe.cost_limit is None
    require(has_costs, f"{path} holds no costs, which an agent with a cost_limit needs.")
    buffer.clear(first)
    if count:
        _append(buffer, first, first + count, columns)
        _drop_dangling_steps(buffer)


def save_replay(buffer: ReplayBuffer, folder: Path, saved: int) -> int:
    """Write the rows from `saved` on, and tell where the next file starts. Then remove those of no more use."""
    start = max(saved, buffer.first)
    path = folder / f"replay-{max(saved, buffer.first)}-{buffer.total}.npz"
    if start < buffer.total - len(buffer.latest):
        with atomic_write(path) as file:
            write_archive(file, FORMAT, _columns(buffer, start))
    for first, end, other in _files(folder):
        if other != path and (
            end <= buffer.total - buffer.capacity or (first >= start and buffer.total > start)
        ):  # gone, or of a lost future
            other.unlink()
    return max(buffer.total - len(buffer.latest), saved)  # each world's latest row has its step still to come


def load_replay(trainer: Trainer, folder: Path, total: int) -> None:
    """All that is there of the rows before `total`."""
    buffer = trainer.buffer
    found = 0
    files = [own for own in _files(folder) if own[0] < total]
    buffer.first = buffer.total = files[0][0] if files else total
    for first, end, path in files:
        try:
            with damage_named(path, "a replay of this run"):
                columns = _read(path, end - first, trainer)
                found += _append(buffer, first, min(end, total), columns)
        except UserError as error:
            raise UserError(f"{error} Delete it, and the run goes on with less replay.") from None
    if buffer.columns:
        buffer.total = max(min(end, total) for _, end, _ in files)
        _drop_dangling_steps(buffer)
    if min(found, len(buffer)) < 0.99 * min(total, buffer.capacity or buffer.size) or buffer.total < total:
        warnings.warn(
            f"{folder} has only {min(found, len(buffer)):,} rows of this run's replay, which goes on with those.",
            stacklevel=2,
        )


def _replay_buffer(trainer: Trainer) -> ReplayBuffer:
    require(trainer.buffer.size, 'The on-policy learner (gradient="score") has no replay buffer.')
    return trainer.buffer


def _columns(buffer: ReplayBuffer, start: int) -> dict[str, Any]:
    """The rows from `start` on, as plain arrays."""
    columns = {name: buffer.read(name, np.arange(start, buffer.total)) for name in buffer.columns}
    if "infos" in columns:
        columns["infos"] = _by_key(columns["infos"])
    return columns


def _append(buffer: ReplayBuffer, first: int, end: int, columns: dict[str, Any]) -> int:
    """Write the rows numbered from `first` to `end`, and give how many of them the buffer has room for."""
    rows = np.arange(first, end)
    buffer.extend(max(end, buffer.total), buffer.total + len(rows), row_bytes(*columns.values(), axes=1))
    kept = slice(max(buffer.first - first, 0), len(rows))
    buffer.write(rows[kept], **each(lambda column: column[kept], columns))
    return len(rows[kept])


def _drop_dangling_steps(buffer: ReplayBuffer) -> None:
    rows = np.arange(buffer.first, buffer.total)
    buffer.write(rows[buffer.after(rows) >= buffer.total], gaps=0)


def _read(path: Path, count: int, trainer: Trainer) -> dict[str, Any]:
    policy = trainer.policy
    if path.suffix == ".npy":
        rows = np.array(np.load(path, mmap_mode="r"))
        columns: Any = migrate_replay(rows, trainer.recipe.n_envs, policy.observation_space.shape or ())
    else:
        with path.open("rb") as file:
            columns = read_archive(checked_zip(file))[1]
    return _checked(columns, count, trainer)


def _checked(columns: dict[str, Any], count: int, trainer: Trainer) -> dict[str, Any]:
    policy = trainer.policy
    infos = columns.pop("infos", None)
    arrays: list[np.ndarray] = []
    each(arrays.append, columns)
    shapes = [
        (leaf(columns["observations"], path).shape[1:], space.shape) for path, space in leaves(policy.observation_space)
    ]
    shapes += [
        (columns["actions"].shape[1:], (policy.parts.size,)),
        *((columns[name].shape[1:], ()) for name in ("rewards", "gaps", "terminated")),
    ]
    is_sound = all(len(own) == count and np.isfinite(own).all() for own in arrays) and (columns["gaps"] >= 0).all()
    if not is_sound or any(found != wanted for found, wanted in shapes):
        raise ValueError("It does not fit.")
    return columns if infos is None else columns | {"infos": _by_row(infos, count)}


def _files(folder: Path) -> list[tuple[int, int, Path]]:
    return sorted(
        (int(named[1]), int(named[2]), path) for path in folder.iterdir() if (named := _FILE.fullmatch(path.name))
    )


def _by_key(infos: np.ndarray) -> dict[str, Any]:
    """The numbers and texts in the infos: for each key and shape, its rows and their values."""
    found: dict[Any, tuple[list[int], list[np.ndarray]]] = {}
    for row, info in enumerate(infos):
        for key, value in (info or {}).items():
            if isinstance(value, str | int | float | list | tuple | np.ndarray | np.generic) and isinstance(key, str):
                try:
                    array = np.asarray(value)
                except ValueError:  # a ragged list
                    continue
                if not array.dtype.hasobject:
                    rows, values = found.setdefault((key, array.shape, array.dtype.kind), ([], []))
                    rows.append(row)
                    values.append(array)
    return {"parts": [(key, np.array(rows), np.array(values)) for (key, *_), (rows, values) in found.items()]}


def _by_row(kept: dict[str, Any], count: int) -> np.ndarray:
    infos = np.array([{} for _ in range(count)])
    for key, rows, values in kept["parts"]:
        for row, value in zip(rows.tolist(), values, strict=True):
            infos[row][key] = value
    return infos
