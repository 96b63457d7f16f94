"""The yardstick of the defaults: each task's return, and one score (install mujoco and box2d).

    python benchmarks/suite.py [--tasks NAME...] [--seeds S...] [--method NAME] [--flags "..."] [--checkout DIR]

The score is the mean, over the tasks, of the return as a share of the way from a random policy's to the reference,
cut to 0..1. A default changes only if it rises. `--method` names the rows that `--flags` or another `--checkout` give.
Each control task also runs with an action repeat of 2, for as many steps of the simulator. The held-out tasks are no
part of the score, and nothing may be tuned on them.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import tyro
from record import once, show

from curvrl.envs import make_vec_env

HERE = Path(__file__).resolve().parent
SEEDS = (100, 101, 102)
EPISODES = 20
#: The steps and the reference. For these, the best of SAC, TD-MPC2 and DreamerV3 at as many steps, from Hansen et al.
CONTROL = {
    "WalkerWalk": (100_000, 962),
    "FingerSpin": (100_000, 948),
    "CartpoleSwingupSparse": (200_000, 615),
    "CheetahRun": (300_000, 614),
    "ReacherHard": (300_000, 923),
    "FingerTurnHard": (300_000, 705),
    "HopperStand": (300_000, 788),
    "AcrobotSwingup": (300_000, 347),
}
#: The last three references are rl-zoo3's TQC after a million steps. The others are round figures for a good policy.
TASKS = CONTROL | {
    "Pendulum-v1": (10_000, -150),
    "CartPole-v1": (10_000, 500),
    "Hopper-v5": (50_000, 2000),
    "Taxi-v4": (300_000, 8),
    "MountainCarContinuous-v0": (100_000, 94),
    "Acrobot-v1": (100_000, -70),
    "LunarLander-v3": (200_000, 280),
    "HalfCheetah-v5": (300_000, 8000),
    "HopperBulletEnv-v0": (400_000, 2662),
    "Walker2DBulletEnv-v0": (400_000, 2509),
    "HalfCheetahBulletEnv-v0": (400_000, 3675),
}
HELD_OUT = dict.fromkeys(("QuadrupedWalk", "BallInCupCatch", "FishSwim", "WalkerRun"), 300_000)
STEPS = {task: steps for task, (steps, _) in TASKS.items()} | HELD_OUT
#: For the ablation alone.
OTHER = {"Swimmer-v5": 500_000}


def environment(task):
    return ("control_suite:Control", {"task": task}) if task in CONTROL | HELD_OUT else (task, {})


def train(checkout, flags, task, steps, seed, repeat, **_):
    """One run of the command, on one core. `steps` are the simulator's."""
    env, options = environment(task)
    with tempfile.TemporaryDirectory() as folder:
        line = (
            f"train --env {env} --steps {steps // repeat} --seed {seed} --workers 1 --eval-episodes {EPISODES} {flags}"
        )
        line += "".join(f" --env-options {name}={value}" for name, value in options.items())
        line += f" --action-repeat {repeat}" if repeat > 1 else ""
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), str(HERE)]), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "curvrl", *line.split(), "--out", folder]
        process = subprocess.Popen(command, cwd=checkout, env=variables, stdout=subprocess.DEVNULL)
        _, failure, usage = os.wait4(process.pid, 0)
        if failure:
            raise RuntimeError(f"{line} failed.")
        status = json.loads(Path(folder, "status.json").read_bytes())
    returns = {"mean_return": status["evaluation"]["mean_return"], "training_return": status["training_return"] or 0}
    seconds = usage.ru_utime + usage.ru_stime
    return {name: round(value, 1) for name, value in {**returns, "cpu_seconds": seconds}.items()}


def play_at_random(task, **_):
    name, options = environment(task)
    with closing(make_vec_env(name, EPISODES, 0, workers=1, env_kwargs=options)) as env:
        env.reset()
        env.action_space.seed(0)
        returns = {}
        while len(returns) < EPISODES:
            infos = env.step(np.array([env.action_space.sample() for _ in range(EPISODES)]))[3]
            returns = {world: info["episode"]["r"] for world, info in enumerate(infos) if "episode" in info} | returns
    return {"mean_return": round(statistics.fmean(returns.values()), 1)}


def share(task, mean_return):
    least = once("suite", play_at_random, method="random", task=task)["mean_return"]
    return min(max((mean_return - least) / (TASKS[task][1] - least), 0), 1)


def measure(method, flags, runs, checkout=HERE.parent, jobs=2):
    """The row of each run, which is a task, an action repeat and a seed."""

    def row(task, repeat, seed):
        key = {"method": method, "task": task, "steps": (STEPS | OTHER)[task], "repeat": repeat, "seed": seed}
        return once("suite", partial(train, checkout, flags), **key)

    with ThreadPoolExecutor(jobs) as pool:
        return [future.result() for future in [pool.submit(row, *run) for run in runs]]


def mean(rows, field="mean_return", **key):
    """Of the rows that agree with `key`."""
    return statistics.fmean(row[field] for row in rows if key.items() <= row.items())


def report(rows, tasks):
    def cell(task, repeat):
        returns = [row["mean_return"] for row in rows if (row["task"], row["repeat"]) == (task, repeat)]
        if not returns:
            return ["", "", ""]
        seconds = mean(rows, "cpu_seconds", task=task, repeat=repeat)
        return [f"{statistics.fmean(returns):,.0f}", ", ".join(f"{value:,.0f}" for value in returns), f"{seconds:.0f}"]

    def overall(group, repeat):
        of_group = [row for row in rows if row["task"] in group and row["repeat"] == repeat]
        return [f"{mean(of_group):.0f}", "", f"{mean(of_group, 'cpu_seconds'):.0f}"]

    def score(repeat):
        returns = {task: mean(rows, task=task, repeat=repeat if task in CONTROL else 1) for task in TASKS}
        return [f"{statistics.fmean(share(*pair) for pair in returns.items()):.3f}", "", ""]

    lines = [[task, f"{STEPS[task]:,}", *cell(task, 1), *cell(task, 2)] for task in tasks]
    for name, group in (("the control tasks", CONTROL), ("the held-out tasks", HELD_OUT)):
        if group.keys() <= set(tasks):
            lines.append([name, "", *overall(group, 1), *overall(group, 2)])
    if TASKS.keys() <= set(tasks):
        lines.append(["the score", "", *score(1), *score(2)])
    show(["task", "steps", "return", "each seed", "CPU s", "with repeat 2", "each seed", "CPU s"], lines)


def main(
    tasks: tuple[str, ...] = tuple(STEPS),
    seeds: tuple[int, ...] = SEEDS,
    method: str = "curvrl",
    flags: str = "",
    checkout: Path = HERE.parent,
    jobs: int = 2,
):
    repeats = {task: (1, 2) if task in CONTROL | HELD_OUT else (1,) for task in tasks}
    runs = [(task, repeat, seed) for seed in seeds for task in tasks for repeat in repeats[task]]
    report(measure(method, flags, runs, checkout, jobs), tasks)


if __name__ == "__main__":
    tyro.cli(main)
