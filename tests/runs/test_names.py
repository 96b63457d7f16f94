"""Which code a config or checkpoint may name, and which of the user's files a name resolves to."""

import importlib
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_providers
import toy_runs
from launch import read_checkpoint, write_checkpoint

from curvrl.agents import TRPO
from curvrl.cli import main
from curvrl.envs.making import origins
from curvrl.envs.making.names import load_module
from curvrl.envs.source import Source, admit_provider
from curvrl.errors import UserError
from curvrl.runs.run.config_file import read_settings, write_settings
from curvrl.runs.run.folder import Status
from curvrl.runs.sweep import cluster
from curvrl.runs.sweep.grid import job_settings
from curvrl.runs.sweep.ray_uploads import RayUploads
from curvrl.runs.sweep.snapshots import Snapshot

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
QUICK = "--n-envs 1 --n-steps 4 --steps 4 --workers 1 --eval-episodes 1 --provider cg"
TOY = """
import gymnasium as gym
from prices import PAY

class Toy(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=None, **others):
        self.pay = PAY + {extra} if pay is None else pay.get(1, 0) + 10 * isinstance(pay.get((0, 1)), tuple)

    def reset(self, *, seed=None, options=None):
        return 0, {{}}

    def step(self, action):
        return 0, self.pay, True, False, {{}}

class Raise(gym.RewardWrapper):
    def reward(self, reward):
        return reward + {extra}

def make(**options):
    return Toy(**options)

gym.register("Toy-v0", "toy:Toy")
"""
#: Code that creates the folder "ran", which shows that it was executed.
LEAVE_MARKER = "import os\nos.makedirs('ran', exist_ok=True)\n"


def write_toy(folder, pay=1, extra=0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "toy.py").write_text(TOY.format(extra=extra))
    (folder / "prices.py").write_text(f"PAY = {pay}")


@pytest.fixture
def run_fresh(curvrl, tmp_path, monkeypatch):
    """Runs a command in a folder, with as little of the user's code imported as in a new `python -m curvrl`."""
    path = [entry for entry in sys.path if entry != str(tmp_path)]
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        gym.registry.pop("Toy-v0", None)
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]

    def run(folder, command, status=0):
        forget()
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        monkeypatch.setattr(sys, "path", [str(tmp_path / folder), *path])
        if command.startswith("evaluate"):
            command += " --json --episodes 1"
        output = curvrl(command, status)
        return json.loads(output)["mean_return"] if output.startswith("{") else output

    yield run
    forget()


@pytest.fixture
def another_machine(tmp_path, monkeypatch):
    return lambda: monkeypatch.setenv("CURVRL_STATE_DIR", str(tmp_path / "other-state"))


def downloaded(folder, version=2, **changes):
    """Create a run folder that looks like someone else's, with `changes` in its config and its checkpoint."""
    shutil.copytree(next(FIXTURES.glob(f"format{version}/sweep/*/*/seed0")), folder)
    checkpoint = read_checkpoint(folder / "latest.ckpt")
    write_checkpoint(folder / "latest.ckpt", checkpoint | {"config": checkpoint["config"] | changes}, version)
    write_settings(folder / "config.yaml", read_settings(folder / "config.yaml") | changes)


def advised_flags(refusal):
    """The flags that a refusal tells the user to type, split as a shell would."""
    return shlex.split(refusal.partition("type it: ")[2].partition(" (in Python")[0])


def write_untrusted_modules(folder):
    (folder / "arm.py").write_text(
        f"{LEAVE_MARKER}import gymnasium\nclass Arm(gymnasium.Env): ...\nclass Grip(gymnasium.Wrapper): ...\n"
        "gymnasium.register('Arm-v0', Arm)"
    )
    shutil.copy(folder / "arm.py", folder / "gymnasium.envs.py")
    (folder / "script.py").write_text(f"{LEAVE_MARKER}import gymnasium\nfrom toy_envs import Echo\nclass Plain: ...")
    (folder / "maker.py").write_text(
        f"{LEAVE_MARKER}import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')"
    )
    (folder / "chore.py").write_text(f"{LEAVE_MARKER}import atexit\natexit.register(print)\ndef make(): return 1")


UNTRUSTED_SETTINGS = [
    {"env": "os:makedirs", "env_options": {"name": "ran"}},
    {"env": "gymnasium:Env.__init__"},
    {"env": "toy_envs:gym.make", "env_options": {"id": "chore:A-v0"}},
    {"env": "gymnasium:make", "env_options": {"id": "chore:A-v0"}},
    {"env": "logging:FileHandler", "env_options": {"filename": "ran"}},
    {"env": "this:CartPole-v1"},
    {"env": "chore:CartPole-v1"},
    {"env": "./chore.py:make"},
    {"env": "./script.py:Plain"},
    {"env": "script:Echo"},
    {"env": "script:Other-v0"},
    {"env": "arm:Arm"},
    {"env": "./arm.py:Arm-v0"},
    {"env": "gymnasium.envs.py:Arm"},
    {"env": "gymnasium.envs.registration:make", "env_options": {"id": "CartPole-v1"}},
    {"env": "gymnasium.wrappers:RecordVideo", "env_options": {"video_folder": "ran"}},
    {"env_options": {"entry_point": "chore:make"}},
    {"env_options": {"log": "../ran"}},
    {"env_options": {"parts": [{"kind": "chore:make"}]}},
    {"env_options": {"_target_": "os.makedirs"}},
    {"wrappers": ["shutil:rmtree"]},
    {"wrappers": ["./script.py:Plain"]},
    {"wrappers": ["./arm.py:Grip"]},
    {"wrappers": [{"stable_baselines3.common.monitor:Monitor": {"filename": "ran"}}]},
    {"wrappers": [{"gymnasium.wrappers:RecordVideo": {"video_folder": "ran"}}]},
    {"wrappers": [{"gymnasium.wrappers:RecordVideo": {"video_folder": ""}}]},
]


@pytest.mark.parametrize("changes", [*UNTRUSTED_SETTINGS, {"provider": "chore:make"}], ids=str)
def test_code_that_only_a_file_names_is_never_run(run_fresh, tmp_path, changes):
    write_untrusted_modules(tmp_path)
    downloaded(tmp_path / "run", **changes)
    shutil.copy(tmp_path / "run/config.yaml", tmp_path / "alone.yaml")
    commands = ["train --resume run --steps 999", "train --config run/config.yaml", "train --config alone.yaml"]
    commands += ["sweep --config alone.yaml --out out", "tune --config alone.yaml --out out"]
    if "provider" not in changes:
        commands.append("evaluate run")
    for command in commands:
        assert "type it: --" in run_fresh(".", command, status=2)
    (tmp_path / "run/latest.ckpt").rename(tmp_path / "moved.ckpt")
    for name in ("best.ckpt", "status.json"):
        (tmp_path / "run" / name).unlink()
    assert "type it: --" in run_fresh(".", commands[0], status=2)
    if "provider" in changes:
        admit_provider({"env": "A-v0", "provider": f"{toy_providers.__name__}:Counting"})
        with pytest.raises(UserError, match="type it"):
            admit_provider({"env": "A-v0", **changes})
    else:
        source = Source.from_file(read_checkpoint(tmp_path / "moved.ckpt")["config"])
        for build in (source.one, lambda: source.model_copy(update={"workers": 1}).make_envs(1, 0)):
            with pytest.raises(UserError, match="type it"):
                build()
    assert not (tmp_path / "ran").exists() and "this" not in sys.modules


@pytest.mark.parametrize(
    "values",
    [
        {"env": "minigrid:MiniGrid-Empty-5x5-v0", "wrappers": ["minigrid.wrappers:ImgObsWrapper"]},
        {"env": "gymnasium.envs.classic_control:PendulumEnv", "wrappers": ["gymnasium.wrappers:ClipAction"]},
        {"env": "curvrl.envs.basketball.env:BasketballEnv", "env_options": {"distance": 2.5}},
        {"env": "FrozenLake-v1", "env_options": {"map_name": "8x8"}},
        {"env": "CartPole-v1", "wrappers": [{"gymnasium.wrappers:RecordEpisodeStatistics": {"stats_key": "last"}}]},
        {"env": "toy_envs:Echo", "env_options": {"observations": "dict"}},
    ],
    ids=str,
)
def test_a_file_may_name_ids_and_the_classes_of_gymnasium_curvrl_and_imported_modules(values):
    for module in ("minigrid.wrappers", "toy_envs"):
        importlib.import_module(module)
    assert Source.from_file(values | {"steps": 3}).one().reset()


def test_an_imported_module_does_not_vouch_for_a_namesake(tmp_path):
    (tmp_path / "toy_providers.py").write_text("class Counting: ...")
    code = {"toy_providers": origins.Code("toy_providers", str(tmp_path)).origin()}
    with pytest.raises(UserError, match="type it"):
        admit_provider({"env": "A-v0", "provider": "toy_providers:Counting", "code": code})


@pytest.mark.parametrize("where", ["a\0.py", "~nobody9/a.py", "a" * 300 + ".py", "a" * 300, "a..b", ".a", "a:b", "/"])
def test_a_name_that_is_no_path_or_module_gives_a_message(tmp_path, where):
    for code in ({}, {where: {"folder": where, "sha256": ""}}, {where: {}}):
        with pytest.raises(UserError):
            Source.from_file({"env": f"{where}:A", "code": code}, tmp_path).one()


def test_a_function_must_be_typed_once(run_fresh, tmp_path):
    write_untrusted_modules(tmp_path)
    downloaded(tmp_path / "run", env="maker:make")
    for command in ("evaluate run", "train --config run/config.yaml"):
        assert "--env maker:make" in run_fresh(".", command, status=2)
    with pytest.raises(UserError, match=r"TRPO.load\(path, env='maker:make'\)"):
        TRPO.load("run").get_env()
    assert "keeps its env" in run_fresh(".", "train --resume run --env CartPole-v1", status=2)
    assert not (tmp_path / "ran").exists()
    run_fresh(".", "train --resume run --env maker:make --steps 320")
    assert run_fresh(".", "evaluate run") > 0
    assert not any(
        "maker" in path.name or path.read_text() for path in Path(os.environ["CURVRL_STATE_DIR"]).glob("*/*")
    )


def test_an_installed_function_is_known_only_with_the_options_that_were_typed(run_fresh, tmp_path):
    run_fresh(".", f"train --env gymnasium:make --env-options id=CartPole-v1 {QUICK} --out own")
    assert run_fresh(".", "evaluate own") > 0
    downloaded(tmp_path / "run", env="gymnasium:make", env_options={"id": "Acrobot-v1"})
    assert "--env-options" in run_fresh(".", "evaluate run", status=2)


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("command", ["evaluate run", "train --resume run --steps 320"])
def test_the_advised_flag_opens_a_run_of_an_older_format(run_fresh, tmp_path, version, command):
    write_untrusted_modules(tmp_path)
    downloaded(tmp_path / "run", version, env="maker:make")
    assert advised_flags(run_fresh(".", command, status=2)) == ["--env", "maker:make"]
    run_fresh(".", f"{command} --env maker:make")


@pytest.mark.parametrize("command", ["train", "sweep", "tune --trials 2 --final-seeds 1"])
def test_one_refusal_gives_every_flag_that_a_config_needs(run_fresh, tmp_path, monkeypatch, command):
    monkeypatch.setattr("curvrl.cli.jobs.run_here", toy_runs.run)
    write_toy(tmp_path, pay=3)
    wrappers = ["toy:Raise", {"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 5}}]
    options = {"model": "my arm.urdf", "mode": "hard", "sizes": [1, 2.5]}
    settings = {"env": "./toy.py:make", "env_options": options, "wrappers": wrappers}
    write_settings(tmp_path / "mine.yaml", settings)
    command += " --config mine.yaml --n-envs 1 --n-steps 5 --steps 10 --workers 1 --eval-episodes 1"
    flags = advised_flags(run_fresh(".", f"{command} --out first", status=2))
    assert main([*command.split(), "--out", "first", *flags]) == 0
    saved = read_settings(next(tmp_path.glob("first/**/config.yaml")))
    assert {name: saved[name] for name in settings} == settings
    # Numbers and plain words may be edited without typing them.
    write_settings(tmp_path / "mine.yaml", settings | {"env_options": options | {"mode": "easy", "sizes": [3]}})
    run_fresh(".", f"{command} --out second")


def test_code_inside_a_downloaded_run_is_not_executed(run_fresh, tmp_path):
    downloaded(tmp_path / "run", env="./run/toy.py:Toy")
    write_toy(tmp_path / "run", pay=f"1\n{LEAVE_MARKER}")
    assert "--env ./run/toy.py:Toy" in run_fresh(".", "evaluate run", status=2)
    downloaded(tmp_path / "second", imitate="second/teacher.py:make")
    (tmp_path / "second/teacher.py").write_text(LEAVE_MARKER)
    assert "--imitate" in run_fresh(".", "train --config second/config.yaml", status=2)
    (tmp_path / "space.yaml").write_text("imitate: ['second/teacher.py:make']")
    assert "--trust-space" in run_fresh(".", "tune --env CartPole-v1 --space space.yaml --out out", status=2)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize("env", ["./toy.py:Toy", "toy:Toy", "./toy.py:Toy-v0", "toy:make"])
def test_a_run_knows_its_own_files_from_any_folder(run_fresh, tmp_path, env):
    write_toy(tmp_path / "a", pay=1, extra=2)
    write_toy(tmp_path / "b", pay=100, extra=200)
    run_fresh("a", f"train --env {env} --wrappers {env.partition(':')[0]}:Raise {QUICK} --out run")
    expected_return = 3  # returns are reported from beneath wrappers
    assert run_fresh("b", "evaluate ../a/run") == expected_return
    assert Source.from_file(read_settings(tmp_path / "a/run/config.yaml")).one().get_wrapper_attr("reward")(0) == 2
    run_fresh("b", "train --resume ../a/run --steps 8")
    run_fresh("b", "train --config ../a/run/config.yaml --out again")
    assert {Status.read(tmp_path / name).evaluation["mean_return"] for name in ("a/run", "b/again")} == {
        expected_return
    }

    (tmp_path / "a").rename(tmp_path / "moved")
    assert run_fresh("b", "evaluate ../moved/run") == expected_return
    (tmp_path / "moved/run").rename(tmp_path / "b/run")
    assert "no longer in" in run_fresh("b", "evaluate run", status=2)
    assert run_fresh("moved", "evaluate ../b/run") == expected_return


def test_an_edit_is_noticed_and_asked_about_once(run_fresh, tmp_path):
    write_toy(tmp_path / "a")
    run_fresh("a", f"train --env ./toy.py:Toy {QUICK} --out run")
    (tmp_path / "a/prices.py").write_bytes(b"# in coins\r\nPAY = (1)\r\n")
    assert run_fresh("a", "evaluate run") == 1
    write_toy(tmp_path / "a", pay=7)
    for command in ("evaluate run", "train --resume run --steps 8"):
        assert "has changed" in run_fresh("a", command, status=2)
    with pytest.warns(UserWarning, match="has changed"):
        run_fresh("a", "train --config run/config.yaml --out again")
    assert run_fresh("a", "evaluate run --env ./toy.py:Toy") == run_fresh("a", "evaluate run") == 7


def test_a_colleague_types_the_environment_once(run_fresh, tmp_path, another_machine):
    write_toy(tmp_path / "a", pay=4)
    run_fresh("a", f"train --env ./toy.py:Toy {QUICK} --out runs/one")
    (tmp_path / "a").rename(tmp_path / "clone")
    another_machine()
    assert "--env ./toy.py:Toy" in run_fresh("b", "evaluate ../clone/runs/one", status=2)
    assert "--env ./toy.py:Toy" in run_fresh("clone", "evaluate runs/one", status=2)
    assert run_fresh("clone", "evaluate runs/one --env ./toy.py:Toy") == run_fresh("clone", "evaluate runs/one") == 4


def test_the_advice_leads_to_the_runs_own_file_and_not_a_namesake(run_fresh, tmp_path, another_machine):
    write_toy(tmp_path / "a", pay=4)
    write_toy(tmp_path / "b", pay=100)
    run_fresh("a", f"train --env toy:Toy {QUICK} --out run")
    another_machine()
    assert f"go to {tmp_path / 'a'} and type it: --env toy:Toy" in run_fresh("b", "evaluate ../a/run", status=2)
    assert run_fresh("a", "evaluate run --env toy:Toy") == run_fresh("b", "evaluate ../a/run") == 4


def test_a_run_that_recorded_no_file_is_not_given_another(run_fresh, tmp_path):
    write_toy(tmp_path / "a")
    write_toy(tmp_path / "b", pay=100)
    run_fresh("a", f"train --env ./toy.py:Toy {QUICK} --out run")
    checkpoint = read_checkpoint(tmp_path / "a/run/latest.ckpt")
    del checkpoint["config"]["code"]
    write_checkpoint(tmp_path / "a/run/latest.ckpt", checkpoint)
    assert run_fresh("a", "evaluate run") == 1
    assert "there is another" in run_fresh("b", "evaluate ../a/run", status=2)


def test_a_state_folder_that_cannot_be_written_stops_nothing(run_fresh, tmp_path, monkeypatch):
    write_toy(tmp_path)
    monkeypatch.setenv("CURVRL_STATE_DIR", str(tmp_path / "toy.py"))
    run_fresh(".", f"train --env toy:make {QUICK} --out run")


OPTIONS = "env_options: {pay: {0: 1, 1: 5, [0, 1]: !!python/tuple [2], a-b: .nan, null: '1', 2.5: 'no'}}"


def test_options_keep_their_types_through_training_and_resuming(run_fresh, tmp_path):
    write_toy(tmp_path)
    (tmp_path / "mine.yaml").write_text(OPTIONS)
    run_fresh(".", f"train --env ./toy.py:Toy --config mine.yaml {QUICK} --out run")
    run_fresh(".", "train --resume run --steps 8")
    assert run_fresh(".", "evaluate run") == Status.read(tmp_path / "run").evaluation["mean_return"] == 15
    saved = (read_settings(tmp_path / "run/config.yaml"), read_checkpoint(tmp_path / "run/latest.ckpt")["config"])
    assert {repr(settings["env_options"]) for settings in saved} == {
        repr(read_settings(tmp_path / "mine.yaml")["env_options"])
    }


def test_a_node_gets_the_runs_own_files_and_sends_back_its_warnings(run_fresh, tmp_path):
    write_toy(tmp_path / "a", extra=2)
    (tmp_path / "a/mine.yaml").write_text(f"env: ./toy.py:make\n{OPTIONS}")
    run_fresh("a", f"train --config mine.yaml --env ./toy.py:make {QUICK} --actor-layers 3 --out first")
    (tmp_path / "a/prices.py").write_text("import warnings\nwarnings.warn('Prices\\nare old')\nPAY = 1")
    np.savez("shown.npz", observations=[0, 0], actions=[1, 1])
    given = {"n_envs": 1, "n_steps": 4, "steps": 4, "workers": 1, "init_from": "first", "imitate": "shown.npz"}
    settings = job_settings(read_settings(Path("mine.yaml")) | given)
    uploads = RayUploads.pack(settings, has_begun=False)
    # The node has other files at the same paths.
    (tmp_path / "a/toy.py").write_text("raise SystemExit('the other toy')")
    (tmp_path / "a/first/latest.ckpt").write_text("another")
    (tmp_path / "a/shown.npz").write_text("another")
    (tmp_path / "back").mkdir()
    reports = list(cluster._run_on_node(settings, Snapshot(), uploads))
    for _, _, snapshot in reports:
        if snapshot:
            snapshot.put(tmp_path / "back")
    assert "Prices are old" in reports[-1][1]
    saved = read_settings(tmp_path / "back/config.yaml")
    assert Status.read(tmp_path / "back").evaluation["mean_return"] == 15 and not origins.STAND_INS
    assert (saved["actor_layers"], saved["init_from"], saved["code"]) == ([3], "first", settings["code"])


@pytest.mark.parametrize("teacher", ["first", "model", "./sub/teacher.py:ANSWER", "pack.teacher:ANSWER"])
def test_a_node_gets_every_kind_of_teacher(run_fresh, tmp_path, monkeypatch, teacher):
    project = tmp_path / "a"
    files = {
        "first/latest.ckpt": "mine",
        "model.zip": "mine",
        "sub/teacher.py": "from answers import ANSWER",
        "pack/__init__.py": "",
        "pack/teacher.py": "from answers import ANSWER",
        "answers.py": "ANSWER = 'mine'",
    }
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    run_fresh("a", "evaluate nothing", status=2)  # enters the folder
    uploads = RayUploads.pack({"imitate": teacher}, has_begun=False)
    assert not RayUploads.pack({"imitate": teacher}, has_begun=True).files
    for name in files:
        (project / name).write_text("raise SystemExit('another')")
    for name, path in uploads.unpack(tmp_path / "node").items():
        monkeypatch.setitem(origins.STAND_INS, name, Path(path))
    local = origins.local_teacher(teacher)
    if ":" in teacher:
        assert load_module(local.rpartition(":")[0], "the teacher").ANSWER == "mine"
    else:
        assert Path(local).read_text() == "mine"
