"""A file that SB3's `policy.save` wrote with version 0.3 names its optimizer's class under this module."""

from torch.optim import Adam

__all__ = ["Adam"]
