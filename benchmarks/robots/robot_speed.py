"""CPU time of a robot's step in MuJoCo, against Gymnasium's environment of that file.

    python benchmarks/robot_speed.py [--repeats N]

Each side has 16 worlds in a process of its own, and takes the same random actions, resets included. The two take turns,
and the ratio is the median over the turns. Ours play whole rollouts, as in training. Gymnasium's have no wrapper.
"""

import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from examples import play_at_random

from curvrl.envs import RobotWorlds, make_vec_env

ASSETS = Path(gym.__file__).parent / "envs" / "mujoco" / "assets"
WORLDS = 16
STEPS = 32


class Hopper(RobotWorlds):
    """Gymnasium's Hopper-v5."""

    model = ASSETS / "hopper.xml"
    substeps = 4

    def start(self, world, random):
        batch = self.mujoco_batch()
        for state in (batch.qpos, batch.qvel):
            state[world] += random.uniform(-5e-3, 5e-3, state.shape[1])

    def observe(self):
        batch = self.mujoco_batch()
        return np.hstack([batch.qpos[:, 1:], batch.qvel.clip(-10, 10)])

    def reward(self, actions):
        return self.velocity()[:, 0] + ~self.terminated() - 1e-3 * (actions**2).sum(axis=1)

    def terminated(self):
        _, height, pitch = self.mujoco_batch().qpos[:, :3].T
        return (height < 0.7) | (np.abs(pitch) > 0.2)


class Ant(RobotWorlds):
    """Gymnasium's Ant-v5, without the contact forces."""

    model = ASSETS / "ant.xml"
    substeps = 5

    def start(self, world, random):
        batch = self.mujoco_batch()
        batch.qpos[world] += random.uniform(-0.1, 0.1, 15)
        batch.qvel[world] = random.normal(0, 0.1, 14)

    def observe(self):
        return np.hstack([self.position()[:, 2:], self.orientation(), self.angles, self.velocity(), self.speeds])

    def reward(self, actions):
        return self.velocity()[:, 0] + ~self.terminated() - 0.5 * (actions**2).sum(axis=1)

    def terminated(self):
        return np.abs(self.position()[:, 2] - 0.6) > 0.4


def ours(name):
    env = make_vec_env({"Hopper-v5": Hopper, "Ant-v5": Ant}[name], WORLDS, 0, workers=1)
    env.reset()
    return partial(play_at_random, env), env.action_space


def gymnasiums(name):
    options = {"include_cfrc_ext_in_observation": False, "contact_cost_weight": 0} if name == "Ant-v5" else {}
    envs = [gym.make(name, **options).unwrapped for _ in range(WORLDS)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def play(actions):
        for step in actions:
            for env, action in zip(envs, step, strict=True):
                if env.step(action)[2]:
                    env.reset()

    return play, envs[0].action_space


def serve(side, name):
    """Answer each line with the microseconds of a step."""
    play, space = {"ours": ours, "gymnasium": gymnasiums}[side](name)
    random = np.random.default_rng(0)
    for _ in sys.stdin:
        actions = random.uniform(-1, 1, (STEPS, WORLDS, *space.shape)).astype(np.float32)
        started = time.thread_time()
        play(actions)
        print(1e6 * (time.thread_time() - started) / (STEPS * WORLDS), flush=True)


def measure(robot, repeats, **_):
    def start(side):
        command = [sys.executable, __file__, "serve", side, robot]
        return subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1)

    def turn(process):
        process.stdin.write("\n")
        return float(process.stdout.readline())

    with start("ours") as first, start("gymnasium") as second:
        turns = [(turn(first), turn(second)) for _ in range(repeats + 1)][1:]
    mine, theirs = (round(statistics.median(times), 1) for times in zip(*turns, strict=True))
    return {"ours": mine, "theirs": theirs, "ratio": round(statistics.median(one / two for one, two in turns), 3)}


def main(repeats: int = 60):
    from record import once, show

    timed = partial(measure, repeats=repeats)
    rows = [once("robot-speed", timed, robot=robot, against="Gymnasium") for robot in ("Hopper-v5", "Ant-v5")]
    columns = ("robot", "ours", "against", "theirs", "ratio")
    show(["", "µs a step", "against", "µs a step", "ratio"], [[row[name] for name in columns] for row in rows])


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(*sys.argv[2:])
    else:
        import tyro

        tyro.cli(main)
