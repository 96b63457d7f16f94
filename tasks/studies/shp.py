"""The two MNIST experiments of Duersch and Catanach, on a classifier small enough for a dense Hessian."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from curvrl.common.plots import panels
from curvrl.linalg import finite_difference_hessian
from curvrl.optim import SHPScheduler
from curvrl.tasks.classify import accuracy
from curvrl.tasks.datasets import Dataset, load_dataset
from curvrl.tasks.report import Progress, Report, TaskSettings, log_series

_BATCH = 60
_WINDOW = 240
_FIRST_RATE = 1e-3
_CHECK_EVERY = 4
_CHECK_SAMPLES = 800
_SIDE = 7
_HIDDEN = 12


class Shp(TaskSettings):
    """Train by SGD at SHP's rate and at a fixed one, and check SHP's h_max by finite differences."""

    dataset: Literal["mnist", "digits"] = "mnist"
    """digits needs no download."""
    data_dir: Path | None = None
    """Read the data set's files from here, and download nothing."""
    windows: PositiveInt = 40
    """Windows of 240 steps."""


def shp(settings: Shp, folder: Path, progress: Progress) -> Report:
    data = load_dataset(settings.dataset, settings.data_dir)
    train, test = (adaptive_avg_pool2d(images, _SIDE).flatten(1) for images in (data.train_images, data.test_images))
    data = data._replace(train_images=train, test_images=test)
    torch.manual_seed(settings.seed)
    adaptive = nn.Sequential(nn.Linear(_SIDE**2, _HIDDEN), nn.Tanh(), nn.Linear(_HIDDEN, 10))
    fixed = copy.deepcopy(adaptive)
    optimizer = torch.optim.SGD(adaptive.parameters(), _FIRST_RATE)
    scheduler = SHPScheduler(optimizer, _WINDOW, rest=0)
    means = _windows(adaptive, data, optimizer, scheduler)
    fixed_means = _windows(fixed, data, torch.optim.SGD(fixed.parameters(), _FIRST_RATE))

    rows = []
    for window, mean, _ in zip(range(1, settings.windows + 1), means, fixed_means, strict=False):
        is_due = window % _CHECK_EVERY == 0 or window == settings.windows
        check = _top_eigenvalue(adaptive, mean, data) if is_due else None
        rate = float(scheduler.get_last_lr()[0])
        rows.append((window, scheduler.h_max, check, rate, accuracy(adaptive, data), accuracy(fixed, data)))
        progress(window, settings.windows)
    windows, h_max, checks, rates, scores, fixed_scores = zip(*rows, strict=True)
    series = {
        "provider/h_max": [value or 0.0 for value in h_max],
        "train/learning_rate": rates,
        "test/accuracy": scores,
    }
    log_series(folder, "shp", windows, series)
    log_series(folder, "fixed", windows, {"test/accuracy": fixed_scores})
    with panels(folder / "shp.png", 1, 3) as axes:
        axes[0].semilogy(windows, h_max, ".-", label="SHP")
        axes[0].semilogy(windows, checks, "o", label="finite differences")
        for panel, own, other in ((axes[1], rates, [_FIRST_RATE] * len(rates)), (axes[2], scores, fixed_scores)):
            panel.plot(windows, own, label="SHP's rate")
            panel.plot(windows, other, label="fixed rate")
        for panel, quantity in zip(axes, ("top eigenvalue", "learning rate", "test accuracy"), strict=True):
            panel.set(xlabel="window", ylabel=quantity)
            panel.legend()
    header = ("window", "h_max", "finite_differences", "rate", "accuracy", "fixed_rate_accuracy")
    return Report(header, [row for row in rows if row[2] is not None])


def _windows(
    network: nn.Module, data: Dataset, optimizer: torch.optim.SGD, scheduler: SHPScheduler | None = None
) -> Iterator[Tensor]:
    """Train for ever, giving the mean of the parameters over each window."""
    while True:
        visited = []
        for rows in torch.randint(len(data.train_labels), (_WINDOW, _BATCH)):
            visited.append(parameters_to_vector(network.parameters()).detach())
            optimizer.zero_grad()
            cross_entropy(network(data.train_images[rows]), data.train_labels[rows]).backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
        yield torch.stack(visited).mean(0)


def _top_eigenvalue(network: nn.Module, params: Tensor, data: Dataset) -> float:
    probe = copy.deepcopy(network).double()
    rows = torch.randperm(len(data.train_labels))[:_CHECK_SAMPLES]
    images = data.train_images[rows].double()
    labels = data.train_labels[rows]

    def gradient(at: Tensor) -> Tensor:
        vector_to_parameters(at, probe.parameters())
        return parameters_to_vector(torch.autograd.grad(cross_entropy(probe(images), labels), list(probe.parameters())))

    return float(torch.linalg.eigvalsh(finite_difference_hessian(gradient, params.double()))[-1])
