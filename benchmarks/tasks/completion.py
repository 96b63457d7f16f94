"""Matrix completion with default settings: exact recovery, MovieLens, the climate matrix, scale and the limits.

python benchmarks/completion.py --ratings ratings.csv [--climate-dir DIR] [--only PART...]
"""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tyro
from measuring import added_megabytes, in_new_process
from record import once

from curvrl.errors import UserError
from curvrl.tasks import complete
from curvrl.tasks.climate import BACK_TEST_YEAR, Climate, estimate, known_before, straight_lines
from curvrl.tasks.climate_data import TEMPERATURE, YEARS, Seasons, load_climate
from curvrl.tasks.completion.command import MAX_PARAMETERS, Complete, complete_file
from curvrl.tasks.completion.sheet import MAX_CELLS, MAX_FILLED


def rmse(errors):
    return float(np.sqrt(np.mean(errors**2)))


def noiseless():
    random = np.random.default_rng(0)
    truth = random.normal(size=(200, 5)) @ random.normal(size=(5, 150))
    hidden = random.random(truth.shape) >= 0.3
    filled = complete(np.where(hidden, np.nan, truth)).filled()
    return {"relative_error": rmse((filled - truth)[hidden]) / rmse(truth[hidden])}


def alternating_least_squares(matrix, rank, ridge):
    """Each side in turn gets the exact ridge solution for its factors and its offset."""
    is_observed = ~np.isnan(matrix)
    values = np.nan_to_num(matrix)
    fixed_side = np.random.default_rng(0).normal(size=(matrix.shape[1], rank + 1))
    for _ in range(200):
        design = np.c_[np.ones(len(fixed_side)), fixed_side[:, 1:]]
        normal = np.einsum("ij,jk,jl->ikl", is_observed, design, design, optimize=True) + ridge * np.eye(rank + 1)
        solved_side = np.linalg.solve(normal, (is_observed * (values - fixed_side[:, 0]) @ design)[..., None])[..., 0]
        estimate = solved_side[:, :1] + fixed_side[:, 0] + solved_side[:, 1:] @ fixed_side[:, 1:].T
        is_observed = is_observed.T
        values = values.T
        fixed_side = solved_side
    return estimate.T


def climate(data_dir):
    matrix = load_climate(data_dir)["RCP 4.5"]
    matrix = Seasons.of(matrix).remove(matrix)
    hidden = ~np.isnan(matrix) & (np.random.default_rng(0).random(matrix.shape) < 0.1)
    known = np.where(hidden, np.nan, matrix)
    als = {ridge: rmse((alternating_least_squares(known, 5, ridge) - matrix)[hidden]) for ridge in (0.3, 1, 3, 10)}
    ours = rmse((complete(known, holdout=0).filled() - matrix)[hidden])
    return {"rmse": ours, "als_rmse": min(als.values()), "mean_rmse": rmse(matrix[hidden])}


def earlier_back_test(data_dir):
    """Temperature from 1990 to 2004: a check on the method that leaves the back-test's own years out."""
    matrix = load_climate(data_dir)["RCP 4.5"]
    past = known_before(matrix, 1990)
    months = (YEARS >= 1990) & (YEARS < BACK_TEST_YEAR)
    guesses = {"rmse": estimate(past, Climate()), "line_rmse": straight_lines(past)}
    return {name: rmse((guess - matrix)[TEMPERATURE, months]) for name, guess in guesses.items()}


def _complete_file(path, layout=None):
    complete(np.eye(8), 1)  # loads what the first fit loads
    with tempfile.TemporaryDirectory() as folder:
        settings = Complete(file=path, out=Path(folder, "out.csv"), layout=layout)
        result = {}

        def run():
            try:
                result.update(complete_file(settings, Path(folder), lambda *_: None).summary)
            except UserError as error:
                result["refused"] = str(error).replace(str(path), "FILE")

        started = time.process_time()
        megabytes = added_megabytes(run)
    peak = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
    return {**result, "cpu_seconds": round(time.process_time() - started, 1), "megabytes": megabytes, "peak": peak}


def wide(share):
    """`share` of the limits on all cells and on filled ones. Each value has its own text, which costs the most."""
    random = np.random.default_rng(0)
    width = 5000
    columns = random.normal(size=(5, width))
    filled = width * MAX_FILLED // MAX_CELLS
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "wide.csv").open("w") as file:
            for _ in range(round(share * MAX_CELLS / width)):
                row = np.full(width, "", object)
                seen = random.choice(width, filled, replace=False)
                row[seen] = (random.normal(size=5) @ columns[:, seen] + random.normal(size=filled)).tolist()
                print(",".join(map(str, row)), file=file)
        return in_new_process(_complete_file, Path(folder, "wide.csv"))[0]


def long():
    """At the limits on filled cells and on parameters, with two lines to a row."""
    random = np.random.default_rng(0)
    lines = np.arange(MAX_FILLED // 3 - 1)
    users = lines % (MAX_PARAMETERS // 6 - 1001)
    items = lines % 1001
    table = pd.DataFrame({"user": users, "item": items, "value": items % 3 + random.normal(size=len(lines))})
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "long.csv"), index=False)
        return in_new_process(_complete_file, Path(folder, "long.csv"), "long")[0]


def movielens(ratings, copies):
    """Each copy has users and films of its own."""
    table = pd.read_csv(ratings)
    parts = [
        table.assign(userId=table.userId + 1000 * copy, movieId=table.movieId + 200_000 * copy)
        for copy in range(copies)
    ]
    with tempfile.TemporaryDirectory() as folder:
        pd.concat(parts).to_csv(Path(folder, "ratings.csv"), index=False)
        return in_new_process(_complete_file, Path(folder, "ratings.csv") if copies > 1 else ratings)[0]


def main(ratings: Path, climate_dir: Path | None = None, only: tuple[str, ...] = ()):
    parts = {
        "noiseless": noiseless,
        "climate": lambda: climate(climate_dir),
        "movielens": lambda: movielens(ratings, 1),
        "ten movielens": lambda: movielens(ratings, 10),
        "earlier back-test": lambda: earlier_back_test(climate_dir),
        "a tenth of the limits": lambda: wide(0.1),
        "wide at the limits": lambda: wide(1),
        "past the limits": lambda: wide(1.001),
        "long at the limits": long,
    }
    for name in only or parts:
        print(once("completion", lambda part: parts[part](), part=name))


if __name__ == "__main__":
    tyro.cli(main)
