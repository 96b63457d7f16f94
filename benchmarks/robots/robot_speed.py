"""The CPU time of a robot's step in MuJoCo, beside Gymnasium's environment of the same file.

Each side has 16 environments in a separate process, and takes the same random actions, resets included. The two take
turns, and the ratio is the median over the turns. Ours play whole rollouts, as in training. Gymnasium's have no
wrapper.
"""

import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks.common.bench import Bench, can_run
from benchmarks.common.results import Row, show
from benchmarks.defaults import ROBOTS
from benchmarks.robots._rollouts import play_actions
from curvrl.envs import RobotWorlds, make_vec_env

#: A function that plays actions of shape (steps, envs, action size), and the action space.
Player = tuple[Callable[[np.ndarray], object], gym.Space]
ASSETS = Path(gym.__file__).parent / "envs" / "mujoco" / "assets"
STEPS = 32


class Hopper(RobotWorlds):
    """Gymnasium's Hopper-v5."""

    model = ASSETS / "hopper.xml"
    substeps = 4

    def start(self, index: int, random: np.random.Generator) -> None:
        batch = self.mujoco_batch()
        for state in (batch.qpos, batch.qvel):
            state[index] += random.uniform(-5e-3, 5e-3, state.shape[1])

    def observe(self) -> np.ndarray:
        batch = self.mujoco_batch()
        return np.hstack([batch.qpos[:, 1:], batch.qvel.clip(-10, 10)])

    def reward(self, actions: np.ndarray) -> np.ndarray:
        alive_bonus = np.where(self.terminated(), 0, 1)
        return self.velocity()[:, 0] + alive_bonus - 1e-3 * (actions**2).sum(axis=1)

    def terminated(self) -> np.ndarray:
        _, height, pitch = self.mujoco_batch().qpos[:, :3].T
        return (height < 0.7) | (np.abs(pitch) > 0.2)


class Ant(RobotWorlds):
    """Gymnasium's Ant-v5, without the contact forces."""

    model = ASSETS / "ant.xml"
    substeps = 5

    def start(self, index: int, random: np.random.Generator) -> None:
        batch = self.mujoco_batch()
        batch.qpos[index] += random.uniform(-0.1, 0.1, 15)
        batch.qvel[index] = random.normal(0, 0.1, 14)

    def observe(self) -> np.ndarray:
        return np.hstack([self.position()[:, 2:], self.orientation(), self.angles, self.velocity(), self.speeds])

    def reward(self, actions: np.ndarray) -> np.ndarray:
        alive_bonus = np.where(self.terminated(), 0, 1)
        return self.velocity()[:, 0] + alive_bonus - 0.5 * (actions**2).sum(axis=1)

    def terminated(self) -> np.ndarray:
        return np.abs(self.position()[:, 2] - 0.6) > 0.4


ROBOT_CLASSES = {"Hopper-v5": Hopper, "Ant-v5": Ant}


@cache
def our_player(robot: str, n_envs: int) -> Player:
    env = make_vec_env(ROBOT_CLASSES[robot], n_envs, 0, workers=1)
    env.reset()
    return partial(play_actions, env), env.action_space


@cache
def gymnasium_player(robot: str, n_envs: int) -> Player:
    options = {"include_cfrc_ext_in_observation": False, "contact_cost_weight": 0} if robot == "Ant-v5" else {}
    envs = [gym.make(robot, **options).unwrapped for _ in range(n_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def play(actions: np.ndarray) -> None:
        for step_actions in actions:
            for env, action in zip(envs, step_actions, strict=True):
                _, _, terminated, _, _ = env.step(action)
                if terminated:
                    env.reset()

    return play, envs[0].action_space


def step_microseconds(make_player: Callable[[str, int], Player], robot: str, n_envs: int, turn: int) -> float:
    """Time one turn. The players are cached, so a process keeps its environments between turns."""
    play, space = make_player(robot, n_envs)
    actions = np.random.default_rng(turn).uniform(-1, 1, (STEPS, n_envs, *space.shape)).astype(np.float32)
    started = time.thread_time()
    play(actions)
    return 1e6 * (time.thread_time() - started) / (STEPS * n_envs)


def measure(bench: Bench, turns: int, robot: str) -> Row:
    n_envs = bench.size(16, 1)
    ours = []
    theirs = []
    with bench.processes() as our_process, bench.processes() as their_process:
        for turn in range(turns + 1):
            ours.append(our_process.submit(step_microseconds, our_player, robot, n_envs, turn).result())
            theirs.append(their_process.submit(step_microseconds, gymnasium_player, robot, n_envs, turn).result())
    del ours[0], theirs[0]  # the first turn warms up
    return {
        "ours": round(statistics.median(ours), 1),
        "theirs": round(statistics.median(theirs), 1),
        "ratio": round(float(np.median(np.divide(ours, theirs))), 3),
    }


def main(bench: Bench, turns: int = 60) -> None:
    if not can_run("the robots", "mujoco"):
        return
    results = bench.results("robot-speed", ROBOTS, against="Gymnasium")
    rows = [results.once(partial(measure, bench, bench.size(turns, 1)), robot=robot) for robot in ROBOT_CLASSES]
    lines = [[row["robot"], row["ours"], row["theirs"], row["ratio"]] for row in rows]
    show(["robot", "our µs a step", "Gymnasium's", "ratio"], lines)
