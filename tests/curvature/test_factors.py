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


def curvature_of(model, inputs, loss_of=loss_of):
    spy = Spy()
    NaturalGradient(model, spy, lr=0).step(lambda: (loss_of(outputs := model(inputs)), outputs))
    return spy.curvature.at(spy.curvature.params)


def blocks(curvature, samples=256):
    """Each block that the factors represent, with the indices of its parameters."""
    factors = curvature.factors(samples, torch.Generator())
    indices = torch.arange(len(curvature.params))
    for layer in factors.layers:
        places = [indices[place].view(layer.slopes.shape[1], -1) for place in (layer.weight, layer.bias) if place]
        yield torch.cat(places, 1).flatten(), torch.kron(layer.slopes.T @ layer.slopes, layer.inputs.T @ layer.inputs)
    for place, diagonal in factors.diagonals:
        for index, value in zip(indices[place], diagonal, strict=True):
            yield index[None], value[None, None]


def assert_blocks_match(curvature, matrix):
    all_blocks = list(blocks(curvature))
    assert sorted(torch.cat([indices for indices, _ in all_blocks]).tolist()) == list(range(len(matrix)))
    for indices, block in all_blocks:
        assert_close(block, matrix[indices][:, indices])


@pytest.mark.parametrize("depth", [1, 2])
def test_factors_of_one_sample_match_dense_blocks_at_any_parameters_and_rescaled(depth):
    hidden_layers = [nn.Linear(3, 3), nn.ReLU(inplace=True)] * (depth - 1)
    model = nn.Sequential(*hidden_layers, nn.Linear(3, 6))
    inputs = torch.randn(1, 3)
    curvature = curvature_of(model, inputs)
    assert_blocks_match(curvature, dense.gauss_newton(model, inputs, loss_of))
    other_params = torch.randn_like(curvature.params)
    row_scales = torch.rand(6) + 0.5
    matrix = dense.gauss_newton(model, inputs, loss_of, other_params)
    assert_blocks_match(curvature.at(other_params), matrix)
    scale = torch.cat([torch.ones(len(other_params) - 24), row_scales.repeat_interleave(3), row_scales])
    assert_blocks_match(Rescaled(curvature.at(other_params), scale), scale.outer(scale) * matrix)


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
    assert_blocks_match(curvature_of(model, inputs, squares), dense.gauss_newton(model, inputs, squares))


def test_parameters_outside_factorable_layers_get_the_diagonal():
    tied = nn.Linear(4, 4)
    twin = nn.Linear(4, 4)
    twin.weight = tied.weight
    layers = nn.Embedding(3, 2), nn.Conv1d(2, 2, 1, groups=2), nn.Flatten(), tied, nn.LayerNorm(4), twin
    model = nn.Sequential(*layers, nn.Linear(4, 3))
    inputs = torch.tensor([[0, 2]])
    curvature = curvature_of(model, inputs)
    assert len(curvature.factors(256, torch.Generator()).layers) == 1
    assert_blocks_match(curvature, dense.gauss_newton(model, inputs, loss_of))


def test_factors_of_a_sub_batch_approximate_the_full_batch():
    model = nn.Sequential(nn.Linear(3, 3))
    inputs = torch.randn(20_000, 3)
    with torch.no_grad():
        model[0].weight.zero_()  # the output gradients are then independent of the inputs, as the factors assume
    curvature = curvature_of(model, inputs)
    ((indices, block),) = blocks(curvature, 1000)
    expected = dense.as_matrix(curvature, 12)[indices][:, indices]
    assert (block - expected).norm() < 0.15 * expected.norm()
