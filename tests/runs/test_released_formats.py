"""Files that released versions wrote. Never remake them: a new format gets a folder of its own."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from curvrl.agents import TRPO
from curvrl.events import read_scalars
from curvrl.runs.checkpoint import read_checkpoint
from curvrl.runs.policy import load_policy

FORMAT_1 = Path(__file__).resolve().parents[1] / "fixtures" / "format1"
OBSERVATIONS = np.array([[1, 0, 0.5], [0, -1, -3], [-0.6, 0.8, 7]], np.float32)
ACTIONS_WHEN_SAVED = {
    "model.zip": [0.00980534, -0.01571846, 0.27852648],
    "latest.ckpt": [0.04146022, -0.00946023, 0.16668126],
    "best.ckpt": [0.04175428, -0.00838237, 0.16539884],
}


def assert_acts_as_when_saved(agent, observations, name):
    actions, _ = agent.predict(observations, deterministic=True)
    assert actions.ravel() == pytest.approx(ACTIONS_WHEN_SAVED[name], abs=1e-6)


@pytest.mark.parametrize("name", ["latest.ckpt", "best.ckpt"])
def test_a_checkpoint_acts_as_when_saved(name):
    assert_acts_as_when_saved(load_policy(FORMAT_1 / "run" / name), OBSERVATIONS, name)


def test_each_reader_names_the_other_for_its_files():
    with pytest.raises(ValueError, match="load_policy"):
        TRPO.load(FORMAT_1 / "run" / "best.ckpt")
    with pytest.raises(ValueError, match=r"TRPO\.load"):
        load_policy(FORMAT_1 / "model.zip")


def test_a_run_folder_resumes_with_its_provider_and_its_curve(curvrl, tmp_path):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    curvrl("train --resume run")
    assert [step for step, _, _ in read_scalars(run, "train/std")] == [256, 512, 768, 1024, 1280]
    checkpoint = read_checkpoint(run / "latest.ckpt")
    assert checkpoint["config"]["provider_options"]["beta1"] == 0.3
    assert checkpoint["agent"]["provider"]["state"]["step"] == 5
    assert json.loads(curvrl("evaluate run --episodes 1 --json"))["mean_return"] < 0


def test_a_run_folders_config_starts_the_same_run(curvrl, tmp_path):
    shutil.copy(FORMAT_1 / "run" / "config.yaml", tmp_path)
    curvrl("train --config config.yaml --out again")
    old, new = (
        [values["train/std"] for _, _, values in read_scalars(folder, "train/std")]
        for folder in (FORMAT_1 / "run", tmp_path / "again")
    )
    assert new[:3] == pytest.approx(old, rel=1e-3)


def test_a_saved_model_acts_as_when_saved_and_goes_on():
    agent = TRPO.load(FORMAT_1 / "model.zip", gym.make("Pendulum-v1"))
    assert_acts_as_when_saved(agent, OBSERVATIONS, "model.zip")
    agent.learn(64, reset_num_timesteps=False)
    provider = agent.provider
    assert (provider.form, provider.beta1, provider.state_dict()["step"]) == ("amsgrad", 0.3, 3)
