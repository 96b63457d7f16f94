"""A second device that computes on the CPU, but keeps a GPU's rules and notes each time the host would wait for it."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from curvrl.common.devices import PrivateRandomState

DEVICE = torch.device("meta")  # only its name is used
_WAITING = {"item", "tolist", "numpy", "cpu", "nonzero", "equal", "__bool__", "__float__", "__int__", "__index__"}
_MAY_MIX_DEVICES = {"copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_on_device", False)


def tensors_in(node):
    if isinstance(node, Tensor):
        return [node]
    if isinstance(node, dict):
        node = list(node.values())
    return [tensor for child in node for tensor in tensors_in(child)] if isinstance(node, list | tuple) else []


def placed(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().is_on_device = True
    return result


class SimulatedGPU(TorchFunctionMode):
    """
    Attributes:
        waits: the name of each call that has read a value from the device.
        uploads: the size of each tensor that has been copied to it.
    """

    def __init__(self):
        super().__init__()
        self.waits = []
        self.uploads = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__name__
        inputs = args[:1] if name == "__deepcopy__" else tensors_in([args, kwargs])
        has_device_input = any(map(is_on_device, inputs))
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name == "__get__" and has_device_input and function.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if function.__self__.__name__ == "device" else False
        if name == "to":
            return self._to(*args, **kwargs)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]) == DEVICE:
            result = function(*args, **kwargs | {"device": "cpu"})
            return self._to(result, DEVICE) if name in ("as_tensor", "tensor") else placed(result)
        if not has_device_input:
            return function(*args, **kwargs)

        if name == "__deepcopy__":
            return placed(function(*args, **kwargs))
        if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
            raise TypeError("A tensor on the device cannot be read as an array.")
        if name not in _MAY_MIX_DEVICES and any(tensor.ndim and not is_on_device(tensor) for tensor in inputs):
            raise RuntimeError(f"{name} got tensors on two devices.")
        if "generator" in kwargs and kwargs["generator"] is not None:
            raise RuntimeError(f"{name} got the host's generator.")
        if name in _WAITING or (name == "__getitem__" and any(index.dtype == torch.bool for index in inputs[1:])):
            self.waits.append(name)
        if name == "cpu":
            return args[0].clone()
        result = function(*args, **kwargs)
        return result if name == "copy_" else placed(result)

    def _to(self, tensor, *args, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and is_on_device(args[0]):
            device = DEVICE
        goes_to_device = is_on_device(tensor) if device is None else device == DEVICE
        moves = goes_to_device != is_on_device(tensor)
        if moves and goes_to_device:
            self.uploads.append(tensor.numel())
        elif moves:
            self.waits.append("to")
        result = tensor.to(dtype or tensor.dtype, copy=moves)
        return placed(result) if goes_to_device else result


@contextmanager
def simulated_gpu():
    """In this context, tensors and agents can be put on `DEVICE`. Its random numbers are the CPU's."""
    on_cpu = PrivateRandomState.__init__
    with (
        mock.patch("torch.accelerator.current_accelerator", lambda *_, **__: DEVICE),
        mock.patch("torch.accelerator.device_count", lambda: 1),
        mock.patch.object(
            PrivateRandomState, "__init__", lambda self, _, seed: on_cpu(self, torch.device("cpu"), seed)
        ),
        SimulatedGPU() as gpu,
    ):
        yield gpu
