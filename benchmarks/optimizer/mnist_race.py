"""MNIST with one hidden layer: `kfac` beside AdamW, each tuned alike, in seconds of one core.

    python benchmarks/mnist_race.py [--data-dir DIR]

Tuning trains for about a second on 50,000 images and scores the other 10,000: random points of each grid on one seed,
and the best few on three more. The winner then trains on all 60,000 for several lengths, on five new seeds.
"""

import itertools
import random
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro
from record import once, show
from torch.nn.functional import cross_entropy

from curvrl.optim import NaturalGradient
from curvrl.tasks.classify import accuracy, make_network, shuffled_batches
from curvrl.tasks.datasets import Dataset, load_dataset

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
# kfac's defaults were chosen on the same split, so AdamW gets more points to make up for that.
POINTS = {"kfac": 16, "adamw": 64}
EPOCHS = {"kfac": (1, 1.25, 1.5, 2, 4), "adamw": (2, 2.25, 2.5, 3, 4, 8)}
TUNING_SECONDS = 1
FINALISTS = 4
SEEDS = range(10, 15)


def train(data, optimizer, options, epochs, seed):
    torch.manual_seed(seed)
    network = make_network("mnist", 28)
    options = dict(options)
    size, lr, power = (options.pop(name) for name in ("batch_size", "lr", "decay_power"))
    steps = round(epochs * len(data.train_labels) / size)
    if optimizer == "kfac":
        stepper = NaturalGradient(network, "kfac", lr, provider_options=options)
        warm_up = 1
    else:
        betas = (options.pop("beta1"), options.pop("beta2"))
        warm_up = 0.05 * steps
        stepper = torch.optim.AdamW(network.parameters(), lr, betas, fused=True, **options)

    def closure(images, labels):
        logits = network(images)
        return cross_entropy(logits, labels), logits

    started = time.process_time()
    batches = itertools.chain.from_iterable(shuffled_batches(len(data.train_labels), size) for _ in itertools.count())
    for step, rows in zip(range(steps), batches, strict=False):
        stepper.param_groups[0]["lr"] = lr * min((step + 1) / warm_up, 1) * (1 - step / steps) ** power
        batch = partial(closure, data.train_images.index_select(0, rows), data.train_labels[rows])
        if optimizer == "kfac":
            stepper.step(batch)
        else:
            stepper.zero_grad()
            batch()[0].backward()
            stepper.step()
    return {"seconds": round(time.process_time() - started, 3), "accuracy": accuracy(network, data)}


def tune(data, optimizer):
    images = data.train_images
    labels = data.train_labels
    split = Dataset(images[:50_000], labels[:50_000], images[50_000:], labels[50_000:])

    grid = GRIDS[optimizer]
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    epochs = {
        size: TUNING_SECONDS / min(train(split, optimizer, options, 1, 0)["seconds"] for _ in range(3))
        for size, options in {options["batch_size"]: options for options in points}.items()
    }

    def score(options, seeds):
        runs = [train(split, optimizer, options, epochs[options["batch_size"]], seed) for seed in seeds]
        return np.mean([run["accuracy"] for run in runs])

    ranked = sorted(random.Random(0).sample(points, POINTS[optimizer]), key=lambda options: -score(options, [0]))
    finalists = [{"options": options, "accuracy": score(options, [1, 2, 3])} for options in ranked[:FINALISTS]]
    return {"finalists": sorted(finalists, key=lambda finalist: -finalist["accuracy"])}


def main(data_dir: Path | None = None):
    torch.set_num_threads(1)
    data = load_dataset("mnist", data_dir)
    best = {name: once("mnist-race-tuning", partial(tune, data), optimizer=name)["finalists"][0] for name in GRIDS}
    print(best)
    runs = {(name, epochs): [] for name in GRIDS for epochs in EPOCHS[name]}
    for name in GRIDS:
        train(data, name, best[name]["options"], 0.1, 0)  # loads what the first step loads
    for seed, (name, epochs) in itertools.product(SEEDS, runs):  # in turns, so that the machine's pace hits all alike
        key = {"optimizer": name, "options": best[name]["options"], "epochs": epochs, "seed": seed}
        runs[name, epochs].append(once("mnist-race", partial(train, data), **key))
    rows = []
    for case, case_runs in runs.items():
        scores = [100 * run["accuracy"] for run in case_runs]
        seconds = np.median([run["seconds"] for run in case_runs])
        rows.append([*case, f"{np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f}", f"{seconds:.2f}"])
    show(["optimizer", "epochs", "test accuracy", "seconds"], rows)


if __name__ == "__main__":
    tyro.cli(main)
