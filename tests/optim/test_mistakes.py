import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from toy_providers import NAMES

from curvrl.optim import NaturalGradient

pytestmark = pytest.mark.filterwarnings("error")


def network():
    return nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))


def differential_equation(model, rate=1.0):
    """The residuals of u' = rate·u + 1, and the network's outputs u."""
    points = torch.linspace(0, 1, 8)[:, None].requires_grad_()
    values = model(2 * points - 1)
    (derivatives,) = torch.autograd.grad(values.sum(), points, create_graph=True)
    return derivatives - rate * values - 1, values


@pytest.mark.parametrize(
    "rate", [nn.Parameter(torch.ones(1)), torch.ones(1, requires_grad=True)], ids=["parameter", "tensor"]
)
def test_warns_once_about_a_parameter_outside_the_model_but_not_about_input_points(rate):
    model = network()
    optimizer = NaturalGradient(model)

    def closure():
        residuals, _ = differential_equation(model, rate)
        return residuals.square().mean(), residuals

    with pytest.warns(RuntimeWarning, match=r"outside the model, which will not be trained \(shapes: \(1,\)\)"):
        optimizer.step(closure)
    optimizer.step(closure)


def test_a_physics_informed_loss_must_return_its_residuals():
    model = network()

    def closure(output_index):
        tensors = differential_equation(model)
        return tensors[0].square().mean(), tensors[output_index]

    NaturalGradient(model).step(lambda: closure(0))
    with pytest.warns(RuntimeWarning, match=r"reaches 0\.weight, 0\.bias, 2\.weight by a way other than"):
        NaturalGradient(model).step(lambda: closure(1))


def test_a_penalised_parameter_must_be_returned():
    model = nn.Linear(2, 1)
    inputs = torch.randn(5, 2)

    def closure(*extra_outputs):
        outputs = model(inputs)
        return outputs.square().mean() + model.weight.square().sum(), (outputs, *extra_outputs)

    NaturalGradient(model).step(lambda: closure(model.weight))
    with pytest.warns(RuntimeWarning, match="reaches weight by"):
        NaturalGradient(model).step(closure)


@pytest.mark.parametrize(
    "last, message",
    [
        (lambda: nn.Linear(1, 1).bfloat16(), "1.weight is torch.bfloat16"),
        (lambda: nn.Linear(1, 1).half(), "1.weight is torch.float16"),
        (lambda: nn.Linear(1, 1).double(), "mixed: 0.weight is torch.float32 on cpu, and 1.weight is torch.float64"),
        (lambda: nn.Linear(1, 1, dtype=torch.complex64), "1.weight is complex"),
        (lambda: nn.LazyLinear(1), "1.weight is a lazy parameter"),
    ],
)
def test_unsupported_parameters_are_refused_by_name(last, message):
    with pytest.raises(ValueError, match=message):
        NaturalGradient(nn.Sequential(nn.Linear(1, 1), last())).step(lambda: None)


@pytest.mark.parametrize("name", NAMES)
def test_a_lazy_layer_that_has_run_a_frozen_bfloat16_one_and_autocast_all_work(name):
    model = nn.Sequential(nn.Linear(3, 20).bfloat16().requires_grad_(False), nn.LazyLinear(1))
    inputs = torch.randn(40, 3)
    optimizer = NaturalGradient(model, name, lr=0.2)

    def closure():
        with torch.autocast("cpu", torch.bfloat16):
            outputs = model(inputs)
            return mse_loss(outputs, model[0](inputs)[:, :1].float() + 1), outputs

    first = closure()[0]
    assert min(optimizer.step(closure) for _ in range(20)) < 0.2 * first and optimizer._exact
