"""Fashion-MNIST: AdaCurv beside Adam and the K-FAC of the ASDL package, on one network and the same batches.

python benchmarks/fashion.py [--epochs E] [--data-dir DIR]
"""

import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import asdl
import torch
import tyro
from record import once, show
from torch.nn.functional import cross_entropy

from curvrl.tasks.classify import Classify, accuracy, classify, make_network, shuffled_batches
from curvrl.tasks.datasets import load_dataset

BATCH_SIZE = 250
CASES = (("k-fac", 1e-3), ("adam", 1e-3), ("adacurv-adam", 1e-3))


def ours(data_dir, optimizer, epochs, lr):
    settings = Classify(
        dataset="fashion-mnist", data_dir=data_dir, optimizer=optimizer, batch_size=BATCH_SIZE, epochs=epochs, lr=lr
    )
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        report = classify(settings, Path(folder), lambda *_: None)
    return {"accuracies": [row[2] for row in report.rows], "seconds": round(time.process_time() - started, 1)}


@mock.patch("torch.cuda.nvtx.range", nullcontext)  # ASDL marks its work for a profiler that CPU builds lack
def kfac(data_dir, optimizer, epochs, lr):
    """Averaged factors that are renewed every 10 steps, with the same normalised step and decay as AdaCurv."""
    started = time.process_time()
    data = load_dataset("fashion-mnist", data_dir)
    torch.manual_seed(0)
    network = make_network("fashion-mnist", 28)
    config = asdl.PreconditioningConfig(
        data_size=BATCH_SIZE, damping=1e-3, ema_decay=0.1, preconditioner_upd_interval=10
    )
    maker = asdl.KfacGradientMaker(network, config)
    parameters, accuracies, plain = list(network.parameters()), [], []
    precondition = maker.precondition

    def keep_plain_gradient():
        plain[:] = [parameter.grad.clone() for parameter in parameters]
        precondition()

    maker.precondition = keep_plain_gradient
    for epoch in range(1, epochs + 1):
        for batch in shuffled_batches(len(data.train_labels), BATCH_SIZE):
            network.zero_grad()
            logits = maker.setup_model_call(network, data.train_images[batch])
            maker.setup_loss_call(cross_entropy, logits, data.train_labels[batch])
            maker.forward_and_backward()
            with torch.no_grad():
                decrement = sum((own.grad * gradient).sum() for own, gradient in zip(parameters, plain, strict=True))
                for own in parameters:
                    own -= (lr / epoch**0.5 / decrement).sqrt() * own.grad
        accuracies.append(accuracy(network, data))
    return {"accuracies": accuracies, "seconds": round(time.process_time() - started, 1)}


def main(epochs: int = 10, data_dir: Path | None = None):
    rows = []
    for name, lr in CASES:
        train = partial(kfac if name == "k-fac" else ours, data_dir)
        row = once("fashion", train, optimizer=name, epochs=epochs, lr=lr)
        rows.append(
            [name, lr, f"{100 * row['accuracies'][-1]:.2f}", f"{100 * max(row['accuracies']):.2f}", row["seconds"]]
        )
    show(["optimizer", "rate", f"accuracy after {epochs} epochs", "best epoch's", "seconds"], rows)


if __name__ == "__main__":
    tyro.cli(main)
