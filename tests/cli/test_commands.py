import json
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Nearest: train"),
        ("train", "give --env"),
        ("train --env Hopper", "HopperBulletEnv-v0"),
        ("train --env CartPole-v1 --workers 1 --provider adacurv", "adacurv-adam"),
        ("train --env CartPole-v1 --workers 1 --provider nowhere:Mine", "No module named 'nowhere'"),
        ("train --env CartPole-v1 --workers 1 --provider-options dampng=1", "Nearest: damping"),
        ("train --env CartPole-v1 --workers 1 --provider-options damping=much", "must be a number"),
        ("train --env CartPole-v1 --workers 1 --device cuda:99", "--device cpu"),
        ("train --env CartPole-v1 --target_kl 1", "Nearest: --target-kl"),
        ("train --env CartPole-v1 --steps 0", "steps cannot be"),
        ("train --env curvrl/Basketball-v0 --workers 2 --env-options rim_radius=0.1", "does not fit"),
        ("train --env FrozenLake-v1 --workers 1 --env-options map_name=5x5", "{'map_name': '5x5'}"),
        ("train --env Hopper-v3 --workers 1", "Cannot load the environment"),
        ("train --config missing.yaml", "no file missing.yaml"),
        ("train --resume nowhere", "not a run folder"),
        ("evaluate nowhere", "no checkpoint"),
        ("evaluate nowhere --video a.txt", ".mp4 or .gif"),
        ("sweep --out out", "--envs"),
        ("sweep --envs CartPole-v1 --grid gamma=0.5,2 --out out", "gamma cannot be 2"),
        ("compare . --out out", "no TensorBoard event files"),
        ("task classify --dataset digits --optimizer adm", "Nearest: adam"),
        ("task classify --data-dir .", "lacks train-images-idx3-ubyte.gz"),
    ],
)
def test_a_usage_error_prints_a_message_and_leaves_no_files(curvrl, tmp_path, command, message):
    assert message in curvrl(command, status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import curvrl.optim", {"pybullet", "stable_baselines3"}),
        ("import curvrl.envs.pool.workers", {"torch"}),
        ("from curvrl.cli import main; main(['--help'])", {"torch"}),
        ("from curvrl.cli import main; main(['train', '--help'])", {"torch"}),
    ],
)
def test_light_imports_do_not_load_heavy_packages(code, unwanted):
    loaded = set(python("-c", f"import sys\ntry: {code}\nfinally: print(*sys.modules)").split())
    assert "curvrl" in loaded and not loaded & unwanted


def test_the_two_scripts_train_evaluate_and_film_a_robot(tmp_path):
    run = str(tmp_path / "run")
    video = tmp_path / "hop.mp4"
    python(ROOT / "train.py", "--env", "HopperBulletEnv-v0", "--steps", "1", "--out", run)
    result = json.loads(python(ROOT / "evaluate.py", run, "--episodes", "1", "--json", "--video", video))
    assert result.keys() == {"mean_return", "std_return", "episodes"}
    with imageio.get_reader(video) as reader:
        frames = [np.array(frame) for frame in reader]
    assert frames[0].shape == (240, 320, 3) and (frames[0] != frames[-1]).any()


def test_evaluation_gives_raw_returns_and_successes(curvrl):
    curvrl("train --env toy_envs:Clock-v0 --steps 1 --workers 1 --out clock")
    assert json.loads(curvrl("evaluate clock --episodes 13 --json")) == {
        "mean_return": 4,
        "std_return": 0,
        "episodes": 13,
    }
    flags = "--steps 3000 --critic-layers 32 --workers 1"
    curvrl(f"train --env toy_envs:Echo-v0 --env-options observations=dict {flags} --out echo")
    assert json.loads(curvrl("evaluate echo --json"))["success_rate"] == 1


def test_an_endless_episode_is_truncated_in_evaluation(curvrl, monkeypatch):
    monkeypatch.setattr("curvrl.runs.run.evaluation._LONGEST_EPISODE", 50)
    with pytest.warns(UserWarning, match="max_episode_steps"):
        output = curvrl("train --env toy_envs:Clock-v0 --env-options ending=never --n-steps 2 --steps 1 --workers 1")
    assert "50.0 ± 0.0" in output


@pytest.mark.parametrize("length", ["--gradient score --steps 1500", "--steps 3000"])
def test_an_image_too_small_for_sb3s_cnn_is_learned(curvrl, length):
    options = "--env-options observations=small-image actions=discrete --n-steps 8"
    assert "success rate 100" in curvrl(f"train --env toy_envs:Echo-v0 {options} {length} --workers 1")
