import dense
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from curvrl.curvature import MatrixCurvature
from curvrl.optim import NaturalGradient
from curvrl.providers import AdaCurv

pytestmark = pytest.mark.usefixtures("float64")
BETA1 = 0.3
BETA2 = 0.6
DAMPING = 0.02
LR = 0.003


def dense_adacurv(model, batches, form, lag_rule, shrink, blocks):
    """The thesis's algorithms 5 to 8 with explicit matrices and exact solves. Yields the parameters."""
    theta = lagged = dense.flat_parameters(model)
    mean = torch.zeros_like(theta)
    direction = None
    identity = torch.eye(len(theta))
    for t, (inputs, labels) in enumerate(batches, 1):

        def matrix_at(params, inputs=inputs, labels=labels):
            jacobian = torch.func.jacrev(dense.call_at, argnums=1)(model, params, inputs)
            p = dense.call_at(model, params, inputs).softmax(1)
            hessians = torch.diag_embed(p) - p[:, :, None] * p[:, None]
            return torch.einsum("nip,nij,njq->pq", jacobian, hessians, jacobian) / len(labels)

        gradient = torch.func.grad(lambda at, x, y: cross_entropy(dense.call_at(model, at, x), y))(
            theta, inputs, labels
        )
        if form == "adagrad":
            averaged = gradient
            weight = (t - 1) / t
            correction = 1
        else:
            mean = BETA1 * mean + (1 - BETA1) * gradient
            averaged = mean / (1 - BETA1**t)
            weight = BETA2
            correction = 1 - BETA2**t
        gamma = weight
        if lag_rule == "optimal" and t > 1:
            target = (weight * matrix_at(lagged) + (1 - weight) * matrix_at(theta)) @ direction
            grid = torch.linspace(0, 1, 10)
            points = [candidate * lagged + (1 - candidate) * theta for candidate in grid]
            errors = [(matrix_at(point) @ direction - target).norm() for point in points]
            gamma = grid[torch.stack(errors).argmin()]
        new_lagged = gamma * lagged + (1 - gamma) * theta
        if form == "amsgrad":
            old_top, new_top = (torch.linalg.eigvalsh(matrix_at(point))[-1] for point in (lagged, new_lagged))
            if new_top > old_top:
                lagged = new_lagged
        else:
            lagged = new_lagged
        matrix = matrix_at(lagged)
        rho = dense.shrinkage(matrix, len(labels)) if shrink else 0
        min_damping = 0.0 if shrink else DAMPING
        damping = max(rho * matrix.trace() / len(theta), min_damping)
        matrix = (1 - rho) * matrix + damping * identity
        if blocks:
            matrix = torch.block_diag(matrix[:9, :9], matrix[9:, 9:])
        direction = torch.linalg.solve(matrix / correction, averaged)
        theta = theta - (LR / averaged.dot(direction)).sqrt() * direction
        yield theta


@pytest.mark.parametrize("form", ["adam", "amsgrad", "adagrad"])
@pytest.mark.parametrize(
    "lag_rule, shrink, blocks", [("approximate", False, False), ("optimal", True, False), ("approximate", True, True)]
)
def test_follows_the_dense_algorithm_for_twenty_steps(form, lag_rule, shrink, blocks):
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 3))
    batches = [(torch.randn(24, 2), torch.randint(3, (24,))) for _ in range(20)]
    expected = list(dense_adacurv(model, batches, form, lag_rule, shrink, blocks))
    provider = AdaCurv(
        form=form,
        beta1=BETA1,
        beta2=BETA2,
        lag_rule=lag_rule,
        shrinkage="lanczos" if shrink else "off",
        damping=0 if shrink else DAMPING,
        block_diagonal=blocks,
        max_steps=40,
        lanczos_steps=21,
        amsgrad_steps=21,
    )
    optimizer = NaturalGradient(model, provider, LR)
    for (inputs, labels), params in zip(batches, expected, strict=True):
        optimizer.step(lambda x=inputs, y=labels: (cross_entropy(logits := model(x), y), logits))
        assert_close(dense.flat_parameters(model), params, atol=1e-6, rtol=0)


def test_shrinkage_from_cg_agrees_with_the_formula_on_the_full_spectrum():
    matrix = dense.spd_matrix(torch.linspace(0.1, 9, 8))
    provider = AdaCurv(precondition=False, damping=0, max_steps=8, warm_start=0)
    for _ in range(3):
        direction = provider.direction(torch.randn(8), MatrixCurvature(matrix, torch.zeros(8), 30))
        assert direction.stats["shrinkage"] == pytest.approx(dense.shrinkage(matrix, 30), rel=1e-4)
        assert direction.damping == pytest.approx(dense.shrinkage(matrix, 30) * float(matrix.trace()) / 8, rel=1e-4)


@pytest.mark.parametrize("size, n_samples", [(2, 5), (30, 50)])
def test_the_damping_stays_bounded_on_a_fixed_quadratic(size, n_samples):
    matrix = dense.spd_matrix(torch.logspace(-2, 0, size))
    provider = AdaCurv(damping=0)
    curvature = MatrixCurvature(matrix, torch.zeros(size), n_samples)
    dampings = torch.tensor([provider.direction(torch.randn(size), curvature).damping for _ in range(1000)])
    assert dampings.min() > 0 and dampings.max() < 10
    assert dampings[-100:].mean() < 1.5 * dampings[10:110].mean()
