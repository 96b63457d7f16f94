"""The default agent beside sb3-contrib's TRPO, after a million steps.

    python benchmarks/locomotion.py [--envs ID...] [--seeds S...] [--peer-seeds S...]

Every run has one core, since the peer gains nothing from a second.
"""

import numpy as np
import tyro
from agent_runs import FIVE_SEEDS, SEEDS
from evidence import compare, show_returns, sweep
from peer import peer_summary
from record import ROBOTS, once, recorded, show

STEPS = 1_000_000
OURS, PEER = "curvrl", "sb3-contrib TRPO"


def measure_peer(method, **run):
    return peer_summary(**run)


def timed_alike(rows):
    """The runs whose seconds compare: those on the processor that the peer had for that robot."""
    peers = {(row["env"], row["processor"]) for row in rows if row["method"] == PEER}
    return [row for row in rows if (row["env"], row["processor"]) in peers]


def reaching(rows, threshold, unit, figures):
    """The steps or seconds until our mean training return first reaches `threshold`, or NaN."""
    (ours,) = (row for row in compare(rows, figures, f"--threshold={threshold}") if row["method"] == OURS)
    return float(ours[f"{unit}_to_threshold"] or "nan")


def two_core_rate(env, method):
    """Steps a second, from speed.py."""
    return np.median([rate for row in recorded("speed", env=env, method=method) for rate in row["rates"]])


def catching_up(env):
    """Our time to the training return that the peer ends with, as a share of the peer's whole run."""
    rows, peer = recorded("locomotion", env=env), recorded("locomotion", env=env, method=PEER)
    final = np.mean([row["curve"][-1][2] for row in peer])
    figures = {"seconds": "walker-seconds.png"} if env == "Walker2DBulletEnv-v0" else {}
    steps, seconds = reaching(rows, final, "steps", {}), reaching(timed_alike(rows), final, "seconds", figures)
    one_core = min(row["seconds"] for row in peer) / seconds
    two_cores = (STEPS / two_core_rate(env, "trpo")) / (steps / two_core_rate(env, OURS))
    return [env, final, f"{steps:.0f}", f"{seconds:.0f}", f"1/{one_core:.1f}", f"1/{two_cores:.1f}"]


def main(envs: tuple[str, ...] = ROBOTS, seeds: tuple[int, ...] = FIVE_SEEDS, peer_seeds: tuple[int, ...] = SEEDS):
    for env in envs:
        for seed in peer_seeds:
            once("locomotion", measure_peer, method=PEER, env=env, steps=STEPS, seed=seed)
        sweep("locomotion", OURS, env, STEPS, seeds)

    rows = recorded("locomotion")
    compare(rows, {"steps": "locomotion-steps.png"}, "--baseline", PEER)
    compare(timed_alike(rows), {"seconds": "locomotion-seconds.png"}, "--baseline", PEER)
    both = [env for env in ROBOTS if {row["method"] for row in rows if row["env"] == env} == {OURS, PEER}]
    header = ["robot", "the peer's final training return", "our steps", "seconds", "share", "on two cores, derived"]
    show(header, [catching_up(env) for env in both])
    show_returns(rows)


if __name__ == "__main__":
    tyro.cli(main)
