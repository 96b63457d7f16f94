"""The thesis's tables 5.1 and 5.2 and figure 5.3: MNIST after 10 epochs.

The table `seeds` is of the default optimizers at batch 500, on three seeds. Seconds are CPU time.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from benchmarks.common.bench import Bench
from benchmarks.common.results import Row, show
from benchmarks.defaults import OPTIMIZER
from curvrl.common.plots import panels
from curvrl.tasks.classify import Classify, classify

Table = Literal["seeds", "5.1", "5.2"]
#: Gives the row of an optimizer, a variant, a batch size, a learning rate and a seed.
RowOf = Callable[..., Row]
FORMS = ("adacurv-adam", "adacurv-amsgrad", "adacurv-adagrad")
#: The provider's options in each variant.
VARIANTS = {
    "": {},
    "damping 0.01": {"damping": 0.01},
    "optimal": {"lag_rule": "optimal", "shrinkage": "off", "damping": 1e-4},
    "optimal, shrunk": {"lag_rule": "optimal", "shrinkage": "lanczos", "damping": 0},
    "approximate": {"shrinkage": "off", "damping": 1e-4},
}
ADAM_RATES = (3e-3, 1e-2, 3e-2)
#: Each table's pairs of an optimizer and a variant.
METHODS = {
    "seeds": [("adacurv-amsgrad", ""), ("adacurv-adam", ""), ("cg", "damping 0.01")],
    "5.1": [
        *((form, "optimal") for form in FORMS),
        *((name, "") for name in ("cg", "adam", "amsgrad", "adagrad", "sgd")),
    ],
    "5.2": [(form, variant) for variant in ("optimal", "optimal, shrunk", "approximate") for form in FORMS],
}


def train(
    bench: Bench, data_dir: Path | None, optimizer: str, variant: str, batch_size: int, lr: float | None, seed: int
) -> Row:
    settings = Classify(
        data_dir=data_dir,
        optimizer=optimizer,
        provider_options=VARIANTS[variant],
        batch_size=batch_size,
        seed=seed,
        lr=lr,
        **bench.size({}, {"dataset": "digits", "epochs": 1}),
    )
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        report = classify(settings, Path(folder), lambda *_: None)
    accuracies = [test_accuracy for _, _, test_accuracy, _ in report.rows]
    return {"accuracies": accuracies, "seconds": round(time.process_time() - started, 1)}


def cell(rows: Sequence[Row], best_epoch: bool = False) -> str:
    accuracy = statistics.fmean(max(row["accuracies"]) if best_epoch else row["accuracies"][-1] for row in rows)
    return f"{100 * accuracy:.2f} ({statistics.fmean(row['seconds'] for row in rows):.0f} s)"


def tuned_adam_cell(bench: Bench, row: RowOf, batch_size: int) -> str:
    runs = [row(optimizer="adam", variant="", batch_size=batch_size, lr=lr) for lr in bench.few(ADAM_RATES)]
    best = max(runs, key=lambda run: run["accuracies"][-1])
    return f"{cell([best])} at {best['lr']}"


def show_table(bench: Bench, row: RowOf, table: str, batch_sizes: Sequence[int], seeds: Sequence[int]) -> None:
    lines = []
    for optimizer, variant in bench.few(METHODS[table]):
        line = [f"{optimizer} {variant}"]
        for batch_size in batch_sizes:
            if variant == "optimal, shrunk" and batch_size == 1000:  # not in the thesis
                line.append("")
                continue
            runs = [row(optimizer=optimizer, variant=variant, batch_size=batch_size, seed=seed) for seed in seeds]
            line.append(cell(runs, best_epoch=table == "5.2"))  # as the thesis reports it
        lines.append(line)
    if table == "5.1":
        lines.append(["adam at its best rate", *(tuned_adam_cell(bench, row, size) for size in batch_sizes)])
    show([table, *(f"batch {size}" for size in batch_sizes)], lines)


def plot_curves(bench: Bench, row: RowOf, batch_sizes: Sequence[int]) -> None:
    with panels(bench.figure_path("mnist.png"), 1, len(batch_sizes), (3.6, 3.2)) as axes:
        for panel, batch_size in zip(axes, batch_sizes, strict=True):
            for optimizer, variant in bench.few(METHODS["5.1"][:5]):
                accuracies = row(optimizer=optimizer, variant=variant, batch_size=batch_size)["accuracies"]
                panel.plot(range(1, len(accuracies) + 1), accuracies, label=optimizer)
            panel.set(title=f"batch {batch_size}", xlabel="epoch", ylabel="test accuracy", ylim=(0.93, 0.985))
        axes[0].legend()


def main(
    bench: Bench,
    tables: tuple[Table, ...] = get_args(Table),
    batches: tuple[int, ...] = (125, 250, 500, 1000),
    data_dir: Path | None = None,
) -> None:
    row = partial(bench.results("mnist", OPTIMIZER).once, partial(train, bench, data_dir), lr=None, seed=0)
    batch_sizes = bench.size(batches, (500,))
    for table in tables:
        if table == "seeds":
            show_table(bench, row, table, [500], bench.few((0, 1, 2)))
        else:
            show_table(bench, row, table, batch_sizes, [0])
    if "5.1" in tables:
        plot_curves(bench, row, batch_sizes)
