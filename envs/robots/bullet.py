"""PyBullet with its console output silenced, and a client class with a window and a camera."""

import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np

from curvrl.common.processes import diverted, start_module
from curvrl.envs.worlds import clients
from curvrl.errors import require, require_choice

__all__ = ["Client", "check_render_mode", "lacks_display", "pybullet", "quiet"]

_OPENED = "the window opened"


@contextmanager
def quiet() -> Iterator[None]:
    """Discard what C code prints: PyBullet's banner would spoil the JSON on standard output."""
    with Path(os.devnull).open("wb") as sink, diverted(1, sink.fileno()), diverted(2, sink.fileno()):
        yield


with quiet():
    import pybullet


def check_render_mode(render_mode: str | None) -> None:
    require_choice("render_mode", render_mode or "rgb_array", ("human", "rgb_array"))


def lacks_display() -> bool:
    return sys.platform == "linux" and not os.environ.get("DISPLAY")


@contextmanager
def _checked_display() -> Iterator[None]:
    """Check in a subprocess that a window can be opened, since PyBullet ends the process if it cannot.

    The subprocess stays alive while we connect, since an X server may restart when its last client leaves.
    """
    with start_module(__name__, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as probe:
        timeout = threading.Timer(60, probe.kill)
        timeout.start()
        try:
            require(
                any(_OPENED.encode() in line for line in probe.stdout or ()),
                "No window can be opened: there is no display with OpenGL. Record a file with evaluate's --video.",
            )
            yield
        finally:
            timeout.cancel()
            probe.kill()


class Client:
    """One PyBullet simulation. Pass `id` to every call: it is never the default client, so a call without it fails.

    A process can have one window, which goes to the first client that asks for it.
    """

    _window_is_taken = False

    def __init__(self, window: bool = False) -> None:
        self.has_window = window and not Client._window_is_taken
        self._shown_at = 0.0
        with clients.default_reserved():
            self.id: int = self._open_window() if self.has_window else pybullet.connect(pybullet.DIRECT)
        clients.robot_clients.add(self.id)

    @staticmethod
    def _open_window() -> int:
        with _checked_display(), quiet():
            client = pybullet.connect(pybullet.GUI)
            for feature in (pybullet.COV_ENABLE_GUI, pybullet.COV_ENABLE_RENDERING):  # drawing slows down loading
                pybullet.configureDebugVisualizer(feature, 0, physicsClientId=client)
        Client._window_is_taken = True
        return client

    def close(self) -> None:
        # PyBullet reuses ids, so a second disconnect could close another environment's client.
        if self.id >= 0:
            with quiet() if self.has_window else nullcontext(), suppress(pybullet.error):  # the user may have closed it
                pybullet.disconnect(self.id)
            Client._window_is_taken &= not self.has_window
            clients.robot_clients.discard(self.id)
            self.id = -1
            self.has_window = False

    def show(self, eye: Sequence[float], target: Sequence[float], seconds: float) -> None:
        """Aim the window's camera, and wait until `seconds` have passed since the last frame."""
        east, north, up = (end - start for end, start in zip(target, eye, strict=True))
        yaw = math.atan2(-east, north)
        pitch = math.atan2(up, math.hypot(east, north))
        distance = 0.6 * math.dist(eye, target)  # the window's lens is wider than the photograph's
        pybullet.resetDebugVisualizerCamera(distance, math.degrees(yaw), math.degrees(pitch), target, self.id)
        if not self._shown_at:
            pybullet.configureDebugVisualizer(pybullet.COV_ENABLE_RENDERING, 1, physicsClientId=self.id)
        time.sleep(max(self._shown_at + seconds - time.monotonic(), 0))
        self._shown_at = time.monotonic()

    def render_robot(self, eye: Sequence[float], target: Sequence[float], size: tuple[int, int]) -> np.ndarray:
        """Render an RGB image of shape (height, width, 3) in software. `size` is (width, height)."""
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


if __name__ == "__main__" and pybullet.connect(pybullet.GUI) >= 0:
    print(_OPENED, flush=True)
    pybullet.configureDebugVisualizer(pybullet.COV_ENABLE_RENDERING, 0)
    sys.stdin.read()
