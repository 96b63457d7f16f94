"""The paths of NGD and AdaCurv on a logistic regression with two weights (thesis 5.2), with its author's settings."""

from functools import partial
from pathlib import Path

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from curvrl.common.plots import panels
from curvrl.optim import NaturalGradient
from curvrl.tasks.report import Progress, Report, TaskSettings, log_series

_ADACURV = {"damping": 1e-4, "shrinkage": "off", "lag_rule": "optimal"}
_PROVIDERS = {"cg": {}, "adacurv-adam": _ADACURV, "adacurv-amsgrad": _ADACURV, "adacurv-adagrad": _ADACURV}
_SAMPLES = 500
_INITIAL_WEIGHTS = (-12.5, 2.0)


class Logistic(TaskSettings):
    """Draw each optimizer's path on the contours of a logistic regression's loss."""

    steps: PositiveInt = 25
    """Steps of each optimizer."""
    batch_size: PositiveInt = 50
    """Samples in each step, out of 500."""
    lr: PositiveFloat = 0.003
    """The learning rate of every optimizer."""


def logistic(settings: Logistic, folder: Path, progress: Progress) -> Report:
    """Plot each optimizer's path and loss curve, and report its first and last loss."""
    torch.manual_seed(settings.seed)
    labels = (torch.arange(_SAMPLES) % 2).float()
    inputs = torch.randn(_SAMPLES, 2) @ torch.tensor([[1.0, 0.6], [0.0, 0.8]])
    inputs[:, 0] += 1.5 * (labels - 0.5)

    def loss_at(weights: Tensor) -> Tensor:
        """Return the loss on all samples: weights (..., 2) to losses (...)."""
        logits = weights @ inputs.T
        return binary_cross_entropy_with_logits(logits, labels.expand_as(logits), reduction="none").mean(-1)

    grid = torch.stack(torch.meshgrid(torch.linspace(-13, 4, 171), torch.linspace(-4, 8, 121), indexing="xy"), -1)
    surface = loss_at(grid)
    rows = []
    with panels(folder / "logistic.png", 1, 2, (5.5, 4.5)) as (path_panel, loss_panel):
        path_panel.contour(*grid.unbind(-1), surface.log(), 20, colors="lightgrey", linestyles="solid")
        path_panel.plot(*grid.flatten(0, 1)[surface.argmin()], "k*", label="minimum")
        for done, provider in enumerate(_PROVIDERS):
            path = _optimization_path(settings, provider, inputs, labels)
            losses = loss_at(path).tolist()
            path_panel.plot(*path.T, marker=".", label=provider)
            loss_panel.plot(losses)
            log_series(folder, provider, range(len(losses)), {"train/loss": losses})
            rows.append((provider, losses[0], losses[-1]))
            progress(done + 1, len(_PROVIDERS))
        path_panel.set(xlabel="first weight", ylabel="second weight")
        path_panel.legend()
        loss_panel.set(xlabel="step", ylabel="loss")
    return Report(("provider", "first_loss", "last_loss"), rows, [f"The least loss is about {surface.min():.4f}."])


def _optimization_path(settings: Logistic, provider: str, inputs: Tensor, labels: Tensor) -> Tensor:
    """Run one optimizer, and return the weights that it visits, of shape (steps + 1, 2)."""
    model = nn.ParameterList([torch.tensor(_INITIAL_WEIGHTS)])
    optimizer = NaturalGradient(model, provider, settings.lr, provider_options=_PROVIDERS[provider])
    generator = torch.Generator().manual_seed(settings.seed)

    def loss_on(rows: Tensor) -> tuple[Tensor, Tensor]:
        logits = inputs[rows] @ model[0]
        return binary_cross_entropy_with_logits(logits, labels[rows]), logits

    path = [model[0].detach().clone()]
    for _ in range(settings.steps):
        optimizer.step(partial(loss_on, torch.randperm(_SAMPLES, generator=generator)[: settings.batch_size]))
        path.append(model[0].detach().clone())
    return torch.stack(path)
