"""The arm of docs/robots.md: how often it reaches its target, and how fast it collects in either form.

Collection is timed in CPU seconds of this process and its workers, over whole rollouts of random actions in 16
environments. The two forms take turns, and must give the same samples.
"""

import json
import statistics
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import pybullet as p
import pybullet_data
from pybullet_utils.bullet_client import BulletClient

from benchmarks.common.bench import SEEDS, Bench
from benchmarks.common.command import run_curvrl
from benchmarks.common.examples import example
from benchmarks.common.results import Row, show, show_rows
from benchmarks.defaults import AGENTS, ROBOTS
from benchmarks.robots._rollouts import play_actions
from curvrl.envs import make_vec_env

Arm, SOURCE, STEPS = example("Arm", "robots.md")
EPISODES = 200
JOINTS = range(7)


class OrdinaryArm(gym.Env):
    """The same task as one environment, with PyBullet's array calls."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (10,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (7,), np.float32)

    def __init__(self) -> None:
        self.client = BulletClient(p.DIRECT)
        self.client.setGravity(0, 0, -9.8)
        self.client.setPhysicsEngineParameter(
            fixedTimeStep=0.05, numSolverIterations=10, deterministicOverlappingPairs=1
        )
        file = f"{pybullet_data.getDataPath()}/kuka_iiwa/model.urdf"
        self.arm = self.client.loadURDF(file, useFixedBase=True, flags=p.URDF_USE_INERTIA_FROM_FILE)
        self.client.changeDynamics(self.arm, -1, linearDamping=0, angularDamping=0)
        self.limits = np.transpose([self.client.getJointInfo(self.arm, joint)[8:10] for joint in JOINTS])
        self.torques = [self.client.getJointInfo(self.arm, joint)[10] for joint in JOINTS]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Row]:
        super().reset(seed=seed)
        angles = np.array((0, 0.4, 0, -1.5, 0, 0.8, 0)) + self.np_random.uniform(-0.1, 0.1, 7)
        for joint, angle in zip(JOINTS, angles, strict=True):
            self.client.resetJointState(self.arm, joint, angle, 0)
        self.target = self.np_random.uniform((0.35, -0.3, 0.3), (0.65, 0.3, 0.7))
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Row]:
        speeds = np.clip(action, *((self.limits - self.angles) / 0.05).clip(-1, 1))  # it brakes before its stops
        self.client.setJointMotorControlArray(
            self.arm, JOINTS, p.VELOCITY_CONTROL, targetVelocities=speeds, forces=self.torques
        )
        self.client.stepSimulation()
        previous_distance = self.distance
        observation = self.observe()
        reached = bool(self.distance < 0.05)
        reward = 10 * (previous_distance - self.distance) + (1 if reached else 0)
        return observation, reward, reached, False, {"is_success": reached}

    def observe(self) -> np.ndarray:
        offset = self.target - self.client.getLinkState(self.arm, 6, computeForwardKinematics=True)[4]
        self.distance = np.linalg.norm(offset)
        self.angles = [state[0] for state in self.client.getJointStates(self.arm, JOINTS)]
        return np.concatenate([self.angles, offset], dtype=np.float32)

    def close(self) -> None:
        self.client.disconnect()


def cpu_seconds() -> float:
    """The user and system time of this process and its workers."""
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:2]) for member in [process, *process.children()])


def time_collection(bench: Bench, workers: int) -> Row:
    """The median microseconds of a step in each form."""
    n_envs = bench.size(16, 1)
    n_steps = bench.size(512, 8)
    random = np.random.default_rng(0)
    times: dict[str, list[float]] = {"batched": [], "ordinary": []}
    make_env = partial(make_vec_env, n_envs=n_envs, seed=0, workers=workers)
    with (
        closing(make_env(Arm)) as batched,
        closing(make_env(OrdinaryArm, env_kwargs={"max_episode_steps": 40})) as ordinary,
    ):
        np.testing.assert_array_equal(batched.reset(), ordinary.reset())
        for _ in range(bench.size(9, 1)):
            actions = random.normal(0, 0.6, (n_steps, n_envs, len(JOINTS))).astype(np.float32)
            rewards = []
            for form, env in (("batched", batched), ("ordinary", ordinary)):
                started = cpu_seconds()
                rewards.append(play_actions(env, actions).rewards)
                times[form].append(1e6 * (cpu_seconds() - started) / (n_steps * n_envs))
            np.testing.assert_allclose(*rewards, atol=1e-5)
    return {form: round(statistics.median(step_times), 1) for form, step_times in times.items()}


def success_rate(bench: Bench, seed: int, steps: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "arm.py")
        source.write_text(SOURCE, "utf-8")
        run = Path(folder, "run")
        tiny_flags = bench.size([], ["--n-envs", 1, "--workers", 1, "--eval-episodes", 0])
        run_curvrl(
            bench, ["train", "--env", f"{source}:Arm", "--steps", steps, "--seed", seed, "--out", run, *tiny_flags]
        )
        evaluation = run_curvrl(bench, ["evaluate", run, "--episodes", bench.size(EPISODES, 1), "--json"])
    return {"success_rate": json.loads(evaluation.output)["success_rate"]}


def main(bench: Bench, seeds: tuple[int, ...] = SEEDS, workers: int = 1) -> None:
    times = bench.results("arm", ROBOTS).once(partial(time_collection, bench), workers=workers)
    show(["batched, µs a step", "ordinary"], [[times["batched"], times["ordinary"]]])
    row = partial(bench.results("arm", AGENTS).once, partial(success_rate, bench), steps=bench.steps(STEPS))
    show_rows([row(seed=seed) for seed in bench.few(seeds)])
