"""The correspondence between a model's parameters and one flat vector."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from curvrl.curvature.base import Tensors


class Layout:
    """Maps the `chosen` parameters of a model to one flat vector, in the model's order. A tied one counts once.

    Attributes:
        places: each parameter's slice of the flat vector.
        blocks: each layer's slice of it.
    """

    def __init__(self, model: nn.Module, chosen: Iterable[Tensor]) -> None:
        chosen_ids = {id(parameter) for parameter in chosen}
        named = [(name, parameter) for name, parameter in model.named_parameters() if id(parameter) in chosen_ids]
        self.model = model
        self.names = [name for name, _ in named]
        self.parameters = [parameter for _, parameter in named]
        self._sizes = [parameter.numel() for parameter in self.parameters]
        ends = itertools.accumulate(self._sizes)
        self.places = [slice(end - size, end) for size, end in zip(self._sizes, ends, strict=True)]
        self.blocks: list[slice] = []
        end = 0
        for _, layer in itertools.groupby(named, key=lambda item: item[0].rpartition(".")[0]):
            start = end
            end = end + sum(parameter.numel() for _, parameter in layer)
            self.blocks.append(slice(start, end))

    def position(self, parameter: Tensor) -> int:
        """The index of `parameter` in `parameters`."""
        return next(index for index, candidate in enumerate(self.parameters) if candidate is parameter)

    def split(self, flat: Tensor) -> Tensors:
        """Views of `flat` in the shapes of the parameters."""
        parts = flat.split_with_sizes(self._sizes)
        return tuple(part.view(parameter.shape) for part, parameter in zip(parts, self.parameters, strict=True))

    def join(self, parts: Sequence[Tensor | None]) -> Tensor:
        """One vector from a tensor for each parameter, where None stands for zeros."""
        with torch.no_grad():
            pairs = zip(parts, self._sizes, self.parameters, strict=True)
            return torch.cat(
                [parameter.new_zeros(size) if part is None else _flat(part) for part, size, parameter in pairs]
            )

    def read(self) -> Tensor:
        """A flat copy of the current parameters."""
        return self.join(self.parameters)

    @torch.no_grad()
    def write(self, flat: Tensor) -> None:
        """Copy a flat vector into the parameters."""
        for parameter, values in zip(self.parameters, self.split(flat), strict=True):
            parameter.copy_(values)

    @contextmanager
    def substituted(self, parts: Tensors) -> Iterator[None]:
        """Temporarily run the model with other parameter values, without overwriting the original tensors.

        Swapping `.data` also reaches parameters that a closure holds by reference, which
        `torch.func.functional_call` would miss.
        """
        originals = [parameter.data for parameter in self.parameters]
        try:
            for parameter, values in zip(self.parameters, parts, strict=True):
                parameter.data = values
            yield
        finally:
            for parameter, original in zip(self.parameters, originals, strict=True):
                parameter.data = original


def _flat(tensor: Tensor) -> Tensor:
    return (tensor.to_dense() if tensor.is_sparse else tensor).flatten()
