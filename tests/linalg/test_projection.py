import dense
import numpy as np
import pytest
import scipy.linalg
import torch
from torch.testing import assert_close

from curvrl.linalg import finite_difference_hessian, project_hessian, stationary_covariance
from curvrl.linalg.projection import pivot_columns

pytestmark = pytest.mark.usefixtures("float64")


def test_pivots_match_lapack():
    matrix = torch.randn(6, 40)
    assert pivot_columns(matrix, 6).tolist() == scipy.linalg.qr(matrix, pivoting=True)[2][:6].tolist()


def test_a_full_rank_projection_of_exact_gradients_is_the_hessian():
    hessian = dense.spd_matrix([1, 2, 3, 4, 9])
    params = torch.randn(30, 5)
    projection = project_hessian(params, params @ hessian + 7, rank=5)
    assert_close(projection.basis @ projection.hessian @ projection.basis.T, hessian)


def test_a_low_rank_projection_follows_the_dense_formula():
    params = torch.randn(60, 4) @ torch.randn(4, 30)
    gradients = params @ dense.spd_matrix(torch.linspace(1, 5, 30))
    theta = (params - params.mean(0)).T
    g = (gradients - gradients.mean(0)).T
    u = torch.linalg.eigh(theta @ g.T + g @ theta.T).eigenvectors[:, -3:]
    spread = u.T @ theta @ theta.T @ u
    coupling = u.T @ (theta @ g.T + g @ theta.T) @ u
    expected = np.linalg.eigvalsh(scipy.linalg.solve_sylvester(*map(np.asarray, (spread, spread, coupling))))[-1]
    assert project_hessian(params, gradients, rank=3).h_max == pytest.approx(expected)


@pytest.mark.parametrize("spread, curvature", [(0, 1), (1, 0), (1, -1)], ids=["unexplored", "flat", "negative"])
def test_h_max_is_none_without_positive_curvature(spread, curvature):
    params = 3 + spread * torch.randn(20, 6)
    assert project_hessian(params, curvature * params, rank=3).h_max is None


def test_stationary_covariance_matches_a_long_simulation():
    hessian = dense.spd_matrix([1, 3, 8])
    mixing = torch.randn(3, 3)
    lr = 0.15
    chains = torch.zeros(40_000, 3)
    for _ in range(60):
        chains -= lr * (chains @ hessian + torch.randn_like(chains) @ mixing.T)
    predicted = stationary_covariance(hessian, mixing @ mixing.T, lr)
    assert (chains.T.cov() - predicted).norm() < 0.03 * predicted.norm()
    with pytest.raises(ValueError, match="2 / h_max"):
        stationary_covariance(hessian, mixing @ mixing.T, 0.3)


def test_finite_differences_match_autograd():
    def loss(x):
        return (x.sin() * x.roll(1)).sum()

    x = torch.randn(5)
    assert_close(finite_difference_hessian(torch.func.grad(loss), x), torch.autograd.functional.hessian(loss, x))
