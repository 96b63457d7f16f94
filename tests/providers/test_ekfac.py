"""The `adam` and `ekfac` providers, against torch's Adam and dense matrices."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curvrl.curvature import MatrixCurvature
from curvrl.curvature.factors import Factors, LayerFactors
from curvrl.optim import NaturalGradient
from curvrl.providers import EKFAC

pytestmark = pytest.mark.usefixtures("float64")


def test_adam_provider_matches_torch_adam():
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    reference_model = copy.deepcopy(model)
    inputs = torch.randn(20, 3)
    targets = torch.randn(20, 1)
    optimizer = NaturalGradient(model, "adam", lr=0.01, provider_options={"damping": 1e-12})
    reference = torch.optim.Adam(reference_model.parameters(), 0.01, betas=(0.9, 0.99), eps=0)

    def closure():
        outputs = model(inputs)
        return (outputs - targets).square().mean(), outputs

    for _ in range(70):
        optimizer.step(closure)
        reference.zero_grad()
        (reference_model(inputs) - targets).square().mean().backward()
        reference.step()
    assert_close(model.state_dict(), reference_model.state_dict())


class OneLayer(MatrixCurvature):
    """A layer of 3 inputs and 2 outputs with fixed factors, between two parameters that are in no layer."""

    def __init__(self):
        super().__init__(torch.eye(10), torch.zeros(10), 1)
        self.inputs = torch.randn(30, 4)
        self.slopes = torch.randn(30, 2)

    def factors(self, samples, generator):
        return Factors([LayerFactors(slice(1, 7), slice(7, 9), self.inputs, self.slopes)], [])


@pytest.mark.parametrize("dense_width", [4, 3])
def test_ekfac_is_adam_in_the_eigenbasis_of_the_kronecker_product(dense_width):
    curvature = OneLayer()
    left, right = (torch.linalg.eigh(rows.T @ rows).eigenvectors for rows in (curvature.slopes, curvature.inputs))
    layer_basis = torch.kron(left.contiguous(), right.contiguous() if dense_width == 4 else torch.eye(4))
    basis = torch.eye(10)
    basis[torch.tensor([1, 2, 3, 7, 4, 5, 6, 8]), 1:9] = layer_basis  # the bias is each row's last entry

    rotated = torch.zeros(10, requires_grad=True)
    reference = torch.optim.Adam([rotated], 1, betas=(0.9, 0.99), eps=0)
    provider = EKFAC(damping=1e-12, refresh_every=3, dense_width=dense_width)
    for gradient in torch.randn(10, 10):
        before = rotated.detach().clone()
        rotated.grad = basis.T @ gradient
        reference.step()
        assert_close(provider.direction(gradient, curvature).vector, basis @ (before - rotated.detach()))


def test_the_basis_follows_factors_that_change():
    provider = EKFAC(refresh_every=1, decay=0.5)
    curvature = OneLayer()
    provider.direction(torch.randn(10), OneLayer())
    curvature.inputs *= torch.tensor([8, 4, 2, 1])
    for gradient in torch.randn(40, 10):
        provider.direction(gradient, curvature)
    basis = provider.state_dict()["layers"][1]["inputs"]["basis"]
    diagonalised = basis.T @ curvature.inputs.T @ curvature.inputs @ basis
    assert_close(diagonalised, diagonalised.diag().diag(), rtol=0, atol=1e-4)


def test_ekfac_fits_correlated_inputs_in_far_fewer_steps_than_adam():
    inputs = torch.randn(200, 10) @ (torch.randn(10, 10) + 5)
    targets = inputs @ torch.randn(10, 1)

    def final_loss(name):
        torch.manual_seed(0)
        model = nn.Linear(10, 1)
        optimizer = NaturalGradient(model, name, lr=0.05)

        def closure():
            outputs = model(inputs)
            return (outputs - targets).square().mean(), outputs

        return [optimizer.step(closure) for _ in range(200)][-1]

    assert 20 * final_loss("ekfac") < final_loss("adam")
