"""PyBullet without its chatter, and its camera."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from curvrl.errors import require
from curvrl.processes import diverted

__all__ = ["Client", "check_render_mode", "pybullet", "quiet"]


@contextmanager
def quiet() -> Iterator[None]:
    """Discard what C code prints: PyBullet's banner would spoil the JSON on standard output."""
    with Path(os.devnull).open("wb") as sink, diverted(1, sink.fileno()), diverted(2, sink.fileno()):
        yield


with quiet():
    import pybullet


def check_render_mode(render_mode: str | None) -> None:
    require(
        render_mode in (None, "rgb_array"),
        f"curvrl's robots open no window, so render_mode={render_mode!r} is not available. "
        "Use render_mode='rgb_array', or record a video with evaluate's --video.",
    )


class Client:
    """One physics world. Pass `id` to every call: PyBullet otherwise talks to the first world."""

    def __init__(self) -> None:
        self.id: int = pybullet.connect(pybullet.DIRECT)

    def close(self) -> None:
        # PyBullet hands the id out again, so a second close would end somebody else's world.
        if self.id >= 0:
            pybullet.disconnect(self.id)
            self.id = -1

    def photograph(self, eye: Sequence[float], target: Sequence[float], size: tuple[int, int]) -> np.ndarray:
        width, height = size
        pixels = pybullet.getCameraImage(
            width,
            height,
            pybullet.computeViewMatrix(eye, target, (0, 0, 1)),
            pybullet.computeProjectionMatrixFOV(45, width / height, 0.1, 60),
            lightDirection=(-1, -3, 5),
            renderer=pybullet.ER_TINY_RENDERER,
            flags=pybullet.ER_NO_SEGMENTATION_MASK,
            physicsClientId=self.id,
        )[2]
        return np.ascontiguousarray(np.asarray(pixels, np.uint8).reshape(height, width, 4)[:, :, :3])
