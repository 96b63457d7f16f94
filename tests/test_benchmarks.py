import importlib.util
import json
import re
import subprocess
import sys

import pytest
import stable_baselines3
import toy_runs

from benchmarks import defaults
from benchmarks.__main__ import find_benchmarks, main
from benchmarks.common.bench import ROOT, Bench
from benchmarks.common.command import run_curvrl
from benchmarks.common.results import commit_of
from benchmarks.learning import suite
from benchmarks.learning.ablation import ABLATIONS
from curvrl import cli
from curvrl.cli.parser import Parser
from curvrl.errors import UserError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read their memory from /proc")
OPTIONS = {"a1": ["--film"], "interfaces": ["--features", "masks"]}


def read_rows(folder):
    return [json.loads(line) for path in folder.glob("*.jsonl") for line in path.read_text("utf-8").splitlines()]


@pytest.fixture
def no_downloads(monkeypatch):
    def refuse(folder, url, *args, **kwargs):
        pytest.fail(f"a tiny benchmark tried to download {url}")

    monkeypatch.setattr("pooch.create", refuse)


@pytest.mark.parametrize("name", find_benchmarks())
def test_every_benchmark_runs_at_the_tiny_size(name, tmp_path, monkeypatch, capfd, no_downloads):
    monkeypatch.chdir(tmp_path)
    if name in ("sbx-speed", "half-cheetah"):  # SBX has SB3's interface, so SB3 stands in for it
        monkeypatch.setitem(sys.modules, "sbx", stable_baselines3)
    if name == "tuning":  # each real trial would start an interpreter
        monkeypatch.setattr("curvrl.cli.jobs.run_here", toy_runs.run)
    assert main([name, "--tiny", "--out", "out", *OPTIONS.get(name, [])]) == 0, capfd.readouterr().err
    printed = capfd.readouterr().out
    rows = read_rows(tmp_path / "out" / "results")
    if not rows and "Skipped" in printed:
        pytest.skip(printed)
    assert "| --- |" in printed
    assert {row["commit"] for row in rows} == {commit_of(ROOT)}
    assert all(row["defaults"].endswith("-tiny") for row in rows)


@pytest.mark.slow
def test_every_feature_is_timed_at_the_tiny_size(capfd):
    assert main(["interfaces", "--tiny"]) == 0
    assert "| completion |" in capfd.readouterr().out


def test_a_part_without_its_package_or_data_is_skipped_with_the_remedy(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["sbx-speed", "--tiny"]) == 0
    assert "Skipped SBX: install sbx-rl and " in capsys.readouterr().out
    monkeypatch.undo()
    assert main(["completion", "--tiny", "--parts", "movielens"]) == 0
    assert capsys.readouterr().out == "Skipped movielens: give --ratings.\n"


def test_every_ablation_has_valid_flags(monkeypatch):
    class Parsed(Exception):
        pass

    def only_parse(self, arguments, read=Parser.read):
        raise Parsed(read(self, arguments))

    monkeypatch.setattr(Parser, "read", only_parse)
    for ablation in ABLATIONS.values():
        with pytest.raises(Parsed):
            cli.main(["train", "--env", "Pendulum-v1", *ablation.flags.split()])


def test_a_measurement_is_made_once_for_each_key_and_defaults(tmp_path):
    bench = Bench.in_folder(tmp_path, tiny=False)
    calls = []

    def measure(layers):
        calls.append(layers)
        return {"call": len(calls)}

    assert bench.results("study", "old").once(measure, layers=(8, 8))["call"] == 1
    assert bench.results("study", "old").once(measure, layers=(8, 8))["call"] == 1
    assert bench.results("study", "old").once(measure, layers=(8,))["call"] == 2
    assert bench.results("study", "new").once(measure, layers=(8, 8))["call"] == 3
    assert Bench.in_folder(tmp_path, tiny=True).results("study", "new").once(measure, layers=(8, 8))["call"] == 4
    assert [row["call"] for row in bench.results("study", "new").rows()] == [3]


def test_a_table_shows_only_rows_of_todays_defaults(tmp_path, capsys):
    key = {"method": "curvrl", "task": "Pendulum-v1", "steps": 10_000, "repeat": 1, "seed": 100, "cpu_seconds": 1}
    rows = [
        {**key, "mean_return": -111},
        {**key, "mean_return": -222, "defaults": "earlier"},
        {**key, "mean_return": -333, "defaults": defaults.AGENTS},
    ]
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "suite.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert main(["suite", "--out", str(tmp_path), "--tasks", "Pendulum-v1", "--seeds", "100"]) == 0
    assert "| Pendulum-v1 | 10,000 | -333 | -333 | 1 |" in capsys.readouterr().out


def test_the_score_is_the_mean_clipped_share_of_the_way_to_the_reference(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(suite, "play_at_random", lambda task: {"mean_return": suite.TASKS[task][1] - 100})
    shortfalls = {"WalkerWalk": 50, "Taxi-v4": 300, "CartPole-v1": -40}
    rows = [
        {"task": task, "steps": steps, "repeat": repeat, "cpu_seconds": 1}
        | {"mean_return": reference - shortfalls.get(task, 0)}
        for task, (steps, reference) in suite.TASKS.items()
        for repeat in (1, 2)
    ]
    suite.report(Bench.in_folder(tmp_path, tiny=False), rows)
    assert f"| the score |  | {17.5 / 19:.3f} |" in capsys.readouterr().out


def test_the_commit_is_marked_when_the_product_is_edited(tmp_path):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "--message", "First")
    commit = git("rev-parse", "HEAD")[:7]
    (tmp_path / "results.jsonl").touch()
    assert commit_of(tmp_path) == commit
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents" / "new.py").touch()
    assert commit_of(tmp_path) == f"{commit}-dirty"


def test_a_full_size_command_runs_in_a_new_process_and_its_failure_is_an_error(tmp_path):
    bench = Bench.in_folder(tmp_path, tiny=False)
    outcome = run_curvrl(bench, ["--help"])
    assert "train" in outcome.output
    assert outcome.cpu_seconds > 0
    with pytest.raises(UserError, match="ended with status 2"):
        run_curvrl(bench, ["no-such-command"])


def test_every_recorded_row_has_its_commit_and_defaults():
    rows = read_rows(Bench().results_folder)
    assert rows
    assert [row for row in rows if not (row.get("commit") and row.get("defaults"))] == []


def test_the_runner_lists_the_benchmarks_and_refuses_an_unknown_one(capsys):
    assert main([]) == 0
    assert re.findall(r"^  (\w\S*) ", capsys.readouterr().out, re.MULTILINE) == list(find_benchmarks())
    assert main(["suit"]) == 2
    assert "suite" in capsys.readouterr().err
