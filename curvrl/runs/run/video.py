"""Writing frames as an .mp4 or a .gif file, either completely or not at all."""

import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from curvrl.common.files import atomic_write


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    import imageio.v3 as imageio

    if path.suffix.lower() == ".gif":
        data = imageio.imwrite("<bytes>", list(frames), extension=".gif", duration=max(1000 / fps, 20), loop=0)
    else:
        data = _encode_mp4(frames, fps, path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(data)


def _encode_mp4(frames: Iterable[np.ndarray], fps: float, path: Path) -> bytes:
    """Encode the frames with ffmpeg and check that none is missing. `path` is only for the error message."""
    import imageio.v2 as imageio
    import imageio_ffmpeg

    failure = OSError(f"Cannot write {path}: ffmpeg stopped early. Is the disk full, or a file's size limited?")
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "draft.mp4")
        frame_count = 0
        with imageio.get_writer(draft, fps=fps, macro_block_size=2) as video:
            for frame in frames:
                try:
                    video.append_data(frame)
                except OSError as error:
                    raise failure from error
                frame_count += 1
        with suppress(RuntimeError):  # imageio does not check ffmpeg's exit status
            if imageio_ffmpeg.count_frames_and_secs(str(draft))[0] == frame_count:
                return draft.read_bytes()
    raise failure
