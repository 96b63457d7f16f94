"""Matrix completion with default settings: exact recovery, MovieLens, the climate matrix beside ALS, and scale.

python benchmarks/completion.py --ratings ratings.csv [--climate-dir DIR]
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tyro
from measuring import added_megabytes, in_new_process
from record import once

from curvrl.tasks import complete
from curvrl.tasks.climate_data import Seasons, load_climate
from curvrl.tasks.completion.command import Complete, complete_file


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
    seen, values = ~np.isnan(matrix), np.nan_to_num(matrix)
    other = np.random.default_rng(0).normal(size=(matrix.shape[1], rank + 1))
    for _ in range(200):
        design = np.c_[np.ones(len(other)), other[:, 1:]]
        normal = np.einsum("ij,jk,jl->ikl", seen, design, design, optimize=True) + ridge * np.eye(rank + 1)
        own = np.linalg.solve(normal, (seen * (values - other[:, 0]) @ design)[..., None])[..., 0]
        estimate = own[:, :1] + other[:, 0] + own[:, 1:] @ other[:, 1:].T
        seen, values, other = seen.T, values.T, own
    return estimate.T


def climate(data_dir):
    matrix = load_climate(data_dir)["RCP 4.5"]
    matrix = Seasons.of(matrix).remove(matrix)
    hidden = ~np.isnan(matrix) & (np.random.default_rng(0).random(matrix.shape) < 0.1)
    known = np.where(hidden, np.nan, matrix)
    als = {ridge: rmse((alternating_least_squares(known, 5, ridge) - matrix)[hidden]) for ridge in (0.3, 1, 3, 10)}
    ours = rmse((complete(known, holdout=0).filled() - matrix)[hidden])
    return {"rmse": ours, "als_rmse": min(als.values()), "mean_rmse": rmse(matrix[hidden])}


def _complete_file(path):
    complete(np.eye(8), 1)  # loads what the first fit loads
    with tempfile.TemporaryDirectory() as folder:
        settings, reports = Complete(file=path, out=Path(folder, "out.csv")), []
        started = time.perf_counter()
        megabytes = added_megabytes(lambda: reports.append(complete_file(settings, Path(folder), lambda *_: None)))
    return {**reports[0].summary, "seconds": round(time.perf_counter() - started, 1), "megabytes": megabytes}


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


def main(ratings: Path, climate_dir: Path | None = None):
    parts = {
        "noiseless": noiseless,
        "climate": lambda: climate(climate_dir),
        "movielens": lambda: movielens(ratings, 1),
        "ten movielens": lambda: movielens(ratings, 10),
    }
    for name in parts:
        print(once("completion", lambda part: parts[part](), part=name))


if __name__ == "__main__":
    tyro.cli(main)
