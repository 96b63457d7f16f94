"""A column of the replay buffer that stores each frame once, however often the observations repeat it in a stack."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from curvrl.agents.models.images import ImageShape

_RECENT_BYTES = 2**25  # of the newest planes, among which a new one is looked for
_PLANES_KEY = "planes of packed frames"  # marks such frames in a file's nested observations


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

    @property
    def nbytes(self) -> int:
        """The planes' bytes, with an allowance for those that are shared, and so outlive their first slot."""
        plane_bytes = self._image.height * self._image.width * self.dtype.itemsize
        return int(self.added_bytes.sum()) + len(self._recent) * plane_bytes

    def take(self, slots: np.ndarray, axis: int = 0) -> np.ndarray:
        """The images in these slots, as an array's `take` along its first axis would give them."""
        pixels = np.frombuffer(bytearray().join(self.planes[slots].ravel().tolist()), self.dtype)
        return self._image.from_planes(pixels).reshape(*slots.shape, *self.shape)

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

    def packed(self, slots: np.ndarray) -> dict[str, Any]:
        """These slots as plain data for a file, with each distinct plane once. `with_frames` reads it."""
        numbers: dict[bytes, int] = {}
        indices = [[numbers.setdefault(plane, len(numbers)) for plane in row] for row in self.planes[slots]]
        planes = np.frombuffer(b"".join(numbers), self.dtype).reshape(-1, self._image.height, self._image.width)
        return {_PLANES_KEY: planes, "indices": np.array(indices, np.int32), "shape": list(self.shape)}

    def _shared(self, data: bytes) -> bytes:
        """A recent plane that equals `data`, or else `data` itself."""
        if len(self._recent) * len(data) > _RECENT_BYTES:
            self._recent = dict(list(self._recent.items())[len(self._recent) // 2 :])
        return self._recent.setdefault(data, data)


@dataclass(frozen=True)
class PackedFrames:
    """A file's images. Indexing its rows gives an array, so that they need never be in memory all at once.

    Attributes:
        planes: `(planes, height, width)`.
        indices: `(rows, channels)`, into `planes`.
    """

    planes: np.ndarray
    indices: np.ndarray
    image_shape: tuple[int, ...]

    def __post_init__(self) -> None:
        image = ImageShape.of(self.image_shape, self.planes.dtype)
        fits = image and (*self.planes.shape[1:], *self.indices.shape[1:]) == (
            image.height,
            image.width,
            image.channels,
        )
        if not (fits and np.isfinite(self.planes.max()) and np.isfinite(self.planes.min())):
            raise ValueError("The planes do not make such images.")
        if self.indices.dtype.kind != "i" or not 0 <= self.indices.min() <= self.indices.max() < len(self.planes):
            raise ValueError("A plane is missing.")

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.image_shape

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        image = ImageShape.of(self.image_shape, self.planes.dtype)
        assert image is not None
        return image.from_planes(self.planes[self.indices[rows]]).reshape(-1, *self.image_shape)


def with_frames(observations: Any) -> Any:
    """A file's nested observations, with `PackedFrames` in the place of what `FrameColumn.packed` gave."""
    if isinstance(observations, tuple):
        return tuple(map(with_frames, observations))
    if not isinstance(observations, dict):
        return observations
    if _PLANES_KEY in observations:
        return PackedFrames(observations[_PLANES_KEY], observations["indices"], tuple(observations["shape"]))
    return {key: with_frames(part) for key, part in observations.items()}
