"""The steps a second of whole training runs of the on-policy learner, and of its peers.

Our time is that of the whole command, from the interpreter's start to its end, with no final evaluation. The peers are
spared their start-up and their first update, so that a short run of theirs stands for a long one.
"""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from benchmarks.common.bench import BULLET_ROBOTS, Bench, can_run
from benchmarks.common.peers import PEER_MODULES, make_peer, reference_env
from benchmarks.common.results import Row, show
from benchmarks.defaults import AGENTS
from benchmarks.speed._stepping import stepping_rates
from benchmarks.speed._whole_run import time_training

HOPPER = BULLET_ROBOTS[0]
WITH_PEERS = (HOPPER, "CartPole-v1", "HalfCheetah-v5")
TURNS = 3


class Peer(NamedTuple):
    algorithm: str
    n_envs: int
    subprocesses: bool


def peer_rates(bench: Bench, env: str, seed: int, peers: Sequence[Peer], steps: int) -> list[int]:
    torch.set_num_threads(1)  # as rl-zoo3 advises for small networks
    rates = []
    for peer in peers:
        vec_env_cls = partial(SubprocVecEnv, start_method="fork") if peer.subprocesses else DummyVecEnv
        with closing(reference_env(env, peer.n_envs, seed, vec_env_cls)) as vec_env:
            model = make_peer(bench, peer.algorithm, vec_env, seed).learn(1)
            started = time.perf_counter()
            model.learn(steps, reset_num_timesteps=False)
            rates.append(round(steps / (time.perf_counter() - started)))
    return rates


def choose_peers(bench: Bench, env: str) -> dict[str, Peer]:
    """TRPO and PPO collect alike, so both take the vector environment in which one update of TRPO is fastest."""
    if env not in WITH_PEERS:
        return {}
    trials = bench.few(Peer("trpo", *way) for way in itertools.product((2, 16, 64), (False, True)))
    rates = bench.in_new_process(peer_rates, bench, env, 0, trials, bench.size(2048, 128))
    fastest = trials[rates.index(max(rates))]
    peers = {"trpo": fastest, "ppo": fastest._replace(algorithm="ppo")}
    if env == HOPPER:
        peers |= {f"{name}, two environments": Peer(name, 2, False) for name in ("trpo", "our import")}
    return peers


def measure(bench: Bench, env: str, steps: int) -> Row:
    """We and the peers take turns, so that a change in the machine's speed affects all alike."""
    peers = choose_peers(bench, env)
    rates = defaultdict(list)
    megabytes = 0
    for seed in range(bench.size(TURNS, 1)):
        ours = time_training(bench, env, steps, seed)
        rates["curvrl"].append(ours["rate"])
        rates["curvrl, training alone"].append(ours["training_rate"])
        megabytes = max(megabytes, ours["megabytes"])
        if peers:
            theirs = bench.in_new_process(peer_rates, bench, env, seed, list(peers.values()), bench.size(8192, 128))
            for name, rate in zip(peers, theirs, strict=True):
                rates[name].append(rate)
    return {"rates": rates, "megabytes": megabytes, "peers": peers, "limits": stepping_rates(bench, env)}


def main(bench: Bench, envs: tuple[str, ...] = (*WITH_PEERS, *BULLET_ROBOTS[1:])) -> None:
    for env in bench.few(envs, 2):
        if env in WITH_PEERS and not can_run(env, *PEER_MODULES, "mujoco"):
            continue
        steps = bench.steps(300_000 if env in WITH_PEERS else 200_000)
        row = bench.results("training-speed", AGENTS).once(partial(measure, bench), env=env, steps=steps)
        rates = {name: statistics.median(turns) for name, turns in row["rates"].items()} | row["limits"]
        lines = [[name, rate, f"{rates['curvrl'] / rate:.2f}"] for name, rate in rates.items()]
        show([env, "steps a second", "our command as a multiple"], lines)
