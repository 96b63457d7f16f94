"""Runs that start from logged steps: --add-transitions, --learn-offline and --steps 0."""

import json
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
from launch import weights
from toy_envs import Clock

from curvrl.agents import TRPO
from curvrl.common.events import read_scalars
from curvrl.envs.making import origins
from curvrl.errors import UserError
from curvrl.runs.compare.curves import RETURN_TAG, read_curves
from curvrl.runs.run.config_file import read_settings, write_settings
from curvrl.runs.run.folder import Status
from curvrl.runs.run.given import new_settings
from curvrl.runs.run.recorder import Recorder
from curvrl.runs.sweep.ray_uploads import RayUploads
from curvrl.runs.sweep.space import checked

pytestmark = pytest.mark.filterwarnings("ignore:Every reward", "ignore:The return")
TINY = "--n-envs 1 --n-steps 16 --actor-layers 4 --critic-layers 4 --batch-size 16"
TRAIN = f"train --env toy_envs:Clock {TINY}"
OFFLINE = "--add-transitions steps.npz --learn-offline 260"
ACTIONS = np.linspace(-0.5, 0.5, 40)[:, None]
LOG = {
    "obs": np.arange(40)[:, None] % 4,
    "actions": ACTIONS,
    "rewards": ACTIONS[:, 0],
    "terminations": [0, 0, 0, 1] * 10,
}


@pytest.fixture(autouse=True)
def logged_steps(curvrl):
    np.savez("steps.npz", **LOG)


def steps_of(tag, folder="run"):
    return [step for step, _, _ in read_scalars(Path(folder), tag)]


@pytest.mark.parametrize("flags", [OFFLINE, "--imitate steps.npz"])
def test_a_run_of_no_steps_never_uses_its_environment_and_can_be_evaluated_and_resumed(curvrl, monkeypatch, flags):
    with monkeypatch.context() as patch:
        for method in ("reset", "step"):
            patch.setattr(Clock, method, lambda *_, **__: pytest.fail("The environment was used."))
        curvrl(f"{TRAIN} {flags} --steps 0 --eval-episodes 0 --out run")
        curvrl("train --resume run")
    assert Status.read(Path("run")).finished and Path("run/best.ckpt").exists()
    assert json.loads(curvrl("evaluate run --episodes 1 --json"))["mean_return"] == 4

    Path("steps.npz").unlink()  # the run has its own copy
    curvrl("train --resume run --steps 32")
    buffer = TRPO.load("run").replay_buffer
    np.testing.assert_allclose(buffer.read("rewards", np.arange(40)), LOG["rewards"], rtol=1e-6)
    assert steps_of("rollout/ep_rew_mean") == [16, 32]
    assert steps_of("offline/value_loss") == ([250, 260] if flags == OFFLINE else [])


def test_an_offline_run_is_that_of_the_python_calls_and_is_exported(curvrl):
    assert "4.0" in curvrl(f"{TRAIN} {OFFLINE} --steps 0 --eval-episodes 1 --out run")
    settings = read_settings(Path("run/config.yaml"))
    assert (settings["add_transitions"], settings["learn_offline"]) == ("steps.npz", 260)
    agent = TRPO("MlpPolicy", Clock(), n_steps=16, actor_layers=(4,), critic_layers=(4,), batch_size=16, seed=0)
    agent.add_transitions(LOG).learn_offline(260)
    assert weights(Path("run")) == {name: tensor.tolist() for name, tensor in agent.policy.state_dict().items()}
    curvrl("export run --out policy.onnx")
    assert Path("policy.onnx").exists()


def test_offline_metrics_outlast_a_resume_and_stay_out_of_the_curve_that_compare_reads(curvrl):
    curvrl(f"{TRAIN} {OFFLINE} --steps 16 --eval-episodes 0 --out run")
    curvrl("train --resume run --steps 32")
    notes = []
    (curve,) = read_curves(Path("run"), RETURN_TAG, notes)
    assert steps_of("time/seconds") == curve.steps.tolist() == [16, 32] and not notes
    assert steps_of("offline/value_loss") == [250, 260]


@pytest.mark.filterwarnings("ignore:The cost limit")
def test_a_run_with_a_cost_limit_takes_logged_costs_and_keeps_a_best_checkpoint(curvrl):
    np.savez("costly.npz", **LOG | {"obs": np.zeros((40, 2)), "actions": np.zeros((40, 2)), "costs": np.arange(40)})
    flags = "--cost-limit 1 --add-transitions costly.npz --steps 16 --eval-episodes 0"
    curvrl(f"train --env toy_envs:Costly {TINY} {flags} --out run")
    assert TRPO.load("run").replay_buffer.read("costs", np.arange(40)).tolist() == list(range(40))
    assert Path("run/best.ckpt").exists()


def test_a_signal_stops_offline_learning_and_a_resume_starts_it_again(curvrl, monkeypatch):
    statuses = []

    def show_and_stop(recorder):
        statuses.append(recorder._status().offline)
        if statuses[-1][0]:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "_show_status", show_and_stop)
        curvrl(f"{TRAIN} {OFFLINE} --steps 0 --eval-episodes 0 --out run", status=130)
    assert statuses == [(0, 260), (250, 260)] and not list(Path("run").glob("*.ckpt"))
    curvrl("train --resume run")
    assert steps_of("offline/value_loss") == [250, 260] and Status.read(Path("run")).finished


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learn-offline 10", "--add-transitions"),
        (f"{OFFLINE} --gradient score", "off-policy learner"),
        ("--imitate unrewarded.npz --learn-offline 10", "replay buffer has 0"),
        ("--add-transitions maker.py:make", "never from code"),
    ],
)
def test_a_mistake_leaves_no_folder(curvrl, flags, message):
    np.savez("unrewarded.npz", obs=LOG["obs"], actions=ACTIONS)
    Path("maker.py").write_text("raise SystemExit('It ran.')")
    assert message in curvrl(f"{TRAIN} {flags} --out run", status=2)
    assert not Path("run").exists()


@pytest.mark.parametrize("setting", ["imitate", "add_transitions"])
def test_no_kind_of_file_may_name_a_pickle_that_was_not_typed(curvrl, setting):
    Path("log.pkl").write_bytes(pickle.dumps(LOG))
    Path("run").mkdir()
    config = Path("run/config.yaml")
    write_settings(config, {"env": "Pendulum-v1", setting: "log.pkl"})
    other_flag = "--imitate" if setting == "add_transitions" else "--add-transitions"
    for command in ("train --resume run", f"train --config {config} {other_flag} steps.npz"):
        assert f"--{setting.replace('_', '-')} log.pkl" in curvrl(command, status=2)
    with pytest.raises(UserError, match="--trust-space"):
        checked({setting: ["log.pkl"]}, {"env": "Pendulum-v1"})
    with pytest.raises(UserError, match="give its full name"):
        RayUploads.pack({setting: "log"}, has_begun=False)
    new_settings(config, {setting: "log.pkl"})
    assert new_settings(config, {})[setting] == "log.pkl"


@pytest.mark.parametrize("path", [r"C:\runs\clone", "C:/runs/clone.zip"])
def test_a_file_may_name_a_windows_path(path):
    write_settings(Path("config.yaml"), {"env": "Pendulum-v1", "imitate": path})
    assert new_settings(Path("config.yaml"), {})["imitate"] == path


@pytest.mark.parametrize("name", ["steps.npz", "steps"])
def test_a_ray_node_trains_on_its_copy_of_the_logged_steps(curvrl, tmp_path, monkeypatch, name):
    uploads = RayUploads.pack({"add_transitions": name}, has_begun=False)
    assert not RayUploads.pack({"add_transitions": name}, has_begun=True).files
    Path("steps.npz").write_text("another")
    for text, path in uploads.unpack(tmp_path / "node").items():
        monkeypatch.setitem(origins.STAND_INS, text, Path(path))
    curvrl(f"{TRAIN} --add-transitions {name} --steps 0 --eval-episodes 0 --out run")
    rewards = TRPO.load("run").replay_buffer.read("rewards", np.arange(40))
    np.testing.assert_allclose(rewards, LOG["rewards"], rtol=1e-6)
