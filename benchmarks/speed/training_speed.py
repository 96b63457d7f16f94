"""Steps a second of whole training runs, ours and the peers', one after the other. Run it on an idle machine.

    python benchmarks/speed.py [--envs ID...]

Our time is that of the whole command, from the interpreter's start to its end, with no final evaluation. The peers are
spared their start-up and their first update, so that a short run of theirs stands for a long one. Install mujoco.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import tyro
from limits import stepping_rates
from measuring import family_megabytes, in_new_process
from record import ROBOTS, once, show

from curvrl.runs.compare.curves import read_curve

REPEATS = 3
STEPS = 300_000
SHORTER_STEPS = 200_000
PEER_STEPS = 8192
TRIAL_STEPS = 2048
HOPPER = ROBOTS[0]
HERE = Path(__file__).resolve().parents[1]
WITH_PEERS = (HOPPER, "HalfCheetah-v5", "CartPole-v1")
WAYS = list(itertools.product((2, 16, 64), (False, True)))  # environments, and whether each has a process


def command(env, steps, seed, checkout=HERE, flags="", goal=None):
    """The steps a second of the whole command, of its training alone and of its CPU time, and its most megabytes.

    `busy` is the share of the time for which the learner ran, and then each worker, up to the last look.
    `to_goal` is the seconds until the training return was `goal`, with those that the command spends outside training.
    """
    line = f"-m curvrl train --env {env} --steps {steps} --seed {seed} --eval-episodes 0 --out run {flags}".split()
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        megabytes = 0
        busy = []
        used = sum(os.times()[2:4])
        variables = {**os.environ, "PYTHONPATH": str(checkout)}
        process = subprocess.Popen([sys.executable, *line], cwd=folder, env=variables, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(subprocess.TimeoutExpired, psutil.NoSuchProcess):
                learner = psutil.Process(process.pid)
                megabytes = max(megabytes, family_megabytes(learner))
                if workers := learner.children():
                    cpu = [sum(member.cpu_times()[:2]) for member in (learner, *workers)]
                    busy = [round(cpu_seconds / (time.perf_counter() - started), 2) for cpu_seconds in cpu]
                process.wait(1)
        if process.returncode:
            raise SystemExit(process.returncode)
        seconds = time.perf_counter() - started
        status = json.loads(Path(folder, "run", "status.json").read_bytes())
        curve = read_curve(Path(folder, "run"), "rollout/ep_rew_mean")
    arrivals = seconds - status["seconds"] + curve.seconds[curve.values >= goal] if goal else ()
    times = {"rate": seconds, "training_rate": status["seconds"], "cpu_rate": sum(os.times()[2:4]) - used}
    rates = {name: round(steps / duration) for name, duration in times.items()}
    rates |= {"to_goal": round(min(arrivals), 1)} if len(arrivals) else {}
    return {**rates, "megabytes": round(megabytes), "busy": busy, "training_return": round(status["training_return"])}


def peer_rates(env, seed, trials, steps):
    """For each of `trials`: an algorithm, a number of environments, and whether they are in subprocesses."""
    import torch
    from peer import make_peer
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    torch.set_num_threads(1)  # as rl-zoo3 advises for small networks
    rates = []
    for algo, n_envs, subprocesses in trials:
        kind = partial(SubprocVecEnv, start_method="fork") if subprocesses else DummyVecEnv
        model = make_peer(algo, env, seed, kind, n_envs).learn(1)
        started = time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        rates.append(round(steps / (time.perf_counter() - started)))
        model.env.close()
    return rates


def measure(env, steps, with_peers):
    """They take turns, so that a change in the machine's pace hits all alike."""
    row = {"rates": defaultdict(list), "megabytes": 0}
    peers = {}
    if with_peers:  # they collect alike, so the way that is best for one is best for the other
        tried = in_new_process(peer_rates, env, 0, [("trpo", *way) for way in WAYS], TRIAL_STEPS)[0]
        row["trials"] = [[*way, rate] for way, rate in zip(WAYS, tried, strict=True)]
        peers = {algo: (algo, *WAYS[tried.index(max(tried))]) for algo in ("trpo", "ppo")}
    if env == HOPPER:
        peers |= {f"{algo}, two environments": (algo, 2, False) for algo in ("trpo", "our import")}
    for seed in range(REPEATS):
        ours = command(env, steps, seed, flags="--gradient score")
        turn = {"curvrl": ours["rate"], "curvrl, training alone": ours["training_rate"]}
        if peers:
            turn |= zip(peers, in_new_process(peer_rates, env, seed, [*peers.values()], PEER_STEPS)[0], strict=True)
        for name, rate in turn.items():
            row["rates"][name].append(rate)
        row["megabytes"] = max(row["megabytes"], ours["megabytes"])
    return {**row, "limits": stepping_rates(env)}


def main(envs: tuple[str, ...] = (*WITH_PEERS, *ROBOTS[1:])):
    for env in envs:
        steps = STEPS if env in WITH_PEERS else SHORTER_STEPS
        row = once("speed", partial(measure, with_peers=env in WITH_PEERS), env=env, steps=steps)
        rates = {name: statistics.median(samples) for name, samples in row["rates"].items()} | row["limits"]
        lines = [[name, rate, f"{rates['curvrl'] / rate:.2f}"] for name, rate in rates.items()]
        show([env, "steps a second", "our command as a multiple"], lines)


if __name__ == "__main__":
    tyro.cli(main)
