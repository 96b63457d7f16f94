import dense
import pytest
import torch
from torch.testing import assert_close

from curvrl.linalg import conjugate_gradient, lanczos, shrinkage_intensity

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture
def matrix():
    return dense.spd_matrix(torch.linspace(0.5, 20, 12))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("preconditioned", [False, True])
def test_cg_reaches_the_dense_solution(matrix, warm, preconditioned):
    b = torch.randn(12)
    start = torch.randn(12) if warm else None
    diagonal = matrix.diag() if preconditioned else None
    solution = conjugate_gradient(matrix.mv, b, max_steps=30, start=start, preconditioner=diagonal)
    assert_close(solution.x, torch.linalg.solve(matrix, b))


def test_truncated_cg_is_the_best_point_of_the_krylov_space(matrix):
    b = torch.randn(12)
    basis = torch.linalg.qr(torch.stack([matrix.matrix_power(k) @ b for k in range(4)], 1)).Q
    solution = conjugate_gradient(matrix.mv, b, max_steps=4)
    assert_close(solution.x, basis @ torch.linalg.solve(basis.T @ matrix @ basis, basis.T @ b))
    assert_close(solution.residual, (b - matrix @ solution.x).norm() / b.norm())


def test_cg_handles_a_zero_and_a_tiny_right_hand_side(matrix):
    matrix = matrix.float()
    b = torch.randn(12).float()
    assert not conjugate_gradient(matrix.mv, 0 * b, max_steps=5, start=b).x.any()
    tiny, plain = (conjugate_gradient(matrix.mv, scale * b, max_steps=5).x for scale in (1e-30, 1))
    assert_close(tiny * 1e30, plain, atol=1e-5, rtol=1e-4)


def test_ritz_values_from_cg_match_lanczos(matrix):
    b = torch.randn(12)
    assert_close(conjugate_gradient(matrix.mv, b, max_steps=6).ritz_values(), lanczos(matrix.mv, b, 6)[0])


def test_ritz_values_leave_out_the_damping_under_a_preconditioner(matrix):
    diagonal = torch.rand(12) + 0.5
    solution = conjugate_gradient(lambda v: matrix @ v + 3 * v, torch.randn(12), max_steps=12, preconditioner=diagonal)
    expected = torch.linalg.eigvalsh(matrix / diagonal.sqrt().outer(diagonal.sqrt()))
    assert_close(solution.ritz_values(3), expected, rtol=1e-5, atol=0)


def test_lanczos_finds_the_spectrum_and_the_top_vector(matrix):
    values, top = lanczos(matrix.mv, torch.randn(12), 50)
    assert_close(values, torch.linalg.eigvalsh(matrix))
    assert_close(matrix @ top, 20 * top)


def test_lanczos_stops_in_an_invariant_subspace():
    values, _ = lanczos(torch.diag(torch.arange(1.0, 6)).mv, torch.tensor([1.0, 0, 1, 0, 0]), 5)
    assert_close(values, torch.tensor([1.0, 3]))


@pytest.mark.parametrize("n", [3, 20, 500])
def test_shrinkage_follows_the_formula_on_a_full_spectrum(n):
    samples = torch.randn(n, 15) * torch.linspace(0.2, 3, 15)
    matrix = samples.T @ samples / n
    assert shrinkage_intensity(torch.linalg.eigvalsh(matrix), 15, n) == pytest.approx(dense.shrinkage(matrix, n))


@pytest.mark.parametrize("preconditioned", [False, True])
def test_reorthogonalised_cg_ends_in_as_many_steps_as_dimensions(float64, preconditioned):
    matrix = dense.spd_matrix(torch.logspace(0, 8, 30))
    b = torch.randn(30)
    options = {"max_steps": 30, "preconditioner": matrix.diag() if preconditioned else None}
    plain, reorthogonalised = (
        conjugate_gradient(matrix.mv, b, reorthogonalise=flag, **options).x for flag in (False, True)
    )
    exact = torch.linalg.solve(matrix, b)
    assert (reorthogonalised - exact).norm() < 1e-6 * exact.norm() < 1e-4 * (plain - exact).norm()
