"""Which observations are images, and the convolutional networks that read them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from curvrl.agents.recipe.constants import ENCODER


@dataclass(frozen=True)
class ImageShape:
    """An array's shape as `(before, height, width, after)`. The axes before and after the plane are its channels.

    So it covers channels first and last, and frames that are stacked along either or along a new axis.
    """

    before: int
    height: int
    width: int
    after: int

    @staticmethod
    def of(shape: tuple[int, ...], dtype: Any) -> "ImageShape | None":
        """None unless two neighbouring axes can be a plane. The longest are taken, and of those the squarest."""
        if len(shape) < 2:
            return None

        def preference(axis: int) -> tuple[int, int]:
            shorter, longer = sorted(shape[axis : axis + 2])
            return shorter, -longer

        axis = max(range(len(shape) - 1), key=preference)
        shorter, longer = sorted(shape[axis : axis + 2])
        if shorter < ENCODER.least_grid_side:
            return None
        # A matrix of floats, or a long one, is more often a stack of vectors.
        if len(shape) == 2 and (np.dtype(dtype).kind == "f" or longer > ENCODER.longest_aspect * shorter):
            return None
        return ImageShape(math.prod(shape[:axis]), shape[axis], shape[axis + 1], math.prod(shape[axis + 2 :]))

    @staticmethod
    def of_space(space: spaces.Space) -> "ImageShape | None":
        is_array = isinstance(space, spaces.Box | spaces.MultiBinary)
        return ImageShape.of(space.shape or (), space.dtype) if is_array else None

    @property
    def channels(self) -> int:
        return self.before * self.after

    @property
    def is_frame(self) -> bool:
        """Whether it is large enough to be a camera's picture, and not a grid of cells."""
        return min(self.height, self.width) >= ENCODER.least_frame_side

    def channels_first(self, images: Any) -> Any:
        """An array or a tensor of images, with any leading axes, as `(batch, channels, height, width)`."""
        pixels = images.reshape(-1, self.before, self.height * self.width, self.after)
        return pixels.swapaxes(2, 3).reshape(-1, self.channels, self.height, self.width)

    def from_planes(self, planes: np.ndarray) -> np.ndarray:
        """The inverse of `channels_first`, as `(batch, before, height * width, after)`."""
        return planes.reshape(-1, self.before, self.after, self.height * self.width).swapaxes(2, 3)


class ChannelStatistics(nn.Module):
    """Standardises each channel by its running mean and std. Unlike each pixel's own, these suit a convolution."""

    mean: Tensor
    var: Tensor
    peak: Tensor
    count: Tensor

    def __init__(self, channels: int, first_std: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("var", torch.full((channels,), first_std**2))
        self.register_buffer("peak", torch.zeros(channels))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, images: Tensor) -> Tensor:
        """`images` is `(batch, channels, height, width)`. A channel that has never varied becomes 0."""
        std = torch.maximum(self.var.sqrt(), self.peak / ENCODER.largest_channel_score)
        gain = torch.where(std > 1e-6 * self.mean.abs(), 1 / std, 0)
        return torch.addcmul((-gain * self.mean)[:, None, None], images, gain[:, None, None])

    def update(self, images: Tensor) -> None:
        var, mean = torch.var_mean(images, (0, 2, 3), correction=0)
        self.count += len(images)
        share = len(images) / self.count
        shift = mean - self.mean
        self.var.copy_((1 - share) * self.var + share * var + share * (1 - share) * shift.square())
        self.mean += share * shift
        deviations = torch.maximum(images.amax((0, 2, 3)) - self.mean, self.mean - images.amin((0, 2, 3)))
        self.peak.copy_(torch.maximum(self.peak, deviations))


class ImageEncoder(nn.Module):
    """A small CNN for a grid, or a strided one for frames, and then one linear layer with LayerNorm.

    Attributes:
        size: the number of its features.
        summary_size: the number of values in its `summary`.
    """

    def __init__(self, space: spaces.Space, size: int) -> None:
        super().__init__()
        shape = ImageShape.of_space(space)
        assert shape is not None
        self.shape = shape
        self.size = size
        self.statistics = ChannelStatistics(
            shape.channels, 255.0 if shape.is_frame and space.dtype == np.uint8 else 1.0
        )
        self.layers, n_outputs = self._make_layers()
        linear = nn.Linear(n_outputs, size)
        self.head = nn.Sequential(linear, nn.LayerNorm(size, elementwise_affine=False), nn.ReLU())
        self._pooling = math.ceil(max(shape.height, shape.width) / ENCODER.summary_side)
        pooled_sides = (math.ceil(side / self._pooling) for side in (shape.height, shape.width))
        self.summary_size = shape.channels * math.prod(pooled_sides)

    def forward(self, images: Tensor) -> Tensor:
        """From a batch in the space's own layout to `(batch, size)`."""
        standardised = self.statistics(self.shape.channels_first(images))
        maps = self.layers(standardised.contiguous(memory_format=torch.channels_last))
        return self.head(self._flatten(maps.permute(0, 2, 3, 1)))

    def summary(self, images: Tensor) -> Tensor:
        """The standardised images at a low resolution, as `(batch, summary_size)`. It has no learned weights."""
        planes = self.shape.channels_first(images)
        if self._pooling > 1:
            planes = functional.avg_pool2d(planes, self._pooling, ceil_mode=True)
        return self.statistics(planes).flatten(1)

    def observe(self, images: Tensor) -> None:
        """Add a batch to the channels' statistics. Of a large one, an evenly spaced sample is enough."""
        every = math.ceil(images.numel() / ENCODER.values_per_pass)
        self.statistics.update(self.shape.channels_first(images[::every].float()))

    def _make_layers(self) -> tuple[nn.Sequential, int]:
        """The convolutions, and the number of values that `_flatten` makes of their maps."""
        shape = self.shape
        layers = nn.Sequential()
        channels = shape.channels
        sides = np.array([shape.height, shape.width])
        for filters, kernel, stride in _convolutions(shape):
            # Padding on both sides, where it is needed for the last kernel to reach the edge.
            padding = (-(sides - kernel) % stride + 1) // 2
            layers.extend([nn.Conv2d(channels, filters, kernel, stride, tuple(padding.tolist())), nn.ReLU()])
            channels = filters
            sides = (sides + 2 * padding - kernel) // stride + 1
        return layers, channels * int(sides.prod())

    def _flatten(self, maps: Tensor) -> Tensor:
        """From `(batch, height, width, filters)` to `(batch, values)`."""
        return maps.flatten(1)


class BoardEncoder(ImageEncoder):
    """For a board game: wide filters centred on each cell, whose outputs are summed along each row and each column.

    A game ends only once in many moves, so few examples show any one pattern in any one place. The sums let a pattern
    that was learned in one place count in the others.
    """

    @staticmethod
    def suits(space: spaces.Space) -> bool:
        shape = ImageShape.of_space(space)
        return shape is not None and not shape.is_frame and shape.channels <= ENCODER.most_board_channels

    def _make_layers(self) -> tuple[nn.Sequential, int]:
        shape = self.shape
        filters, kernel = ENCODER.board_layer
        layers = nn.Sequential(nn.Conv2d(shape.channels, filters, kernel, padding=kernel // 2), nn.ReLU())
        return layers, filters * (shape.height + shape.width)

    def _flatten(self, maps: Tensor) -> Tensor:
        return torch.cat([maps.sum(1), maps.sum(2)], 1).flatten(1)


def _convolutions(shape: ImageShape) -> list[tuple[int, int, int]]:
    """The filters, kernel size and stride of each layer. Strided ones follow until the map is small."""
    layers = [ENCODER.first_frame_layer if shape.is_frame else ENCODER.grid_layer]
    _, kernel, stride = layers[0]
    shorter, longer = ((side - kernel) // stride + 1 for side in sorted((shape.height, shape.width)))
    _, kernel, stride = ENCODER.later_layer
    while (longer > ENCODER.largest_map_side or (shape.is_frame and len(layers) < 2)) and shorter >= kernel:
        layers.append(ENCODER.later_layer)
        shorter, longer = ((side - kernel) // stride + 1 for side in (shorter, longer))
    return layers
