"""Forecast temperature and disasters to 2100 by matrix completion (thesis 5.5), and back-test the forecast.

Every matrix has the shape (15 rows, months from 1900 to 2100). `climate_data` names the rows.
"""

from pathlib import Path

import numpy as np
from pydantic import PositiveInt

from curvrl.common.plots import COLOURS, panels
from curvrl.tasks.climate_data import AIR, COST, DEATHS, MODELS, SEA, TEMPERATURE, YEARS, Seasons, load_climate
from curvrl.tasks.completion.fit import complete
from curvrl.tasks.report import Progress, Report, TaskSettings, log_series

BACK_TEST_YEAR = 2005
_FORECAST_ROWS = {TEMPERATURE: "temperature anomaly, °C", COST: "log disaster cost", DEATHS: "log disaster deaths"}
_MAX_RMSE_RATIO = 0.95  # a forecast beats the row's past mean if the ratio of their errors is below this


class Climate(TaskSettings):
    """Complete the climate matrices of RCP 4.5 and 8.5, and test the same forecast on the years from 2005."""

    data_dir: Path | None = None
    """Read the published arrays from here, and download nothing."""
    rank: PositiveInt = 5
    """The number of factors."""


def climate(settings: Climate, folder: Path, progress: Progress) -> Report:
    """Forecast and back-test each scenario, write the plots to `folder`, and report the back-test's errors."""
    matrices = load_climate(settings.data_dir)
    forecasts = {}
    back_tests = {}
    linear_fits = {}
    rows = []
    for done, (scenario, matrix) in enumerate(matrices.items()):
        progress(2 * done, 2 * len(matrices))
        forecasts[scenario] = estimate(matrix, settings)
        progress(2 * done + 1, 2 * len(matrices))
        past = known_before(matrix, BACK_TEST_YEAR)
        back_tests[scenario] = estimate(past, settings)
        linear_fits[scenario] = straight_lines(past)
        for row, name in _FORECAST_ROWS.items():
            hidden = np.isnan(past[row]) & ~np.isnan(matrix[row])
            truth = matrix[row, hidden]
            back_test_rmse = _rmse(back_tests[scenario][row, hidden] - truth)
            line_rmse = _rmse(linear_fits[scenario][row, hidden] - truth)
            mean_rmse = _rmse(np.nanmean(past[row]) - truth)
            verdict = "beats its mean" if back_test_rmse < _MAX_RMSE_RATIO * mean_rmse else "does not beat its mean"
            rows.append((scenario, name, int(hidden.sum()), back_test_rmse, line_rmse, mean_rmse, verdict))
        series = {
            f"forecast/{name}": _yearly_means(forecasts[scenario][row]).tolist() for row, name in _FORECAST_ROWS.items()
        }
        log_series(folder, scenario, range(1900, 2101), series)
    progress(2 * len(matrices), 2 * len(matrices))
    _plot_inputs(matrices, folder / "inputs.png")
    _plot_estimates(matrices, forecasts, slice(None), folder / "forecast.png")
    baselines = {f"line on {scenario}": linear_fit for scenario, linear_fit in linear_fits.items()}
    _plot_estimates(matrices, back_tests | baselines, slice(80, 120), folder / "back-test.png")
    notes = [
        f"The back-test hides all observations from {BACK_TEST_YEAR} on. To beat its mean, a row must be 5% better.",
        "The baseline is a line in the climate models' mean, fitted to the same past. The completion adds to it.",
        "A month without a disaster counts as unobserved, so cost and deaths are those of a month that has one.",
    ]
    header = ("scenario", "row", "hidden_months", "back_test_rmse", "line_rmse", "mean_rmse", "verdict")
    return Report(header, rows, notes)


def known_before(matrix: np.ndarray, first_hidden: int) -> np.ndarray:
    """Return a copy with the observations from the year `first_hidden` on set to NaN. The models' output stays."""
    past = matrix.copy()
    past[np.ix_(np.fromiter(_FORECAST_ROWS, int), first_hidden <= YEARS)] = np.nan
    return past


def straight_lines(matrix: np.ndarray) -> np.ndarray:
    """Regress each row on the climate models' deseasonalised mean, and return the fitted values for all months."""
    model_mean = (matrix - _past_seasons(matrix).means)[MODELS].mean(0)
    fits = [
        np.polyfit(model_mean[is_observed], row[is_observed], 1)
        for row, is_observed in zip(matrix, ~np.isnan(matrix), strict=True)
    ]
    return np.array([np.polyval(fit, model_mean) for fit in fits])


def estimate(matrix: np.ndarray, settings: Climate) -> np.ndarray:
    """Estimate every cell as the linear fit of `straight_lines` plus a matrix completion of its residuals.

    A completion alone cannot extrapolate: its ridge pulls every row towards the months' offsets, so that the
    rows' scaling, and not their past, sets how far each follows the models' warming.
    """
    linear_fit = straight_lines(matrix)
    seasons = _past_seasons(matrix - linear_fit)
    completion = complete(seasons.remove(matrix - linear_fit), settings.rank, holdout=0, seed=settings.seed)
    rows = np.arange(len(matrix))[:, None]
    months = np.arange(len(YEARS))
    return linear_fit + seasons.restore(completion.predict(rows, months))


def _past_seasons(matrix: np.ndarray) -> Seasons:
    """Compute seasonal statistics from only the months with an observed temperature.

    The models' output for the future would otherwise set the scale of their rows.
    """
    return Seasons.of(np.where(np.isnan(matrix[TEMPERATURE]), np.nan, matrix))


def _rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))


def _yearly_means(monthly: np.ndarray) -> np.ndarray:
    """Average over each year: (..., 12 * years) to (..., years)."""
    return monthly.reshape(*monthly.shape[:-1], -1, 12).mean(-1)


def _plot_inputs(matrices: dict[str, np.ndarray], path: Path) -> None:
    years = YEARS[::12]
    with panels(path, 1, 3) as (observed_panel, *model_panels):
        observed_panel.plot(YEARS, next(iter(matrices.values()))[TEMPERATURE], color="black", linewidth=0.4)
        observed_panel.set(title="observed temperature anomaly", ylabel="°C")
        for panel, rows, name in zip(model_panels, (AIR, SEA), ("air", "sea surface"), strict=True):
            for colour, (scenario, matrix) in zip(COLOURS, matrices.items(), strict=False):
                models = _yearly_means(matrix[rows]).T
                is_past = years <= BACK_TEST_YEAR
                panel.plot(years[is_past], models[is_past], "-", color="black", linewidth=0.6)
                panel.plot(years[~is_past], models[~is_past], "-", color=colour, linewidth=0.6)[0].set_label(scenario)
            panel.set(title=f"{name} temperature of six models", ylabel="K")
            panel.legend()


def _plot_estimates(
    matrices: dict[str, np.ndarray], estimates: dict[str, np.ndarray], years: slice, path: Path
) -> None:
    observed = next(iter(matrices.values()))
    mid_years = YEARS[6::12][years]
    with panels(path, 1, 3) as axes:
        for panel, (row, name) in zip(axes, _FORECAST_ROWS.items(), strict=True):
            panel.scatter(YEARS, observed[row], 4, "grey", alpha=0.4, label="observed months")
            for scenario, monthly in estimates.items():
                panel.plot(mid_years, _yearly_means(monthly[row])[years], label=f"{scenario}, yearly mean")
            panel.set(title=name, xlim=(mid_years[0], mid_years[-1]))
        axes[0].legend()
