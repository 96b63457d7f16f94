"""A curvature in other units of the parameters."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from curvrl.curvature.base import Curvature
from curvrl.curvature.factors import Factors


class Rescaled(Curvature):
    """`D C D` for `D = diag(scale)`: the curvature in the parameters `θ / scale`.

    A gradient enters these units as `scale * gradient`, and a direction leaves them as `scale * direction`.
    `scale` is flat, and the same along each row of a layer's weight and in that row's bias.
    """

    def __init__(self, curvature: Curvature, scale: Tensor) -> None:
        super().__init__(curvature.params / scale, curvature.n_samples, curvature.blocks)
        self._inner = curvature
        self._scale = scale

    def __call__(self, vector: Tensor) -> Tensor:
        return self._scale * self._inner(self._scale * vector)

    def at(self, params: Tensor) -> Curvature:
        return Rescaled(self._inner.at(self._scale * params), self._scale)

    def minibatches(self, size: int) -> Sequence[Curvature]:
        return [Rescaled(part, self._scale) for part in self._inner.minibatches(size)]

    def factors(self, samples: int, generator: torch.Generator) -> Factors:
        inner = self._inner.factors(samples, generator)
        scale = self._scale
        layers = [
            replace(layer, slopes=layer.slopes * scale[layer.weight].view(layer.slopes.shape[1], -1)[:, 0])
            for layer in inner.layers
        ]
        return Factors(layers, [(place, diagonal * scale[place].square()) for place, diagonal in inner.diagonals])
