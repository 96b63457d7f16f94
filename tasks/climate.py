"""Temperature and disasters to 2100 by matrix completion (thesis 5.5), and how well that did in the past."""

from pathlib import Path

import numpy as np
from pydantic import PositiveInt

from curvrl.common.plots import COLOURS, panels
from curvrl.tasks.climate_data import AIR, COST, DEATHS, MODELS, SEA, TEMPERATURE, YEARS, Seasons, load_climate
from curvrl.tasks.completion.fit import complete
from curvrl.tasks.report import Progress, Report, TaskSettings, log_series

BACK_TEST_YEAR = 2005
_FORECAST = {TEMPERATURE: "temperature anomaly, °C", COST: "log disaster cost", DEATHS: "log disaster deaths"}
_CLEAR_GAIN = 0.95


class Climate(TaskSettings):
    """Complete the climate matrices of RCP 4.5 and 8.5, and test the same forecast on the years from 2005."""

    data_dir: Path | None = None
    """Read the published arrays from here, and download nothing."""
    rank: PositiveInt = 5
    """The number of factors."""


def climate(settings: Climate, folder: Path, progress: Progress) -> Report:
    matrices = load_climate(settings.data_dir)
    forecasts = {}
    back_tests = {}
    lines = {}
    rows = []
    for done, (scenario, matrix) in enumerate(matrices.items()):
        progress(2 * done, 2 * len(matrices))
        forecasts[scenario] = estimate(matrix, settings)
        progress(2 * done + 1, 2 * len(matrices))
        past = known_before(matrix, BACK_TEST_YEAR)
        back_tests[scenario], lines[scenario] = estimate(past, settings), straight_lines(past)
        for row, name in _FORECAST.items():
            hidden = np.isnan(past[row]) & ~np.isnan(matrix[row])
            error, line, naive = (
                float(np.sqrt(np.mean((guess - matrix[row, hidden]) ** 2)))
                for guess in (back_tests[scenario][row, hidden], lines[scenario][row, hidden], np.nanmean(past[row]))
            )
            verdict = "beats its mean" if error < _CLEAR_GAIN * naive else "does not beat its mean"
            rows.append((scenario, name, int(hidden.sum()), error, line, naive, verdict))
        series = {f"forecast/{name}": _yearly(forecasts[scenario][row]).tolist() for row, name in _FORECAST.items()}
        log_series(folder, scenario, range(1900, 2101), series)
    progress(2 * len(matrices), 2 * len(matrices))
    _plot_inputs(matrices, folder / "inputs.png")
    _plot_estimates(matrices, forecasts, slice(None), folder / "forecast.png")
    baselines = {f"line on {scenario}": own for scenario, own in lines.items()}
    _plot_estimates(matrices, back_tests | baselines, slice(80, 120), folder / "back-test.png")
    notes = [
        f"The back-test hides all observations from {BACK_TEST_YEAR} on. To beat its mean, a row must be 5% better.",
        "The baseline is a line in the climate models' mean, fitted to the same past. The completion adds to it.",
        "A month without a disaster counts as unobserved, so cost and deaths are those of a month that has one.",
    ]
    header = ("scenario", "row", "hidden_months", "back_test_rmse", "line_rmse", "mean_rmse", "verdict")
    return Report(header, rows, notes)


def known_before(matrix: np.ndarray, first_hidden: int) -> np.ndarray:
    """The matrix without the observations from the year `first_hidden` on. The models' output stays."""
    past = matrix.copy()
    past[np.ix_(np.fromiter(_FORECAST, int), first_hidden <= YEARS)] = np.nan
    return past


def straight_lines(matrix: np.ndarray) -> np.ndarray:
    """Each row as a least-squares line in the models' mean, from which the seasons are taken out."""
    models = (matrix - _past_seasons(matrix).means)[MODELS].mean(0)
    fits = [np.polyfit(models[seen], row[seen], 1) for row, seen in zip(matrix, ~np.isnan(matrix), strict=True)]
    return np.array([np.polyval(fit, models) for fit in fits])


def estimate(matrix: np.ndarray, settings: Climate) -> np.ndarray:
    """The straight lines, plus a completion of what they leave.

    A completion alone cannot extrapolate: its ridge pulls every row towards the months' offsets, so that the
    rows' scaling, and not their past, sets how far each follows the models' warming.
    """
    lines = straight_lines(matrix)
    seasons = _past_seasons(matrix - lines)
    completion = complete(seasons.remove(matrix - lines), settings.rank, holdout=0, seed=settings.seed)
    rows = np.arange(len(matrix))[:, None]
    months = np.arange(len(YEARS))
    return lines + seasons.restore(completion.predict(rows, months))


def _past_seasons(matrix: np.ndarray) -> Seasons:
    """Over the months with an observed temperature, so that the models' future does not set their scale."""
    return Seasons.of(np.where(np.isnan(matrix[TEMPERATURE]), np.nan, matrix))


def _yearly(monthly: np.ndarray) -> np.ndarray:
    return monthly.reshape(*monthly.shape[:-1], -1, 12).mean(-1)


def _plot_inputs(matrices: dict[str, np.ndarray], path: Path) -> None:
    years = YEARS[::12]
    with panels(path, 1, 3) as (observed, *modelled):
        observed.plot(YEARS, next(iter(matrices.values()))[TEMPERATURE], color="black", linewidth=0.4)
        observed.set(title="observed temperature anomaly", ylabel="°C")
        for panel, rows, name in zip(modelled, (AIR, SEA), ("air", "sea surface"), strict=True):
            for colour, (scenario, matrix) in zip(COLOURS, matrices.items(), strict=False):
                models = _yearly(matrix[rows]).T
                is_past = years <= BACK_TEST_YEAR
                panel.plot(years[is_past], models[is_past], "-", color="black", linewidth=0.6)
                panel.plot(years[~is_past], models[~is_past], "-", color=colour, linewidth=0.6)[0].set_label(scenario)
            panel.set(title=f"{name} temperature of six models", ylabel="K")
            panel.legend()


def _plot_estimates(
    matrices: dict[str, np.ndarray], estimates: dict[str, np.ndarray], years: slice, path: Path
) -> None:
    observed = next(iter(matrices.values()))
    middles = YEARS[6::12][years]
    with panels(path, 1, 3) as axes:
        for panel, (row, name) in zip(axes, _FORECAST.items(), strict=True):
            panel.scatter(YEARS, observed[row], 4, "grey", alpha=0.4, label="observed months")
            for scenario, monthly in estimates.items():
                panel.plot(middles, _yearly(monthly[row])[years], label=f"{scenario}, yearly mean")
            panel.set(title=name, xlim=(middles[0], middles[-1]))
        axes[0].legend()
