import csv
import json

import numpy as np
import pytest
import scipy.sparse

from curvrl.errors import UserError
from curvrl.tasks import complete


def low_rank(height, width, rank, share):
    random = np.random.default_rng(0)
    truth = random.normal(size=(height, rank)) @ random.normal(size=(rank, width))
    return truth, random.random(truth.shape) < share


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_a_noiseless_matrix_is_recovered():
    truth, seen = low_rank(100, 80, 5, 0.3)
    filled = complete(np.where(seen, truth, np.nan)).filled()
    assert np.linalg.norm((filled - truth)[~seen]) < 0.01 * np.linalg.norm(truth[~seen])
    np.testing.assert_array_equal(filled[seen], truth[seen])


def test_noise_is_not_fitted_and_the_held_out_error_is_honest():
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
        (np.ones((4, 3)) * [1, np.nan, 1], 1, "Column 1"),
    ],
)
def test_an_impossible_request_is_refused(matrix, rank, message):
    with pytest.raises(UserError, match=message):
        complete(matrix, rank)


def test_a_wide_file_comes_back_with_only_its_gaps_changed(curvrl, tmp_path):
    truth, seen = low_rank(20, 8, 1, 0.8)
    rows = [["name", *"abcdefgh", "remark"]]
    for row in range(20):
        cells = [f"{value:.7f}" if known else "" for value, known in zip(truth[row], seen[row], strict=True)]
        rows.append([f"Zürich, {row}" if row else "=1+1", *cells, "fine"])
    rows.append(["Total", *["999"] * 8, ""])
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)

    assert json.loads(curvrl("task complete in.csv --rank 1 --out out.csv --json"))["holdout_rmse"] < 0.02
    given, filled = np.array(rows), np.array(read_rows(tmp_path / "out.csv"))
    given[1, 0] = "'=1+1"
    assert (filled == given)[given != ""].all()
    np.testing.assert_allclose(filled[1:-1, 1:-1].astype(float), truth, atol=0.02)
    assert "never overwritten" in curvrl("task complete in.csv --out in.csv", status=2)


def test_a_long_file_gets_the_cells_that_are_asked_for(curvrl, tmp_path):
    truth, seen = low_rank(20, 12, 1, 0.7)
    lines = [f"u{row},{column},{truth[row, column]},17" for row, column in np.argwhere(seen)]
    (tmp_path / "in.csv").write_text("\n".join(["user,film,rating,timestamp", *lines]))
    (tmp_path / "ask.csv").write_text("\n".join(f"u{row},{column}" for row, column in np.argwhere(~seen)))
    curvrl("task complete in.csv --rank 1 --cells ask.csv --out out.csv")
    np.testing.assert_allclose([float(row[2]) for row in read_rows(tmp_path / "out.csv")], truth[~seen], atol=0.02)
    (tmp_path / "ask.csv").write_text("u1,1\nnobody,2")
    assert "ask.csv, line 2, column 1" in curvrl("task complete in.csv --cells ask.csv --out out.csv", status=2)


def test_movielens_as_it_is(curvrl, real_data, tmp_path):
    ratings = real_data / "movielens-small/ratings.csv"
    result = json.loads(curvrl(f"task complete {ratings} --rank 5 --out out.csv --json"))
    assert result["holdout_rmse"] <= 0.87 and result["rows"] == 610
    assert [row[:4] for row in read_rows(tmp_path / "out.csv")] == read_rows(ratings)
