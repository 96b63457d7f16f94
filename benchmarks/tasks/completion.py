"""Matrix completion with default settings: exact recovery, MovieLens, the climate matrix and the limits on size."""

import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common.bench import Bench, skip
from benchmarks.common.measuring import added_megabytes
from benchmarks.common.results import Row, show_rows
from benchmarks.defaults import TASKS
from curvrl.errors import UserError, require_choice
from curvrl.tasks import complete
from curvrl.tasks.climate import BACK_TEST_YEAR, Climate, estimate, known_before, straight_lines
from curvrl.tasks.climate_data import TEMPERATURE, YEARS, Seasons, load_climate
from curvrl.tasks.completion.command import MAX_PARAMETERS, Complete, complete_file
from curvrl.tasks.completion.sheet import MAX_CELLS, MAX_FILLED

RANK = 5


def rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))


def noiseless(bench: Bench) -> Row:
    random = np.random.default_rng(0)
    truth = random.normal(size=(bench.size(200, 20), RANK)) @ random.normal(size=(RANK, bench.size(150, 20)))
    hidden = random.random(truth.shape) >= 0.3
    filled = complete(np.where(hidden, np.nan, truth)).filled()
    return {"relative_error": rmse((filled - truth)[hidden]) / rmse(truth[hidden])}


def alternating_least_squares(matrix: np.ndarray, ridge: float) -> np.ndarray:
    """Rows and columns in turn get the exact ridge solution for their offset and their factors."""
    is_observed = ~np.isnan(matrix)
    values = np.nan_to_num(matrix)
    fixed_side = np.random.default_rng(0).normal(size=(matrix.shape[1], RANK + 1))
    for _ in range(200):
        design = np.c_[np.ones(len(fixed_side)), fixed_side[:, 1:]]
        normal = np.einsum("ij,jk,jl->ikl", is_observed, design, design, optimize=True) + ridge * np.eye(RANK + 1)
        right_side = is_observed * (values - fixed_side[:, 0]) @ design
        solved_side = np.linalg.solve(normal, right_side[..., None])[..., 0]
        prediction = solved_side[:, :1] + fixed_side[:, 0] + solved_side[:, 1:] @ fixed_side[:, 1:].T
        is_observed = is_observed.T
        values = values.T
        fixed_side = solved_side
    return prediction.T


def climate(data_dir: Path | None) -> Row:
    matrix = load_climate(data_dir)["RCP 4.5"]
    matrix = Seasons.of(matrix).remove(matrix)
    hidden = ~np.isnan(matrix) & (np.random.default_rng(0).random(matrix.shape) < 0.1)
    known = np.where(hidden, np.nan, matrix)
    als_rmse = min(rmse((alternating_least_squares(known, ridge) - matrix)[hidden]) for ridge in (0.3, 1, 3, 10))
    our_rmse = rmse((complete(known, holdout=0).filled() - matrix)[hidden])
    return {"rmse": our_rmse, "als_rmse": als_rmse, "mean_rmse": rmse(matrix[hidden])}


def earlier_back_test(data_dir: Path | None) -> Row:
    """Temperature from 1990 to 2004: a check on the method that leaves out the years of the back-test."""
    matrix = load_climate(data_dir)["RCP 4.5"]
    past = known_before(matrix, 1990)
    months = (YEARS >= 1990) & (YEARS < BACK_TEST_YEAR)
    forecasts = {"rmse": estimate(past, Climate()), "line_rmse": straight_lines(past)}
    return {name: rmse((forecast - matrix)[TEMPERATURE, months]) for name, forecast in forecasts.items()}


def cost_of_file(path: Path, layout: str | None = None) -> Row:
    """The summary of completing a file, or the reason for refusing it, with the time and memory that it took."""
    complete(np.eye(8), 1)  # loads what the first fit loads
    row = {}

    def run() -> None:
        with tempfile.TemporaryDirectory() as folder:
            settings = Complete(file=path, out=Path(folder, "out.csv"), layout=layout)
            try:
                row.update(complete_file(settings, Path(folder), lambda *_: None).summary)
            except UserError as error:
                row["refused"] = str(error).replace(str(path), "FILE")

    started = time.process_time()
    megabytes = added_megabytes(run)
    peak = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
    return {**row, "cpu_seconds": round(time.process_time() - started, 1), "megabytes": megabytes, "peak": peak}


def wide(bench: Bench, share: float) -> Row:
    """A file at `share` of the limits on all cells and on filled ones. No value repeats, which costs the most."""
    random = np.random.default_rng(0)
    width = bench.size(5000, 30)
    height = bench.size(round(share * MAX_CELLS / width), 30)
    filled_in_row = width * MAX_FILLED // MAX_CELLS
    column_factors = random.normal(size=(RANK, width))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "wide.csv")
        with path.open("w") as file:
            for _ in range(height):
                cells = np.full(width, "", object)
                columns = random.choice(width, filled_in_row, replace=False)
                signal = random.normal(size=RANK) @ column_factors[:, columns]
                cells[columns] = (signal + random.normal(size=filled_in_row)).tolist()
                print(",".join(map(str, cells)), file=file)
        return bench.in_new_process(cost_of_file, path)


def long(bench: Bench) -> Row:
    """A file at the limits on filled cells and on parameters, with two lines for each user."""
    item_count = bench.size(1001, 11)
    user_count = bench.size(MAX_PARAMETERS // (RANK + 1) - item_count, 30)
    lines = np.arange(bench.size(MAX_FILLED // 3 - 1, 120))
    items = lines % item_count
    values = items % 3 + np.random.default_rng(0).normal(size=len(lines))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "long.csv")
        pd.DataFrame({"user": lines % user_count, "item": items, "value": values}).to_csv(path, index=False)
        return bench.in_new_process(cost_of_file, path, "long")


def ten_movielens(bench: Bench, ratings: Path) -> Row:
    """Ten copies of the ratings, each with different users and films."""
    table = pd.read_csv(ratings)
    copies = [
        table.assign(userId=table.userId + 1000 * copy, movieId=table.movieId + 200_000 * copy) for copy in range(10)
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ratings.csv")
        pd.concat(copies).to_csv(path, index=False)
        return bench.in_new_process(cost_of_file, path)


def main(
    bench: Bench, ratings: Path | None = None, climate_dir: Path | None = None, parts: tuple[str, ...] = ()
) -> None:
    """Measure each part, and print its row.

    Args:
        ratings: MovieLens-small's ratings.csv. Without it, the parts on MovieLens are skipped.
        climate_dir: The folder of the climate arrays. Without it, they are downloaded.
        parts: The names of the parts to run. By default, all.
    """
    measures = {
        "noiseless": partial(noiseless, bench),
        "a tenth of the limits": partial(wide, bench, 0.1),
        "long at the limits": partial(long, bench),
        "climate": partial(climate, climate_dir),
        "earlier back-test": partial(earlier_back_test, climate_dir),
        "movielens": partial(bench.in_new_process, cost_of_file, ratings),
        "ten movielens": partial(ten_movielens, bench, ratings),
        "wide at the limits": partial(wide, bench, 1),
        "past the limits": partial(wide, bench, 1.001),
    }
    for part in parts:
        require_choice("part", part, measures)
    for part in parts or bench.few(measures, 3):  # the first three need no data set
        if "movielens" in part and ratings is None:
            skip(part, "give --ratings")
        else:
            show_rows([bench.results("completion", TASKS, part=part).once(measures[part])])
