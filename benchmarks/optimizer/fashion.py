"""Fashion-MNIST: AdaCurv beside Adam, `kfac` and the K-FAC of the ASDL package, on the same network and batches.

    python benchmarks/fashion.py [--parts time small author search] [--epochs E] [--data-dir DIR]

`small` trains the network of `curvrl task classify`. `author` trains that of the thesis's code with the rate and betas
that the thesis states, and `search` with the others that the code tries. Both take hours. `time` measures a step on the
two networks. Seconds are those of one core.
"""

import itertools
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import asdl
import torch
import tyro
from record import once, show
from torch import nn
from torch.nn.functional import cross_entropy

from curvrl.tasks.classify import Classify, accuracy, make_network, make_trainer, shuffled_batches
from curvrl.tasks.datasets import load_dataset

BATCH_SIZE = 250
UNSHRUNK = {"shrinkage": "off", "damping": 1e-4}
NETWORKS = ("small", "author")


def adacurv(lr, beta):
    return "adacurv-adam", lr, UNSHRUNK | {"beta1": beta, "beta2": beta}


RIVALS = [("asdl", 1e-3, {}), ("kfac", 1e-2, {}), ("adam", 1e-3, {})]
CASES = {
    "small": [*RIVALS, ("adacurv-adam", 1e-3, {})],
    "author": [adacurv(1e-3, 0.1), *RIVALS],
    "search": [("adam", 1e-2, {}), ("adam", 5e-3, {}), adacurv(1e-3, 0.9), adacurv(5e-4, 0.1), adacurv(5e-4, 0.9)],
}
# The steps left untimed and then timed: for the two K-FACs, one whole period between refreshes.
TIMED = [("adacurv-adam", UNSHRUNK, 1, 3), ("asdl", {}, 1, 10), ("kfac", {}, 33, 40), ("adam", {}, 1, 10)]


def build(network):
    torch.manual_seed(0)
    if network == "small":
        return make_network("fashion-mnist", 28)
    return nn.Sequential(  # ReLU after the pooling is the same function as before it, and cheaper
        *(nn.Conv2d(1, 32, 5), nn.MaxPool2d(3, 2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 5), nn.MaxPool2d(3, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(576, 1024), nn.ReLU(), nn.Linear(1024, 10)),
    )


def trainer(model, optimizer, lr, options):
    """A function that takes a step, and one that ends an epoch."""
    if optimizer == "asdl":
        return asdl_trainer(model, lr)
    return make_trainer(Classify(optimizer=optimizer, lr=lr, provider_options=options), model, 60_000 // BATCH_SIZE)


def asdl_trainer(model, lr):
    """Averaged factors that are renewed every 10 steps, with the same normalised step and decay as AdaCurv."""
    config = asdl.PreconditioningConfig(
        data_size=BATCH_SIZE, damping=1e-3, ema_decay=0.1, preconditioner_upd_interval=10
    )
    maker = asdl.KfacGradientMaker(model, config)
    parameters = list(model.parameters())
    plain = []
    rates = [lr]
    precondition = maker.precondition

    def keep_plain_gradient():
        plain[:] = [parameter.grad.clone() for parameter in parameters]
        precondition()

    def step(images, labels):
        model.zero_grad()
        maker.setup_loss_call(cross_entropy, maker.setup_model_call(model, images), labels)
        maker.forward_and_backward()
        with torch.no_grad():
            decrement = sum(
                (parameter.grad * gradient).sum() for parameter, gradient in zip(parameters, plain, strict=True)
            )
            for parameter in parameters:
                parameter -= (rates[-1] / decrement).sqrt() * parameter.grad

    maker.precondition = keep_plain_gradient
    return step, lambda: rates.append(lr / (len(rates) + 1) ** 0.5)


def batches(data):
    return ((data.train_images[rows], data.train_labels[rows]) for rows in shuffled_batches(60_000, BATCH_SIZE))


def train(data, network, optimizer, lr, options, epochs):
    started = time.process_time()
    model = build(network)
    accuracies = []
    step, end_epoch = trainer(model, optimizer, lr, options)
    for _ in range(epochs):
        for batch in batches(data):
            step(*batch)
        end_epoch()
        accuracies.append(accuracy(model, data))
        print(f"{optimizer}, epoch {len(accuracies)}: {accuracies[-1]:.2%}", flush=True)
    return {"accuracies": accuracies, "seconds": round(time.process_time() - started, 1)}


def step_milliseconds(data, network):
    times = {}
    for optimizer, options, untimed, timed in TIMED:
        step = trainer(build(network), optimizer, 1e-3, options)[0]
        stream = batches(data)
        for count in (untimed, timed):
            started = time.process_time()
            for batch in itertools.islice(stream, count):
                step(*batch)
        times[optimizer] = round(1000 * (time.process_time() - started) / timed, 1)
    return {"milliseconds": times}


@mock.patch("torch.cuda.nvtx.range", nullcontext)  # ASDL marks its work for a profiler that CPU builds lack
def run(parts, epochs, data):
    if "time" in parts:
        times = {name: once("fashion-steps", partial(step_milliseconds, data), network=name) for name in NETWORKS}
        rows = [[name, *row["milliseconds"].values()] for name, row in times.items()]
        show(["milliseconds a step", *(case[0] for case in TIMED)], rows)
    for part in [part for part in parts if part != "time"]:
        network = "small" if part == "small" else "author"
        rows = []
        for name, lr, options in CASES[part]:
            key = {"network": network, "optimizer": name, "lr": lr, "options": options, "epochs": epochs}
            row = once("fashion", partial(train, data), **key)
            scores = [f"{100 * score:.2f}" for score in (row["accuracies"][-1], max(row["accuracies"]))]
            rows.append([name, lr, options.get("beta1", ""), *scores, row["seconds"]])
        show([network, "rate", "betas", f"accuracy after {epochs} epochs", "best epoch's", "seconds"], rows)


def main(parts: tuple[str, ...] = ("time", "small"), epochs: int = 10, data_dir: Path | None = None):
    torch.set_num_threads(1)
    run(parts, epochs, load_dataset("fashion-mnist", data_dir))


if __name__ == "__main__":
    tyro.cli(main)
