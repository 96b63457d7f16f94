"""Gauss-Newton and Fisher matrices as operators that a solver only multiplies by."""

from curvrl.curvature.base import Curvature, MatrixCurvature

__all__ = ["Curvature", "MatrixCurvature"]
