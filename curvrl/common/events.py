"""TensorBoard event files: unbuffered writing, complete checksummed reading, and truncation when a run resumes."""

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
from curvrl.common.records import intact_records, record

EVENT_FILES = "*tfevents*"
OWN_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d{6})\.curvrl")
SECONDS_TAG = "time/seconds"  # training time only; wall times would include the pause before a resume
_OFFLINE_PREFIX = "offline/"  # these tags count gradient steps, which all come before the environment's step 0
# Once a curvrl file is closed, its first record states the file's size, so truncation between two records is detected.
_SIZE_TEMPLATE = "curvrl, {:015d} bytes"
_STATED_SIZE = re.compile(rb"curvrl, (\d{15}) bytes")

#: An event's step and wall time, and its values by their tags.
Scalars = tuple[int, float, dict[str, float]]


class EventWriter:
    """Writes events to a new file whose name sorts after the folder's earlier event files."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        numbers = [int(match[1]) for path in folder.iterdir() if (match := OWN_EVENT_FILE.fullmatch(path.name))]
        self._path = folder / f"events.out.tfevents.{max(numbers, default=-1) + 1:06d}.curvrl"
        self._file = self._path.open("xb")
        self._first_payload = self._write(
            file_version="brain.Event:2", source_metadata={"writer": _SIZE_TEMPLATE.format(0)}
        )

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
        """Log the settings for TensorBoard's HParams tab."""
        hparams = {
            name: value if isinstance(value, str | int | float) else json.dumps(value, default=str, skipkeys=True)
            for name, value in settings.items()
        }
        self._write(summary=Summary.FromString(hparams_pb(hparams).SerializeToString()))

    def close(self) -> None:
        if not self._file.closed:
            with self._errors_with_path(), self._file:
                size = self._file.tell()
                self._file.seek(0)
                self._file.write(_with_size(self._first_payload, size))

    def _write(self, **fields: Any) -> bytes:
        payload = Event(wall_time=time.time(), **fields).SerializeToString()
        with self._errors_with_path():
            self._file.write(record(payload))
            self._file.flush()
        return payload

    @contextmanager
    def _errors_with_path(self) -> Iterator[None]:
        """Re-raise any `OSError` with the event file's path."""
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error


def event_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob(EVENT_FILES) if path.is_file() and path.suffix != PARTIAL_SUFFIX)


def read_scalars(folder: Path, tag: str, *companions: str) -> Iterator[Scalars]:
    """Yield the step, wall time and values of each intact event that has `tag`, with any `companions` in it."""
    for path in event_files(folder):
        yield from scalars(read_events(path, [tag], []), tag, *companions)


def read_events(path: Path, tags: Collection[str], notes: list[str]) -> list[Any]:
    """Return the intact events that mention any of `tags`, and append a note to `notes` for any damage.

    TensorBoard's reader parses every record, subsamples the result and stops at damage. This one does none of those.
    """
    data = path.read_bytes()
    tag_pattern = re.compile("|".join(map(re.escape, tags)).encode())
    events = []
    last_end = 0
    gaps = 0
    stated_size = 0
    for start, end, payload in intact_records(data):
        if start > last_end:
            gaps += 1
        if start == 0 and (stated := _STATED_SIZE.search(payload)):
            stated_size = int(stated[1])
        last_end = end
        if tag_pattern.search(payload):
            events.append(Event.FromString(payload))
    if gaps:
        notes.append(f"{path} is damaged in {gaps} {'places' if gaps > 1 else 'place'}. The points there are left out.")
    if not last_end:
        notes.append(f"{path} holds no readable event, and is left out.")
    elif last_end < max(len(data), stated_size):
        notes.append(f"{path} is cut off or damaged at its end. The points there are left out.")
    return events


def scalars(events: list[Any], tag: str, *companions: str) -> Iterator[Scalars]:
    """Yield the step, wall time and values of each event that has `tag`, with any `companions` in it."""
    wanted = {tag, *companions}
    for event in events:
        values = {
            value.tag: number
            for value in event.summary.value
            if value.tag in wanted and (number := _scalar_value(value)) is not None
        }
        if tag in values:
            yield event.step, event.wall_time, values


def discard_after(folder: Path, step: int) -> None:
    """Remove everything logged after `step`, and an incomplete last record, from curvrl's event files."""
    for path in event_files(folder):
        if not OWN_EVENT_FILE.fullmatch(path.name):
            continue
        data = path.read_bytes()
        bytes_to_keep = 0
        first_payload = b""
        for start, end, payload in intact_records(data):
            event = Event.FromString(payload)
            if event.HasField("summary") and _environment_step(event) > step:
                bytes_to_keep = start
                break
            bytes_to_keep = end
            if start == 0:
                first_payload = payload
        if bytes_to_keep < len(data):
            first_record = _with_size(first_payload, bytes_to_keep) if first_payload else b""
            with atomic_write(path) as file:  # writes a new file, so hard links to the old one keep their contents
                file.write(first_record + data[len(first_record) : bytes_to_keep])


def _environment_step(event: Any) -> int:
    is_offline = any(value.tag.startswith(_OFFLINE_PREFIX) for value in event.summary.value)
    return 0 if is_offline else event.step


def _with_size(first_payload: bytes, size: int) -> bytes:
    """Return the file's first record, with the file size that it states set to `size`."""
    return record(_STATED_SIZE.sub(_SIZE_TEMPLATE.format(size).encode(), first_payload))


def _scalar_value(value: Any) -> float | None:
    """Return a summary value as a float, or None for a text, an image or a histogram."""
    if value.HasField("tensor"):
        array = make_ndarray(value.tensor)
        return float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else None
    return value.simple_value if value.HasField("simple_value") else None
