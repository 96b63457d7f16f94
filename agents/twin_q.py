"""The two Q networks of the pathwise gradient."""

import itertools

import torch
from torch import Tensor, nn


class TwinQ(nn.Module):
    """Two networks with LayerNorm, computed as one batch."""

    def __init__(self, inputs: int, layers: tuple[int, ...], activation: type[nn.Module]) -> None:
        super().__init__()
        shapes = list(itertools.pairwise((inputs, *layers, 1)))
        self.weights = nn.ParameterList(torch.empty(2, a, b).uniform_(-(a**-0.5), a**-0.5) for a, b in shapes)
        self.biases = nn.ParameterList(torch.empty(2, 1, b).uniform_(-(a**-0.5), a**-0.5) for a, b in shapes)
        self.activation = activation()

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        *hidden, (last_weight, last_bias) = zip(self.weights, self.biases, strict=True)
        values = torch.cat([observations, actions], -1).expand(2, -1, -1)
        kind = torch.bfloat16 if has_fast_bfloat16(values.device) else values.dtype
        for weight, bias in hidden:
            values = torch.baddbmm(bias.to(kind), values.to(kind), weight.to(kind))
            values = self.activation(nn.functional.layer_norm(values, values.shape[-1:]))
        # In full precision, since a value is far larger than the differences between actions.
        return (values.to(last_weight.dtype) * last_weight.mT).sum(-1) + last_bias[:, 0]


def has_fast_bfloat16(device: torch.device) -> bool:
    """With these instructions a product is four times as fast as in float32, and without them it is slower."""
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
