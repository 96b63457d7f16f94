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
_SPECTRA = {"flat": 0.0, "decaying": 1.0}  # the exponent k: feature i has the variance i ** -k
_ESTIMATES = {"sample": "-", "shrunk": "--", "shrunk_lanczos": ":"}


class Shrinkage(TaskSettings):
    """Measure the error in the top eigenvalue of a logistic regression's Fisher matrix."""

    repeats: PositiveInt = 20
    """Batches that each error is averaged over."""


def shrinkage(settings: Shrinkage, folder: Path, progress: Progress) -> Report:
    """Plot and report each estimate's error for every spectrum, dimension and batch size."""
    torch.manual_seed(settings.seed)
    cases = list(itertools.product(_SPECTRA, _DIMENSIONS))
    rows = []
    with panels(folder / "shrinkage.png", 1, len(_SPECTRA), (5.5, 4.5)) as axes:
        for done, (spectrum, size) in enumerate(cases):
            errors = _relative_errors(torch.arange(1.0, size + 1) ** (-_SPECTRA[spectrum] / 2), settings.repeats)
            rows += [
                (spectrum, size, batch, *batch_errors)
                for batch, batch_errors in zip(_BATCH_SIZES, errors.tolist(), strict=True)
            ]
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


def _relative_errors(scales: Tensor, repeats: int) -> Tensor:
    """Return the mean relative error of the Fisher matrix's top eigenvalue, of shape (batch sizes, estimates).

    `scales` holds the standard deviation of each feature.
    """
    size = len(scales)
    weights = torch.randn(size) / scales.norm()

    def fisher(samples: int) -> Tensor:
        inputs = torch.randn(samples, size) * scales
        probability = torch.sigmoid(inputs @ weights)
        return inputs.T * (probability * (1 - probability)) @ inputs / samples

    def estimates(samples: int) -> list[float]:
        """Estimate the top eigenvalue from one batch, in the order of `_ESTIMATES`."""
        matrix = fisher(samples)
        all_eigenvalues = torch.linalg.eigvalsh(matrix)
        top_eigenvalues = [float(all_eigenvalues[-1])]
        for eigenvalues in (all_eigenvalues, lanczos(matrix.mv, torch.randn(size), 10)[0]):
            rho = shrinkage_intensity(eigenvalues, size, samples)
            top_eigenvalues.append((1 - rho) * top_eigenvalues[0] + rho * float(eigenvalues.sum()) / size)
        return top_eigenvalues

    true_top = torch.linalg.eigvalsh(fisher(_TRUE_SAMPLES))[-1]
    estimated_tops = torch.tensor([[estimates(samples) for _ in range(repeats)] for samples in _BATCH_SIZES])
    return (estimated_tops / true_top - 1).abs().mean(1)
