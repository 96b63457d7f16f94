import gzip
import io
import random
import struct
from contextlib import closing

import pytest
from tensorboard.summary.writer.record_writer import RecordWriter

from curvrl.common.events import EventWriter, discard_after, read_scalars
from curvrl.common.records import record
from curvrl.runs.compare.curves import RETURN_TAG, read_curves
from curvrl.runs.run.folder import Status, locked

POINTS = {step: step + 0.125 for step in range(1, 41)}


def write(folder, points=POINTS):
    with closing(EventWriter(folder)) as events:
        for step, value in points.items():
            events.add(step, {RETURN_TAG: value})
    return max(folder.glob("*.curvrl"))


def read(folder):
    notes = []
    curves = read_curves(folder, RETURN_TAG, notes)
    return {step: value for curve in curves for step, value in zip(curve.steps, curve.values, strict=True)}, notes


def flipped(data, place, bits=1):
    return data[:place] + bytes([data[place] ^ bits]) + data[place + 1 :]


def test_records_match_tensorboards_writer():
    for payload in (b"", b"a", random.Random(0).randbytes(300)):
        RecordWriter(reference := io.BytesIO()).write(payload)
        assert record(payload) == reference.getvalue()


def test_any_truncation_or_flipped_byte_gives_only_correct_points_and_a_note(tmp_path):
    expected = dict(list(POINTS.items())[:5])
    rng = random.Random(0)
    path = write(tmp_path, expected)
    intact = path.read_bytes()
    assert read(tmp_path) == (expected, [])
    for position in range(len(intact)):
        path.write_bytes(intact[:position])
        points, notes = read(tmp_path)
        assert list(points.items()) == list(expected.items())[: len(points)] and str(path) in notes[0]
        assert len(points) == 4 or position < len(intact) - 45

        path.write_bytes(flipped(intact, position, rng.randrange(1, 256)))
        points, notes = read(tmp_path)
        assert points.items() <= expected.items() and len(points) >= 4 and str(path) in notes[0]


def test_a_flipped_bit_in_a_return_drops_only_that_point(tmp_path):
    path = write(tmp_path)
    intact = path.read_bytes()
    path.write_bytes(flipped(intact, intact.index(struct.pack("<f", 21.125)) + 3, 4))
    points, (note,) = read(tmp_path)
    assert POINTS.items() - points.items() == {(21, 21.125)} and len(points) == 39 and "damaged in 1 place" in note


@pytest.mark.parametrize("damaged", [0, 100, 200, 300])
def test_resuming_discards_only_later_records_and_only_in_curvrls_files(tmp_path, damaged):
    path = write(tmp_path)
    intact = path.read_bytes()
    backups = {"events.out.tfevents.1.gz": gzip.compress(intact), f"{path.name}.bak": intact}
    for name, data in backups.items():
        (tmp_path / name).write_bytes(data)
    path.write_bytes(flipped(intact, damaged))
    discard_after(tmp_path, 38)
    write(tmp_path, {39: 0, 40: 0})
    points, notes = read(tmp_path)
    assert len(points) >= 39 and (points[38], points[39]) == (38.125, 0) and len(notes) == 3
    assert {name: (tmp_path / name).read_bytes() for name in backups} == backups


def test_a_run_that_was_killed_in_a_write_and_resumed_gives_no_note(tmp_path):
    path = write(tmp_path)
    path.write_bytes(path.read_bytes()[:-7])
    discard_after(tmp_path, 39)
    write(tmp_path, {40: 40.125})
    assert read(tmp_path) == (POINTS, [])
    discard_after(tmp_path, -1)
    assert not list(read_scalars(tmp_path, RETURN_TAG))


def test_a_failed_write_names_the_event_file(tmp_path, files_limited_to):
    with files_limited_to(500), pytest.raises(OSError, match=r"too large.*tfevents"):
        write(tmp_path)


def test_the_lock_clears_only_our_own_leftovers(tmp_path):
    for name in (".latest.ckpt.12.partial", ".thesis.partial", ".thesis.tex.12.partial"):
        (tmp_path / name).write_text("half")
    with locked(tmp_path):
        assert {path.name for path in tmp_path.glob("*.partial")} == {".thesis.partial", ".thesis.tex.12.partial"}
    (tmp_path / ".lock").write_text("mine")
    with pytest.raises(ValueError, match="another program's"), locked(tmp_path):
        pass


@pytest.mark.parametrize("text", ["", '{"steps": 6', "[]", '{"steps": "many", "finished": true}'])
def test_a_damaged_status_counts_as_unfinished(tmp_path, text):
    (tmp_path / "status.json").write_text(text)
    assert Status.read(tmp_path) == Status()
