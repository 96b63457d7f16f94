import csv
from contextlib import closing

import numpy as np
import pytest
import sb3_contrib
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from curvrl.common.events import EventWriter
from curvrl.runs.compare.curves import read_curve
from curvrl.runs.compare.statistics import bootstrap_interval, interquartile_mean, mean_band, probability_of_improvement
from curvrl.runs.run.config_file import write_settings

TAG = "rollout/ep_rew_mean"


def write_run(folder, steps, slope):
    with closing(EventWriter(folder)) as events:
        for step in steps:
            events.add(step, {TAG: slope * step})


def read_table(folder):
    with (folder / "table.csv").open() as file:
        return {(row["environment"], row["method"]): row for row in csv.DictReader(file)}


def tensorboard_scalars(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload().Scalars(TAG)


def test_the_statistics_agree_with_scipy():
    rng = np.random.default_rng(1)
    first_method, second_method = ([rng.normal(shift, 2, size).round() for size in (8, 12)] for shift in (1, 0))
    assert interquartile_mean(*first_method) == pytest.approx(np.sort(np.concatenate(first_method))[5:15].mean())
    wins = [
        stats.mannwhitneyu(x, y).statistic / (len(x) * len(y)) for x, y in zip(first_method, second_method, strict=True)
    ]
    assert probability_of_improvement(*first_method, *second_method) == pytest.approx(np.mean(wins))

    def middle(x, y, axis):
        return stats.trim_mean(np.concatenate([x, y], axis), 0.25, axis)

    strata = [rng.normal(shift, 1, 10) for shift in (0, 5)]
    expected = stats.bootstrap(strata, middle, method="percentile", rng=0).confidence_interval
    assert bootstrap_interval(interquartile_mean, strata) == pytest.approx(tuple(expected), abs=0.05)
    band = stats.ttest_1samp(strata[0], 0).confidence_interval()
    assert mean_band(strata[0])[1:] == pytest.approx(tuple(band))


def test_runs_are_compared_on_steps_read_in_full_and_never_extrapolated(curvrl, tmp_path):
    write_run(tmp_path / "logs/dense_1", range(1, 20_001), slope=1)
    write_run(tmp_path / "logs/dense_2", range(7, 15_000, 7), slope=3)
    write_run(tmp_path / "logs/short/seed0", range(100, 5001, 100), slope=4)
    assert len(read_curve(tmp_path / "logs/dense_1", TAG).steps) == 20_000

    output = curvrl("compare logs --out all --threshold 4000")
    dense, short = read_table(tmp_path / "all").values()
    assert (dense["seeds"], dense["steps"], float(dense["final_return"])) == ("2", "5000", 10_000)
    assert (dense["steps_to_threshold"], short["steps_to_threshold"]) == ("2000", "1000")
    assert "ends early" in output and short["verdict"] == "too few seeds to tell"
    means = tensorboard_scalars(next((tmp_path / "all/mean-curves").glob("*/dense")))
    assert means[-1].step < 15_000 and all(point.value == pytest.approx(2 * point.step) for point in means)
    assert all((tmp_path / "all" / name).read_bytes()[1:4] == b"PNG" for name in ("steps.png", "seconds.png"))

    assert "is left out" in curvrl("compare logs --out late --at 14000")
    assert [method for _, method in read_table(tmp_path / "late")] == ["dense"]


def test_verdicts_over_several_environments(curvrl, tmp_path):
    for env, scale in (("A-v0", 1), ("B-v1", 100)):
        for method, first in (("cg", 1), ("fast", 10), ("same", 1.5)):
            for seed in range(5):
                write_run(tmp_path / f"logs/{env}/{method}_{seed}", (1, 2), scale * (first + seed))
    curvrl("compare logs --out out")
    table = read_table(tmp_path / "out")
    for env in ("A-v0", "B-v1", "all (scaled 0 to 1)"):
        verdicts = [table[env, method]["verdict"] for method in ("cg", "fast", "same")]
        assert verdicts == ["baseline", "better", "no clear difference"]
        assert float(table[env, "same"]["p_improvement"]) == pytest.approx(15 / 25)


def test_a_truncated_event_file_gives_its_complete_records(tmp_path):
    write_run(tmp_path, range(1, 6), slope=1)
    (path,) = tmp_path.iterdir()
    intact = path.read_bytes()
    for missing in (1, 5, 30, 45):
        path.write_bytes(intact[:-missing])
        assert read_curve(tmp_path, TAG).values.tolist() == [1, 2, 3, 4]


def test_only_an_earlier_comparison_is_overwritten(curvrl, tmp_path):
    write_run(tmp_path / "logs/a b", (1, 2), slope=1)
    write_run(tmp_path / "logs/a-b", (1, 2), slope=2)
    for name in ("table.csv", "table.md", "steps.png", "seconds.png"):
        (tmp_path / "logs" / name).write_text("mine")
        assert name in curvrl("compare logs --out logs", status=2)
        assert (tmp_path / "logs" / name).read_text() == "mine"
        (tmp_path / "logs" / name).unlink()
    write_run(tmp_path / "logs/mean-curves/my/run", (1, 2), slope=3)
    (tmp_path / "logs/mean-curves/notes.txt").write_text("mine")
    for _ in range(2):
        curvrl("compare logs --out logs")
        assert [method for _, method in read_table(tmp_path / "logs")] == ["a b", "a-b", "mean-curves my run"]
    assert (tmp_path / "logs/mean-curves/notes.txt").read_text() == "mine"
    assert len(list(tmp_path.glob("logs/mean-curves/unnamed-environment/*/*tfevents*"))) == 3


def test_our_runs_beside_those_of_sb3_contrib(curvrl, tmp_path):
    for seed in (0, 1):
        sb3_contrib.TRPO("MlpPolicy", "CartPole-v1", n_steps=128, seed=seed, tensorboard_log="logs/sb3").learn(384)
        for kl in (0.01, 0.02):
            options = f"--target-kl {kl} --seed {seed} --out logs/{kl}{seed}"
            curvrl(f"train --env CartPole-v1 --n-envs 1 --n-steps 128 --steps 384 --eval-episodes 0 {options}")
    curvrl("compare logs --out out")
    table = {method: row for (_, method), row in read_table(tmp_path / "out").items()}
    assert set(table) == {"sb3 TRPO", "trpo adacurv-adam target_kl=0.01", "trpo adacurv-adam target_kl=0.02"}
    for method, folders in (("sb3 TRPO", "sb3/*"), ("trpo adacurv-adam target_kl=0.02", "0.02*")):
        finals = [tensorboard_scalars(folder)[-1].value for folder in tmp_path.glob(f"logs/{folders}")]
        assert (table[method]["seeds"], float(table[method]["final_return"])) == ("2", pytest.approx(np.mean(finals)))


def test_a_folder_name_is_escaped_in_csv_and_markdown(curvrl, tmp_path):
    write_run(tmp_path / "logs/=1+$\\x$|<b>", (1, 2), slope=1)
    curvrl("compare logs --out out")
    assert [method for _, method in read_table(tmp_path / "out")] == ["'=1+$\\x$|<b>"]
    assert r"\|\<b\>" in (tmp_path / "out/table.md").read_text()


@pytest.mark.parametrize(
    ("anneal", "seeds"), [(False, {"trpo cg": "2"}), (True, {"trpo cg steps=2": "1", "trpo cg steps=4": "2"})]
)
def test_a_repeated_seed_counts_once_and_annealed_runs_are_grouped_by_length(curvrl, tmp_path, anneal, seeds):
    for name, (seed, steps) in enumerate([(0, 2), (0, 4), (0, 4), (1, 4)]):
        write_run(tmp_path / f"logs/{name}", range(1, steps + 1), slope=1)
        settings = {"env": "A-v0", "algo": "trpo", "provider": "cg", "seed": seed, "steps": steps, "anneal": anneal}
        write_settings(tmp_path / f"logs/{name}/config.yaml", settings)
    assert "repeats the seed" in curvrl("compare logs --out out")
    assert {method: row["seeds"] for (_, method), row in read_table(tmp_path / "out").items()} == seeds
