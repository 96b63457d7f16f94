"""States that release 1 saved. The files are never regenerated: current code must resume from them identically."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from curvrl.optim import NaturalGradient, SHPScheduler

FOLDER = Path(__file__).parents[1] / "fixtures" / "format1" / "optimizer"


def restored(name):
    saved = torch.load(FOLDER / f"{name}.pt", weights_only=True)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()
    model.load_state_dict(saved["weights"])

    def closure():
        logits = model(saved["inputs"])
        return cross_entropy(logits, saved["labels"]), logits

    return saved, model, closure


@pytest.mark.parametrize("provider", ["adacurv-adam", "adacurv-amsgrad"])
def test_the_optimizer_takes_the_step_that_release_1_took(provider):
    saved, model, closure = restored(provider)
    optimizer = NaturalGradient(model, provider)
    optimizer.load_state_dict(saved["optimizer"])
    optimizer.step(closure)
    torch.testing.assert_close(model.state_dict(), saved["next_weights"])


def test_the_scheduler_ends_its_window_as_release_1_did():
    saved, model, closure = restored("shp-scheduler")
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = SHPScheduler(optimizer)
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    closure()[0].backward()
    optimizer.step()
    scheduler.step()
    torch.testing.assert_close(model.state_dict(), saved["next_weights"])
    assert [scheduler.h_max, *scheduler.get_last_lr()] == pytest.approx([saved["next_h_max"], saved["next_lr"]])
