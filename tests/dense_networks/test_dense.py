"""The compiled passes, against torch's autograd and optimizers."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from curvrl.dense.network import AdamSettings, Dense, Pass


def network(sizes, activation, is_normed):
    modules = []
    for inputs, outputs in itertools.pairwise(sizes):
        modules += [nn.Linear(inputs, outputs), *[nn.LayerNorm(outputs, elementwise_affine=False)] * is_normed]
        modules.append(activation())
    return nn.Sequential(*modules[: -1 - is_normed])


def flat(tensors):
    return parameters_to_vector(tensors).detach().numpy()


def drawn(seed):
    random = np.random.default_rng(seed)
    sizes = random.choice([2, 3, 15, 16, 17, 33, 64, 100, 300], random.integers(2, 6)).tolist()
    model = network(sizes, (nn.Tanh, nn.ReLU)[seed % 2], seed % 4 > 1 and min(sizes) > 3)
    return model, 3 * torch.randn(int(random.choice([1, 5, 132, 133, 400])), sizes[0])


@pytest.mark.parametrize("seed", range(24))
def test_outputs_and_both_jacobian_products_are_torchs(seed):
    model, inputs = drawn(seed)
    dense, weights, outputs = Dense.recognise(list(model)), flat(model.parameters()), model(inputs.requires_grad_())
    done, slopes, change = (
        Pass(dense, weights, inputs.detach().numpy()),
        torch.randn_like(outputs),
        torch.randn(dense.size),
    )
    at_inputs, *parts = torch.autograd.grad(outputs, [inputs, *model.parameters()], slopes)
    gradient = np.empty_like(weights)
    done.pull(slopes.numpy(), gradient)
    named = dict(model.named_parameters())
    changes = {
        name: own.view_as(named[name])
        for name, own in zip(named, change.split([p.numel() for p in parts]), strict=True)
    }
    moved = torch.func.jvp(lambda values: torch.func.functional_call(model, values, inputs), (named,), (changes,))[1]
    for ours, theirs in (
        (dense(weights, inputs.detach().numpy()), outputs),
        (done.outputs, outputs),
        (gradient, parameters_to_vector(parts)),
        (done.pull_to_inputs(slopes.numpy()), at_inputs),
        (done.push(change.numpy()), moved),
    ):
        assert_close(torch.tensor(ours), theirs, rtol=0, atol=2e-5 * theirs.abs().max().item())


def test_tanh_is_right_to_rounding_and_passes_a_nan_on():
    values = np.float32([*np.linspace(-12, 12, 5001), 1e-20, 1e30, np.nan])[:, None]
    outputs = Dense.recognise(list(network([1, 1, 1], nn.Tanh, False)))(np.float32([1, 0, 1, 0]), values)
    np.testing.assert_allclose(outputs, np.tanh(values.astype(float)), rtol=5e-7)


@pytest.mark.parametrize(("kind", "decay", "shrinking"), [(torch.optim.Adam, 0.1, 0), (torch.optim.AdamW, 0, 0.1)])
def test_a_regression_takes_adams_steps(kind, decay, shrinking):
    model, inputs, targets = network([5, 20, 20, 3], nn.ReLU, True), torch.randn(400, 5), torch.randn(400)
    chosen, order, ends = torch.randint(3, (400,)), torch.randperm(400), np.array([150, 300, 400])
    state = [weights := flat(model.parameters()), np.zeros_like(weights), np.zeros_like(weights)]
    dense, adam = Dense.recognise(list(model)), AdamSettings(0.01, 0.9, 0.999, 1e-5, decay, shrinking)
    optimizer = kind(model.parameters(), 0.01, eps=1e-5, weight_decay=0.1)
    for call in range(2):
        loss = dense.regress(
            state, inputs.numpy(), targets.numpy(), chosen.numpy(), (order.numpy(), ends), 3 * call, adam
        )
        total = 0
        for rows in order.split(150):
            errors = (model(inputs[rows])[range(len(rows)), chosen[rows]] - targets[rows]).square()
            optimizer.zero_grad()
            errors.mean().backward()
            optimizer.step()
            total += errors.sum().item()
        assert loss == pytest.approx(total / 400, rel=1e-4)
    np.testing.assert_allclose(weights, flat(model.parameters()), atol=2e-5)


@pytest.mark.parametrize(
    "between",
    [[nn.ELU()], [nn.LayerNorm(3), nn.ReLU()], [nn.ReLU(), nn.ReLU()], [nn.LayerNorm(3, 1e-5, False)]],
    ids=str,
)
def test_other_networks_are_left_to_torch(between):
    assert Dense.recognise([nn.Linear(2, 3), *between, nn.Linear(3, 1)]) is None
