"""Steps a second of whole training runs, ours and the peers', one after the other. Run it on an idle machine.

    python benchmarks/speed.py [--parts ways robots] [--envs ID...] [--steps N]

Our time goes from making the environments to the last checkpoint. The peers are spared their start-up and
their first update, so that a short run of theirs stands for a long one.
"""

import multiprocessing
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import tyro
from measuring import in_new_process
from record import ROBOTS, once, show

from curvrl.agents import TRPO
from curvrl.envs.bullet import pybullet
from curvrl.envs.factory import find_worlds
from curvrl.envs.shard import Shard
from curvrl.processes import usable_cores
from curvrl.runs import training
from curvrl.runs.config import make_config

REPEATS = 3
PEER_STEPS = 10_240


def our_rate(env, steps, seed):
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        training.start(make_config({"env": env, "steps": steps, "seed": seed, "eval_episodes": 0}), Path(folder))
        return steps / (time.perf_counter() - started)


def one_liner_rate(env, steps, seed):
    started = time.perf_counter()
    TRPO("MlpPolicy", env, seed=seed).learn(steps)
    return steps / (time.perf_counter() - started)


def zoo_rate(env, seed, algo, subprocesses=False, n_envs=2):
    from peer import make_peer
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    torch.set_num_threads(1)  # as rl-zoo3 advises for small networks
    model = make_peer(algo, env, seed, SubprocVecEnv if subprocesses else DummyVecEnv, n_envs).learn(1)
    started = time.perf_counter()
    model.learn(PEER_STEPS, reset_num_timesteps=False)
    seconds = time.perf_counter() - started
    model.env.close()
    return PEER_STEPS / seconds


def physics_rate(env):
    """Steps a second of `stepSimulation` alone, under random actions."""
    simulate, spent = pybullet.stepSimulation, []

    def timed(world):
        started = time.perf_counter()
        simulate(world)
        spent.append(time.perf_counter() - started)

    with closing(Shard(lambda: find_worlds(env, {})(8))) as shard, mock.patch.object(pybullet, "stepSimulation", timed):
        shard.reset(range(8), [{}] * 8)
        for actions in np.random.default_rng(0).normal(0, 0.6, (800, 8, *shard.spaces()[1].shape)):
            shard.step(actions)
    return len(spent) / sum(spent)


def measure(env, steps, method):
    if method == "physics":
        with multiprocessing.get_context("spawn").Pool(usable_cores()) as pool:
            return {"rates": [round(sum(pool.map(physics_rate, [env] * usable_cores()))) for _ in range(REPEATS)]}
    if method == "curvrl":
        runs = [in_new_process(our_rate, env, steps, seed) for seed in range(REPEATS)]
        extra = {"megabytes": round(max(max(memory) for _, memory in runs))}
    else:
        trials = {way: in_new_process(zoo_rate, env, 0, method, way) for way in (False, True)}
        way = max(trials, key=lambda way: trials[way][0])
        runs = [trials[way], *(in_new_process(zoo_rate, env, seed, method, way) for seed in range(1, REPEATS))]
        extra = {"subprocesses": way, "other_way": round(trials[not way][0])}
    return {"rates": [round(rate) for rate, _ in runs], **extra}


def measure_ways(env, steps):
    """They take turns, so that a change in the machine's pace hits all alike."""
    rates = {}
    for seed in range(REPEATS):
        ways = {
            "sb3-contrib in rl-zoo3's script": (zoo_rate, env, seed, "trpo"),
            "sb3-contrib with 16 environments": (zoo_rate, env, seed, "trpo", False, 16),
            "rl-zoo3's script with our import": (zoo_rate, env, seed, "our import"),
            "the one-liner": (one_liner_rate, env, steps, seed),
            "curvrl train": (our_rate, env, steps, seed),
        }
        for name, call in ways.items():
            rates.setdefault(name, []).append(round(in_new_process(*call)[0]))
    return {"rates": rates}


def show_ways(env, steps):
    rates = {
        name: statistics.median(own) for name, own in once("ways", measure_ways, env=env, steps=steps)["rates"].items()
    }
    show(
        [env, "steps a second", "speed-up"],
        [[name, rate, f"{rate / min(rates.values()):.1f}x"] for name, rate in rates.items()],
    )


def show_robots(envs, steps):
    rows = []
    for env in envs:
        found = [
            once("speed", measure, env=env, steps=steps, method=own) for own in ("curvrl", "trpo", "ppo", "physics")
        ]
        ours, trpo, ppo, limit = (statistics.median(row["rates"]) for row in found)
        rows.append([env, ours, trpo, ppo, f"{ours / trpo:.1f}x", limit, f"{ours / limit:.0%}", found[0]["megabytes"]])
    show(["robot", "curvrl", "sb3-contrib TRPO", "SB3 PPO", "speed-up", "physics alone", "share", "MB"], rows)


def main(parts: tuple[str, ...] = ("ways", "robots"), envs: tuple[str, ...] = ROBOTS, steps: int = 204_800):
    if "ways" in parts:
        show_ways(envs[0], steps)
    if "robots" in parts:
        show_robots(envs, steps)


if __name__ == "__main__":
    tyro.cli(main)
