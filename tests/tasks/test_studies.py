import json

import numpy as np
import pandas as pd
import pytest

from curvrl.tasks.climate_data import COST, load_climate


@pytest.fixture
def study(curvrl, tmp_path):
    """A function that runs a task, checks that it wrote a plot, events and a table, and returns its results."""

    def run(command):
        results = json.loads(curvrl(f"task {command} --json --out out"))["results"]
        assert all(any((tmp_path / "out").rglob(pattern)) for pattern in ("*.png", "*tfevents*", "table.csv"))
        return pd.DataFrame(results)

    return run


@pytest.mark.slow
def test_newton_and_adacurv_minimise_a_noiseless_quadratic(study):
    clean = study("quadratic --steps 12 --lr 9").query("noise == 0 and sparsity == 0")
    assert len(clean) == 4 and (clean[["newton", "adacurv"]] < 0.1).all(axis=None)


def test_every_optimizer_halves_the_logistic_loss(study):
    table = study("logistic")
    assert len(table) == 4 and (table.last_loss < 0.5 * table.first_loss).all()


def test_shrinkage_reduces_the_fisher_error_of_a_small_batch(study):
    flat = study("shrinkage --repeats 3").query("spectrum == 'flat' and parameters == 200").set_index("batch_size")
    assert flat.shrunk[30] < 0.5 * flat["sample"][30] and flat["sample"].is_monotonic_decreasing


@pytest.mark.slow
def test_shp_matches_finite_differences_and_beats_the_fixed_rate(study):
    last = study("shp --dataset digits --windows 7").iloc[-1]
    assert 0.5 < last.h_max / last.finite_differences < 2 and last.accuracy > last.fixed_rate_accuracy


def test_the_climate_arrays_are_the_published_tables(real_data):
    for matrix, name in zip(load_climate(real_data / "climate").values(), ("rcp45", "rcp85"), strict=True):
        matrix[COST:] = np.expm1(matrix[COST:])
        table = pd.read_csv(real_data / f"climate/{name}.csv", index_col=0)
        np.testing.assert_allclose(matrix.T, table, rtol=1e-3, atol=1e-3)


def test_the_climate_back_test_beats_the_mean_on_temperature_but_not_on_deaths(study, real_data, monkeypatch):
    monkeypatch.setattr("curvrl.tasks.climate.load_climate", lambda path: {"RCP 4.5": load_climate(path)["RCP 4.5"]})
    table = study(f"climate --data-dir {real_data / 'climate'}")
    assert table[table.verdict == "beats its mean"].row.str.startswith("temperature").sum() == 1
    temperature = table.iloc[0]
    assert temperature.back_test_rmse <= 0.4 and temperature.line_rmse == pytest.approx(0.32, abs=0.01)
    assert (table[table.row == "log disaster deaths"].verdict == "does not beat its mean").all()
