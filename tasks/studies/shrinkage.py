"""How far a batch's Fisher matrix is from the true one, with and without shrinkage (thesis 5.2)."""

import itertools
from pathlib import Path

import torch
from pydantic import PositiveInt
from torch import Tensor

from curvrl.common.plots import COLOURS, panels
from curvrl.linalg import lanczos, shrinkage_intensity
from curvrl.tasks.report import Progress, Report, TaskSettings, log_series

_DIMENSIONS = (10, 50, 200)
_BATCH_SIZES = (10, 30, 100, 300, 1000)
_TRUE_SAMPLES = 100_000
_SPECTRA = {"flat": 0.0, "decaying": 1.0}  # feature i has the variance i to the minus this
_ESTIMATES = {"sample": "-", "shrunk": "--", "shrunk_lanczos": ":"}


class Shrinkage(TaskSettings):
    """Measure the error in the top eigenvalue of a logistic regression's Fisher matrix."""

    repeats: PositiveInt = 20
    """Batches that each error is averaged over."""


def shrinkage(settings: Shrinkage, folder: Path, progress: Progress) -> Report:
    torch.manual_seed(settings.seed)
    cases = list(itertools.product(_SPECTRA, _DIMENSIONS))
    rows = []
    with panels(folder / "shrinkage.png", 1, len(_SPECTRA), (5.5, 4.5)) as axes:
        for done, (spectrum, size) in enumerate(cases):
            errors = _errors(torch.arange(1.0, size + 1) ** (-_SPECTRA[spectrum] / 2), settings.repeats)
            rows += [(spectrum, size, batch, *own) for batch, own in zip(_BATCH_SIZES, errors.tolist(), strict=True)]
            series = dict(zip(_ESTIMATES, errors.T.tolist(), strict=True))
            log_series(folder, f"{spectrum} p={size}", _BATCH_SIZES, {f"error/{name}": series[name] for name in series})
            panel = axes[done // len(_DIMENSIONS)]
            colour = COLOURS[done % len(_DIMENSIONS)]
            for name, style in _ESTIMATES.items():
                panel.loglog(_BATCH_SIZES, series[name], style, color=colour, label=f"p={size}, {name}")
            panel.set(title=f"{spectrum} spectrum", xlabel="batch size", ylabel="relative error of the top eigenvalue")
            progress(done + 1, len(cases))
        axes[-1].legend(ncols=2)
    note = "shrunk uses all the eigenvalues, and shrunk_lanczos the ten from Lanczos that AdaCurv would use."
    return Report(("spectrum", "parameters", "batch_size", *_ESTIMATES), rows, [note])


def _errors(scales: Tensor, repeats: int) -> Tensor:
    """A row for each batch size, and a column for each estimate."""
    size = len(scales)
    weights = torch.randn(size) / scales.norm()

    def fisher(samples: int) -> Tensor:
        inputs = torch.randn(samples, size) * scales
        chance = torch.sigmoid(inputs @ weights)
        return inputs.T * (chance * (1 - chance)) @ inputs / samples

    def estimates(samples: int) -> list[float]:
        matrix = fisher(samples)
        exact = torch.linalg.eigvalsh(matrix)
        tops = [float(exact[-1])]
        for values in (exact, lanczos(matrix.mv, torch.randn(size), 10)[0]):
            rho = shrinkage_intensity(values, size, samples)
            tops.append((1 - rho) * tops[0] + rho * float(values.sum()) / size)
        return tops

    true = torch.linalg.eigvalsh(fisher(_TRUE_SAMPLES))[-1]
    found = torch.tensor([[estimates(samples) for _ in range(repeats)] for samples in _BATCH_SIZES])
    return (found / true - 1).abs().mean(1)
