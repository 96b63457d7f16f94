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

_BATCH_SIZE = 60
_WINDOW = 240  # steps
_INITIAL_LR = 1e-3
_CHECK_EVERY = 4  # windows between finite-difference checks
_CHECK_SAMPLES = 800
_IMAGE_SIDE = 7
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
    """Train two copies of a network, at SHP's learning rate and at a fixed one, and report the checked windows."""
    data = load_dataset(settings.dataset, settings.data_dir)
    train, test = (
        adaptive_avg_pool2d(images, _IMAGE_SIDE).flatten(1) for images in (data.train_images, data.test_images)
    )
    data = data._replace(train_images=train, test_images=test)
    torch.manual_seed(settings.seed)
    shp_network = nn.Sequential(nn.Linear(_IMAGE_SIDE**2, _HIDDEN), nn.Tanh(), nn.Linear(_HIDDEN, 10))
    fixed_network = copy.deepcopy(shp_network)
    optimizer = torch.optim.SGD(shp_network.parameters(), _INITIAL_LR)
    scheduler = SHPScheduler(optimizer, _WINDOW, rest=0)
    shp_training = _train_in_windows(shp_network, data, optimizer, scheduler)
    fixed_training = _train_in_windows(fixed_network, data, torch.optim.SGD(fixed_network.parameters(), _INITIAL_LR))

    rows = []
    for window, mean_params, _ in zip(range(1, settings.windows + 1), shp_training, fixed_training, strict=False):
        is_due = window % _CHECK_EVERY == 0 or window == settings.windows
        eigenvalue = _top_eigenvalue(shp_network, mean_params, data) if is_due else None
        rate = float(scheduler.get_last_lr()[0])
        rows.append(
            (window, scheduler.h_max, eigenvalue, rate, accuracy(shp_network, data), accuracy(fixed_network, data))
        )
        progress(window, settings.windows)
    windows, h_max, eigenvalues, rates, accuracies, fixed_accuracies = zip(*rows, strict=True)
    series = {
        "provider/h_max": [value or 0.0 for value in h_max],
        "train/learning_rate": rates,
        "test/accuracy": accuracies,
    }
    log_series(folder, "shp", windows, series)
    log_series(folder, "fixed", windows, {"test/accuracy": fixed_accuracies})
    with panels(folder / "shp.png", 1, 3) as axes:
        axes[0].semilogy(windows, h_max, ".-", label="SHP")
        axes[0].semilogy(windows, eigenvalues, "o", label="finite differences")
        for panel, shp_curve, fixed_curve in (
            (axes[1], rates, [_INITIAL_LR] * len(rates)),
            (axes[2], accuracies, fixed_accuracies),
        ):
            panel.plot(windows, shp_curve, label="SHP's rate")
            panel.plot(windows, fixed_curve, label="fixed rate")
        for panel, y_label in zip(axes, ("top eigenvalue", "learning rate", "test accuracy"), strict=True):
            panel.set(xlabel="window", ylabel=y_label)
            panel.legend()
    header = ("window", "h_max", "finite_differences", "rate", "accuracy", "fixed_rate_accuracy")
    return Report(header, [row for row in rows if row[2] is not None])


def _train_in_windows(
    network: nn.Module, data: Dataset, optimizer: torch.optim.SGD, scheduler: SHPScheduler | None = None
) -> Iterator[Tensor]:
    """Train without end, and after each window yield the flat parameters averaged over its steps."""
    while True:
        visited = []
        for rows in torch.randint(len(data.train_labels), (_WINDOW, _BATCH_SIZE)):
            visited.append(parameters_to_vector(network.parameters()).detach())
            optimizer.zero_grad()
            cross_entropy(network(data.train_images[rows]), data.train_labels[rows]).backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
        yield torch.stack(visited).mean(0)


def _top_eigenvalue(network: nn.Module, params: Tensor, data: Dataset) -> float:
    """Return the top eigenvalue of the loss's finite-difference Hessian at `params`, on a random sample of images."""
    probe = copy.deepcopy(network).double()
    rows = torch.randperm(len(data.train_labels))[:_CHECK_SAMPLES]
    images = data.train_images[rows].double()
    labels = data.train_labels[rows]

    def gradient(point: Tensor) -> Tensor:
        vector_to_parameters(point, probe.parameters())
        return parameters_to_vector(torch.autograd.grad(cross_entropy(probe(images), labels), list(probe.parameters())))

    return float(torch.linalg.eigvalsh(finite_difference_hessian(gradient, params.double()))[-1])
