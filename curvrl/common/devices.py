"""Choosing torch's device and threads, and drawing random numbers on it without disturbing other code."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from curvrl.errors import require


def choose_device(name: str, gains_from_gpu: bool) -> torch.device:
    """Resolve a device name. `auto` picks a GPU only for a network that is large enough to gain from one."""
    if name == "auto":
        return torch.device("cuda" if gains_from_gpu and torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    require_usable(device)
    return device


@contextmanager
def one_torch_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def require_usable(device: torch.device) -> None:
    """Raise a `UserError` unless this machine has the device, and it can hold the running statistics."""
    remedy = 'Use --device cpu, or device="cpu" in Python.'
    require(device.type != "mps", f"The device mps has no float64, which the running statistics need. {remedy}")
    if device.type == "cpu":
        return
    accelerator = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    require((device.index or 0) < count, f"torch sees no device {device} here. {remedy}")


class PrivateRandomState:
    """States for torch's global generators, of the CPU and of `device`, that advance only inside `installed`."""

    def __init__(self, device: torch.device, seed: int) -> None:
        devices = {torch.device("cpu"), device}
        self._states = {place: torch.Generator(place).manual_seed(seed).get_state() for place in devices}

    @contextmanager
    def installed(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        """Exchange the stored states with those of the global generators."""
        for device, state in self._states.items():
            if device.type == "cpu":
                self._states[device] = torch.get_rng_state()
                torch.set_rng_state(state)
            else:
                backend = torch.get_device_module(device)
                self._states[device] = backend.get_rng_state(device)
                backend.set_rng_state(state, device)
