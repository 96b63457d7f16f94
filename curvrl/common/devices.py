"""Choosing the torch device."""

import torch

from curvrl.errors import require


def choose_device(name: str, gains_from_gpu: bool) -> torch.device:
    """Resolve a device name. `auto` picks a GPU only for a network that is large enough to gain from one."""
    if name == "auto":
        return torch.device("cuda" if gains_from_gpu and torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    is_present = device.type != "cuda" or (device.index or 0) < torch.cuda.device_count()
    require(is_present, f"torch sees no device {name} here. Use --device cpu.")
    return device
