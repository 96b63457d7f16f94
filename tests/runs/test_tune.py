import json
import signal
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import toy_runs
from launch import launch

from curvrl.errors import TrainingError
from curvrl.runs.run.config import TrainConfig
from curvrl.runs.run.config_file import read_settings
from curvrl.runs.run.folder import Status
from curvrl.runs.sweep.grid import with_values
from curvrl.runs.sweep.job import run_here
from curvrl.runs.sweep.search import Record, Search, most_at_once
from curvrl.runs.sweep.space import checked
from curvrl.runs.sweep.tuning import open_record

TUNE = "tune --env A-v0 --steps 100 --jobs 1 --out out"
WITH_TOY_RUNS = "import toy_runs; from curvrl.cli import jobs; jobs.run_here = toy_runs.run"


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr("curvrl.cli.jobs.run_here", toy_runs.run)


def starts():
    return Counter(line for line in Path("starts.txt").read_text().split() if line.startswith("out"))


def test_a_search_prunes_poor_trials_and_reports_fresh_seeds(curvrl, toy, tmp_path):
    (tmp_path / "poor.yaml").write_text("target_kl: 1e-5\nbatch_size: 32")
    output = curvrl(f"{TUNE} --config poor.yaml --n-steps 7 --trials 20")
    trials = {folder: read_settings(folder / "config.yaml") for folder in sorted(tmp_path.glob("out/trials/*"))}
    first, *later_trials = trials.values()
    assert first["target_kl"] == 1e-5 and {settings["n_steps"] for settings in trials.values()} == {7}
    assert len({settings["target_kl"] for settings in later_trials}) == 19 and all(
        0.004 <= settings["target_kl"] <= 0.1 for settings in later_trials
    )

    pruned = [folder for folder in trials if not Status.read(folder).finished]
    assert pruned and {Status.read(folder).steps for folder in pruned} == {30}
    best = read_settings(tmp_path / "out/best.yaml")
    assert toy_runs.true_return(best) == max(map(toy_runs.true_return, later_trials)) > -0.2
    assert TrainConfig.parse(best).batch_size == 32
    assert Counter(folder.name for folder in tmp_path.glob("out/finals/*/*")) == {f"seed{n}": 4 for n in (1, 2, 3, 4)}
    assert output.count(" better ") == 3 and "--config out/best.yaml" in output


def test_a_lucky_trial_does_not_win(curvrl, monkeypatch, tmp_path):
    def lucky_in_the_search(job, should_stop, workers):
        toy_runs.run(job, should_stop, workers)
        if job.folder.as_posix() == "out/trials/001":
            job.status.evaluation["mean_return"] = 1000.0

    monkeypatch.setattr("curvrl.cli.jobs.run_here", lucky_in_the_search)
    (tmp_path / "space.yaml").write_text("target_kl: [0.001]\nactor_layers: [[8, 8]]")
    output = curvrl(f"{TUNE} --space space.yaml --trials 2")
    assert "1,000" in output and "worse" in output
    assert read_settings(tmp_path / "out/best.yaml") == {"env": "A-v0", "steps": 100, "gradient": "score"}


def test_a_killed_search_ends_with_the_trials_of_an_unbroken_one(curvrl, toy, tmp_path):
    prelude = f"import os; os.environ['KILL_IN'] = 'out/trials/002'; {WITH_TOY_RUNS}"
    killed = launch(f"{TUNE} --trials 12", tmp_path, prelude)
    output = killed.communicate()[0]
    assert killed.returncode == -signal.SIGKILL, output
    curvrl(f"{TUNE} --trials 12")
    expected = Counter(f"out/trials/{number:03d}" for number in [*range(12), 2])
    assert {name: count for name, count in starts().items() if "trials" in name} == expected
    before = starts()
    curvrl(f"{TUNE} --trials 12")
    assert starts() == before

    curvrl(f"{TUNE}-unbroken --trials 12")
    for name in ("search.json", "best.yaml"):
        assert (tmp_path / "out" / name).read_text() == (tmp_path / "out-unbroken" / name).read_text()
    assert "another gae_lambda" in curvrl(f"{TUNE} --trials 12 --gae-lambda 0.5", status=2)
    assert "--trials 12 or more" in curvrl(f"{TUNE} --trials 5", status=2)
    (tmp_path / "out/search.json").write_text("{")
    assert "damaged" in curvrl(f"{TUNE} --trials 12", status=2)


def test_a_failed_trial_stops_no_other(curvrl, monkeypatch, tmp_path):
    def diverging(job, should_stop, workers):
        if job.folder.name == "001":
            raise TrainingError("diverged")
        toy_runs.run(job, should_stop, workers)

    monkeypatch.setattr("curvrl.cli.jobs.run_here", diverging)
    assert "1 failed" in curvrl(f"{TUNE} --trials 3")
    assert sorted(folder.name for folder in tmp_path.glob("out/finals/*")) == ["000", "002"]
    assert json.loads((tmp_path / "out/search.json").read_text())["draws"].keys() == {"1", "2"}


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("gama: [0.9]", "Nearest: gamma"),
        ("gamma: {low: 0.5, high: 2}", "gamma cannot be 2"),
        ("gamma: {low: 0, high: 1, log: yes}", "above 0"),
        ("gamma: 0.9", "a list such as"),
        ("seed: [1, 2]", "keeps its seed"),
        ("n_envs: [1, 2]", "not both"),
    ],
)
def test_a_mistake_in_the_space_is_named(curvrl, tmp_path, space, message):
    (tmp_path / "space.yaml").write_text(space)
    assert message in curvrl(f"{TUNE} --n-envs 4 --space space.yaml", status=2)
    assert not (tmp_path / "out").exists()


def test_a_range_takes_its_settings_type():
    given = {"gamma": {"low": 0, "high": 1}, "n_steps": {"low": 1e1, "high": 1e2}, "env_options": {"wind": [0, 1]}}
    space = checked(given, {"env": "A-v0"})
    assert (type(space["gamma"]["high"]), type(space["n_steps"]["low"])) == (float, int)
    assert space["env_options.wind"] == [0, 1]


def test_the_default_space_is_valid_and_lies_around_the_real_recipe(tmp_path):
    start = {"env": "toy_envs:Echo-v0", "steps": 1_000_000, "target_kl": 1e-9, "gradient": "score"}
    space = open_record(start, ["learning_rate"], None, tmp_path, partial(run_here, workers=1)).space
    assert {"target_kl", "gamma", "n_steps", "provider_options.damping"} <= space.keys()
    assert "learning_rate" not in space
    assert space["target_kl"]["low"] > 1e-5
    assert space["gamma"] == {"low": 0.92, "high": 0.995} and space["gae_lambda"]["low"] == 0.76  # around 0.98 and 0.92
    for end in ("low", "high"):
        TrainConfig.parse(with_values(start, {name: ends[end] for name, ends in space.items()}))


def test_a_search_keeps_the_keys_of_its_options(curvrl, toy, tmp_path):
    (tmp_path / "start.yaml").write_text("env_options: {pay: {0: 1, 1: 5}}")
    (tmp_path / "space.yaml").write_text("env_options.cost: [{2: !!python/tuple [3]}]")
    for trials in (2, 3):
        curvrl(f"{TUNE} --config start.yaml --space space.yaml --trials {trials}")
    options = read_settings(tmp_path / "out/trials/002/config.yaml")["env_options"]
    assert options == {"pay": {0: 1, 1: 5}, "cost": {2: (3,)}}


def test_a_space_or_search_record_cannot_name_a_function(curvrl, toy, tmp_path):
    (tmp_path / "space.yaml").write_text("wrappers: [['shutil:rmtree']]")
    assert "not run" in curvrl(f"{TUNE} --space space.yaml", status=2)
    curvrl(f"{TUNE} --trials 2")
    record = json.loads((tmp_path / "out/search.json").read_text())
    record["space"]["wrappers"] = [["shutil:rmtree"]]
    (tmp_path / "out/search.json").write_text(json.dumps(record))
    assert "damaged" in curvrl(f"{TUNE} --trials 3", status=2)


def test_a_flag_lets_the_space_name_anything(curvrl, toy, tmp_path):
    (tmp_path / "space.yaml").write_text("env_options.model: [long.xml]")
    command = f"{TUNE} --space space.yaml --trials 2"
    assert curvrl(command, status=2).endswith("type it: --trust-space\n")
    curvrl(f"{command} --trust-space")
    assert read_settings(tmp_path / "out/trials/001/config.yaml")["env_options"] == {"model": "long.xml"}


def test_trials_that_start_while_many_run_learn_from_the_first_to_end(tmp_path, monkeypatch):
    from optuna.samplers import RandomSampler

    start = {"env": "A-v0", "steps": 100}
    sample_randomly = RandomSampler.sample_independent
    random_draws = []
    monkeypatch.setattr(
        RandomSampler, "sample_independent", lambda *given: random_draws.append(1) or sample_randomly(*given)
    )
    search = Search(Record(start, {"gamma": {"low": 0.0, "high": 1.0}}, False), start, 30, tmp_path, lambda *_: None)
    for number, job in enumerate(search.jobs):
        if number >= most_at_once(30):
            ended = search.jobs[number + 1 - most_at_once(30)]
            ended.state = "done"
            ended.status = Status(finished=True, training_return=ended.settings["gamma"])
        job.state = "running"
        search.run(job, lambda: False)
    assert len(random_draws) == 14
