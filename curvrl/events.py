"""TensorBoard event files: written without a buffer, read in full, and cut back when a run resumes."""

import json
import os
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_ndarray, make_tensor_proto

EVENT_FILES = "*tfevents*"
SECONDS_TAG = "time/seconds"  # of training alone, where wall times would count the pause before a resume
# A record is its length and that length's checksum, then its bytes and their checksum.
_HEADER, _FOOTER = struct.Struct("<QI"), 4


class EventWriter:
    """Writes a new file, which sorts after the folder's earlier ones."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"events.out.tfevents.{len(list(folder.glob(EVENT_FILES))):06d}.curvrl"
        self._records = RecordWriter(path.open("ab"))
        self._write(file_version="brain.Event:2")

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
            name: value if isinstance(value, str | int | float) else json.dumps(value)
            for name, value in settings.items()
        }
        self._write(summary=Summary.FromString(hparams_pb(shown).SerializeToString()))

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


def read_scalars(folder: Path, tag: str, *companions: str) -> Iterator[tuple[int, float, dict[str, float]]]:
    """The step, wall time and values of each event that has `tag`, with the `companions` logged in it.

    TensorBoard's own reader parses every record and samples the result. This one does neither.
    """
    wanted = {tag, *companions}
    for path in sorted(folder.glob(EVENT_FILES)):
        for _, event in _events(path, tag.encode()):
            values = {
                value.tag: float(make_ndarray(value.tensor).item()) if value.HasField("tensor") else value.simple_value
                for value in event.summary.value
                if value.tag in wanted
            }
            if tag in values:
                yield event.step, event.wall_time, values


def discard_after(folder: Path, step: int) -> None:
    """Remove what was logged past `step`, and a last record that was cut off."""
    for path in folder.glob(EVENT_FILES):
        keep = 0
        for end, event in _events(path, b""):
            if event.step > step:
                break
            keep = end
        os.truncate(path, keep)


def _events(path: Path, needle: bytes) -> Iterator[tuple[int, Any]]:
    """Each whole event whose bytes contain `needle`, with the offset at which its record ends."""
    data, end = path.read_bytes(), 0
    while (start := end + _HEADER.size) <= len(data):
        stop = start + _HEADER.unpack_from(data, end)[0]
        end = stop + _FOOTER
        if end > len(data) or stop == start:
            return
        if data.find(needle, start, stop) >= 0:
            try:
                event = Event.FromString(data[start:stop])
            except DecodeError:
                return
            yield end, event
