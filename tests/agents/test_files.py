"""Saved files are only data: loading runs no code, exports leak nothing private, and damaged files are refused."""

import contextlib
import io
import json
import os
import shutil
import zipfile

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from launch import read_checkpoint, write_checkpoint
from stable_baselines3 import PPO
from stable_baselines3.common.logger import configure
from toy_envs import Anything, Point
from toy_robots import task, wheel

from curvrl.agents import TRPO
from curvrl.cli import main
from curvrl.envs import make_vec_env
from curvrl.errors import UserError
from curvrl.runs.policy import load_policy

TINY = "--n-envs 2 --n-steps 8 --workers 1 --eval-episodes 0 --actor-layers 4 --critic-layers 4"
PATHWISE = f"--env toy_envs:Point --gradient pathwise {TINY} --replay-size 1000 --batch-size 8 --n-critic-updates 1"
COMMANDS = [
    "evaluate {}",
    "export {} --out policy.onnx",
    f"train --env toy_envs:Point {TINY} --steps 1 --init-from {{}}",
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files") / "run"
    assert main(f"train {PATHWISE} --steps 160 --keep-every 160 --out {folder}".split()) == 0
    assert main(f"train --resume {folder} --steps 320".split()) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


class MarksUnpickling:
    """Creates the folder "ran" if it is ever unpickled."""

    def __reduce__(self):
        return os.makedirs, ("ran",)


def actions_of(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


@pytest.mark.parametrize("name", ["best.ckpt", "model.zip"])
@pytest.mark.parametrize("algorithm", [PPO, TRPO])
def test_no_command_runs_a_files_pickle(curvrl, tmp_path, algorithm, name):
    model = algorithm("MlpPolicy", Point())
    model.policy_kwargs = {"activation_fn": MarksUnpickling()}
    model.save(tmp_path / "made.zip")
    (tmp_path / "made.zip").rename(tmp_path / name)
    for command in COMMANDS:
        env_flag = " --env toy_envs:Point" if "evaluate" in command else ""
        assert "pickle" in curvrl(command.format(name) + env_flag, 2)
    readers = (load_policy, TRPO.load) if name.endswith(".ckpt") else (load_policy,)
    for read in readers:
        with pytest.raises(UserError, match="pickle"):
            read(name)
    assert not (tmp_path / "ran").exists()


def test_saving_as_ckpt_refuses_what_would_need_a_pickle(tmp_path):
    agent = TRPO("MlpPolicy", Point(), learning_rate=lambda remaining: remaining)
    with pytest.raises(UserError, match="cannot hold"):
        agent.save(tmp_path / "model.ckpt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "named",
    [
        {"env": "os:makedirs", "env_options": {"name": "ran"}},
        {"provider": "os:makedirs", "provider_options": {"name": "ran"}},
        {"critic_provider": "os:makedirs", "critic_provider_options": {"name": "ran"}},
    ],
    ids=str,
)
def test_acting_exporting_and_starting_call_nothing_that_a_checkpoint_names(curvrl, run, tmp_path, named):
    contents = read_checkpoint(run / "latest.ckpt")
    write_checkpoint(run / "latest.ckpt", contents | {"config": contents["config"] | named})
    assert load_policy(run).predict(np.zeros(2))[0].shape == (2,)
    curvrl(COMMANDS[2].format("run"))
    with pytest.raises(UserError):
        TRPO.load(run).learn(1)
    if "env" in named:
        curvrl(COMMANDS[1].format("run"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("more", [{}, {"model": {"attributes": {}}}], ids=["a checkpoint", "one that poses as a zip"])
def test_loading_imports_no_module_that_a_checkpoint_names(curvrl, run, tmp_path, more):
    (tmp_path / "stranger.py").write_text("import os\nos.makedirs('ran')")
    contents = read_checkpoint(run / "latest.ckpt")
    write_checkpoint(run / "latest.ckpt", contents | more | {"config": contents["config"] | {"provider": "stranger:A"}})
    with pytest.raises(UserError):
        TRPO.load(run)
    assert not (tmp_path / "ran").exists()


def test_an_exported_file_holds_no_option_and_no_path(curvrl, tmp_path):
    (tmp_path / "mine.py").write_text("from toy_envs import Point\ndef make(token): return Point()")
    curvrl(f"train --env {tmp_path}/mine.py:make --env-options token=hunter2 {TINY} --steps 1 --out run")
    curvrl("export run --out policy.onnx")
    data = (tmp_path / "policy.onnx").read_bytes()
    assert not [word for word in ("hunter2", tmp_path.name, "site-packages", ".py") if word.encode() in data]
    metadata = {entry.key: entry.value for entry in onnx.load("policy.onnx").metadata_props}
    assert json.loads(metadata["run"])["env"] == "make"


def test_a_robots_reward_terms_are_logged_and_its_export_holds_its_current_strength(tmp_path):
    def reward(self, actions):
        return {"alive": np.ones(self.count), "tax": np.full(self.count, -0.25)}

    robot = task(wheel(tmp_path), max_episode_steps=4, reward=reward)
    agent = TRPO("MlpPolicy", env := make_vec_env(robot, 2, workers=1), n_steps=8)
    agent.set_logger(configure(str(tmp_path), ["json"]))
    agent.learn(16)
    logged = json.loads((tmp_path / "progress.json").read_text())
    assert (logged["reward/alive"], logged["reward/tax"]) == (4, -1)
    env.set_attr("strength", 3)
    agent.export(tmp_path / "policy.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "policy.onnx").metadata_props}
    assert json.loads(metadata["robot"])["strength"] == [3]


class Cubed(gym.ActionWrapper):
    def action(self, action):
        return action**3


def test_export_includes_an_action_rescaling_wrapper_and_refuses_an_unknown_one(tmp_path):
    obs = np.float32([[0.3, -0.2]])
    agent = TRPO("MlpPolicy", gym.wrappers.RescaleAction(Point(10, 20), -1, 1))
    torch.nn.init.normal_(agent.policy.action_net.weight, std=0.3)
    agent.export(tmp_path / "policy.onnx")
    expected = 15 + 5 * agent.predict(obs, deterministic=True)[0]
    np.testing.assert_allclose(actions_of(tmp_path / "policy.onnx", observation=obs), expected, atol=1e-4)
    with pytest.raises(UserError, match="Cubed"):
        TRPO("MlpPolicy", Cubed(Point())).export(tmp_path / "other.onnx")


def test_saturated_actions_stay_in_bounds_and_any_key_is_exported(tmp_path):
    keys = ("view", "linear", "action")
    bounds = spaces.Box(-0.3, 0.9, (2,))
    env = Anything(spaces.Dict(dict.fromkeys(keys, spaces.Box(-1, 1, (1,)))), bounds)
    agent = TRPO("MlpPolicy", env, gradient="pathwise")
    obs = dict.fromkeys(keys, np.zeros((1, 1), np.float32))
    agent.policy.action_net.bias.data[:2] = torch.tensor([-50, 50])
    agent.export(tmp_path / "policy.onnx")
    for actions in (agent.predict(obs, deterministic=True)[0], actions_of(tmp_path / "policy.onnx", **obs)):
        np.testing.assert_array_equal(actions, np.float32([[-0.3, 0.9]]))


def transitions_of(agent):
    """Returns the replay buffer's transitions, one per row: observation, action and reward."""
    buffer = agent.trainer.buffer
    rows = np.arange(buffer.first, buffer.total)
    rows = rows[buffer.after(rows) > rows]
    return np.column_stack([buffer.read(name, rows) for name in ("observations", "actions", "rewards")])


def test_a_run_resumes_from_an_earlier_checkpoint_with_the_transitions_before_it(curvrl, run):
    whole = transitions_of(TRPO.load(run))
    earlier = transitions_of(TRPO.load(run / "step-160.ckpt"))
    assert len(whole) == 320 and np.array_equal(earlier, whole[:160])
    shutil.copy(run / "step-160.ckpt", run / "latest.ckpt")
    curvrl("train --resume run --steps 192")
    after = transitions_of(TRPO.load(run))
    assert len(after) == 192 and np.array_equal(after[:160], earlier)


def test_a_missing_replay_file_gives_a_warning_and_the_others_are_loaded(run):
    max(run.glob("replay-*"), key=lambda path: int(path.name.split("-")[1])).unlink()
    with pytest.warns(UserWarning, match="rows of this run's replay"):
        assert len(transitions_of(TRPO.load(run))) == 160


def test_a_full_disk_leaves_no_truncated_replay_file(curvrl, trained, files_limited_to, tmp_path):
    # These flags make the replay file the largest, so that only its last bytes exceed the limit.
    flags = f"{PATHWISE} --replay-size 5000 --n-steps 1000 --steps 2000"
    curvrl(f"train {flags} --out whole")
    (path,) = (tmp_path / "whole").glob("replay-*")
    with files_limited_to(path.stat().st_size - 20):
        assert "replay-" in curvrl(f"train {flags} --out cut", 1)
    assert not list((tmp_path / "cut").glob("*replay*"))


def test_a_flipped_bit_in_a_replay_file_is_detected(curvrl, run):
    path = next(run.glob("replay-0-*"))
    with zipfile.ZipFile(path) as archive:
        largest = archive.read(max(archive.infolist(), key=lambda member: member.file_size))
    data = bytearray(path.read_bytes())
    data[data.index(largest) + len(largest) // 2] ^= 1
    path.write_bytes(data)
    assert path.name in curvrl("train --resume run --steps 400", 2)


def damaged(data, rng):
    """Returns a copy of the bytes that is truncated, or has four bytes overwritten, at a random position."""
    data = bytearray(data)
    position = rng.integers(len(data))
    if rng.random() < 0.2:
        return data[:position]
    data[position : position + 4] = rng.bytes(4)
    return data


ODD_VALUES = [
    None,
    -1,
    0,
    10**12,
    1e300,
    float("nan"),
    "x",
    [],
    {},
    [10**9],
    (10**6, 10**6),
    torch.zeros(3),
    np.ones(2),
]


def altered(node, rng):
    """Returns a copy of a nested structure with one random value, at any depth, replaced or deleted."""
    if not isinstance(node, dict | list) or not node or rng.random() < 0.05:
        return ODD_VALUES[rng.integers(len(ODD_VALUES))]
    keys = list(node if isinstance(node, dict) else range(len(node)))
    node = node.copy()
    key = keys[rng.integers(len(keys))]
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = altered(node[key], rng)
    return node


@pytest.fixture
def little_memory():
    """Lets the process's address space grow by at most 2 GiB."""
    resource = pytest.importorskip("resource")
    psutil = pytest.importorskip("psutil")
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("pattern", ["latest.ckpt", "replay-0-*"])
def test_any_damage_is_harmless_or_gets_a_message(run, pattern, little_memory):
    path = next(run.glob(pattern))
    rng = np.random.default_rng(0)
    refusals = 0
    data = path.read_bytes()
    contents = read_checkpoint(path)
    intact = TRPO.load(run)
    for trial in range(int(os.environ.get("FUZZ_TRIALS", 150))):
        damages_bytes = trial % 3 == 0
        if damages_bytes:
            path.write_bytes(damaged(data, rng))
        else:
            new_contents = altered(contents, rng)
            write_checkpoint(path, new_contents if isinstance(new_contents, dict) else {})
        with contextlib.suppress(UserError):
            load_policy(run)
        try:
            agent = TRPO.load(run)
        except UserError as error:
            assert not isinstance(error.__cause__, MemoryError)
            refusals += 1
            continue
        action = agent.predict(np.ones(2), deterministic=True)[0]
        assert np.isfinite(action).all()
        if damages_bytes:  # the file loaded, so the damage must be in bytes that are never read
            assert np.array_equal(action, intact.predict(np.ones(2), deterministic=True)[0])
            assert np.array_equal(transitions_of(agent), transitions_of(intact))
    assert refusals > 50


def test_a_zip_that_unpacks_to_far_more_than_its_size_is_refused():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("tree.npy", bytes(2**25))
    with pytest.raises(UserError, match="damaged"):
        TRPO.load(file)
