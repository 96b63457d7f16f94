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


def catching_up(env):
    """When our mean training return first reaches the one that the peer ends with, beside its quickest run."""
    peer = recorded("locomotion", env=env, method=PEER)
    final = np.mean([row["curve"][-1][2] for row in peer])
    figures = {"seconds": "walker-seconds.png"} if env == "Walker2DBulletEnv-v0" else {}
    table = compare(recorded("locomotion", env=env), figures, f"--threshold={final}")
    (ours,) = (row for row in table if row["method"] == OURS)
    if not ours["steps_to_threshold"]:
        return [env, final, "not reached", None, None]
    seconds = float(ours["seconds_to_threshold"])
    share = seconds / min(row["seconds"] for row in peer)
    return [env, final, int(ours["steps_to_threshold"]), round(seconds), f"1/{1 / share:.1f}"]


def main(envs: tuple[str, ...] = ROBOTS, seeds: tuple[int, ...] = FIVE_SEEDS, peer_seeds: tuple[int, ...] = SEEDS):
    for env in envs:
        for seed in peer_seeds:
            once("locomotion", measure_peer, method=PEER, env=env, steps=STEPS, seed=seed)
        sweep("locomotion", OURS, env, STEPS, seeds)

    rows = recorded("locomotion")
    compare(rows, {axis: f"locomotion-{axis}.png" for axis in ("steps", "seconds")}, "--baseline", PEER)
    both = [env for env in ROBOTS if {row["method"] for row in rows if row["env"] == env} == {OURS, PEER}]
    times = [catching_up(env) for env in both]
    show(["robot", "the peer's final training return", "our steps to it", "our seconds", "of the peer's"], times)
    show_returns(rows)


if __name__ == "__main__":
    tyro.cli(main)
