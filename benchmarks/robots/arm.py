"""The arm of docs/robots.md: how often it reaches its target, and how fast it collects in either form.

    python benchmarks/arm.py [--seeds S...] [--workers N]

Collection is timed in CPU seconds of this process and its workers, over whole rollouts of random actions in 16 worlds.
The two forms take turns, and must give the same samples.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pybullet as p
import pybullet_data
import tyro
from examples import example, play_at_random
from record import once, show

from curvrl.envs import make_vec_env

Arm, SOURCE, STEPS = example("Arm")
WORLDS = 16
ROLLOUT = 512
REPEATS = 9
EPISODES = 200
JOINTS = range(7)


class OrdinaryArm(gym.Env):
    """The same task as one environment, with PyBullet's array calls."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (10,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (7,), np.float32)

    def __init__(self):
        p.connect(p.DIRECT)
        p.setGravity(0, 0, -9.8)
        p.setPhysicsEngineParameter(fixedTimeStep=0.05, numSolverIterations=10, deterministicOverlappingPairs=1)
        file = f"{pybullet_data.getDataPath()}/kuka_iiwa/model.urdf"
        self.arm = p.loadURDF(file, useFixedBase=True, flags=p.URDF_USE_INERTIA_FROM_FILE)
        p.changeDynamics(self.arm, -1, linearDamping=0, angularDamping=0)
        self.limits = np.transpose([p.getJointInfo(self.arm, joint)[8:10] for joint in JOINTS])
        self.torques = [p.getJointInfo(self.arm, joint)[10] for joint in JOINTS]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        angles = np.array((0, 0.4, 0, -1.5, 0, 0.8, 0)) + self.np_random.uniform(-0.1, 0.1, 7)
        for joint, angle in zip(JOINTS, angles, strict=True):
            p.resetJointState(self.arm, joint, angle, 0)
        self.target = self.np_random.uniform((0.35, -0.3, 0.3), (0.65, 0.3, 0.7))
        return self.observe(), {}

    def step(self, action):
        speeds = np.clip(action, *((self.limits - self.angles) / 0.05).clip(-1, 1))  # it brakes before its stops
        p.setJointMotorControlArray(self.arm, JOINTS, p.VELOCITY_CONTROL, targetVelocities=speeds, forces=self.torques)
        p.stepSimulation()
        before = self.distance
        observation = self.observe()
        reached = bool(self.distance < 0.05)
        return observation, 10 * (before - self.distance) + reached, reached, False, {"is_success": reached}

    def observe(self):
        offset = self.target - p.getLinkState(self.arm, 6, computeForwardKinematics=True)[4]
        self.distance = np.linalg.norm(offset)
        self.angles = [state[0] for state in p.getJointStates(self.arm, JOINTS)]
        return np.concatenate([self.angles, offset], dtype=np.float32)


def cpu_seconds():
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:2]) for member in [process, *process.children()])


def collection(workers):
    random = np.random.default_rng(0)
    times = {"batched": [], "ordinary": []}
    with (
        closing(make_vec_env(Arm, WORLDS, 0, workers=workers)) as batched,
        closing(make_vec_env(OrdinaryArm, WORLDS, 0, workers=workers, env_kwargs={"max_episode_steps": 40})) as single,
    ):
        np.testing.assert_array_equal(batched.reset(), single.reset())
        for _ in range(REPEATS):
            noise = random.normal(0, 0.6, (ROLLOUT, WORLDS, 7)).astype(np.float32)
            rewards = []
            for env, step_times in zip((batched, single), times.values(), strict=True):
                started = cpu_seconds()
                rewards.append(play_at_random(env, noise).rewards)
                step_times.append(1e6 * (cpu_seconds() - started) / (ROLLOUT * WORLDS))
            np.testing.assert_allclose(*rewards, atol=1e-5)
    return {form: round(statistics.median(step_times), 1) for form, step_times in times.items()}


def success(seed, steps):
    def curvrl(arguments):
        command = [sys.executable, "-m", "curvrl", *arguments.split()]
        return subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "arm.py").write_text(SOURCE)
        curvrl(f"train --env ./arm.py:Arm --steps {steps} --seed {seed} --out run")
        return {"success_rate": json.loads(curvrl(f"evaluate run --episodes {EPISODES} --json"))["success_rate"]}


def main(seeds: tuple[int, ...] = (100, 101, 102), workers: int = 1):
    row = once("arm", collection, workers=workers)
    speed_up = f"{row['ordinary'] / row['batched']:.2f}x"
    show(["batched, µs a step", "ordinary", "speed-up"], [[str(row["batched"]), str(row["ordinary"]), speed_up]])
    rates = [once("arm", success, seed=seed, steps=STEPS)["success_rate"] for seed in seeds]
    show(["seed", "success"], [[seed, f"{rate:.1%}"] for seed, rate in zip(seeds, rates, strict=True)])


if __name__ == "__main__":
    tyro.cli(main)
