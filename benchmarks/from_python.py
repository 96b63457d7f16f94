"""The agent as SB3's users call it: in rl-zoo3's script, and in many short calls of `learn`.

python benchmarks/from_python.py [--parts zoo calls] [--seeds S...]
"""

import numpy as np
import torch
import tyro
from agent_runs import SEEDS
from peer import evaluated, make_peer
from record import once, recorded, show
from stable_baselines3.common.evaluation import evaluate_policy

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env

ZOO_ROBOTS, ZOO_STEPS = ("Walker2DBulletEnv-v0", "HalfCheetahBulletEnv-v0"), 500_000
HOPPER, CALLS, CALL_STEPS = "HopperBulletEnv-v0", 20, 20_000
WAYS = ("one call", "twenty calls", "twenty calls, the first with a reset")


def training_return(model):
    return round(float(np.mean([episode["r"] for episode in model.ep_info_buffer])), 1)


def measure_zoo(env, seed, steps):
    model = make_peer("our import", env, seed).learn(steps)
    return {"training_return": training_return(model), "mean_return": evaluated(model, env, seed)[0]}


def measure_calls(way, seed):
    model = TRPO("MlpPolicy", make_vec_env(HOPPER, 16, seed, workers=1), seed=seed)
    if way == WAYS[0]:
        model.learn(CALLS * CALL_STEPS)
    for call in range(CALLS * (way != WAYS[0])):
        model.learn(CALL_STEPS, reset_num_timesteps=call == 0 and way == WAYS[2])
    mean_return = evaluate_policy(model, make_vec_env(HOPPER, 10, seed + 10_000, workers=1), 20)[0]
    return {"training_return": training_return(model), "mean_return": round(mean_return, 1)}


def means(rows):
    each = ", ".join(f"{row['mean_return']:.0f}" for row in rows)
    return [*(np.mean([row[name] for row in rows]) for name in ("training_return", "mean_return")), each]


def zoo(seeds):
    lines = []
    for env in ZOO_ROBOTS:
        rows = [once("zoo", measure_zoo, env=env, seed=seed, steps=ZOO_STEPS) for seed in seeds]
        curves = (np.transpose(row["curve"]) for row in recorded("locomotion", env=env, method="sb3-contrib TRPO"))
        lines.append([env, np.mean([np.interp(ZOO_STEPS, curve[0], curve[2]) for curve in curves]), *means(rows)])
    show(["robot", "the peer's training return", "ours", "our deterministic return", "each seed"], lines)


def calls(seeds):
    lines = [[way, *means([once("calls", measure_calls, way=way, seed=seed) for seed in seeds])] for way in WAYS]
    show(["400,000 steps in", "training return", "deterministic return", "each seed"], lines)


def main(parts: tuple[str, ...] = ("zoo", "calls"), seeds: tuple[int, ...] = SEEDS):
    torch.set_num_threads(1)
    for name in parts:
        {"zoo": zoo, "calls": calls}[name](seeds)


if __name__ == "__main__":
    tyro.cli(main)
