import copy
import io

import dense
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from toy_providers import NAMES, SOLVERS, Counting, Faulty

from curvrl.optim import NaturalGradient


def fit(model, optimizer, inputs, targets, steps):
    """The loss before each step, and after the last."""

    def closure():
        outputs = model(inputs)
        return mse_loss(outputs, targets), outputs

    return [float(optimizer.step(closure)) for _ in range(steps)] + [float(closure()[0].detach())]


def line_search_optimizer(model, *provider, **options):
    return NaturalGradient(model, *provider, step="line-search", **options)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize("name", NAMES)
def test_least_squares_is_solved_in_a_few_steps_at_any_scale(name, scale):
    steps = 10 if name in SOLVERS else 30  # the others are first-order methods
    model = nn.Linear(5, 1)
    inputs = torch.randn(100, 5)
    losses = fit(model, line_search_optimizer(model, name), inputs, scale * (inputs @ torch.randn(5, 1) + 2), steps)
    assert losses[-1] < 1e-6 * losses[0]


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("name", ["cg", "adacurv-adam", "kfac"])
def test_converges_to_lstsq_on_ill_conditioned_inputs_at_any_scale(float64, name, unit):
    model = nn.Linear(4, 2, bias=False)
    inputs = torch.randn(50, 4)
    targets = torch.randn(50, 2)
    inputs *= unit * torch.tensor([0.1, 1, 10, 100])
    fit(model, line_search_optimizer(model, name), inputs, targets, 20)
    torch.testing.assert_close(model.weight.T, torch.linalg.lstsq(inputs, targets).solution, rtol=1e-4, atol=0)


def test_the_loss_never_rises_though_full_steps_overflow():
    class Growth(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).exp()

    model = Growth(1, 1)
    inputs = torch.linspace(0, 2, 20)[:, None]
    losses = fit(model, line_search_optimizer(model, "cg"), inputs, (3 * inputs + 2).exp(), 30)
    assert losses == sorted(losses, reverse=True)
    assert dense.flat_parameters(model).tolist() == pytest.approx([3, 2], abs=1e-3)


@pytest.mark.filterwarnings("error")
def test_still_converges_quickly_after_many_steps_at_a_minimum():
    model = nn.Linear(3, 1)
    inputs = torch.randn(30, 3)
    optimizer = line_search_optimizer(model, "cg")
    for targets in (inputs[:, :1], torch.randn(30, 1)):
        fit(model, optimizer, inputs, targets, 80)
        first, *_, last = fit(model, optimizer, inputs, 5 * inputs[:, 1:2], 10)
        assert last < 1e-6 * first


def test_a_provider_with_no_damping_is_backtracked_and_an_uphill_one_is_not_followed():
    model = nn.Linear(3, 1)
    inputs = torch.randn(30, 3)
    optimizer = line_search_optimizer(model, Counting(scale=100))
    first, last = fit(model, optimizer, inputs, inputs[:, :1], 1)
    assert last < first and optimizer.stats["step_length"] < 0.02
    assert fit(model, line_search_optimizer(model, Faulty("downhill")), inputs, inputs[:, :1], 1) == [last, last]


def test_resumes_identically_and_trial_steps_do_not_update_batch_norm():
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    data = (torch.randn(30, 3), torch.randn(30, 1))
    file = io.BytesIO()
    optimizer = line_search_optimizer(model)
    fit(model, optimizer, *data, 4)
    assert model[1].num_batches_tracked == 5
    torch.save(optimizer.state_dict(), file)
    model_copy = copy.deepcopy(model)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    restored = line_search_optimizer(model_copy)
    restored.load_state_dict(state)
    assert fit(model, optimizer, *data, 3) == fit(model_copy, restored, *data, 3)
    with pytest.raises(ValueError, match="saved with step='line-search'"):
        NaturalGradient(model_copy).load_state_dict(state)


def test_invalid_arguments_raise_clear_errors():
    with pytest.raises(ValueError, match="Leave lr out"):
        line_search_optimizer(nn.Linear(1, 1), lr=0.1)
    with pytest.raises(ValueError, match="Nearest: line-search"):
        NaturalGradient(nn.Linear(1, 1), step="line_search")
