"""Matrix-free linear algebra on flat tensors and callables."""

from curvrl.linalg.cg import conjugate_gradient
from curvrl.linalg.lanczos import lanczos
from curvrl.linalg.projection import project_hessian
from curvrl.linalg.sgd_theory import finite_difference_hessian, stationary_covariance
from curvrl.linalg.shrinkage import shrinkage_intensity

__all__ = [
    "conjugate_gradient",
    "finite_difference_hessian",
    "lanczos",
    "project_hessian",
    "shrinkage_intensity",
    "stationary_covariance",
]
