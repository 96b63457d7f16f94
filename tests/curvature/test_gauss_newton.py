"""The operator that the optimizer builds from a closure, against dense matrices."""

from functools import partial

import dense
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from toy_providers import Spy

from curvrl.optim import NaturalGradient

pytestmark = pytest.mark.usefixtures("float64")
LABELS = torch.tensor([0, 2, 1, 1])


class LastTimestep(nn.Module):
    def forward(self, sequence):
        return (sequence[0] if isinstance(sequence, tuple) else sequence)[:, -1]


class OnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class Fused(nn.Module):
    def forward(self, x):
        return OnceDifferentiable.apply(x)


NETWORKS = {
    "mlp": lambda: ([nn.Linear(2, 4), nn.Tanh()], torch.randn(4, 2)),
    "convolution": lambda: ([nn.Conv2d(1, 1, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()], torch.randn(4, 1, 5, 5)),
    "strided, grouped and transposed": lambda: (
        [nn.Conv1d(2, 2, 3, 2, 1, groups=2), nn.Tanh(), nn.ConvTranspose1d(2, 1, 2, 2, bias=False), nn.Flatten()],
        torch.randn(4, 2, 4),
    ),
    "embedding": lambda: ([nn.Embedding(5, 2), nn.Flatten()], torch.tensor([[0, 3], [1, 4], [3, 1], [4, 4]])),
    "lstm": lambda: ([nn.LSTM(2, 4, batch_first=True), LastTimestep()], torch.randn(4, 3, 2)),
    "gru": lambda: ([nn.GRU(2, 4, batch_first=True), LastTimestep()], torch.randn(4, 3, 2)),
    "attention": lambda: (
        [nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True), LastTimestep()],
        torch.randn(4, 3, 4),
    ),
    "no second derivative": lambda: ([nn.Linear(2, 4), Fused()], torch.randn(4, 2)),
}
LOSSES = {
    "cross-entropy": partial(functional.cross_entropy, target=LABELS),
    "weighted": lambda logits: functional.cross_entropy(logits, LABELS, torch.tensor([1.0, 2, 5]), ignore_index=2),
    "binary": lambda logits: functional.binary_cross_entropy_with_logits(logits, torch.eye(3)[LABELS]),
    "squares": lambda outputs: functional.mse_loss(outputs, torch.eye(3)[LABELS], reduction="sum"),
}


def operator_of(model, inputs, loss_of):
    def closure():
        outputs = model(inputs)
        return loss_of(outputs), outputs

    spy = Spy()
    NaturalGradient(model, spy, lr=0).step(closure)
    return spy.curvature.at(spy.curvature.params)


def build(name):
    layers, inputs = NETWORKS[name]()
    return nn.Sequential(*layers, nn.Linear(4, 3)), inputs


@pytest.mark.parametrize("network, loss", [*((n, "cross-entropy") for n in NETWORKS), *(("mlp", k) for k in LOSSES)])
def test_products_match_the_dense_matrix_at_current_and_other_parameters(network, loss):
    model, inputs = build(network)
    operator = operator_of(model, inputs, LOSSES[loss])
    assert operator._batch.exact == (network != "no second derivative")
    before = dense.flat_parameters(model)
    vector = torch.randn_like(operator.params)
    for params in (before, before + 0.3 * torch.randn_like(before)):
        assert_close(operator.at(params)(vector), dense.gauss_newton(model, inputs, LOSSES[loss], params) @ vector)
    assert torch.equal(dense.flat_parameters(model), before)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("provider, lr, steps", [("adacurv-adam", 0.05, 12), ("kfac", 0.01, 24)])
def test_every_kind_of_network_learns_in_single_precision(network, provider, lr, steps):
    torch.set_default_dtype(torch.float32)
    model, inputs = build(network)
    optimizer = NaturalGradient(model, provider, lr)

    def closure():
        logits = model(inputs)
        return LOSSES["cross-entropy"](logits), logits

    losses = [optimizer.step(closure) for _ in range(steps)]
    assert losses[-1] < 0.5 * losses[0]


def test_products_are_correct_for_a_convolution_with_a_frozen_weight():
    model, inputs = build("convolution")
    expected = dense.gauss_newton(model, inputs, LOSSES["squares"])[4:, 4:]
    model[0].weight.requires_grad_(False)
    assert_close(dense.as_matrix(operator_of(model, inputs, LOSSES["squares"]), len(expected)), expected)


def test_operator_is_symmetric_repeatable_and_has_no_side_effects_with_batch_norm_and_dropout():
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh(), nn.Linear(4, 3))
    operator = operator_of(model, torch.randn(4, 2), LOSSES["cross-entropy"])
    random_state = torch.get_rng_state()
    running_mean = model[1].running_mean.clone()
    matrix = dense.as_matrix(operator, len(operator.params))
    assert_close(matrix, matrix.T)
    assert torch.equal(dense.as_matrix(operator.at(operator.params), len(matrix)), matrix)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(model[1].running_mean, running_mean) and model[1].num_batches_tracked == 1
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_penalised_parameter_among_the_outputs_gets_its_curvature_once():
    model = nn.Linear(3, 1, bias=False)
    inputs = torch.randn(5, 3)
    matrices = []

    class Dense(Spy):
        def direction(self, gradient, curvature):
            matrices.append(dense.as_matrix(curvature, 3))
            return super().direction(gradient, curvature)

    def closure():
        outputs = model(inputs)
        return outputs.square().sum() + 4 * model.weight.square().sum(), (outputs, model.weight)

    NaturalGradient(model, Dense()).step(closure)
    assert_close(matrices[0], 2 * inputs.T @ inputs + 8 * torch.eye(3))
