import csv
import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from curvrl.errors import UserError
from curvrl.tasks import complete
from curvrl.tasks.completion.objective import Objective, ObjectiveCurvature
from curvrl.tasks.completion.observed import observed_cells
from curvrl.tasks.completion.values import number_format, rating_range


def low_rank(height, width, rank, share):
    """Return a random matrix of this rank, and a mask that marks about `share` of its cells as observed."""
    random = np.random.default_rng(0)
    truth = random.normal(size=(height, rank)) @ random.normal(size=(rank, width))
    return truth, random.random(truth.shape) < share


def test_the_gradient_and_the_gauss_newton_matrix_are_those_of_autograd():
    random = np.random.default_rng(0)
    lines = np.stack([random.integers(0, 4, 15), random.integers(4, 9, 15)], 1)
    values = random.normal(size=15)
    penalties, units = random.uniform(0.1, 1, (2, 9, 3))
    params, lagged, vector = torch.tensor(random.normal(size=(3, 27)))

    def residuals(flat):
        """Their squares sum to the objective."""
        table = flat.view(9, 3) * torch.tensor(units)
        rows, columns = table[lines[:, 0]], table[lines[:, 1]]
        errors = rows[:, 0] + columns[:, 0] + (rows * columns)[:, 1:].sum(1) - torch.tensor(values)
        return torch.cat([errors / 15**0.5, (table * torch.tensor(penalties).sqrt()).flatten()])

    objective = Objective(lines, values, penalties, units)
    jacobian = torch.autograd.functional.jacobian(residuals, params)
    lagged_jacobian = torch.autograd.functional.jacobian(residuals, lagged)
    curvature = ObjectiveCurvature(objective, params).at(lagged)
    torch.testing.assert_close(objective.gradient(params), 2 * jacobian.T @ residuals(params))
    torch.testing.assert_close(curvature(vector), 2 * lagged_jacobian.T @ lagged_jacobian @ vector)


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_a_noiseless_matrix_is_recovered():
    truth, is_observed = low_rank(100, 80, 5, 0.3)
    filled = complete(np.where(is_observed, truth, np.nan)).filled()
    assert np.linalg.norm((filled - truth)[~is_observed]) < 0.01 * np.linalg.norm(truth[~is_observed])
    np.testing.assert_array_equal(filled[is_observed], truth[is_observed])


def test_on_pure_noise_the_held_out_error_equals_that_of_the_mean():
    noise = np.random.default_rng(0).normal(size=(40, 30))
    completion = complete(scipy.sparse.coo_array(noise), holdout=0.3)
    assert completion.holdout_rmse == pytest.approx(completion.mean_rmse, rel=0.06)
    assert completion.mean_rmse == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize(
    ("matrix", "rank", "message"),
    [
        (np.ones((4, 3)), 3, "from 1 to 2"),
        (np.ones(9), 1, "two dimensions"),
        (np.full((3, 3), np.inf), 1, "finite"),
        (np.arange(36.0).reshape(12, 3) * [1, np.nan, 1000], 1, "Column 1 .* differ in their units"),
        (np.ones((4, 3), complex), 1, "real numbers"),
        (np.ones((4, 3), "datetime64[D]"), 1, "real numbers"),
        ([[1, 2], [3]], 1, "equally long"),
        (pd.DataFrame({"a": [1, 2], "city": ["Oslo", "Lima"]}), 1, "column city holds 'Oslo'"),
        (scipy.sparse.coo_array(([1, 2], ([0, 0], [1, 1]))), 1, "twice"),
    ],
)
def test_an_invalid_matrix_or_rank_is_refused(matrix, rank, message):
    with pytest.raises(UserError, match=message):
        complete(matrix, rank)


def test_a_wide_file_comes_back_with_only_its_gaps_changed(curvrl, tmp_path):
    truth, is_observed = low_rank(20, 8, 1, 0.8)
    rows = [["name", *"abcdefgh", "remark"]]
    for row in range(20):
        cells = [f"{value:.7f}" if known else "" for value, known in zip(truth[row], is_observed[row], strict=True)]
        rows.append([f"Zürich, {row}" if row else "=1+1", *cells, "fine"])
    rows.append(["Total", *["999"] * 8, ""])
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)

    assert json.loads(curvrl("task complete in.csv --rank 1 --out out.csv --json"))["holdout_rmse"] < 0.02
    given = np.array(rows)
    filled = np.array(read_rows(tmp_path / "out.csv"))
    given[1, 0] = "'=1+1"
    assert (filled == given)[given != ""].all()
    np.testing.assert_allclose(filled[1:-1, 1:-1].astype(float), truth, atol=0.02)
    assert "never overwritten" in curvrl("task complete in.csv --out in.csv", status=2)


def test_a_long_file_gets_the_cells_that_are_asked_for(curvrl, tmp_path):
    truth, is_observed = low_rank(20, 12, 1, 0.7)
    lines = [f"u{row},{column},{truth[row, column]},17" for row, column in np.argwhere(is_observed)]
    (tmp_path / "in.csv").write_text("\n".join(["user,film,rating,timestamp", *lines]))
    (tmp_path / "ask.csv").write_text("\n".join(f"u{row},{column}" for row, column in np.argwhere(~is_observed)))
    curvrl("task complete in.csv --rank 1 --cells ask.csv --out out.csv")
    np.testing.assert_allclose(
        [float(row[2]) for row in read_rows(tmp_path / "out.csv")], truth[~is_observed], atol=0.02
    )


GAP = np.eye(3, dtype=bool)
CODED = np.where(GAP, -999, np.arange(9).reshape(3, 3))


@pytest.mark.parametrize(
    ("matrix", "missing"),
    [
        (np.ma.masked_equal(CODED, -999), ()),
        (list(np.ma.masked_equal(CODED, -999)), ()),
        (np.ma.array(np.where(GAP, "junk", CODED.astype(object)), mask=GAP), ()),
        (np.where(GAP, None, CODED).tolist(), ()),
        (pd.DataFrame(CODED, dtype="Int64").mask(GAP), ()),
        (pd.DataFrame(np.where(GAP, "n/a", CODED.astype(str))), ()),
        (pd.DataFrame(np.where(GAP, "Unknown", CODED.astype(object))), "unknown"),
        (pd.DataFrame(CODED), -999),
        (np.where(GAP, -999.9, CODED).astype(np.float32), [99, -999.9]),
        (scipy.sparse.csr_matrix(CODED), {-999}),
        (scipy.sparse.csr_array(np.where(GAP, np.nan, CODED)), ()),
    ],
)
def test_every_kind_of_missing_value_is_recognised(matrix, missing):
    observed = observed_cells(matrix, missing)
    assert observed.nnz == 6
    np.testing.assert_array_equal(observed.toarray(), np.where(GAP, 0, CODED))


def test_masked_cells_are_filled_and_empty_rows_and_columns_get_the_average():
    truth = np.add.outer(np.arange(12.0), np.arange(8) * 1.7)
    hidden = np.eye(12, 8, dtype=bool)
    hidden[5] = True
    hidden[:, 2] = True
    with pytest.warns(UserWarning, match="No value is observed") as warned:
        filled = complete(np.ma.array(np.where(hidden, -999, truth), mask=hidden), 1).filled()
    assert len(warned) == 2
    truth[5] = np.delete(truth, 5, 0).mean(0)
    truth[:, 2] = np.delete(truth, 2, 1).mean(1)
    np.testing.assert_allclose(filled, truth, atol=0.05)


def test_id_columns_and_suspected_missing_codes_give_warnings():
    frame = pd.DataFrame({"user_id": [1, 2, 3, 4], "a": [1, 99, 2, 3], "b": [2, 2, 1, 3]})
    with pytest.warns(UserWarning, match="missing=99"), pytest.warns(UserWarning, match="'user_id' is taken for"):
        complete(frame, 1, holdout=0)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2, 3, 4, 5] * 3, (1, 5)),
        ([0.5, 3, 4.5] * 2, (0.5, 4.5)),
        ([0, 1] * 2, (0, 1)),
        ([0, 25, 50, 100] * 2, (0, 100)),
        ([1, 2, 3, 4, 5], None),
        ([1.1, 2, 3] * 9, None),
        ([2001, 2002, 2003] * 9, None),
    ],
)
def test_rating_range_recognises_ratings_only(values, expected):
    assert rating_range(np.array(values, float)) == expected


def test_ratings_stay_in_their_range_unless_other_bounds_are_given(curvrl, tmp_path):
    ratings = np.add.outer([0, 1, 2, 3, 0, 1, 2, 1, 2], [0, 1, 2, 3, 1, 2, 1])
    pd.DataFrame(np.where((ratings < 1) | (ratings > 5), 99, ratings)).to_csv(tmp_path / "in.csv")
    message = curvrl("task complete in.csv --out out.csv", status=2)
    assert "No empty cells" in message and "--missing 99" in message
    assert "low one" in curvrl("task complete in.csv --out out.csv --bounds 5 1", status=2)
    assert "two numbers" in curvrl("task complete in.csv --out out.csv --bounds 5", status=2)
    for flags, bounds in (("", (1, 5)), ("--bounds 0.5 none", (0.5, None))):
        curvrl(f"task complete in.csv --rank 1 --out out.csv --missing -1 99 {flags}")
        np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv", index_col=0), ratings.clip(*bounds), atol=0.05)


def test_output_in_the_log_folder_keeps_accented_labels_and_large_integers(curvrl, tmp_path):
    names = ["Tromsø", "São Paulo", *"cdefghij"]
    table = pd.DataFrame(17_000_000_000 + np.add.outer(np.arange(10), 3 * np.arange(6)), names, [*"uvwxyz"], "Int64")
    table.iloc[5, 2] = None
    table.to_csv(tmp_path / "in.csv", encoding="cp1252")
    assert "encoding cp1252" in curvrl("task complete in.csv --rank 1 --out r/table.csv --log-dir r")
    rows = read_rows(tmp_path / "r/table.csv")
    assert [row[0] for row in rows[1:]] == names
    assert "e" not in rows[6][3] and float(rows[6][3]) == pytest.approx(17_000_000_011, abs=0.05)
    assert "holdout_rmse" in read_rows(tmp_path / "r/summary.csv")[0]


@pytest.mark.parametrize("values", [[17000000011, 2], [1e14 + 1, 1e14 + 9], [52.5200001234, 52.5200001239], [0, 1e-9]])
def test_a_filled_value_keeps_the_digits_that_matter(values):
    assert [float(format(value, number_format(np.array(values, float)))) for value in values] == values


@pytest.mark.parametrize("out", ["r/ridge.png", "r/ridge-search", "r", "in.csv/out.csv", "link.csv", "."])
def test_an_output_path_that_is_unwritable_an_input_or_a_log_is_refused(curvrl, tmp_path, out):
    (tmp_path / "in.csv").write_text("a,b\n1,\n")
    (tmp_path / "link.csv").hardlink_to(tmp_path / "in.csv")
    assert "--out" in curvrl(f"task complete in.csv --out {out} --log-dir r", status=2)


def test_movielens_format_is_read_and_unseen_ids_get_the_average(curvrl, tmp_path):
    lines = [f"{user}::{film}::{user + film / 7}::978300000" for user in range(1, 10) for film in range(1, 8)]
    (tmp_path / "ratings.dat").write_text("\n".join(lines))
    (tmp_path / "ask.dat").write_text("50::7\n2::60\n50::60\n")
    printed = curvrl("task complete ratings.dat --rank 1 --cells ask.dat --out out.csv")
    assert "1 unseen row, with no observed value: '50'" in printed and "1 unseen column" in printed
    predictions = [float(row[2]) for row in read_rows(tmp_path / "out.csv")]
    np.testing.assert_allclose(predictions, [5 + 1, 2 + 4 / 7, 5 + 4 / 7], atol=0.02)


def test_the_matrix_is_recovered_when_the_memory_limit_shrinks_batches(monkeypatch):
    monkeypatch.setattr("curvrl.tasks.completion.model._MAX_BATCH_ENTRIES", 200)
    truth, is_observed = low_rank(16, 12, 1, 0.9)
    np.testing.assert_allclose(complete(np.where(is_observed, truth, np.nan), 1, holdout=0).filled(), truth, atol=0.05)


def test_real_movielens_is_completed_with_its_columns_unchanged(curvrl, real_data, tmp_path):
    ratings = real_data / "movielens-small/ratings.csv"
    result = json.loads(curvrl(f"task complete {ratings} --rank 5 --out out.csv --json"))
    assert result["holdout_rmse"] <= 0.87 and result["rows"] == 610
    assert [row[:4] for row in read_rows(tmp_path / "out.csv")] == read_rows(ratings)
