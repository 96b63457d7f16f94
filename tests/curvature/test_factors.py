"""Kronecker factors, against dense blocks."""

import dense
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from toy_providers import Spy

from curvrl.curvature.rescaled import Rescaled
from curvrl.optim import NaturalGradient

pytestmark = pytest.mark.usefixtures("float64")


def loss_of(outputs):
    logits = outputs.flatten(1)
    return cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))


def traced(model, inputs, loss_of=loss_of):
    spy = Spy()
    NaturalGradient(model, spy, lr=0).step(lambda: (loss_of(outputs := model(inputs)), outputs))
    return spy.curvature.at(spy.curvature.params)


def blocks(curvature, samples=256):
    """Each block that the factors stand for, with the indices of its parameters."""
    factors = curvature.factors(samples, torch.Generator())
    indices = torch.arange(len(curvature.params))
    for layer in factors.layers:
        places = [indices[place].view(layer.slopes.shape[1], -1) for place in (layer.weight, layer.bias) if place]
        yield torch.cat(places, 1).flatten(), torch.kron(layer.slopes.T @ layer.slopes, layer.inputs.T @ layer.inputs)
    for place, diagonal in factors.diagonals:
        for index, value in zip(indices[place], diagonal, strict=True):
            yield index[None], value[None, None]


def assert_blocks_match(curvature, matrix):
    found = list(blocks(curvature))
    assert sorted(torch.cat([indices for indices, _ in found]).tolist()) == list(range(len(matrix)))
    for indices, block in found:
        assert_close(block, matrix[indices][:, indices])


@pytest.mark.parametrize("depth", [1, 2])
def test_on_one_sample_they_are_the_dense_blocks_here_elsewhere_and_rescaled(depth):
    model = nn.Sequential(*[nn.Linear(3, 3), nn.ReLU(inplace=True)] * (depth - 1), nn.Linear(3, 6))
    inputs = torch.randn(1, 3)
    curvature = traced(model, inputs)
    assert_blocks_match(curvature, dense.gauss_newton(model, inputs, loss_of))
    other = torch.randn_like(curvature.params)
    rows = torch.rand(6) + 0.5
    matrix = dense.gauss_newton(model, inputs, loss_of, other)
    assert_blocks_match(curvature.at(other), matrix)
    scale = torch.cat([torch.ones(len(other) - 24), rows.repeat_interleave(3), rows])
    assert_blocks_match(Rescaled(curvature.at(other), scale), scale.outer(scale) * matrix)


@pytest.mark.parametrize(
    "layer, shape",
    [
        (lambda: nn.Conv1d(2, 2, 2, padding="same", dilation=2, padding_mode="circular"), (2, 4)),
        (lambda: nn.Conv2d(2, 2, (2, 3), stride=(2, 1), padding=(0, 1)), (2, 4, 3)),
        (lambda: nn.Conv3d(2, 2, 2, bias=False), (2, 3, 2, 3)),
        (lambda: nn.Linear(3, 2), (4, 3)),
    ],
)
def test_a_weight_shared_by_patches_is_exact_under_a_squared_error(layer, shape):
    model = layer()
    inputs = torch.randn(1, *shape)
    squares = lambda outputs: outputs.square().sum()  # noqa: E731
    assert_blocks_match(traced(model, inputs, squares), dense.gauss_newton(model, inputs, squares))


def test_other_parameters_get_the_diagonal():
    tied = nn.Linear(4, 4)
    twin = nn.Linear(4, 4)
    twin.weight = tied.weight
    layers = nn.Embedding(3, 2), nn.Conv1d(2, 2, 1, groups=2), nn.Flatten(), tied, nn.LayerNorm(4), twin
    model = nn.Sequential(*layers, nn.Linear(4, 3))
    inputs = torch.tensor([[0, 2]])
    curvature = traced(model, inputs)
    assert len(curvature.factors(256, torch.Generator()).layers) == 1
    assert_blocks_match(curvature, dense.gauss_newton(model, inputs, loss_of))


def test_a_sub_batch_estimates_the_whole():
    model = nn.Sequential(nn.Linear(3, 3))
    inputs = torch.randn(20_000, 3)
    with torch.no_grad():
        model[0].weight.zero_()  # the slopes are then independent of the inputs, as the factors assume
    curvature = traced(model, inputs)
    ((indices, block),) = blocks(curvature, 1000)
    expected = dense.as_matrix(curvature, 12)[indices][:, indices]
    assert (block - expected).norm() < 0.15 * expected.norm()
