"""Image classification with any provider or a first-order baseline (thesis 5.3, table D.1)."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from curvrl.common.devices import choose_device
from curvrl.common.events import SECONDS_TAG, EventWriter
from curvrl.common.plots import literal, panels
from curvrl.common.settings import DEVICE_PATTERN, flat_settings
from curvrl.errors import require, require_choice
from curvrl.optim import NaturalGradient, SHPScheduler
from curvrl.providers.registry import BUILT_IN
from curvrl.tasks.datasets import Dataset, load_dataset
from curvrl.tasks.report import Progress, Report, TaskSettings

_FIRST_ORDER: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": torch.optim.Adam,
    "amsgrad": lambda parameters, lr: torch.optim.Adam(parameters, lr, amsgrad=True),
    "adagrad": torch.optim.Adagrad,
    "sgd": lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.9),
    "sgd-shp": torch.optim.SGD,
}


class Classify(TaskSettings):
    """Train an image classifier."""

    dataset: Literal["mnist", "fashion-mnist", "svhn", "digits"] = "mnist"
    """digits needs no download."""
    data_dir: Path | None = None
    """Read the data set's files from here, and download nothing."""
    optimizer: str = "adacurv-adam"
    """A provider's name or module:Class, or adam, amsgrad, adagrad, sgd or sgd-shp."""
    batch_size: PositiveInt = 500
    """Images in each step."""
    epochs: PositiveInt = 10
    """Passes over the training images."""
    lr: PositiveFloat | None = None
    """The initial learning rate, which decays as 1/sqrt(epoch). By default the thesis's, or 0.01 for kfac."""
    provider_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the provider, such as lag_rule=optimal shrinkage=off."""
    device: str = Field("auto", pattern=DEVICE_PATTERN)
    """auto, cpu or cuda. auto takes a GPU for the convolutional network."""


def classify(settings: Classify, folder: Path, progress: Progress) -> Report:
    """Train the classifier, write its events and accuracy plot to `folder`, and report one row per epoch."""
    name = settings.optimizer
    if ":" not in name:
        require_choice("optimizer", name, [*BUILT_IN, *_FIRST_ORDER])
    require(name not in _FIRST_ORDER or not settings.provider_options, f"{name} takes no provider options.")
    device = choose_device(settings.device, gains_from_gpu=settings.dataset == "fashion-mnist")
    data = Dataset(*(tensor.to(device) for tensor in load_dataset(settings.dataset, settings.data_dir)))
    torch.manual_seed(settings.seed)
    network = make_network(settings.dataset, data.train_images.shape[-1]).to(device)
    batches_per_epoch = math.ceil(len(data.train_labels) / settings.batch_size)
    step, end_epoch = make_trainer(settings, network, batches_per_epoch)

    rows: list[tuple[int, float, float, float]] = []
    with closing(EventWriter(folder)) as events:
        events.add_settings(flat_settings(settings.model_dump(mode="json", exclude={"data_dir"})))
        seconds = 0.0
        for epoch in range(settings.epochs):
            started = time.perf_counter()
            losses = []
            for batch in shuffled_batches(len(data.train_labels), settings.batch_size):
                losses.append(step(data.train_images[batch], data.train_labels[batch]))
                progress(epoch * batches_per_epoch + len(losses), settings.epochs * batches_per_epoch)
            loss = float(torch.stack(losses).mean())
            seconds += time.perf_counter() - started
            test_accuracy = accuracy(network, data)
            rows.append((epoch + 1, loss, test_accuracy, seconds))
            metrics = {"train/loss": loss, "test/accuracy": test_accuracy, SECONDS_TAG: seconds}
            events.add((epoch + 1) * batches_per_epoch, metrics | end_epoch())
    epochs, _, accuracies, times = zip(*rows, strict=True)
    with panels(folder / "accuracy.png", 1, 2) as axes:
        for panel, x_values, x_label in zip(axes, (epochs, times), ("epoch", "seconds"), strict=True):
            panel.plot(x_values, accuracies, marker="o")
            panel.set(title=literal(f"{settings.dataset}, {name}"), xlabel=x_label, ylabel="test accuracy")
    summary = {"test_accuracy": accuracies[-1], "train_seconds": seconds}
    return Report(("epoch", "train_loss", "test_accuracy", "seconds"), rows, summary=summary)


def make_network(dataset: str, side: int) -> nn.Module:
    """Build a CNN for Fashion-MNIST and a one-hidden-layer MLP otherwise. Images are `side` by `side` pixels."""
    if dataset == "fashion-mnist":
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * math.ceil(side / 4) ** 2, 128), nn.ReLU()),
            nn.Linear(128, 10),
        )
    hidden = 256 if dataset == "svhn" else 100
    return nn.Sequential(nn.Flatten(), nn.Linear(side * side, hidden), nn.ReLU(), nn.Linear(hidden, 10))


def shuffled_batches(count: int, size: int) -> list[Tensor]:
    """Shuffle the indices 0 to `count` - 1 and split them into batches of at most `size`.

    The batches are nearly equal in size: a small last one would take a full step with a poor curvature estimate.
    """
    return list(torch.randperm(count).tensor_split(math.ceil(count / size)))


@torch.no_grad()
def accuracy(network: nn.Module, data: Dataset) -> float:
    """Return the fraction of test images that are classified correctly."""
    predictions = torch.cat([network(images).argmax(1) for images in data.test_images.split(1000)])
    return int((predictions == data.test_labels).sum()) / len(predictions)


def make_trainer(
    settings: Classify, network: nn.Module, batches: int
) -> tuple[Callable[[Tensor, Tensor], Tensor], Callable[[], dict[str, float]]]:
    """Build the optimizer and its learning-rate schedule for epochs of `batches` steps.

    Returns:
        `step(images, labels)`, which takes one optimizer step and returns the loss, and `end_epoch()`, which
        advances the schedule and returns the metrics to log.
    """
    name = settings.optimizer
    lr = settings.lr or _default_learning_rate(settings.optimizer, settings.batch_size)
    if name in _FIRST_ORDER:
        optimizer = _FIRST_ORDER[name](network.parameters(), lr)
    else:
        optimizer = NaturalGradient(network, name, lr, provider_options=settings.provider_options)
    shp_scheduler = decay_scheduler = None
    if name == "sgd-shp":
        assert isinstance(optimizer, torch.optim.SGD)
        shp_scheduler = SHPScheduler(optimizer, window=min(max(batches // 4, 100), 240))
    else:
        decay_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: (epoch + 1) ** -0.5)

    def step(images: Tensor, labels: Tensor) -> Tensor:
        def closure() -> tuple[Tensor, Tensor]:
            logits = network(images)
            return cross_entropy(logits, labels), logits

        if isinstance(optimizer, NaturalGradient):
            return optimizer.step(closure)
        optimizer.zero_grad()
        loss = closure()[0]
        loss.backward()
        optimizer.step()
        if shp_scheduler:
            shp_scheduler.step()
        return loss.detach()

    def end_epoch() -> dict[str, float]:
        stats = {f"provider/{key}": value for key, value in getattr(optimizer, "stats", {}).items()}
        stats["train/learning_rate"] = optimizer.param_groups[0]["lr"]
        if decay_scheduler:
            decay_scheduler.step()
        return stats

    return step, end_epoch


def _default_learning_rate(optimizer: str, batch_size: int) -> float:
    """Return the learning rate of the thesis's table D.1, or 0.01 for K-FAC."""
    if optimizer in ("adacurv-adam", "adacurv-amsgrad") and batch_size <= 250:
        return 1e-4 if batch_size <= 125 else 5e-4
    return 1e-2 if optimizer == "kfac" else 1e-3
