import os
import random
import shutil
import signal
import sys
import time

import numpy as np
import pytest
import torch
from launch import launch, read_checkpoint, wait_until, weights, write_checkpoint
from toy_envs import Echo

from curvrl.common.events import read_scalars
from curvrl.runs.policy import load_policy
from curvrl.runs.run import recorder, training
from curvrl.runs.run.config import TrainConfig
from curvrl.runs.run.folder import Status, locked

TRAIN = "train --env toy_envs:Echo-v0 --gradient score --n-envs 2 --n-steps 16 --workers 1 --eval-episodes 2 --out run"
ALWAYS_SAVING = "from curvrl.runs.run import recorder; recorder.CHECKPOINT_SECONDS = 0"
KILLS = int(os.environ.get("KILLS", "3"))


def logged(folder, tag="train/kl_divergence_loss"):
    return {
        "steps": [step for step, _, _ in read_scalars(folder, tag)],
        "values": [values[tag] for _, _, values in read_scalars(folder, tag)],
    }


def test_a_stopped_run_ends_at_its_total_with_its_providers_state(curvrl, tmp_path):
    settings = {"env": "toy_envs:Echo-v0", "provider": "toy_providers:Counting", "n_envs": 2, "n_steps": 16}
    settings["gradient"] = "score"

    def stop_after_four(status):
        if status.steps == 4 * 32 and status.training_return is not None and not stopped:
            stopped.append(True)
            signal.raise_signal(signal.SIGTERM)

    stopped = []
    run = tmp_path / "run"
    status = training.start(TrainConfig.parse({**settings, "steps": 320, "workers": 1}), run, stop_after_four)
    assert (status.steps, status.finished) == (128, False)
    curvrl("train --resume run")
    assert logged(run, "provider/calls") == {"steps": list(range(32, 321, 32)), "values": list(range(1, 11))}
    bounds = logged(run, "train/target_kl")["values"]
    assert bounds == pytest.approx(0.02 * np.linspace(1, 0.05, 11)[1:])
    before = weights(run)
    curvrl("train --resume run")
    assert weights(run) == before
    curvrl("train --resume run --steps 384")
    assert logged(run, "provider/calls")["values"] == list(range(1, 13))


def test_a_resumed_run_does_not_replay_its_first_episodes(curvrl, monkeypatch):
    cues_per_run = []
    finish = recorder.Recorder.finish

    def note_cues(self):
        cues_per_run.append(self.model.rollout_buffer.observations.ravel() > 0)
        return finish(self)

    monkeypatch.setattr(recorder.Recorder, "finish", note_cues)
    curvrl(f"{TRAIN} --steps 32 --no-normalize")
    curvrl("train --resume run --steps 64")
    assert (cues_per_run[0] != cues_per_run[1]).mean() > 0.2


def test_what_was_logged_after_the_checkpoint_is_replaced(curvrl, tmp_path):
    curvrl(f"{TRAIN} --steps 96")
    shutil.copy(tmp_path / "run/latest.ckpt", tmp_path)
    curvrl("train --resume run --steps 160")
    shutil.copy(tmp_path / "latest.ckpt", tmp_path / "run")
    curvrl("train --resume run --steps 192")
    assert logged(tmp_path / "run")["steps"] == list(range(32, 193, 32))


def test_kills_at_random_moments_lose_nothing(curvrl, tmp_path):
    """A checkpoint after every tiny update makes many kills land in a save. Set KILLS for more of them."""
    run = tmp_path / "run"
    rng = random.Random(0)
    reached = 0
    for kill in range(KILLS):
        process = launch("train --resume run" if kill else f"{TRAIN} --steps 1000000", tmp_path, ALWAYS_SAVING)
        wait_until(lambda kill=kill: len(list(run.glob("*tfevents*"))) > kill and any(run.glob("latest*")), process)
        time.sleep(rng.uniform(0, 0.5))
        if kill % 2:
            wait_until(lambda: any(run.glob(".latest*")), process)
        process.kill()
        process.communicate()
        before = reached
        reached = read_checkpoint(run / "latest.ckpt")["steps"]
        assert reached >= before
    curvrl(f"train --resume run --steps {reached + 64}")
    assert logged(run)["steps"] == list(range(32, reached + 65, 32))
    assert Status.read(run).finished and not any(run.glob(".*.partial"))


def test_ctrl_c_saves_and_says_how_to_go_on(tmp_path):
    process = launch(f"{TRAIN} --steps 1000000 --workers 2", tmp_path)
    wait_until(lambda: len(logged(tmp_path / "run")["steps"]) > 2, process)
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate()[0]
    assert process.returncode == 130 and "--resume run" in output and "Traceback" not in output
    assert read_checkpoint(tmp_path / "run/latest.ckpt")["steps"] == logged(tmp_path / "run")["steps"][-1]


def test_a_folder_has_one_writer_and_is_never_overwritten(curvrl, tmp_path):
    curvrl(f"{TRAIN} --steps 32")
    assert "--resume run" in curvrl(f"{TRAIN} --steps 32", status=2)
    assert "keeps its gamma" in curvrl("train --resume run --gamma 0.5", status=2)
    with locked(tmp_path / "run"):
        assert "Another process" in curvrl("train --resume run --steps 64", status=2)


def test_a_damaged_or_newer_checkpoint_is_named(curvrl, tmp_path, monkeypatch):
    curvrl(f"{TRAIN} --steps 32")
    path = tmp_path / "run/latest.ckpt"
    state = read_checkpoint(path)
    intact = path.read_bytes()
    for damaged in (b"", intact[: len(intact) // 2], intact[:5000] + bytes(500) + intact[5500:]):
        path.write_bytes(damaged)
        assert "damaged" in curvrl("train --resume run --steps 64", status=2)
    torch.save(state, path)
    assert "not a curvrl checkpoint" in curvrl("evaluate run", status=2)
    write_checkpoint(path, state, version=99)
    assert "newer curvrl" in curvrl("evaluate run", status=2)


def test_a_nan_from_the_environment_leaves_the_last_finite_checkpoint(curvrl, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "CHECKPOINT_SECONDS", 0)
    command = "train --env toy_envs:Clock-v0 --env-options fault=reward fail_at=40 --n-steps 16 --workers 1 --out run"
    assert "NaN reward" in curvrl(command, status=1)
    assert read_checkpoint(tmp_path / "run/latest.ckpt")["steps"] == 2 * 16 * 16
    assert all(np.isfinite(values).all() for values in weights(tmp_path / "run").values())


def test_a_checkpoint_alone_acts_as_the_agent_did_on_raw_observations(curvrl, tmp_path, monkeypatch):
    raw = np.random.default_rng(0).normal(size=(5, 2))
    expected = []
    finish = recorder.Recorder.finish

    def act_by_hand(self):
        observations = np.vstack(reset_observations)
        network = self.model.policy
        standardised = torch.tensor((raw - observations.mean(0)) / observations.std(0)).float()
        expected.append(network.action_net(network.mlp_extractor.forward_actor(standardised)).detach().numpy())
        return finish(self)

    def reset(self, reset=Echo.reset, **arguments):
        reset_observations.append(reset(self, **arguments)[0] / 2 + 0.5)
        return reset_observations[-1], {}

    reset_observations = []
    monkeypatch.setattr(Echo, "reset", reset)
    monkeypatch.setattr(recorder.Recorder, "finish", act_by_hand)
    curvrl(f"{TRAIN} --steps 3200 --n-critic-updates 0 --eval-episodes 0".replace("--eval-episodes 2", ""))
    shutil.move(tmp_path / "run/latest.ckpt", tmp_path)
    shutil.rmtree(tmp_path / "run")
    monkeypatch.setitem(sys.modules, "toy_envs", None)  # nor does it need the environment
    actions = load_policy(tmp_path / "latest.ckpt").predict(raw, deterministic=True)[0]
    np.testing.assert_allclose(actions, expected[0].clip(-1, 1), atol=0.01)


def test_a_run_with_damaged_checkpoints_can_be_recovered(curvrl, tmp_path):
    curvrl(f"{TRAIN} --steps 64 --keep-every 32")
    run = tmp_path / "run"
    (run / "best.ckpt").write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="best.ckpt is damaged"):
        curvrl("train --resume run --steps 96")
    assert read_checkpoint(run / "best.ckpt")["steps"] == 96
    for name in ("latest.ckpt", "best.ckpt", "step-96.ckpt"):
        (run / name).write_bytes(b"damaged")
    assert "copy step-64.ckpt to latest.ckpt" in curvrl("train --resume run", status=2)
    shutil.copy(run / "step-64.ckpt", run / "latest.ckpt")
    (run / "best.ckpt").unlink()
    curvrl("train --resume run --steps 128")
    assert logged(run)["steps"] == [32, 64, 96, 128]


def test_an_edit_to_the_config_is_honoured_or_refused_and_never_overwritten(curvrl, tmp_path):
    curvrl(f"{TRAIN} --steps 32")
    path = tmp_path / "run/config.yaml"
    edited = "# mine\n" + path.read_text().replace("\nsteps: 32", "\nsteps: 64")
    for text, message in ((edited.replace("ent_coef: 0.0", "ent_coef: 0.1"), "ent_coef has been"), ("{", "delete the")):
        path.write_text(text)
        assert message in curvrl("train --resume run", status=2) and path.read_text() == text
    path.write_text(edited)
    curvrl("train --resume run")
    assert Status.read(tmp_path / "run").steps == 64 and path.read_text() == edited


def test_sigterm_is_answered_while_a_worker_hangs(tmp_path):
    process = launch(
        "train --env toy_envs:Clock-v0 --env-options fault=hang fail_at=12 --n-steps 8 --workers 2 --out run", tmp_path
    )
    wait_until(lambda: (tmp_path / "hanging").exists(), process)
    process.terminate()
    assert "--resume run" in process.communicate(timeout=60)[0] and process.returncode == 130
    assert read_checkpoint(tmp_path / "run/latest.ckpt")["steps"] == 128


def test_ctrl_c_interrupts_the_final_evaluation_and_resuming_repeats_it(curvrl, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(recorder, "evaluate", lambda *_: (signal.raise_signal(signal.SIGINT), pytest.fail("it went on")))
        curvrl(f"{TRAIN} --steps 32", status=130)
    assert "Return over 2 episodes" in curvrl("train --resume run")
    assert logged(tmp_path / "run")["steps"] == [32]


def test_periodic_evaluations_do_not_change_the_weights(curvrl, tmp_path):
    curvrl(f"{TRAIN} --steps 128")
    curvrl(f"{TRAIN}-evaluated --steps 128 --eval-every 32")
    assert weights(tmp_path / "run") == weights(tmp_path / "run-evaluated")
    assert logged(tmp_path / "run-evaluated", "eval/mean_reward")["steps"] == [32, 64, 96, 128]


def test_resuming_keeps_the_curve_past_a_bad_byte_and_leaves_a_backup_alone(curvrl, tmp_path):
    curvrl(f"{TRAIN} --steps 320")
    (path,) = (tmp_path / "run").glob("*tfevents*")
    data = bytearray(path.read_bytes())
    data[data.index(b"train/kl_divergence_loss")] ^= 1
    path.write_bytes(data)
    (backup := tmp_path / "run/events.out.tfevents.1.gz").write_bytes(b"mine")
    curvrl("train --resume run --steps 352")
    assert logged(tmp_path / "run")["steps"] == list(range(64, 353, 32)) and backup.read_bytes() == b"mine"
