"""With one environment, every command and call holds one connection to it, and makes none that it does not use."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_runs
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from curvrl.agents import TRPO
from curvrl.common.events import read_scalars
from curvrl.runs.policy import load_policy

TINY = "--n-steps 16 --actor-layers 4 --critic-layers 4 --eval-episodes 3"
TRAIN = f"train --env rig:Rig --n-envs 1 {TINY}"
pytestmark = pytest.mark.filterwarnings("ignore:Every reward", "ignore:The return")


class Rig(gym.Env):
    """A device that takes one connection. An episode pays 2 on each of its `length` steps, and has no known limit.

    The observation is the step's number, and a random number that is drawn once for the episode.
    """

    observation_space = gym.spaces.Box(0, 1000, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": 1000}  # noqa: RUF012
    connections = []  # noqa: RUF012

    def __init__(self, length=10, render_mode=None):
        if any(connection.is_open for connection in self.connections):
            raise BlockingIOError("The device is busy.")
        self.connections.append(self)
        self.is_open = True
        self.length = length
        self.render_mode = render_mode
        self.draws = []
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        self.draw = self.np_random.random()
        return np.float32([0, self.draw]), {}

    def step(self, action):
        assert self.is_open
        if self.position == 0:
            self.draws.append(self.draw)
        self.position += 1
        self.steps += 1
        return np.float32([self.position, self.draw]), 2.0, self.position == self.length, False, {}

    def render(self):
        return np.full((16, 16, 3), self.position, np.uint8)

    def close(self):
        self.is_open = False


class Simulator(Rig):
    """The same task in any number of copies, whose reward is the episode's random number."""

    def __init__(self):
        self.connections = []
        super().__init__()

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.draw, *rest


class GoalRig(gym.ObservationWrapper):
    """The device as a goal task. `relabelled_at` lists the device's step count at each call of `compute_reward`."""

    def __init__(self):
        super().__init__(Rig())
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = gym.spaces.Dict(dict.fromkeys(keys, Rig.observation_space))
        self.env.relabelled_at = []

    def observation(self, observation):
        return dict.fromkeys(self.observation_space, observation)

    def compute_reward(self, achieved_goal, desired_goal, info):
        self.env.relabelled_at.append(self.env.steps)
        return np.full(np.shape(achieved_goal)[:-1], 2.0)


class Tenfold(gym.RewardWrapper):
    def reward(self, reward):
        return 10 * reward


class StrictMonitor(Monitor):
    def __init__(self, env):
        super().__init__(env, allow_early_resets=False)


@pytest.fixture(autouse=True)
def connections(monkeypatch):
    monkeypatch.setitem(sys.modules, "rig", sys.modules[__name__])
    monkeypatch.setattr(Rig, "connections", [])
    return Rig.connections


def curve(folder, tag):
    return {step: values[tag] for step, _, values in read_scalars(Path(folder), tag)}


@pytest.mark.parametrize("flags", ["--gradient score", "--gradient pathwise", "--wrappers rig:StrictMonitor"])
def test_training_and_its_evaluations_share_one_connection(curvrl, connections, flags):
    assert "20.0 ± 0.0" in curvrl(f"{TRAIN} {flags} --steps 96 --eval-every 32 --out run")
    assert curve("run", "eval/mean_reward") == {32: 20, 64: 20, 96: 20}
    assert set(curve("run", "rollout/ep_rew_mean").values()) == {20}
    (connection,) = connections
    assert not connection.is_open


def test_evaluation_leaves_only_real_and_new_transitions_in_the_replay_buffer(curvrl, connections):
    curvrl(f"{TRAIN} --gradient pathwise --steps 96 --eval-every 32 --out run")
    buffer = TRPO.load("run").replay_buffer
    rows = np.arange(buffer.first, buffer.total)
    rows = rows[buffer.after(rows) != rows]
    observations = buffer.read("observations", rows)
    assert len(rows) == 96
    assert (buffer.read("observations", buffer.after(rows)) - observations == [1, 0]).all()
    training_draws = observations[observations[:, 0] == 0, 1].tolist()
    evaluation_draws = np.float32(connections[0].draws[-3:]).tolist()
    assert len({*training_draws, *evaluation_draws}) == len(training_draws) + 3


def test_goals_are_still_relabelled_after_an_evaluation(curvrl, connections):
    flags = "--n-envs 1 --overlap 0 --learning-starts 16 --steps 64 --eval-every 32"
    curvrl(f"train --env rig:GoalRig {TINY} {flags} --out run")
    assert max(connections[0].relabelled_at) == 64 + 30  # the last update, after one evaluation of three episodes


def test_frequent_evaluations_let_training_episodes_end(curvrl):
    with pytest.warns(UserWarning, match="waits until a training episode has ended"):
        curvrl(f"{TRAIN} --env-options length=40 --steps 112 --eval-every 16 --out run")
    assert curve("run", "eval/mean_reward") == {48: 80, 96: 80, 112: 80}
    assert set(curve("run", "rollout/ep_len_mean").values()) == {40}


def test_only_evaluation_cuts_an_endless_episode_and_its_return_is_raw(curvrl, connections, monkeypatch):
    monkeypatch.setattr("curvrl.runs.run.evaluation._LONGEST_EPISODE", 12)
    flags = "--env-options length=20 --wrappers rig:Tenfold --steps 96 --eval-every 32"
    with pytest.warns(UserWarning, match="max_episode_steps"):
        assert "24.0 ± 0.0" in curvrl(f"{TRAIN} {flags} --out run")
    assert set(curve("run", "rollout/ep_rew_mean").values()) == {40}
    assert len(connections) == 1


def test_later_commands_keep_to_one_connection_without_being_told(curvrl, connections, monkeypatch):
    monkeypatch.setenv("DISPLAY", "unused")
    monkeypatch.setattr("curvrl.agents.imitation.imitate._DEFAULT_TEACHER_STEPS", 50)
    monkeypatch.setattr("curvrl.agents.imitation.cloning._MOST_CHECKS", 1)
    curvrl(f"{TRAIN} --steps 16 --out run")
    commands = {
        "train --resume run --steps 32": 1,
        f"train --env rig:Rig {TINY} --steps 16 --init-from run --out tuned": 1,
        f"{TRAIN} --steps 16 --imitate run --out clone": 1,
        "train --config run/config.yaml --out again": 1,
        "evaluate run": 1,
        "evaluate run/best.ckpt --episodes 13": 1,
        "evaluate run --episodes 1 --video rig.gif --watch": 3,
    }
    for command, expected in commands.items():
        connections.clear()
        assert "20.0 ± 0.0" in curvrl(command), command
        assert len(connections) == expected, command
        assert all(connection.steps and not connection.is_open for connection in connections), command
    connections.clear()
    load_policy("run").predict(np.zeros(2))
    curvrl("export run --out rig.onnx")
    assert not connections


def test_a_simulated_policy_is_evaluated_on_one_connection_to_a_device(curvrl, connections):
    curvrl(f"train --env rig:Simulator --n-envs 2 --workers 1 {TINY} --steps 32 --out run")
    assert "20.0 ± 0.0" in curvrl("evaluate run --env rig:Rig")
    assert len(connections) == 1


def test_one_environment_plays_the_episodes_that_ten_copies_play(curvrl):
    curvrl(f"train --env rig:Simulator --n-envs 2 --workers 1 {TINY} --steps 32 --out run")
    in_copies = json.loads(curvrl("evaluate run --episodes 13 --json"))
    alone = json.loads(curvrl("evaluate run --episodes 13 --json --env rig:Simulator"))
    assert in_copies["std_return"] > 1 and alone == pytest.approx(in_copies)


@pytest.fixture
def pool_sizes(monkeypatch):
    """Replaces the runs of a sweep by toy ones on four cores. Lists how many runs each batch allows at a time."""
    sizes = []

    def pool(size):
        sizes.append(size)
        return ThreadPoolExecutor(size)

    monkeypatch.setattr("curvrl.cli.jobs.usable_cores", lambda: 4)
    monkeypatch.setattr("curvrl.cli.jobs.run_here", toy_runs.run)
    monkeypatch.setattr("curvrl.runs.sweep.grid.ThreadPoolExecutor", pool)
    return sizes


@pytest.mark.parametrize("command", ["sweep --seeds 0 1 2 3 --envs", "tune --trials 4 --finalists 1 --env"])
@pytest.mark.parametrize(
    ("flags", "at_a_time"),
    [
        ("rig:Rig --n-envs 1", 1),
        ("rig:Rig --config one.yaml", 1),
        ("rig:Rig --init-from run", 1),
        ("rig:Simulator --n-envs 1 --jobs 3", 3),
        ("rig:Simulator --init-from run", 4),
    ],
)
def test_runs_on_one_environment_take_turns(curvrl, pool_sizes, command, flags, at_a_time):
    Path("one.yaml").write_text("n_envs: 1")
    if "--init-from" in flags:
        curvrl(f"{TRAIN} --gradient score --steps 16 --out run")
    output = curvrl(f"{command} {flags} --steps 100 --out out")
    assert set(pool_sizes) == {at_a_time}
    assert ("give --jobs" in output) == (at_a_time == 1)


def test_an_agent_in_python_holds_one_connection(curvrl, connections):
    def use(agent):
        connections_before = len(connections)
        agent.learn(32)
        assert evaluate_policy(agent, agent.get_env(), 2) == (20, 0)
        agent.get_env().set_attr("length", 10)
        agent.save("model")
        agent.get_env().close()
        assert len(connections) == connections_before

    use(TRPO("MlpPolicy", "rig:Rig", n_envs=1, n_steps=16, gradient="score"))
    use(TRPO.load("model", env="rig:Rig"))
    use(TRPO.load("model", env=Rig()))
    agent = TRPO("MlpPolicy", "rig:Simulator", n_envs=2, n_steps=16, gradient="score")
    agent.save("simulated")
    agent = TRPO.load("simulated", env="rig:Rig", n_envs=1)
    agent.set_env("rig:Rig")
    use(agent)
    curvrl(f"{TRAIN} --steps 16 --out run")
    agent = TRPO.load("run")
    agent.get_env()
    use(agent)
    assert len(connections) == 7
