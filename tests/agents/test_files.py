"""A file is data: it runs nothing, gives nothing away, and is whole or refused."""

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
USES = ["evaluate {}", "export {} --out policy.onnx", f"train --env toy_envs:Point {TINY} --steps 1 --init-from {{}}"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files") / "run"
    assert main(f"train {PATHWISE} --steps 160 --keep-every 160 --out {folder}".split()) == 0
    assert main(f"train --resume {folder} --steps 320".split()) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


class Marks:
    """Leaves a folder behind if it is ever rebuilt."""

    def __reduce__(self):
        return os.makedirs, ("ran",)


def actions_of(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


@pytest.mark.parametrize("name", ["best.ckpt", "model.zip"])
@pytest.mark.parametrize("kind", [PPO, TRPO])
def test_no_command_runs_a_files_pickle(curvrl, tmp_path, kind, name):
    model = kind("MlpPolicy", Point())
    model.policy_kwargs = {"activation_fn": Marks()}
    model.save(tmp_path / "made.zip")
    (tmp_path / "made.zip").rename(tmp_path / name)
    for use in USES:
        assert "pickle" in curvrl(use.format(name) + " --env toy_envs:Point" * ("evaluate" in use), 2)
    for read in (load_policy, TRPO.load) if name.endswith(".ckpt") else (load_policy,):
        with pytest.raises(UserError, match="pickle"):
            read(name)
    assert not (tmp_path / "ran").exists()


def test_a_name_that_promises_no_pickle_gets_none(tmp_path):
    agent = TRPO("MlpPolicy", Point(), learning_rate=lambda left: left)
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
    curvrl(USES[2].format("run"))
    with pytest.raises(UserError):
        TRPO.load(run).learn(1)
    if "env" in named:
        curvrl(USES[1].format("run"))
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
    assert json.loads({own.key: own.value for own in onnx.load("policy.onnx").metadata_props}["run"])["env"] == "make"


def test_a_robots_terms_are_logged_and_its_file_says_how_it_is_driven_now(tmp_path):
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
    described = {own.key: own.value for own in onnx.load(tmp_path / "policy.onnx").metadata_props}
    assert json.loads(described["robot"])["strength"] == [3]


class Cubed(gym.ActionWrapper):
    def action(self, action):
        return action**3


def test_export_gives_the_environments_units_through_a_wrapper_or_names_it(tmp_path):
    seen = np.float32([[0.3, -0.2]])
    agent = TRPO("MlpPolicy", gym.wrappers.RescaleAction(Point(10, 20), -1, 1))
    torch.nn.init.normal_(agent.policy.action_net.weight, std=0.3)
    agent.export(tmp_path / "policy.onnx")
    wanted = 15 + 5 * agent.predict(seen, deterministic=True)[0]
    np.testing.assert_allclose(actions_of(tmp_path / "policy.onnx", observation=seen), wanted, atol=1e-4)
    with pytest.raises(UserError, match="Cubed"):
        TRPO("MlpPolicy", Cubed(Point())).export(tmp_path / "other.onnx")


def test_saturated_actions_stay_in_bounds_and_any_key_is_exported(tmp_path):
    keys = ("view", "linear", "action")
    bounds = spaces.Box(-0.3, 0.9, (2,))
    env = Anything(spaces.Dict(dict.fromkeys(keys, spaces.Box(-1, 1, (1,)))), bounds)
    agent = TRPO("MlpPolicy", env, gradient="pathwise")
    seen = dict.fromkeys(keys, np.zeros((1, 1), np.float32))
    agent.policy.action_net.bias.data[:2] = torch.tensor([-50, 50])
    agent.export(tmp_path / "policy.onnx")
    for actions in (agent.predict(seen, deterministic=True)[0], actions_of(tmp_path / "policy.onnx", **seen)):
        np.testing.assert_array_equal(actions, np.float32([[-0.3, 0.9]]))


def steps_of(agent):
    memory = agent.trainer.buffer
    rows = np.arange(memory.first, memory.total)
    rows = rows[memory.after(rows) > rows]
    return np.column_stack([memory.read(name, rows) for name in ("observations", "actions", "rewards")])


def test_a_run_goes_on_from_an_earlier_checkpoint_with_all_the_replay_before_it(curvrl, run):
    whole = steps_of(TRPO.load(run))
    earlier = steps_of(TRPO.load(run / "step-160.ckpt"))
    assert len(whole) == 320 and np.array_equal(earlier, whole[:160])
    shutil.copy(run / "step-160.ckpt", run / "latest.ckpt")
    curvrl("train --resume run --steps 192")
    after = steps_of(TRPO.load(run))
    assert len(after) == 192 and np.array_equal(after[:160], earlier)


def test_a_missing_replay_file_is_said_and_the_others_serve(run):
    max(run.glob("replay-*"), key=lambda path: int(path.name.split("-")[1])).unlink()
    with pytest.warns(UserWarning, match="rows of this run's replay"):
        assert len(steps_of(TRPO.load(run))) == 160


def test_a_full_disk_leaves_no_cut_replay(curvrl, trained, files_limited_to, tmp_path):
    # The replay is made larger than any other file, and the disk fills in its last bytes.
    flags = f"{PATHWISE} --replay-size 5000 --n-steps 1000 --steps 2000"
    curvrl(f"train {flags} --out whole")
    (path,) = (tmp_path / "whole").glob("replay-*")
    with files_limited_to(path.stat().st_size - 20):
        assert "replay-" in curvrl(f"train {flags} --out cut", 1)
    assert not list((tmp_path / "cut").glob("*replay*"))


def test_a_flipped_bit_in_the_replay_is_noticed(curvrl, run):
    path = next(run.glob("replay-0-*"))
    with zipfile.ZipFile(path) as archive:
        largest = archive.read(max(archive.infolist(), key=lambda own: own.file_size))
    data = bytearray(path.read_bytes())
    data[data.index(largest) + len(largest) // 2] ^= 1
    path.write_bytes(data)
    assert path.name in curvrl("train --resume run --steps 400", 2)


def damaged(data, random):
    data, place = bytearray(data), random.integers(len(data))
    if random.random() < 0.2:
        return data[:place]
    data[place : place + 4] = random.bytes(4)
    return data


STRANGE = [None, -1, 0, 10**12, 1e300, float("nan"), "x", [], {}, [10**9], (10**6, 10**6), torch.zeros(3), np.ones(2)]


def altered(node, random):
    """With one value, at any depth, replaced or gone."""
    if not isinstance(node, dict | list) or not node or random.random() < 0.05:
        return STRANGE[random.integers(len(STRANGE))]
    keys = list(node if isinstance(node, dict) else range(len(node)))
    node = node.copy()
    key = keys[random.integers(len(keys))]
    if random.random() < 0.1:
        del node[key]
    else:
        node[key] = altered(node[key], random)
    return node


@pytest.fixture
def little_memory():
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
    random = np.random.default_rng(0)
    refusals = 0
    data = path.read_bytes()
    contents = read_checkpoint(path)
    sound = TRPO.load(run)
    for trial in range(int(os.environ.get("FUZZ_TRIALS", 150))):
        if trial % 3:
            write_checkpoint(path, own if isinstance(own := altered(contents, random), dict) else {})
        else:
            path.write_bytes(damaged(data, random))
        try:
            agent = TRPO.load(run)
        except UserError as error:
            assert not isinstance(error.__cause__, MemoryError)
            refusals += 1
            continue
        found = agent.predict(np.ones(2), deterministic=True)[0]
        assert np.isfinite(found).all()
        if not trial % 3:  # bytes that no one reads
            assert np.array_equal(found, sound.predict(np.ones(2), deterministic=True)[0])
            assert np.array_equal(steps_of(agent), steps_of(sound))
    assert refusals > 50


def test_a_zip_that_unpacks_to_far_more_than_its_size_is_refused():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("tree.npy", bytes(2**25))
    with pytest.raises(UserError, match="damaged"):
        TRPO.load(file)
