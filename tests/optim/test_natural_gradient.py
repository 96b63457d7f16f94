import copy
import io

import dense
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from toy_providers import NAMES, SOLVERS, Spy

from curvrl.optim import NaturalGradient

INPUTS = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
LABELS = (INPUTS[:, 0] * INPUTS[:, 1] > 0).long()


def network():
    return nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 2))


def train(model, optimizer, steps=1, inputs=INPUTS):
    def closure():
        logits = model(inputs)
        return cross_entropy(logits, LABELS), logits

    return [optimizer.step(closure) for _ in range(steps)]


@pytest.mark.parametrize("name", NAMES)
def test_fits_a_small_classifier(name):
    model = network()
    lr = 0.01 if name in SOLVERS else 0.05  # for the others, lr is Adam's learning rate
    train(model, NaturalGradient(model, name, lr=lr), 40)
    assert (model(INPUTS).argmax(1) == LABELS).float().mean() > 0.95


@pytest.mark.parametrize("name", NAMES)
def test_resumes_identically_after_save_and_load(name):
    model = network()
    file = io.BytesIO()
    optimizer = NaturalGradient(model, name, lr=0.01)
    train(model, optimizer, 3)
    torch.save(optimizer.state_dict(), file)
    model_copy = copy.deepcopy(model)
    restored = NaturalGradient(model_copy, name, lr=5.0)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert train(model, optimizer, 3) == train(model_copy, restored, 3)


def test_a_scheduler_sets_the_squared_length_of_the_step(float64):
    model = network()
    optimizer = NaturalGradient(model, "cg", lr=0.02, provider_options={"damping": 0.5, "max_steps": 50})
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.25)
    for lr in (0.02, 0.005):
        before = dense.flat_parameters(model)
        matrix = dense.gauss_newton(model, INPUTS.double(), lambda logits: cross_entropy(logits, LABELS))
        train(model, optimizer, inputs=INPUTS.double())
        scheduler.step()
        step = dense.flat_parameters(model) - before
        assert float(step @ matrix @ step + 0.5 * step @ step) == pytest.approx(lr)


def test_frozen_and_unused_layers_do_not_change_and_a_tied_weight_counts_once():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen = nn.Linear(4, 4).requires_grad_(False)
            self.first = nn.Linear(4, 4)
            self.tied = nn.Linear(4, 4)
            self.tied.weight = self.first.weight
            self.unused = nn.Linear(4, 1)

        def forward(self, x):
            return self.tied(self.first(self.frozen(x)).tanh())

    model = Model()
    spy = Spy()
    before = copy.deepcopy(model.state_dict())
    train(model, NaturalGradient(model, spy), 2)
    changed_layers = {
        name.split(".")[0] for name, value in model.state_dict().items() if not torch.equal(value, before[name])
    }
    assert changed_layers == {"first", "tied"}
    assert len(spy.gradient) == 16 + 4 + 4 + 5


def test_a_layer_may_be_frozen_midway():
    model = network()
    optimizer = NaturalGradient(model)
    train(model, optimizer, 2)
    frozen = model[0].requires_grad_(False).weight.clone()
    first, *_, last = train(model, optimizer, 3)
    assert last < first and torch.equal(model[0].weight, frozen)


def test_running_statistics_advance_once_a_step():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 2))
    train(model, NaturalGradient(model, "adacurv-amsgrad", provider_options={"lag_rule": "optimal"}), 3)
    assert model[1].num_batches_tracked == 3


def test_a_non_finite_loss_warns_and_changes_nothing():
    model = nn.Sequential(nn.BatchNorm1d(4), network())
    optimizer = NaturalGradient(model)
    train(model, optimizer, 2)
    before = copy.deepcopy((model.state_dict(), optimizer.provider.state_dict()))
    with pytest.warns(RuntimeWarning, match="not finite"):
        train(model, optimizer, inputs=INPUTS * torch.nan)
    torch.testing.assert_close((model.state_dict(), optimizer.provider.state_dict()), before, atol=0, rtol=0)


def test_misuse_raises_clear_errors():
    model = network()
    with pytest.raises(ValueError, match="the model itself"):
        NaturalGradient([{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 1}])
    optimizer = NaturalGradient(model)
    with pytest.raises(ValueError, match="one group"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(ValueError, match=r"\(loss, outputs\)"):
        optimizer.step(lambda: cross_entropy(model(INPUTS), LABELS))
    with pytest.raises(ValueError, match="does not depend on the outputs"):
        optimizer.step(lambda: (cross_entropy(model(INPUTS), LABELS), model(INPUTS)))
