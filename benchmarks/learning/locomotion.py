"""The default agent beside sb3-contrib's TRPO on PyBullet's robots, after a million steps."""

import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.common.bench import BULLET_ROBOTS, SEEDS, Bench, can_run
from benchmarks.common.peers import PEER_MODULES, make_peer, reference_env
from benchmarks.common.results import Row, show
from benchmarks.common.training import compare, show_returns, summary, thinned_curve, train
from benchmarks.defaults import AGENTS, PEER

STEPS = 1_000_000
EPISODES = 20
ZOO_ENVS = 2


def train_ours(bench: Bench, env: str, steps: int, seed: int) -> Row:
    return summary(train(bench, "locomotion", steps, env=env, seed=seed))


def train_peer(bench: Bench, env: str, steps: int, seed: int) -> Row:
    with tempfile.TemporaryDirectory() as logs:
        started = time.monotonic()
        with closing(reference_env(env, ZOO_ENVS, seed)) as training_env:
            model = make_peer(bench, "trpo", training_env, seed, tensorboard_log=logs).learn(steps)
            seconds = time.monotonic() - started
        curve = thinned_curve(Path(model.logger.dir))
    with closing(VecNormalize(reference_env(env, 1, seed + 10_000), training=False, norm_reward=False)) as test_env:
        test_env.obs_rms = model.env.obs_rms
        mean, std = evaluate_policy(model, test_env, bench.size(EPISODES, 1))
    return {"mean_return": round(mean, 1), "std_return": round(std, 1), "seconds": round(seconds, 1), "curve": curve}


def catching_up(bench: Bench, our_rows: Sequence[Row], peer_rows: Sequence[Row]) -> list[object]:
    """The training return that the peer ends with, and the steps until our mean training return first reaches it."""
    final_return = statistics.fmean(row["curve"][-1][2] for row in peer_rows)
    (comparison,) = compare(bench, our_rows, f"--threshold={final_return}")
    return [final_return, comparison["steps_to_threshold"] or "not reached"]


def main(bench: Bench, envs: tuple[str, ...] = BULLET_ROBOTS, seeds: tuple[int, ...] = SEEDS, jobs: int = 2) -> None:
    if not can_run("the comparison", *PEER_MODULES):
        return
    our_results = bench.results("locomotion", AGENTS, method="curvrl")
    peer_results = bench.results("locomotion", PEER, method="sb3-contrib TRPO")
    rows = []
    lines = []
    for env in bench.few(envs):
        keys = [{"env": env, "steps": bench.steps(STEPS), "seed": seed} for seed in bench.few(seeds)]
        peer_rows = [peer_results.once(partial(train_peer, bench), **key) for key in keys]
        our_runs = [partial(our_results.once, partial(train_ours, bench), **key) for key in keys]
        our_rows = bench.side_by_side(our_runs, jobs)
        rows += our_rows + peer_rows
        lines.append([env, *catching_up(bench, our_rows, peer_rows)])
    show_returns(rows)
    show(["robot", "the peer's final training return", "our steps to it"], lines)
