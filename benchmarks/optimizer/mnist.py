"""The thesis's tables 5.1 and 5.2 and figure 5.3: MNIST after 10 epochs.

    python benchmarks/mnist.py [--tables seeds 5.1 5.2] [--batches B...] [--data-dir DIR]

`seeds` is the default optimizers at batch 500 on three seeds. Seconds are those of the processor.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import tyro
from record import FIGURES, once, recorded, show

from curvrl.common.plots import panels
from curvrl.tasks.classify import Classify, classify

FORMS = ("adacurv-adam", "adacurv-amsgrad", "adacurv-adagrad")
VARIANTS = {
    "": {},
    "damping 0.01": {"damping": 0.01},
    "optimal": {"lag_rule": "optimal", "shrinkage": "off", "damping": 1e-4},
    "optimal, shrunk": {"lag_rule": "optimal", "shrinkage": "lanczos", "damping": 0},
    "approximate": {"shrinkage": "off", "damping": 1e-4},
}
ADAM_RATES = (3e-3, 1e-2, 3e-2)
COLUMNS = {
    "seeds": [("adacurv-amsgrad", ""), ("adacurv-adam", ""), ("cg", "damping 0.01")],
    "5.1": [
        *((form, "optimal") for form in FORMS),
        *((name, "") for name in ("cg", "adam", "amsgrad", "adagrad", "sgd")),
    ],
    "5.2": [(form, variant) for variant in ("optimal", "optimal, shrunk", "approximate") for form in FORMS],
}


def train(data_dir, optimizer, variant, batch_size, seed, lr):
    settings = Classify(
        data_dir=data_dir,
        optimizer=optimizer,
        provider_options=VARIANTS[variant],
        batch_size=batch_size,
        seed=seed,
        lr=lr,
    )
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        report = classify(settings, Path(folder), lambda *_: None)
    return {"accuracies": [row[2] for row in report.rows], "seconds": round(time.process_time() - started, 1)}


def cell(rows, best=False):
    if not rows:
        return ""
    accuracy = np.mean([max(row["accuracies"]) if best else row["accuracies"][-1] for row in rows])
    return f"{100 * accuracy:.2f} ({np.mean([row['seconds'] for row in rows]):.0f} s)"


def plot_curves():
    batches = sorted({row["batch_size"] for row in recorded("mnist", variant="optimal")})
    with panels(FIGURES / "mnist.png", 1, len(batches), (3.6, 3.2)) as axes:
        for panel, batch_size in zip(axes, batches, strict=True):
            for optimizer, variant in COLUMNS["5.1"][:5]:
                for row in recorded("mnist", optimizer=optimizer, variant=variant, batch_size=batch_size, seed=0)[:1]:
                    panel.plot(range(1, 11), row["accuracies"], label=optimizer)
            panel.set(title=f"batch {batch_size}", xlabel="epoch", ylabel="test accuracy", ylim=(0.93, 0.985))
        axes[0].legend()


def main(
    tables: tuple[str, ...] = tuple(COLUMNS),
    batches: tuple[int, ...] = (125, 250, 500, 1000),
    data_dir: Path | None = None,
):
    for table in tables:
        seeds, sizes = ((0, 1, 2), (500,)) if table == "seeds" else ((0,), batches)

        def runs(optimizer, variant, batch_size, lr=None, seeds=seeds):
            if variant == "optimal, shrunk" and batch_size == 1000:  # not in the thesis
                return []
            key = {"optimizer": optimizer, "variant": variant, "batch_size": batch_size, "lr": lr}
            return [once("mnist", partial(train, data_dir), **key, seed=seed) for seed in seeds]

        best = table == "5.2"  # as the thesis reports it
        rows = [[" ".join(column), *(cell(runs(*column, size), best) for size in sizes)] for column in COLUMNS[table]]
        if table == "5.1":
            tuned = (max(f"{cell(runs('adam', '', size, lr))} at {lr}" for lr in ADAM_RATES) for size in sizes)
            rows.append(["adam at its best rate", *tuned])
        show([table, *(f"batch {size}" for size in sizes)], rows)
    if "5.1" in tables:
        plot_curves()


if __name__ == "__main__":
    tyro.cli(main)
