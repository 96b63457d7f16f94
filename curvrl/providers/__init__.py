"""Providers turn a gradient and a curvature operator into a natural direction."""

from curvrl.providers.adacurv import AdaCurv
from curvrl.providers.adam import Adam
from curvrl.providers.base import Direction, Provider
from curvrl.providers.cg import CG
from curvrl.providers.ekfac import EKFAC
from curvrl.providers.kfac import KFAC
from curvrl.providers.registry import make_provider
from curvrl.providers.shp import SHP

__all__ = ["CG", "EKFAC", "KFAC", "SHP", "AdaCurv", "Adam", "Direction", "Provider", "make_provider"]
