import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import toy_runs
from launch import ENVIRONMENT, launch, wait_until, weights

from curvrl.cli import main
from curvrl.errors import UserError
from curvrl.runs.run.config_file import read_settings
from curvrl.runs.run.folder import Status
from curvrl.runs.sweep import job, snapshots
from curvrl.runs.sweep.cluster import resources
from curvrl.runs.sweep.grid import Job, plan
from curvrl.runs.sweep.snapshots import Snapshot

SMALL = "--gradient score --n-envs 2 --n-steps 16 --eval-episodes 2 --workers 1"
SWEEP = f"sweep --envs toy_envs:Echo-v0 {SMALL} --out out"


def test_the_plan_names_every_combination(tmp_path):
    grid = {"provider": ["cg", "shp"], "seed": [0, 1], "provider_options.damping": [0.1, 1]}
    jobs = {
        job.folder.relative_to(tmp_path).as_posix(): job.settings for job in plan({"env": "a/B-v0"}, grid, tmp_path)
    }
    assert len(jobs) == 8
    assert jobs["a-B-v0/trpo_shp_damping=0.1/seed1"]["provider_options"] == {"damping": 0.1}
    with pytest.raises(UserError, match="limit"):
        plan({"env": "B-v0"}, {"seed": range(1000), "n_steps": range(1, 1000)}, tmp_path)


@pytest.fixture
def toy_sweep(curvrl, monkeypatch):
    monkeypatch.setattr("curvrl.cli.jobs.run_here", toy_runs.run)
    return lambda flags, status=0: curvrl(f"sweep --envs A-v0 --steps 100 --out out {flags}", status)


def test_repeated_flags_add_runs_and_a_finished_sweep_is_ranked(toy_sweep):
    output = toy_sweep("--grid target_kl=0.01 --grid target_kl=0.03,1 --seeds 0 --seeds 2")
    rows = [line.split()[1:5] for line in output.partition("deviation")[2].splitlines()[1:4]]
    assert [row[:3] for row in rows] == [[f"trpo_adacurv-adam_target_kl={kl}", "2", "100"] for kl in (0.03, 0.01, 1)]
    assert float(rows[0][3]) == pytest.approx(toy_runs.true_return({"target_kl": 0.03}) + 0.001, abs=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        "--seeds 0 1 --grid seed=5",
        "--gamma 0.5 --grid gamma=0.9",
        "--env-options a=1 --grid env_options.a=2,3",
        "--env-options a=1 --grid env-options={a:2}",
    ],
)
def test_a_setting_given_in_two_ways_is_refused(toy_sweep, flags):
    assert "not both" in toy_sweep(flags, status=2)


def test_a_damaged_record_of_settings_is_kept_and_its_advice_is_safe(toy_sweep, tmp_path):
    toy_sweep("--gamma 0.5")
    (path,) = tmp_path.glob("out/*/*/settings.json")
    for text in ('{"gam', '{"editor": "mine"}'):
        path.write_text(text)
        assert "move that file away" in toy_sweep("--gamma 0.5", status=2) and path.read_text() == text
    path.unlink()
    assert "another gamma" in toy_sweep("--gamma 0.9", status=2)
    assert "1 skipped" in toy_sweep("--gamma 0.5")


@pytest.mark.parametrize(
    ("command", "runs"), [("sweep --envs A-v0 --seeds 0 1", 2), ("tune --env A-v0 --trials 2", 10)]
)
def test_each_warning_of_each_run_is_shown_once(tmp_path, monkeypatch, capfd, command, runs):
    def warning_run(job, should_stop, workers):
        job.warnings = ["Every reward is 0."]
        toy_runs.run(job, should_stop, workers)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("curvrl.cli.jobs.run_here", warning_run)
    assert main(f"{command} --steps 100 --out out".split()) == 0
    folders = [path.parent.relative_to(tmp_path) for path in tmp_path.glob("out/**/config.yaml")]
    assert len(folders) == runs
    assert sorted(capfd.readouterr().err.splitlines()) == sorted(f"{run} warns: Every reward is 0." for run in folders)


def test_a_run_that_ignores_sigterm_is_killed(monkeypatch, tmp_path):
    (tmp_path / "deaf.py").write_text(
        "import pathlib, signal, sys, time\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "pathlib.Path(sys.argv[1]).touch()\n"
        "time.sleep(600)"
    )
    deaf = subprocess.Popen([sys.executable, tmp_path / "deaf.py", tmp_path / "ready"])
    monkeypatch.setattr(job, "start_module", lambda *_, **__: deaf)
    monkeypatch.setattr(job, "_SECONDS_TO_SAVE", 0.1)
    job.run_here(Job({}, tmp_path), (tmp_path / "ready").exists, workers=1)
    assert deaf.returncode == -signal.SIGKILL


def test_a_run_asks_ray_for_its_gpu_and_never_for_what_no_machine_has():
    nodes = [{"CPU": 8}, {"CPU": 2, "GPU": 1}]
    assert resources({"workers": 2, "device": "cuda"}, nodes) == {"num_cpus": 2, "num_gpus": 1}
    assert resources({"workers": 8}, nodes) == {"num_cpus": 8, "num_gpus": 0}
    for settings in ({"workers": 9}, {"workers": 4, "device": "cuda"}, {"workers": 1, "device": "cuda:1"}):
        with pytest.raises(UserError):
            resources(settings, nodes)


def test_a_failure_stops_no_other_run_and_finished_ones_stay_untouched(curvrl, tmp_path):
    message = curvrl(f"{SWEEP} --providers cg toy_providers:Faulty --steps 320 --grid gamma=0.5", status=1)
    assert "Faulty_gamma=0.5/seed0 failed" in message and "no idea" in message
    (run,) = tmp_path.glob("out/*/trpo_cg*/seed0")
    assert Status.read(run).finished and read_settings(run / "config.yaml")["gamma"] == 0.5

    stamps = {path: path.stat().st_mtime_ns for path in run.iterdir()}
    assert "1 skipped" in curvrl(f"{SWEEP} --providers cg --steps 320 --grid gamma=0.5")
    assert {path: path.stat().st_mtime_ns for path in run.iterdir()} == stamps
    assert "another batch_size" in curvrl(f"{SWEEP} --providers cg --grid gamma=0.5 --batch-size 8", status=2)


def test_a_stopped_sweep_leaves_no_process_and_resumes(curvrl, tmp_path):
    run = tmp_path / "out/toy_envs-Echo-v0/trpo_adacurv-adam/seed0"
    process = launch(f"{SWEEP} --steps 1000000", tmp_path)
    wait_until(lambda: Status.read(run).steps > 0, process)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert children and not psutil.wait_procs(children, timeout=10)[1]
    total = Status.read(run).steps + 64
    curvrl(f"{SWEEP} --steps {total}")
    assert (Status.read(run).steps, len(list(run.glob("*tfevents*")))) == (total, 2)


@pytest.mark.slow
def test_a_ray_cluster_that_loses_a_node_gives_the_local_results(curvrl, tmp_path):
    pytest.importorskip("ray")
    # Its own network holds only the loopback, and its own process tree ends with the script.
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("this system gives no private network namespace")
    flags = "--wrappers toy_envs:Stall --steps 320"
    sweep = f"{SWEEP} {flags} --seeds 0 1 --out out-ray"
    script = [sys.executable, str(Path(__file__).with_name("two_nodes.py")), *sweep.split()]
    environment = {**ENVIRONMENT, "RAY_USAGE_STATS_ENABLED": "0", "HOME": str(tmp_path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*isolated, *script], cwd=tmp_path, env=environment, text=True, **pipes) as process:
        try:
            for seed in (0, 1):  # while the cluster starts
                curvrl(f"train --env toy_envs:Echo-v0 {SMALL} {flags} --seed {seed} --out seed{seed}")
            output = process.communicate(timeout=400)[0]
        finally:
            process.kill()
    assert process.returncode == 0 and "killed a node" in output, output

    for seed in (0, 1):
        local = tmp_path / f"seed{seed}"
        (remote,) = tmp_path.glob(f"out-ray/*/*/seed{seed}")
        assert weights(local) == weights(remote)
        assert Status.read(local).evaluation == Status.read(remote).evaluation is not None


def test_a_sweep_keeps_the_types_of_its_options_and_notices_an_edit(toy_sweep, tmp_path):
    (tmp_path / "mine.py").write_text("import gymnasium\nclass Rich(gymnasium.Wrapper): ...")
    flags = "--wrappers ./mine.py:Rich --env-options size=.nan pay="
    toy_sweep(flags + "{1:5}")
    assert "1 skipped" in toy_sweep(flags + "{1:5}")
    assert "another env_options" in toy_sweep(flags + "{'1':5}", status=2)
    assert read_settings(next(tmp_path.glob("out/*/*/*/config.yaml")))["env_options"]["pay"] == {1: 5}
    (tmp_path / "mine.py").write_text("import gymnasium\nclass Rich(gymnasium.Wrapper): gold = 1")
    assert "edited since" in toy_sweep(flags + "{1:5}", status=2)


def test_a_snapshot_sends_each_file_once_and_tracks_merged_replay_files(tmp_path, monkeypatch):
    node = tmp_path / "node"
    home = tmp_path / "home"
    for folder in (node, home):
        folder.mkdir()
    for name in ("latest.ckpt", "replay-0-5.npy", "replay-5-9.npz", "replay-9-12.npz"):
        (node / name).write_text(name)
    (home / "notes.txt").touch()
    first = Snapshot.take(node)
    first.put(home)

    def list_and_then_merge(folder):
        names = list_names(folder)
        if (node / "replay-0-5.npy").exists():
            (node / "replay-0-9.npz").write_text("merged")
            for name in ("replay-0-5.npy", "replay-5-9.npz"):
                (node / name).unlink()
        return names

    list_names = snapshots._own_names
    monkeypatch.setattr(snapshots, "_own_names", list_and_then_merge)
    second = Snapshot.take(node, first.stamps)
    second.put(home)
    assert second.files == {"replay-0-9.npz": b"merged"}
    assert {path.name for path in home.iterdir()} == {"latest.ckpt", "replay-0-9.npz", "replay-9-12.npz", "notes.txt"}


def test_a_status_is_written_though_a_reader_holds_it_as_on_windows(tmp_path, monkeypatch):
    refusals = [PermissionError(13, "Access is denied")] * 2
    replace = Path.replace

    def replace_unless_held(path, target):
        if refusals:
            raise refusals.pop()
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_unless_held)
    Status(steps=7).write(tmp_path)
    assert Status.read(tmp_path).steps == 7
