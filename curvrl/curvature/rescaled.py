"""A curvature with respect to rescaled parameters."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from curvrl.curvature.base import Curvature
from curvrl.curvature.factors import Factors


class Rescaled(Curvature):
    """`D C D` for `D = diag(scale)`: the curvature in the parameters `θ / scale`.

    `scale * gradient` converts a gradient to the rescaled parameters. `scale * direction` converts a direction back.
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
        layers = []
        for layer in inner.layers:
            out_features = layer.slopes.shape[1]
            row_scales = scale[layer.weight].view(out_features, -1)[:, 0]
            layers.append(replace(layer, slopes=layer.slopes * row_scales))
        return Factors(layers, [(place, diagonal * scale[place].square()) for place, diagonal in inner.diagonals])
