"""A column of the replay buffer that stores each frame once, however often the observations repeat it in a stack."""

from typing import Any

import numpy as np

from curvrl.agents.models.images import ImageShape

_RECENT_BYTES = 2**25  # of the newest planes, among which a new one is looked for


class FrameColumn:
    """Stands in for an array of images. It splits each image into its channels' planes, and equal planes share memory.

    So it needs no knowledge of the stacking: on which axis it is, or what pads an episode's start.

    Attributes:
        planes: `(slots, channels)`, of `bytes` objects. A slot that holds no image has None.
        added_bytes: for each slot, the size of the planes that were first stored with it.
    """

    def __init__(self, length: int, shape: tuple[int, ...], dtype: Any) -> None:
        image = ImageShape.of(shape, dtype)
        assert image is not None
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self._image = image
        self.planes = np.full((length, image.channels), None, object)
        self.added_bytes = np.zeros(length, np.int64)
        self._recent: dict[bytes, bytes] = {}

    @staticmethod
    def suits(shape: tuple[int, ...], dtype: Any) -> bool:
        image = ImageShape.of(shape, dtype)
        return image is not None and image.is_frame

    def take(self, slots: np.ndarray, axis: int = 0) -> np.ndarray:
        """The images in these slots, as an array's `take` along its first axis would give them."""
        image = self._image
        pixels = np.frombuffer(bytearray().join(self.planes[slots].ravel().tolist()), self.dtype)
        by_channel = pixels.reshape(-1, image.before, image.after, image.height * image.width)
        return by_channel.swapaxes(2, 3).reshape(*slots.shape, *self.shape)

    def __setitem__(self, slots: np.ndarray, images: np.ndarray) -> None:
        for slot, image in zip(slots.flat, np.reshape(images, (-1, *self.shape)), strict=True):
            for channel, plane in enumerate(self._image.channels_first(image)[0]):
                data = plane.astype(self.dtype, copy=False).tobytes()
                stored = self.planes[slot, channel] = self._shared(data)
                if stored is data:
                    self.added_bytes[slot] += len(data)

    def release(self, slots: np.ndarray) -> None:
        self.planes[slots] = None
        self.added_bytes[slots] = 0

    def moved(self, length: int, old_slots: np.ndarray, new_slots: np.ndarray) -> "FrameColumn":
        """A column of another length with these slots' images. No plane is copied."""
        column = FrameColumn(length, self.shape, self.dtype)
        column.planes[new_slots] = self.planes[old_slots]
        column.added_bytes[new_slots] = self.added_bytes[old_slots]
        column._recent = self._recent
        return column

    def packed(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distinct planes of these slots, `(planes, height, width)`, and each slot's indices into them."""
        numbers: dict[bytes, int] = {}
        indices = np.array([[numbers.setdefault(plane, len(numbers)) for plane in row] for row in self.planes[slots]])
        pixels = np.frombuffer(b"".join(numbers), self.dtype)
        return pixels.reshape(-1, self._image.height, self._image.width), indices

    def _shared(self, data: bytes) -> bytes:
        """A recent plane that equals `data`, or else `data` itself."""
        if len(self._recent) * len(data) > _RECENT_BYTES:
            self._recent = dict(list(self._recent.items())[len(self._recent) // 2 :])
        return self._recent.setdefault(data, data)


def unpacked(planes: np.ndarray, indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The `(rows, *shape)` images of `FrameColumn.packed`."""
    image = ImageShape.of(shape, planes.dtype)
    assert image is not None
    by_channel = planes[indices].reshape(len(indices), image.before, image.after, image.height * image.width)
    return by_channel.swapaxes(2, 3).reshape(len(indices), *shape)
