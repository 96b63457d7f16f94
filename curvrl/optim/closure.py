"""Calls a user's closure once, and replays it at other parameters without side effects."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from curvrl.curvature.autodiff import loss_hessian, twice_differentiable
from curvrl.curvature.gauss_newton import ForwardPass
from curvrl.errors import require

Closure = Callable[[], tuple[Tensor, Tensor | Sequence[Tensor]]]
_Buffers = list[tuple[nn.Module, str, Tensor]]


class RecordedClosure:
    """Calls `closure`, and records the random state and the model's buffers from before the call.

    A replay then draws the same dropout masks, and does not advance BatchNorm's statistics again.
    """

    def __init__(self, model: nn.Module, closure: Closure, device: torch.device) -> None:
        self._model = model
        self._closure = closure
        self._devices = [] if device.type == "cpu" else [device]
        self._device_type = device.type
        self._cpu_rng_state = torch.get_rng_state()
        self._device_rng_states = [torch.get_device_module(d).get_rng_state(d) for d in self._devices]
        self._buffers_before = _cloned(self._buffers())
        self.loss, self.forward = self._call()

    def replay(self) -> ForwardPass:
        """Run the closure again at the current parameters, and return its outputs."""
        with self._recorded_state():
            return self._call()[1]

    def replayed_loss(self) -> Tensor:
        with self._recorded_state():
            return self._call()[0]

    @torch.no_grad()
    def undo_buffers(self) -> None:
        """Restore the model's buffers to their values before the first call."""
        for module, name, before in self._buffers_before:
            getattr(module, name).copy_(before)

    def _call(self) -> tuple[Tensor, ForwardPass]:
        with twice_differentiable(self._model):
            result = self._closure()
        require(
            isinstance(result, tuple | list) and len(result) == 2,
            "The closure must return (loss, outputs), and must not call backward().",
        )
        loss, returned = result
        require(isinstance(loss, Tensor) and loss.numel() == 1, "The closure's loss must be a single number.")
        tensors = [returned] if isinstance(returned, Tensor) else list(returned)
        require(all(isinstance(t, Tensor) for t in tensors), "The outputs must be a tensor or a tuple of them.")
        outputs = tuple({id(tensor): tensor for tensor in tensors if tensor.requires_grad}.values())
        require(
            outputs and loss.requires_grad,
            "The closure's loss and outputs must depend on the parameters: do not detach them.",
        )
        return loss, ForwardPass(outputs, lambda: loss_hessian(loss, outputs))

    def _buffers(self) -> _Buffers:
        return [
            (module, name, buffer)
            for module in self._model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

    @contextmanager
    def _recorded_state(self) -> Iterator[None]:
        """Temporarily restore the recorded random state and a copy of the recorded buffers."""
        current_buffers = self._buffers()
        with torch.random.fork_rng(self._devices, device_type=self._device_type):
            torch.set_rng_state(self._cpu_rng_state)
            for device, state in zip(self._devices, self._device_rng_states, strict=True):
                torch.get_device_module(device).set_rng_state(state, device)
            try:
                _install(_cloned(self._buffers_before))
                yield
            finally:
                _install(current_buffers)


def _cloned(buffers: _Buffers) -> _Buffers:
    return [(module, name, buffer.detach().clone()) for module, name, buffer in buffers]


def _install(buffers: _Buffers) -> None:
    for module, name, buffer in buffers:
        setattr(module, name, buffer)
