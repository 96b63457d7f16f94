"""MNIST with one hidden layer: `kfac` beside AdamW, each tuned alike, in seconds of one core.

Tuning trains for about a second on 50,000 images and scores the other 10,000: random points of each grid on one seed,
and the best few on three more. The winner then trains on all 60,000 for several lengths, on five new seeds.
"""

import itertools
import random
import statistics
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.common.bench import Bench
from benchmarks.common.results import Row, show
from benchmarks.defaults import OPTIMIZER
from benchmarks.optimizer._images import load_images
from curvrl.optim import NaturalGradient
from curvrl.tasks.classify import accuracy, make_network, shuffled_batches
from curvrl.tasks.datasets import Dataset

GRIDS = {
    "kfac": {
        "batch_size": (500,),
        "lr": (0.08, 0.12, 0.18),
        "decay_power": (1.5, 2),
        "output_damping": (0.003, 0.01),
        "rank": (8, 16),
    },
    "adamw": {
        "batch_size": (128, 256, 512),
        "lr": (0.005, 0.01, 0.02),
        "decay_power": (1, 1.5),
        "beta1": (0.8, 0.9),
        "beta2": (0.99, 0.999),
        "weight_decay": (0.03, 0.1),
    },
}
#: kfac's defaults were chosen on the same split, so AdamW gets more trials to make up for that.
TRIALS = {"kfac": 16, "adamw": 64}
EPOCHS = {"kfac": (1, 1.25, 1.5, 2, 4), "adamw": (2, 2.25, 2.5, 3, 4, 8)}
TUNING_SECONDS = 1
FINALISTS = 4
SEEDS = range(10, 15)


def train(data: Dataset, optimizer: str, options: Row, epochs: float, seed: int) -> Row:
    torch.manual_seed(seed)
    network = make_network("mnist", 28)
    options = dict(options)
    batch_size = options.pop("batch_size")
    lr = options.pop("lr")
    decay_power = options.pop("decay_power")
    samples = len(data.train_labels)
    steps = max(round(epochs * samples / batch_size), 1)
    if optimizer == "kfac":
        torch_optimizer = NaturalGradient(network, "kfac", lr, provider_options=options)
        warm_up_steps = 1
    else:
        betas = (options.pop("beta1"), options.pop("beta2"))
        torch_optimizer = torch.optim.AdamW(network.parameters(), lr, betas, fused=True, **options)
        warm_up_steps = 0.05 * steps

    def loss_and_logits(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = network(images)
        return cross_entropy(logits, labels), logits

    started = time.process_time()
    batches = itertools.chain.from_iterable(shuffled_batches(samples, batch_size) for _ in itertools.count())
    for step, indices in enumerate(itertools.islice(batches, steps)):
        warm_up = min((step + 1) / warm_up_steps, 1)
        torch_optimizer.param_groups[0]["lr"] = lr * warm_up * (1 - step / steps) ** decay_power
        closure = partial(loss_and_logits, data.train_images.index_select(0, indices), data.train_labels[indices])
        if optimizer == "kfac":
            torch_optimizer.step(closure)
        else:
            torch_optimizer.zero_grad()
            closure()[0].backward()
            torch_optimizer.step()
    return {"seconds": round(time.process_time() - started, 3), "accuracy": accuracy(network, data)}


def tune(bench: Bench, data: Dataset, optimizer: str) -> Row:
    images = data.train_images
    labels = data.train_labels
    cut = len(labels) * 5 // 6
    split = Dataset(images[:cut], labels[:cut], images[cut:], labels[cut:])
    grid = GRIDS[optimizer]
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]

    epochs_by_batch_size = {}
    for batch_size, options in {point["batch_size"]: point for point in points}.items():
        epoch_seconds = min(train(split, optimizer, options, 1, 0)["seconds"] for _ in range(bench.size(3, 1)))
        epochs_by_batch_size[batch_size] = 1 if bench.tiny else TUNING_SECONDS / epoch_seconds

    def score(options: Row, seeds: Sequence[int]) -> float:
        epochs = epochs_by_batch_size[options["batch_size"]]
        return statistics.fmean(train(split, optimizer, options, epochs, seed)["accuracy"] for seed in seeds)

    trials = bench.few(random.Random(0).sample(points, TRIALS[optimizer]))
    ranked = sorted(trials, key=lambda options: -score(options, [0]))
    finalists = [{"options": options, "accuracy": score(options, [1, 2, 3])} for options in ranked[:FINALISTS]]
    return {"finalists": sorted(finalists, key=lambda finalist: -finalist["accuracy"])}


def main(bench: Bench, data_dir: Path | None = None) -> None:
    data = load_images(bench, "mnist", data_dir)
    tuning = bench.results("mnist-race-tuning", OPTIMIZER)
    best_options = {}
    for optimizer in GRIDS:
        winner = tuning.once(partial(tune, bench, data), optimizer=optimizer)["finalists"][0]
        best_options[optimizer] = winner["options"]
        print(f"{optimizer}: {winner['options']}")
        train(data, optimizer, winner["options"], 0.1, 0)  # loads what the first step loads

    results = bench.results("mnist-race", OPTIMIZER)
    runs = {(optimizer, epochs): [] for optimizer in GRIDS for epochs in bench.few(EPOCHS[optimizer])}
    for seed in bench.few(SEEDS, 2):  # the cases take turns, so that a change in the machine's speed affects all alike
        for optimizer, epochs in runs:
            key = {"optimizer": optimizer, "options": best_options[optimizer], "epochs": epochs, "seed": seed}
            runs[optimizer, epochs].append(results.once(partial(train, data), **key))
    lines = []
    for case, rows in runs.items():
        scores = [100 * row["accuracy"] for row in rows]
        seconds = statistics.median(row["seconds"] for row in rows)
        lines.append([*case, f"{statistics.fmean(scores):.2f} ± {statistics.stdev(scores):.2f}", f"{seconds:.2f}"])
    show(["optimizer", "epochs", "test accuracy", "seconds"], lines)
