"""Keeps old files loadable: SB3's `policy.save` under curvrl 0.3 named the optimizer's class in this module."""

from torch.optim import Adam

__all__ = ["Adam"]
