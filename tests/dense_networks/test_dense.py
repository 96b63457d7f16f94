"""The compiled passes, against torch's autograd."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from curvrl.dense.matmul import two_sided_product
from curvrl.dense.mlp import MLP, eager
from curvrl.dense.network import Dense, Pass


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
    dense = Dense.recognise(list(model))
    weights = flat(model.parameters())
    outputs = model(inputs.requires_grad_())
    done = Pass(dense, weights, inputs.detach().numpy())
    slopes = torch.randn_like(outputs)
    change = torch.randn(dense.size)
    at_inputs, *parts = torch.autograd.grad(outputs, [inputs, *model.parameters()], slopes)
    gradient = np.empty_like(weights)
    of_inputs = np.empty(inputs.shape, np.float32)
    done.pull(slopes.numpy(), gradient, of_inputs)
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
        (of_inputs, at_inputs),
        (done.push(change.numpy()), moved),
    ):
        assert_close(torch.tensor(ours), theirs, rtol=0, atol=2e-5 * theirs.abs().max().item())


def test_tanh_is_right_to_rounding_and_passes_a_nan_on():
    values = np.float32([*np.linspace(-12, 12, 5001), 1e-20, 1e30, np.nan])[:, None]
    outputs = Dense.recognise(list(network([1, 1, 1], nn.Tanh, False)))(np.float32([1, 0, 1, 0]), values)
    np.testing.assert_allclose(outputs, np.tanh(values.astype(float)), rtol=5e-7)


@pytest.mark.parametrize(
    "between",
    [[nn.ELU()], [nn.LayerNorm(3), nn.ReLU()], [nn.ReLU(), nn.ReLU()], [nn.LayerNorm(3, 1e-5, False)]],
    ids=str,
)
def test_other_networks_are_left_to_torch(between):
    assert Dense.recognise([nn.Linear(2, 3), *between, nn.Linear(3, 1)]) is None


@pytest.mark.parametrize("seed", range(8))
def test_the_module_has_torchs_first_and_second_derivatives_under_any_loss(seed):
    model, inputs = drawn(seed)
    model[0].bias.requires_grad_(seed % 2 == 0)
    sources = [tensor for tensor in (inputs.requires_grad_(seed < 4), *model.parameters()) if tensor.requires_grad]

    def derivatives(module):
        first = torch.autograd.grad(module(inputs).sin().mean(), sources)
        tracked = torch.autograd.grad(module(inputs).sin().mean(), sources, create_graph=True)
        second = torch.autograd.grad(sum(part.square().sum() for part in tracked), sources)
        return [torch.cat([part.flatten() for part in parts]) for parts in (first, second)]

    compiled = MLP(*model)
    assert compiled.compiled and "Compiled" in compiled(inputs).grad_fn.name()
    for ours, theirs in zip(derivatives(compiled), derivatives(model), strict=True):
        assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())


def test_the_module_follows_a_replaced_layer_another_type_and_hooks_when_eager():
    module = MLP(*network([3, 8, 2], nn.ReLU, False))
    inputs = torch.randn(5, 3)
    calls = []
    module(inputs)
    with module[0].register_forward_hook(lambda *_: calls.append(1)), eager():
        module(inputs)
    assert calls == [1]
    module[1] = nn.Tanh()
    expected = nn.Sequential(*module)(inputs)
    assert_close(module(inputs), expected)
    assert_close(module.double()(inputs.double()).float(), expected)


def test_layer_norm_survives_a_large_mean():
    model = network([3, 32, 2], nn.ReLU, True)
    inputs = torch.randn(9, 3)
    model[0].bias.data += 1000
    assert_close(MLP(*model)(inputs), model(inputs), rtol=0, atol=2e-3)


@pytest.mark.parametrize("shape", [(1, 1), (5, 16), (7, 15), (128, 129), (33, 200)])
def test_a_two_sided_product_of_any_shape_is_torchs(shape):
    left = torch.randn(shape[0], shape[0])
    matrix = torch.randn(shape)
    right = torch.randn(shape[1], shape[1])
    two_sided_product(left, matrix, right, out := torch.empty(shape))
    assert_close(out, left @ matrix @ right, rtol=1e-4, atol=1e-3)
