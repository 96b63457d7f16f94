"""The returns of the defaults on 19 tasks, and the one score by which a change to them is judged.

The score is the mean, over the tasks, of the return as a share of the way from a random policy's to the reference,
clipped to 0..1. Each control task also runs with an action repeat of 2, for as many steps of the simulator. The
held-out tasks are no part of the score, and nothing may be tuned on them.
"""

import dataclasses
import statistics
import tempfile
from collections.abc import Collection, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common.bench import ROOT, SEEDS, Bench, can_run
from benchmarks.common.command import run_curvrl
from benchmarks.common.results import Row, commit_of, show
from benchmarks.defaults import AGENTS, PEER
from curvrl.envs import make_vec_env
from curvrl.errors import require, require_choice
from curvrl.runs.run.folder import Status

#: A task, its action repeat and a seed.
Run = tuple[str, int, int]
DEFAULT_METHOD = "curvrl"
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


def is_control(task: str) -> bool:
    return task in CONTROL or task in HELD_OUT


def is_available(task: str) -> bool:
    """Whether the task's simulator is installed. If not, it prints that the task is skipped."""
    if is_control(task):
        return can_run(task, "envpool")
    if task.endswith("-v5"):
        return can_run(task, "mujoco")
    if task in ("LunarLander-v3", "BipedalWalker-v3"):
        return can_run(task, "Box2D")
    return True


def environment(task: str) -> tuple[str, dict[str, str]]:
    """The task's environment and its options."""
    return ("benchmarks.common.control_suite:Control", {"task": task}) if is_control(task) else (task, {})


def train(bench: Bench, checkout: Path, flags: str, task: str, steps: int, repeat: int, seed: int) -> Row:
    """One run of the command, on one core. `steps` are the simulator's."""
    env, options = environment(task)
    arguments = ["train", "--env", env, "--steps", steps // repeat, "--seed", seed, "--workers", 1]
    arguments += ["--eval-episodes", bench.size(EPISODES, 1), *bench.size([], ["--n-envs", 1]), *flags.split()]
    for name, value in options.items():
        arguments += ["--env-options", f"{name}={value}"]
    if repeat > 1:
        arguments += ["--action-repeat", repeat]
    with tempfile.TemporaryDirectory() as folder:
        outcome = run_curvrl(bench, [*arguments, "--out", folder], checkout)
        status = Status.read(Path(folder))
    return {
        "mean_return": round(status.evaluation["mean_return"], 1),
        "training_return": round(status.training_return or 0, 1),
        "cpu_seconds": round(outcome.cpu_seconds, 1),
    }


def measure(
    bench: Bench,
    method: str,
    flags: str,
    runs: Sequence[Run],
    checkout: Path = ROOT,
    jobs: int = 2,
    steps: int | None = None,
) -> list[Row]:
    """The row of each run. `steps` replaces the tasks' own."""
    results = bench.results("suite", AGENTS, method=method)
    if checkout.resolve() != ROOT:  # its rows hold for its commit alone
        require((checkout / "curvrl").is_dir(), f"{checkout} is not a checkout of curvrl.")
        require(not bench.tiny, "A tiny run stays in this process, so it cannot use another checkout.")
        commit = commit_of(checkout)
        results = dataclasses.replace(results, commit=commit, defaults=commit)

    def row(task: str, repeat: int, seed: int) -> Row:
        key = {"task": task, "steps": bench.steps(steps or (STEPS | OTHER)[task]), "repeat": repeat, "seed": seed}
        return results.once(partial(train, bench, checkout, flags), **key)

    return bench.side_by_side([partial(row, *run) for run in runs], jobs)


def play_at_random(task: str) -> Row:
    """The mean return of the first episode of each environment."""
    name, options = environment(task)
    returns: dict[int, float] = {}
    with closing(make_vec_env(name, EPISODES, 0, workers=1, env_kwargs=options)) as env:
        env.reset()
        env.action_space.seed(0)
        while len(returns) < EPISODES:
            infos = env.step(np.array([env.action_space.sample() for _ in range(EPISODES)]))[3]
            for index, info in enumerate(infos):
                if "episode" in info:
                    returns.setdefault(index, info["episode"]["r"])
    return {"mean_return": round(statistics.fmean(returns.values()), 1)}


def share(bench: Bench, task: str, mean_return: float) -> float:
    """The return as a share of the way from a random policy's to the reference, clipped to 0..1."""
    random_return = bench.results("suite", PEER, method="random").once(play_at_random, task=task)["mean_return"]
    reference = TASKS[task][1]
    return float(np.clip((mean_return - random_return) / (reference - random_return), 0, 1))


def mean(rows: Sequence[Row], field: str = "mean_return", **key: Any) -> float:
    """The mean of a field over the rows that agree with `key`."""
    return statistics.fmean(row[field] for row in rows if key.items() <= row.items())


def report(bench: Bench, rows: Sequence[Row]) -> None:
    steps = {row["task"]: row["steps"] for row in rows}

    def cells(tasks: Collection[str], repeat: int) -> list[str]:
        """The mean return, each seed's if there is one task, and the mean CPU seconds."""
        chosen = [row for row in rows if row["task"] in tasks and row["repeat"] == repeat]
        if not chosen:
            return ["", "", ""]
        each_seed = ", ".join(f"{row['mean_return']:,.0f}" for row in chosen) if len(tasks) == 1 else ""
        return [f"{mean(chosen):,.0f}", each_seed, f"{mean(chosen, 'cpu_seconds'):.0f}"]

    def score(repeat: int) -> list[str]:
        returns = {task: mean(rows, task=task, repeat=repeat if task in CONTROL else 1) for task in TASKS}
        return [f"{statistics.fmean(share(bench, task, returns[task]) for task in TASKS):.3f}", "", ""]

    lines = [[task, f"{steps[task]:,}", *cells([task], 1), *cells([task], 2)] for task in steps]
    for name, group in (("the control tasks", CONTROL), ("the held-out tasks", HELD_OUT)):
        if group.keys() <= steps.keys():
            lines.append([name, "", *cells(group, 1), *cells(group, 2)])
    if all(steps.get(task) == STEPS[task] for task in TASKS):
        lines.append(["the score", "", *score(1), *score(2)])
    show(["task", "steps", "return", "each seed", "CPU s", "with repeat 2", "each seed", "CPU s"], lines)


def main(
    bench: Bench,
    tasks: tuple[str, ...] = tuple(STEPS),
    seeds: tuple[int, ...] = SEEDS,
    steps: int | None = None,
    method: str = DEFAULT_METHOD,
    flags: str = "",
    checkout: Path = ROOT,
    jobs: int = 2,
) -> None:
    """Train each task on each seed, and print the table.

    Args:
        steps: The length of every run, in place of the tasks' own. With it, a task may be any environment's id.
        method: The name of the rows. Give each set of flags a name of its own.
        flags: More flags for `curvrl train`, as in --flags="--effort 2".
        checkout: Another checkout of curvrl to train with.
        jobs: The number of runs at a time.
    """
    require(not flags or method != DEFAULT_METHOD, "With --flags, the rows are not the defaults'. Give a --method.")
    if steps is None:
        for task in tasks:
            require_choice("task", task, STEPS | OTHER)
    repeats = {task: (1, 2) if is_control(task) else (1,) for task in bench.few(filter(is_available, tasks))}
    runs = [(task, repeat, seed) for seed in bench.few(seeds) for task in repeats for repeat in repeats[task]]
    report(bench, measure(bench, method, flags, runs, checkout, jobs, steps))
