"""Compare Newton's method with AdaCurv on a stochastic quadratic (thesis 5.1), with its author's settings."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from scipy.stats import special_ortho_group
from torch import Tensor, nn

from curvrl.common.plots import panels
from curvrl.curvature import Curvature, MatrixCurvature
from curvrl.optim import NaturalGradient
from curvrl.providers import Direction, Provider, make_provider
from curvrl.tasks.report import Progress, Report, TaskSettings, log_series

_DIMENSION = 100
_SAMPLES = 10
_EXACT: dict[str, Any] = {"damping": 0, "max_steps": _DIMENSION, "tolerance": 1e-4}
# The curvature is constant, so only the gradient needs a moving average.
_AVERAGED: dict[str, Any] = {"beta1": 0.9, "beta2": 0, "shrinkage": "off", "precondition": False}
_METHODS = {"newton": ("cg", _EXACT), "adacurv": ("adacurv-adam", _EXACT | _AVERAGED)}
_CASES = {"condition": (1, 100), "rotated": (False, True), "noise": (0.0, 0.4), "sparsity": (0.0, 0.1)}


class Quadratic(TaskSettings):
    """Minimise ½(θ-x)ᵀQ(θ-x) for noisy x, as the conditioning, rotation, noise and sparsity vary."""

    steps: PositiveInt = 100
    """Steps of each run."""
    lr: PositiveFloat = 0.01
    """The fixed learning rate of both methods."""


class _Sparsified(Provider):
    """Wraps a provider: zeroes a random fraction of the gradient, and passes the quadratic's matrix as curvature."""

    def __init__(self, inner: Provider, sparsity: float, matrix: Tensor) -> None:
        self._inner = inner
        self._sparsity = sparsity
        self._matrix = matrix

    def direction(self, gradient: Tensor, curvature: Curvature) -> Direction:
        sparse_gradient = gradient * (torch.rand(len(gradient)) >= self._sparsity)
        direction = self._inner.direction(sparse_gradient, MatrixCurvature(self._matrix, curvature.params, _SAMPLES))
        direction.decrement = abs(
            float(sparse_gradient.dot(direction.vector))
        )  # the thesis's code does this even with momentum
        return direction


def quadratic(settings: Quadratic, folder: Path, progress: Progress) -> Report:
    """Run both methods on every case, plot their losses, and report the lowest relative loss of each."""
    cases = list(itertools.product(*_CASES.values()))
    rows = []
    with panels(folder / "quadratic.png", 4, 4, (3.6, 2.5)) as axes:
        for done, (panel, case) in enumerate(zip(axes, cases, strict=True)):
            title = " ".join(f"{name}={value}" for name, value in zip(_CASES, case, strict=True))
            curves = {method: _descend(settings, method, *case) for method in _METHODS}
            for method, losses in curves.items():
                panel.semilogy(losses, label=method)
                log_series(folder, f"{title} {method}", range(len(losses)), {"train/excess_loss": losses})
            panel.set_title(title.replace(" noise", "\nnoise"), fontsize="small")
            rows.append((*case, *map(min, curves.values())))
            progress(done + 1, len(cases))
        axes[0].set(xlabel="step", ylabel="share of the first loss")
        axes[0].legend()
    return Report((*_CASES, *_METHODS), rows, ["Each figure is the least share of the first loss that was left."])


def _eigenvalues(condition: float) -> Tensor:
    """Draw the quadratic's eigenvalues.

    For a condition of 1 they lie in [0.1, 1.1]. Otherwise nine in ten are below 1, and the rest above `condition` / 2.
    """
    values = torch.rand(_DIMENSION, dtype=torch.float64)
    if condition == 1:
        return values + 0.1
    return torch.where(torch.arange(_DIMENSION) % 10 == 0, condition * (1 + values) / 2, values)


def _descend(
    settings: Quadratic, method: str, condition: float, rotated: float, noise: float, sparsity: float
) -> list[float]:
    """Run one method, and return the loss above its minimum at each step, as a fraction of the initial one."""
    torch.manual_seed(settings.seed)
    matrix = torch.diag(_eigenvalues(condition))
    if rotated:
        rotation = torch.tensor(special_ortho_group.rvs(_DIMENSION, random_state=settings.seed))
        matrix = rotation @ matrix @ rotation.T
    model = nn.ParameterList([torch.randn(_DIMENSION, dtype=torch.float64)])  # the minimum is at zero
    optimizer = NaturalGradient(model, _Sparsified(make_provider(*_METHODS[method]), sparsity, matrix), settings.lr)

    def loss_on(samples: Tensor) -> tuple[Tensor, Tensor]:
        offsets = model[0] - samples
        return (offsets @ matrix * offsets).sum() / (2 * len(samples)), offsets

    def excess() -> float:
        return float(loss_on(torch.zeros(1, _DIMENSION))[0].detach())

    losses = [excess()]
    for _ in range(settings.steps):
        # The standard deviation is noise², as in the thesis's code.
        optimizer.step(partial(loss_on, noise**2 * torch.randn(_SAMPLES, _DIMENSION)))
        losses.append(excess())
    return [loss / losses[0] for loss in losses]
