"""The providers as a torch optimizer, and SHP as a learning-rate scheduler."""

from curvrl.optim.natural_gradient import NaturalGradient
from curvrl.optim.shp_scheduler import SHPScheduler

__all__ = ["NaturalGradient", "SHPScheduler"]
