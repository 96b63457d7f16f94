"""TensorBoard event files: written without a buffer, checked and read in full, and cut back when a run resumes."""

import json
import re
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.util.tensor_util import make_ndarray, make_tensor_proto

from curvrl.common.files import PARTIAL_SUFFIX, atomic_write
from curvrl.common.records import record, sound_records

EVENT_FILES = "*tfevents*"
OWN_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d{6})\.curvrl")
SECONDS_TAG = "time/seconds"  # of training alone, where wall times would count the pause before a resume
# Once a file of ours is closed, its first record states its size, so even a cut between two records shows.
_SIZE = "curvrl, {:015d} bytes"
_STATED_SIZE = re.compile(rb"curvrl, (\d{15}) bytes")

#: An event's step and wall time, and its values by their tags.
Scalars = tuple[int, float, dict[str, float]]


class EventWriter:
    """Writes a new file, which sorts after the folder's earlier ones."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        numbers = [int(own[1]) for path in folder.iterdir() if (own := OWN_EVENT_FILE.fullmatch(path.name))]
        self._path = folder / f"events.out.tfevents.{max(numbers, default=-1) + 1:06d}.curvrl"
        self._file = self._path.open("xb")
        self._first = self._write(file_version="brain.Event:2", source_metadata={"writer": _SIZE.format(0)})

    def add(self, step: int, values: Mapping[str, float | str]) -> None:
        summary = Summary()
        for tag, value in values.items():
            if isinstance(value, str):  # TensorBoard reads Markdown, in which indented lines stay as they are
                text = make_tensor_proto("    " + value.replace("\n", "\n    "))
                summary.value.add(tag=tag, tensor=text).metadata.plugin_data.plugin_name = "text"
            else:
                summary.value.add(tag=tag, simple_value=value)
        self._write(step=step, summary=summary)

    def add_settings(self, settings: Mapping[str, Any]) -> None:
        """Show these in the HParams tab."""
        shown = {
            name: value if isinstance(value, str | int | float) else json.dumps(value, default=str, skipkeys=True)
            for name, value in settings.items()
        }
        self._write(summary=Summary.FromString(hparams_pb(shown).SerializeToString()))

    def close(self) -> None:
        if not self._file.closed:
            with self._naming_the_file(), self._file:
                size = self._file.tell()
                self._file.seek(0)
                self._file.write(_with_size(self._first, size))

    def _write(self, **fields: Any) -> bytes:
        payload = Event(wall_time=time.time(), **fields).SerializeToString()
        with self._naming_the_file():
            self._file.write(record(payload))
            self._file.flush()
        return payload

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error


def event_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob(EVENT_FILES) if path.is_file() and path.suffix != PARTIAL_SUFFIX)


def read_scalars(folder: Path, tag: str, *companions: str) -> Iterator[Scalars]:
    """The step, wall time and values of each sound event that has `tag`, with the `companions` logged in it."""
    for path in event_files(folder):
        yield from scalars(read_events(path, [tag], []), tag, *companions)


def read_events(path: Path, tags: Collection[str], notes: list[str]) -> list[Any]:
    """The sound events that mention any of `tags`. Damage adds to `notes`.

    TensorBoard's own reader parses every record, samples the result and stops at damage. This one does none of those.
    """
    data = path.read_bytes()
    wanted = re.compile("|".join(map(re.escape, tags)).encode())
    events = []
    reached = 0
    gaps = 0
    size = 0
    for start, end, payload in sound_records(data):
        gaps += start > reached
        if start == 0 and (stated := _STATED_SIZE.search(payload)):
            size = int(stated[1])
        reached = end
        if wanted.search(payload):
            events.append(Event.FromString(payload))
    if gaps:
        notes.append(f"{path} is damaged in {gaps} {'places' if gaps > 1 else 'place'}. The points there are left out.")
    if not reached:
        notes.append(f"{path} holds no readable event, and is left out.")
    elif reached < max(len(data), size):
        notes.append(f"{path} is cut off or damaged at its end. The points there are left out.")
    return events


def scalars(events: list[Any], tag: str, *companions: str) -> Iterator[Scalars]:
    wanted = {tag, *companions}
    for event in events:
        values = {
            value.tag: number
            for value in event.summary.value
            if value.tag in wanted and (number := _number(value)) is not None
        }
        if tag in values:
            yield event.step, event.wall_time, values


def discard_after(folder: Path, step: int) -> None:
    """Remove from our own files what was logged past `step`, and a last record that was cut off."""
    for path in event_files(folder):
        if not OWN_EVENT_FILE.fullmatch(path.name):
            continue
        data = path.read_bytes()
        keep = 0
        first = b""
        for start, end, payload in sound_records(data):
            event = Event.FromString(payload)
            if event.HasField("summary") and event.step > step:
                keep = start
                break
            keep = end
            first = payload if start == 0 else first
        if keep < len(data):
            opening = _with_size(first, keep) if first else b""
            with atomic_write(path) as file:  # a new file, so that a link's other names keep the old one
                file.write(opening + data[len(opening) : keep])


def _with_size(first_payload: bytes, size: int) -> bytes:
    return record(_STATED_SIZE.sub(_SIZE.format(size).encode(), first_payload))


def _number(value: Any) -> float | None:
    """None for a text, an image or a histogram."""
    if value.HasField("tensor"):
        array = make_ndarray(value.tensor)
        return float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else None
    return value.simple_value if value.HasField("simple_value") else None
