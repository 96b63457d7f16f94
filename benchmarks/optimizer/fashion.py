"""Fashion-MNIST: AdaCurv beside Adam, `kfac` and the K-FAC of the ASDL package.

The part `small` trains the network of `curvrl task classify`. `author` trains that of the thesis's code with the rate
and betas that the thesis states, and `search` with the others that the code tries. Both take hours. `time` measures a
step on the two networks. Seconds are those of one core.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.common.bench import Bench, can_run
from benchmarks.common.results import Row, show
from benchmarks.defaults import OPTIMIZER
from benchmarks.optimizer._images import load_images
from curvrl.tasks.classify import Classify, accuracy, make_network, make_trainer, shuffled_batches
from curvrl.tasks.datasets import Dataset

Part = Literal["time", "small", "author", "search"]
#: A function that takes a step on images and labels, and one that ends an epoch.
Trainer = tuple[Callable[[Tensor, Tensor], object], Callable[[], object]]
BATCH_SIZE = 250
NO_SHRINKAGE = {"shrinkage": "off", "damping": 1e-4}


class Case(NamedTuple):
    optimizer: str
    lr: float
    options: Row


def adacurv(lr: float, beta: float) -> Case:
    return Case("adacurv-adam", lr, NO_SHRINKAGE | {"beta1": beta, "beta2": beta})


BASELINES = [Case("asdl", 1e-3, {}), Case("kfac", 1e-2, {}), Case("adam", 1e-3, {})]
CASES = {
    "small": [*BASELINES, Case("adacurv-adam", 1e-3, {})],
    "author": [adacurv(1e-3, 0.1), *BASELINES],
    "search": [
        Case("adam", 1e-2, {}),
        Case("adam", 5e-3, {}),
        adacurv(1e-3, 0.9),
        adacurv(5e-4, 0.1),
        adacurv(5e-4, 0.9),
    ],
}
#: The steps of warm-up and the timed steps. The two K-FACs are timed over one whole period between refreshes.
TIMED_STEPS = {"adacurv-adam": (1, 3), "asdl": (1, 10), "kfac": (33, 40), "adam": (1, 10)}


def build(network: str) -> nn.Module:
    torch.manual_seed(0)
    if network == "small":
        return make_network("fashion-mnist", 28)
    return nn.Sequential(  # ReLU after the pooling is the same function as before it, and cheaper
        *(nn.Conv2d(1, 32, 5), nn.MaxPool2d(3, 2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 5), nn.MaxPool2d(3, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(576, 1024), nn.ReLU(), nn.Linear(1024, 10)),
    )


def is_available(optimizer: str) -> bool:
    return optimizer != "asdl" or can_run("ASDL's K-FAC", "asdl")


def trainer(model: nn.Module, data: Dataset, case: Case) -> Trainer:
    if case.optimizer == "asdl":
        return asdl_trainer(model, case.lr)
    settings = Classify(optimizer=case.optimizer, lr=case.lr, provider_options=case.options)
    return make_trainer(settings, model, len(data.train_labels) // BATCH_SIZE)


def asdl_trainer(model: nn.Module, lr: float) -> Trainer:
    """Averaged factors that are refreshed every 10 steps, with the same normalised step and decay as AdaCurv."""
    import asdl

    config = asdl.PreconditioningConfig(
        data_size=BATCH_SIZE, damping=1e-3, ema_decay=0.1, preconditioner_upd_interval=10
    )
    maker = asdl.KfacGradientMaker(model, config)
    parameters = list(model.parameters())
    gradients: list[Tensor] = []
    epoch = 1
    precondition = maker.precondition

    def keep_gradients_and_precondition() -> None:
        gradients[:] = [parameter.grad.clone() for parameter in parameters]
        precondition()

    def step(images: Tensor, labels: Tensor) -> None:
        model.zero_grad()
        maker.setup_loss_call(cross_entropy, maker.setup_model_call(model, images), labels)
        maker.forward_and_backward()
        with torch.no_grad():
            pairs = zip(parameters, gradients, strict=True)
            decrement = sum((parameter.grad * gradient).sum() for parameter, gradient in pairs)
            step_length = (lr / epoch**0.5 / decrement).sqrt()
            for parameter in parameters:
                parameter -= step_length * parameter.grad

    def end_epoch() -> None:
        nonlocal epoch
        epoch += 1

    maker.precondition = keep_gradients_and_precondition
    return step, end_epoch


def batches(data: Dataset) -> Iterator[tuple[Tensor, Tensor]]:
    for indices in shuffled_batches(len(data.train_labels), BATCH_SIZE):
        yield data.train_images[indices], data.train_labels[indices]


def train(data: Dataset, network: str, optimizer: str, lr: float, options: Row, epochs: int) -> Row:
    started = time.process_time()
    model = build(network)
    step, end_epoch = trainer(model, data, Case(optimizer, lr, options))
    accuracies = []
    for epoch in range(1, epochs + 1):
        for batch in batches(data):
            step(*batch)
        end_epoch()
        accuracies.append(accuracy(model, data))
        print(f"{optimizer}, epoch {epoch}: {accuracies[-1]:.2%}", flush=True)
    return {"accuracies": accuracies, "seconds": round(time.process_time() - started, 1)}


def time_steps(data: Dataset, network: str, optimizer: str) -> Row:
    warm_up_steps, timed_steps = TIMED_STEPS[optimizer]
    options = NO_SHRINKAGE if optimizer == "adacurv-adam" else {}
    step, _ = trainer(build(network), data, Case(optimizer, 1e-3, options))
    stream = batches(data)
    for batch in itertools.islice(stream, warm_up_steps):
        step(*batch)
    started = time.process_time()
    for batch in itertools.islice(stream, timed_steps):
        step(*batch)
    return {"milliseconds": round(1000 * (time.process_time() - started) / timed_steps, 1)}


def show_step_times(bench: Bench, data: Dataset) -> None:
    row = partial(bench.results("fashion-steps", OPTIMIZER).once, partial(time_steps, data))
    optimizers = list(filter(is_available, TIMED_STEPS))
    lines = [
        [network, *(row(network=network, optimizer=optimizer)["milliseconds"] for optimizer in optimizers)]
        for network in bench.few(("small", "author"))
    ]
    show(["milliseconds a step", *optimizers], lines)


def show_accuracies(bench: Bench, data: Dataset, part: str, epochs: int) -> None:
    results = bench.results("fashion", OPTIMIZER)
    network = "small" if part == "small" else "author"
    lines = []
    for case in CASES[part]:
        if is_available(case.optimizer):
            row = results.once(partial(train, data), network=network, **case._asdict(), epochs=epochs)
            percentages = [f"{100 * score:.2f}" for score in (row["accuracies"][-1], max(row["accuracies"]))]
            lines.append([case.optimizer, case.lr, case.options.get("beta1"), *percentages, row["seconds"]])
    show([network, "rate", "betas", f"accuracy after {epochs} epochs", "best epoch's", "seconds"], lines)


@contextmanager
def no_profiler_range(name: str) -> Iterator[None]:
    """Stands in for `nvtx.range`, by which ASDL marks its work for a profiler that CPU builds of torch lack."""
    yield


def main(
    bench: Bench, parts: tuple[Part, ...] = ("time", "small"), epochs: int = 10, data_dir: Path | None = None
) -> None:
    data = load_images(bench, "fashion-mnist", data_dir)
    with mock.patch("torch.cuda.nvtx.range", no_profiler_range):
        for part in parts:
            if part == "time":
                show_step_times(bench, data)
            else:
                show_accuracies(bench, data, part, bench.size(epochs, 1))
