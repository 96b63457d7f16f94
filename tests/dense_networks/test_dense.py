"""The compiled passes, against torch's autograd."""

import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from curvrl.dense import threads
from curvrl.dense.matmul import TwoSidedProduct, write_products
from curvrl.dense.mlp import MLP, eager
from curvrl.dense.network import Dense, Pass
from curvrl.dense.threads import run_parts, second_thread


def network(sizes, activation, is_normed):
    modules = []
    for inputs, outputs in itertools.pairwise(sizes):
        modules.append(nn.Linear(inputs, outputs))
        if is_normed:
            modules.append(nn.LayerNorm(outputs, elementwise_affine=False))
        modules.append(activation())
    after_last_linear = 2 if is_normed else 1
    return nn.Sequential(*modules[:-after_last_linear])


def flat(tensors):
    return parameters_to_vector(tensors).detach().numpy()


def random_model_and_inputs(seed):
    random = np.random.default_rng(seed)
    sizes = random.choice([2, 3, 15, 16, 17, 33, 64, 100, 300], random.integers(2, 6)).tolist()
    activation = nn.Tanh if seed % 2 == 0 else nn.ReLU
    is_normed = seed % 4 > 1 and min(sizes) > 3
    model = network(sizes, activation, is_normed)
    return model, 3 * torch.randn(int(random.choice([1, 5, 144, 145, 400])), sizes[0])


@pytest.mark.parametrize("seed", range(24))
def test_outputs_and_both_jacobian_products_match_torch(seed):
    model, inputs = random_model_and_inputs(seed)
    dense = Dense.recognise(list(model))
    weights = flat(model.parameters())
    outputs = model(inputs.requires_grad_())
    forward_pass = Pass(dense, weights, inputs.detach().numpy())
    output_gradient = torch.randn_like(outputs)
    flat_tangent = torch.randn(dense.size)
    expected_input_gradient, *parts = torch.autograd.grad(outputs, [inputs, *model.parameters()], output_gradient)
    gradient = np.empty_like(weights)
    input_gradient = np.empty(inputs.shape, np.float32)
    forward_pass.vjp(output_gradient.numpy(), gradient, input_gradient)
    named = dict(model.named_parameters())
    tangents = {
        name: tangent.view_as(named[name])
        for name, tangent in zip(named, flat_tangent.split([p.numel() for p in parts]), strict=True)
    }
    expected_jvp = torch.func.jvp(
        lambda values: torch.func.functional_call(model, values, inputs), (named,), (tangents,)
    )[1]
    for actual, expected in (
        (dense(weights, inputs.detach().numpy()), outputs),
        (forward_pass.outputs, outputs),
        (gradient, parameters_to_vector(parts)),
        (input_gradient, expected_input_gradient),
        (forward_pass.jvp(flat_tangent.numpy()), expected_jvp),
    ):
        assert_close(torch.tensor(actual), expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def test_tanh_is_accurate_to_rounding_and_propagates_nan():
    values = np.float32([*np.linspace(-12, 12, 5001), 1e-20, 1e30, np.nan])[:, None]
    outputs = Dense.recognise(list(network([1, 1, 1], nn.Tanh, False)))(np.float32([1, 0, 1, 0]), values)
    np.testing.assert_allclose(outputs, np.tanh(values.astype(float)), rtol=5e-7)


@pytest.mark.parametrize(
    "between",
    [[nn.ELU()], [nn.LayerNorm(3), nn.ReLU()], [nn.ReLU(), nn.ReLU()], [nn.LayerNorm(3, 1e-5, False)]],
    ids=str,
)
def test_unsupported_layers_are_not_recognised(between):
    assert Dense.recognise([nn.Linear(2, 3), *between, nn.Linear(3, 1)]) is None


@pytest.mark.parametrize("seed", range(8))
def test_mlp_first_and_second_derivatives_match_torch(seed):
    model, inputs = random_model_and_inputs(seed)
    model[0].bias.requires_grad_(seed % 2 == 0)
    sources = [tensor for tensor in (inputs.requires_grad_(seed < 4), *model.parameters()) if tensor.requires_grad]

    def derivatives(module):
        first = torch.autograd.grad(module(inputs).sin().mean(), sources)
        tracked = torch.autograd.grad(module(inputs).sin().mean(), sources, create_graph=True)
        second = torch.autograd.grad(sum(part.square().sum() for part in tracked), sources)
        return [torch.cat([part.flatten() for part in parts]) for parts in (first, second)]

    compiled = MLP(*model)
    assert compiled.compiled and "Compiled" in compiled(inputs).grad_fn.name()
    for actual, expected in zip(derivatives(compiled), derivatives(model), strict=True):
        assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def test_mlp_handles_a_replaced_layer_another_dtype_and_hooks_when_eager():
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


def test_layer_norm_is_accurate_with_a_large_mean():
    model = network([3, 32, 2], nn.ReLU, True)
    inputs = torch.randn(9, 3)
    model[0].bias.data += 1000
    assert_close(MLP(*model)(inputs), model(inputs), rtol=0, atol=2e-3)


@pytest.mark.parametrize("shape", [(1, 1), (5, 16), (7, 15), (128, 129), (33, 200)])
def test_two_sided_product_matches_torch_for_any_shape(shape):
    left = torch.randn(shape[0], shape[0])
    matrix = torch.randn(shape)
    right = torch.randn(shape[1], shape[1])
    write_products([TwoSidedProduct(left, matrix, right, out := torch.empty(shape))])
    assert_close(out, left @ matrix @ right, rtol=1e-4, atol=1e-3)


PASSES = """
import torch
from torch import nn
from curvrl.dense.mlp import MLP

torch.manual_seed(0)
model = MLP(nn.Linear(5, 128), nn.LayerNorm(128, elementwise_affine=False), nn.ReLU(), nn.Linear(128, 3))
outputs = model(torch.randn(64, 5))
outputs.square().sum().backward()
print(outputs.tolist(), model[0].weight.grad.tolist())
"""


@pytest.mark.slow
def test_the_process_that_compiles_the_kernels_rounds_as_later_ones_do(tmp_path):
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    compiling = subprocess.check_output([sys.executable, "-c", PASSES], env=variables)
    cached = subprocess.check_output([sys.executable, "-c", PASSES], env=variables)
    assert compiling == cached


@pytest.mark.parametrize("is_thread_late", [False, True])
def test_a_second_thread_changes_no_bit_whenever_it_runs(monkeypatch, is_thread_late):
    model = network([20, 128, 128, 7], nn.ReLU, is_normed=True)
    dense = Dense.recognise(list(model))
    weights = flat(model.parameters())
    inputs, output_gradient = torch.randn(999, 20).numpy(), torch.randn(999, 7).numpy()
    factors = torch.randn(4, 3, 128, 128)

    def results():
        forward_pass = Pass(dense, weights, inputs)
        gradient, input_gradient = np.empty_like(weights), np.empty_like(inputs)
        forward_pass.vjp(output_gradient, gradient, input_gradient)
        products = torch.empty(4, 128, 128)
        write_products([TwoSidedProduct(*three, out) for three, out in zip(factors, products, strict=True)])
        return dense(weights, inputs), forward_pass.jvp(weights), gradient, input_gradient, products.numpy()

    second_threads = []

    def run_in_fixed_order(parts):
        has_second_ended = threading.Event()

        def first():
            assert is_thread_late or has_second_ended.wait(60)
            parts[0]()

        def second():
            parts[1]()
            second_threads.append(threading.current_thread().name)
            has_second_ended.set()

        run_parts([first, second])

    alone = results()
    monkeypatch.setattr(threads, "run_parts", run_in_fixed_order)
    may_work = threading.Event()
    with second_thread():
        if is_thread_late:
            threads._helper.get().jobs.put(threads._Job(lambda: may_work.wait(60)))
        np.testing.assert_equal(results(), alone)
        may_work.set()
    assert second_threads == 5 * [threading.current_thread().name if is_thread_late else "curvrl-kernels"]
    assert_close(alone[0], model(torch.from_numpy(inputs)).detach().numpy(), rtol=1e-4, atol=1e-4)


def test_an_error_in_the_second_thread_reaches_the_caller():
    with second_thread(), pytest.raises(ZeroDivisionError):
        run_parts([lambda: None, lambda: 1 / 0])
