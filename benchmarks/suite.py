"""The yardstick of the defaults: each task's return, and one score (install mujoco and box2d).

    python benchmarks/suite.py [--tasks NAME...] [--seeds S...] [--method NAME] [--flags "..."] [--checkout DIR]

The score is the mean, over the tasks, of the return as a share of the way from a random policy's to the reference,
cut to 0..1. A default changes only if it rises. `--method` names the rows that `--flags` or another `--checkout` give.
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
from record import once, recorded, show

from curvrl.envs import make_vec_env

HERE = Path(__file__).resolve().parent
SEEDS, EPISODES = (100, 101, 102), 20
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


def environment(task):
    return ("control_suite:Control", {"task": task}) if task in CONTROL else (task, {})


def train(checkout, flags, task, steps, seed, module="curvrl", **_):
    """One run of the command, on one core."""
    env, options = environment(task)
    with tempfile.TemporaryDirectory() as folder:
        line = f"train --env {env} --steps {steps} --seed {seed} --workers 1 --eval-episodes {EPISODES} {flags}"
        line += "".join(f" --env-options {name}={value}" for name, value in options.items())
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), str(HERE)]), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", module, *line.split(), "--out", folder]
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


def report(methods, tasks, seeds):
    def rows(method, task):
        return [row for row in recorded("suite", method=method, task=task) if row["seed"] in seeds]

    def mean(method, task, field="mean_return"):
        return statistics.fmean(row[field] for row in rows(method, task))

    def cell(method, task):
        returns = ", ".join(f"{row['mean_return']:,.0f}" for row in rows(method, task))
        return returns and f"{mean(method, task):,.0f} ({returns}) in {mean(method, task, 'cpu_seconds'):.0f} s"

    def overall(method, group, measure):
        is_whole = all(rows(method, task) for task in group)
        return f"{statistics.fmean(measure(task, mean(method, task)) for task in group):.3g}" if is_whole else ""

    lines = [[task, f"{TASKS[task][0]:,}", *(cell(method, task) for method in methods)] for task in tasks]
    lines.append(["the control tasks", "", *(overall(method, CONTROL, lambda _, own: own) for method in methods)])
    lines.append(["the score", "", *(overall(method, tasks, share) for method in methods)])
    show(["task", "steps", *methods], lines)


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    seeds: tuple[int, ...] = SEEDS,
    method: str = "curvrl",
    flags: str = "",
    checkout: Path = HERE.parent,
    jobs: int = 2,
):
    def measure(seed, task):
        once("suite", partial(train, checkout, flags), method=method, task=task, steps=TASKS[task][0], seed=seed)

    with ThreadPoolExecutor(jobs) as pool:
        for future in [pool.submit(measure, seed, task) for seed in seeds for task in tasks]:
            future.result()
    report(list(dict.fromkeys(["0.2", method])), tasks, seeds)


if __name__ == "__main__":
    tyro.cli(main)
