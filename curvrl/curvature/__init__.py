"""Gauss-Newton and Fisher matrices as operators: a solver needs only their matrix-vector products."""

from curvrl.curvature.base import Curvature, MatrixCurvature

__all__ = ["Curvature", "MatrixCurvature"]
