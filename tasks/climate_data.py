"""The thesis's climate matrices: CMIP5 model output, observed temperature and NOAA's disasters, by month."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from curvrl.errors import UserError, require
from curvrl.tasks.downloads import fetch

SCENARIOS = ("RCP 4.5", "RCP 8.5")
YEARS = 1900 + np.arange(201 * 12) / 12  # the date of each column, as a fractional year
# The rows of a matrix. AIR and SEA hold the air and sea-surface temperatures of six climate models.
TEMPERATURE = 0
AIR = slice(1, 7)
SEA = slice(7, 13)
COST = 13
DEATHS = 14
MODELS = slice(AIR.start, SEA.stop)
_ROW_COUNT = 15
_BASE_URL = (
    "https://raw.githubusercontent.com/tpbarron/adacurv/9f0ade8bdafb3b582b226f4c6312301351dbc1f1"
    "/experiments/matrix_completion/climate_data/matrices/"
)
_MASK_SHA256 = "66304e71de933abd46455f9190bd111dbba90e605b8c911c37d4c0aa69434c19"
_OFFSET_SHA256 = "857a736cfd918b87e465b1a4f835e2ed7efd97dfd4a4b7701e37166e1f5162f4"
_SHA256 = {
    "rcp45": {
        "M": "3661d1e4aa676f760f160338dea037f94068025ee3c2ee94ef98d26e405dc660",
        "W": _MASK_SHA256,
        "norm_scale": "b0448d92a21b46cb5a057e5ce658f689a26f0ecb2829830fbf3bec0533884c51",
        "norm_offset": _OFFSET_SHA256,
    },
    "rcp85": {
        "M": "359aa8f3f00d1f22dd06db6ef7c3b2c8e68fcb5f17adbd419e5f490e403c2a5a",
        "W": _MASK_SHA256,
        "norm_scale": "6cf8a2e01efe44162fdc2074f29ae17b029488c6a7334fef1b8a36d0a4afacad",
        "norm_offset": _OFFSET_SHA256,
    },
}


def load_climate(data_dir: Path | None) -> dict[str, np.ndarray]:
    """Load each scenario's matrix, of shape (15 variables, months), with NaN where unobserved.

    Temperatures are in kelvin. Cost (million USD) and deaths, being heavy-tailed, are `log(1 + value)`.
    """
    if data_dir is not None and (data_dir / "published").is_dir():
        data_dir = data_dir / "published"
    checksums = {
        f"{kind}_1900_2101_{name}.npy": checksum for name in _SHA256 for kind, checksum in _SHA256[name].items()
    }
    arrays = iter(map(_load, fetch("climate", _BASE_URL, checksums, data_dir)))
    matrices = {}
    for scenario in SCENARIOS:
        values, mask, scale, offset = (next(arrays) for _ in range(4))
        require(
            values.shape == mask.shape == (_ROW_COUNT, len(YEARS)) and scale.shape == offset.shape == (_ROW_COUNT, 12),
            f"The arrays of {scenario} do not have the published shapes. Download them again from {_BASE_URL}",
        )
        matrix = np.where(mask > 0, values * _tile_over_years(scale) + _tile_over_years(offset), np.nan)
        matrix[COST:] = np.log1p(matrix[COST:])
        matrices[scenario] = matrix
    return matrices


@dataclass(frozen=True)
class Seasons:
    """The statistics that deseasonalise and standardise each row of a matrix.

    Attributes:
        means: (rows, months), each row's mean for the calendar month, repeated for every year.
        spreads: (rows, 1), each row's standard deviation around those means.
    """

    means: np.ndarray
    spreads: np.ndarray

    @staticmethod
    def of(matrix: np.ndarray) -> "Seasons":
        """Compute the statistics of a (rows, months) matrix, ignoring NaN."""
        by_year = matrix.reshape(len(matrix), -1, 12)
        counts = (~np.isnan(by_year)).sum(1)
        overall = np.nanmean(matrix, 1, keepdims=True)
        monthly = np.nansum(by_year, 1) / np.maximum(counts, 1)
        # A calendar month in which no disaster ever occurred takes the row's overall mean.
        means = _tile_over_years(np.where(counts > 0, monthly, overall))
        return Seasons(means, np.nanstd(matrix - means, axis=1, keepdims=True))

    def remove(self, matrix: np.ndarray) -> np.ndarray:
        return (matrix - self.means) / self.spreads

    def restore(self, standardised: np.ndarray) -> np.ndarray:
        return self.means + self.spreads * standardised


def _tile_over_years(monthly: np.ndarray) -> np.ndarray:
    """Repeat values per calendar month for every year: (rows, 12) to (rows, months)."""
    return np.tile(monthly, len(YEARS) // 12)


def _load(path: Path) -> np.ndarray:
    try:
        return np.load(path, allow_pickle=False)
    except (EOFError, ValueError) as error:
        raise UserError(f"{path} is not a whole array. Download it again from {_BASE_URL}") from error
