"""Newton's method beside AdaCurv on a stochastic quadratic (thesis 5.1)."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pydantic import PositiveInt
from scipy.stats import special_ortho_group
from torch import Tensor, nn

from curvrl.curvature import Curvature
from curvrl.optim import NaturalGradient
from curvrl.plots import panels
from curvrl.providers import Direction, Provider, make_provider
from curvrl.tasks.report import Progress, Report, TaskSettings, log_series

_DIMENSION, _SAMPLES = 100, 10
_RATES = (0.03, 0.3, 3.0)
_METHODS: dict[str, tuple[str, dict[str, object]]] = {
    "newton": ("cg", {"damping": 1e-4}),
    "adacurv": ("adacurv-adam", {"damping": 1e-4, "beta1": 0.9, "beta2": 0.9, "shrinkage": "off"}),
}
_CASES = {"condition": (10, 1000), "rotated": (False, True), "noise": (0.0, 1.0), "sparsity": (0.0, 0.9)}


class Quadratic(TaskSettings):
    """Minimise ½(θ-x)ᵀQ(θ-x) for noisy x, as the conditioning, rotation, noise and sparsity vary."""

    steps: PositiveInt = 100
    """Steps of each run."""


class _Sparsified(Provider):
    """Shows another provider a gradient of which a random share is zero."""

    def __init__(self, inner: Provider, sparsity: float) -> None:
        self._inner, self._sparsity = inner, sparsity

    def direction(self, gradient: Tensor, curvature: Curvature) -> Direction:
        kept = torch.rand(len(gradient)) >= self._sparsity
        kept[torch.randint(len(gradient), ())] = True  # a zero gradient would give no direction
        seen = gradient * kept
        found = self._inner.direction(seen, curvature)
        found.decrement = found.decrement or float(seen.dot(found.vector))
        return found


def quadratic(settings: Quadratic, folder: Path, progress: Progress) -> Report:
    cases, rows = list(itertools.product(*_CASES.values())), []
    with panels(folder / "quadratic.png", 4, 4, (3.6, 2.5)) as axes:
        for done, (panel, case) in enumerate(zip(axes, cases, strict=True)):
            title = " ".join(f"{name}={value}" for name, value in zip(_CASES, case, strict=True))
            finals = []
            for method in _METHODS:
                tried = [_descend(settings, method, rate, *case) for rate in _RATES]
                losses = min(tried, key=lambda losses: np.mean(losses[-10:]))
                finals.append(float(np.mean(losses[-10:])))
                panel.semilogy(losses, label=method)
                log_series(folder, f"{title} {method}", range(len(losses)), {"train/excess_loss": losses})
            panel.set_title(title.replace(" noise", "\nnoise"), fontsize="small")
            rows.append((*case, *finals))
            progress(done + 1, len(cases))
        axes[0].set(xlabel="step", ylabel="share of the first loss")
        axes[0].legend()
    note = f"Each figure is the share of the first loss left in the last 10 steps, at the best of the rates {_RATES}."
    return Report((*_CASES, *_METHODS), rows, [note])


def _descend(
    settings: Quadratic, method: str, rate: float, condition: float, rotated: float, noise: float, sparsity: float
) -> list[float]:
    """The loss above its minimum after each step, as a share of the first."""
    torch.manual_seed(settings.seed)
    matrix = torch.diag(torch.tensor(np.geomspace(1 / condition, 1, _DIMENSION)))
    if rotated:
        rotation = torch.tensor(special_ortho_group.rvs(_DIMENSION, random_state=settings.seed))
        matrix = rotation @ matrix @ rotation.T
    model = nn.ParameterList([torch.randn(_DIMENSION, dtype=torch.float64)])  # the minimum is at zero
    optimizer = NaturalGradient(model, _Sparsified(make_provider(*_METHODS[method]), sparsity), rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))

    def loss_on(samples: Tensor) -> tuple[Tensor, Tensor]:
        offsets = model[0] - samples
        return (offsets @ matrix * offsets).sum() / (2 * len(samples)), offsets

    def excess() -> float:
        return float(loss_on(torch.zeros(1, _DIMENSION))[0].detach())

    losses = [excess()]
    for _ in range(settings.steps):
        optimizer.step(partial(loss_on, noise * torch.randn(_SAMPLES, _DIMENSION)))
        schedule.step()
        losses.append(excess())
    return [loss / losses[0] for loss in losses]
