"""The default agent beside sb3-contrib's TRPO, after a million steps.

    python benchmarks/locomotion.py [--envs ID...] [--seeds S...] [--peer-seeds S...] [--alone ID...]

Every run has one core. The robots of `--alone` are timed again with all the cores, which needs an idle machine.
"""

import numpy as np
import tyro
from agent_runs import FIVE_SEEDS, SEEDS, summary
from evidence import compare, show_returns, sweep
from peer import peer_summary
from record import ROBOTS, once, recorded, show
from stable_baselines3.common.vec_env import SubprocVecEnv

STEPS = 1_000_000
OURS = "curvrl"
PEER = "sb3-contrib TRPO"


def measure_peer(method, **run):
    return peer_summary(**run)


def measure_alone(method, **run):
    return summary("alone", **run) if method == OURS else peer_summary(**run, vec_env_cls=SubprocVecEnv)


def timed_alike(rows):
    """The runs whose seconds compare: those on the processor that the peer had for that robot."""
    peers = {(row["env"], row["processor"]) for row in rows if row["method"] == PEER}
    return [row for row in rows if (row["env"], row["processor"]) in peers]


def reaching(rows, threshold, unit, figures):
    """The steps or seconds until our mean training return first reaches `threshold`, or NaN."""
    (ours,) = (row for row in compare(rows, figures, f"--threshold={threshold}") if row["method"] == OURS)
    return float(ours[f"{unit}_to_threshold"] or "nan")


def share(seconds, peer):
    """Our seconds, and what part they are of the peer's quickest whole run."""
    if np.isnan(seconds):
        return ["not reached", ""]
    return [f"{seconds:.0f}", f"1/{min(row['seconds'] for row in peer) / seconds:.1f}"]


def share_alone(env, steps):
    ours, peer = (recorded("alone", env=env, method=method) for method in (OURS, PEER))
    if not (ours and peer):
        return ["", ""]
    peer += recorded("locomotion", env=env, method=PEER)  # it may be quicker on one core
    return share(np.median([np.interp(steps, *np.transpose(row["curve"])[:2]) for row in ours]), peer)


def catching_up(env):
    """Our time to the training return that the peer ends with, as a share of the peer's whole run."""
    rows = recorded("locomotion", env=env)
    peer = recorded("locomotion", env=env, method=PEER)
    final = np.mean([row["curve"][-1][2] for row in peer])
    figures = {"seconds": "walker-seconds.png"} if env == "Walker2DBulletEnv-v0" else {}
    steps = reaching(rows, final, "steps", {})
    seconds = reaching(timed_alike(rows), final, "seconds", figures)
    return [env, final, f"{steps:.0f}", *share(seconds, peer), *share_alone(env, steps)]


def main(
    envs: tuple[str, ...] = ROBOTS,
    seeds: tuple[int, ...] = FIVE_SEEDS,
    peer_seeds: tuple[int, ...] = SEEDS,
    alone: tuple[str, ...] = ("AntBulletEnv-v0",),
):
    for env in envs:
        for seed in peer_seeds:
            once("locomotion", measure_peer, method=PEER, env=env, steps=STEPS, seed=seed)
        sweep("locomotion", OURS, env, STEPS, seeds)
        if env in alone:
            for method, seed in [(PEER, SEEDS[0]), *((OURS, seed) for seed in SEEDS)]:
                once("alone", measure_alone, method=method, env=env, steps=STEPS, seed=seed)

    rows = recorded("locomotion")
    compare(rows, {"steps": "locomotion-steps.png"}, "--baseline", PEER)
    compare(timed_alike(rows), {"seconds": "locomotion-seconds.png"}, "--baseline", PEER)
    both = [env for env in ROBOTS if {row["method"] for row in rows if row["env"] == env} == {OURS, PEER}]
    header = ["robot", "the peer's final training return", "our steps", "seconds", "share", "seconds alone", "share"]
    show(header, [catching_up(env) for env in both])
    show_returns(rows)


if __name__ == "__main__":
    tyro.cli(main)
