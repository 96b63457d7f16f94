"""The pathwise gradient beside SB3's SAC, and beside an Adam actor, for as long as our run takes (install mujoco).

    python benchmarks/beside_sac.py [--envs ID...] [--parts sac adam plot]

Ours are the runs of defaults.py, whose seconds on one core are no fewer than their CPU seconds.
"""

import time
from contextlib import closing

import numpy as np
import torch
import tyro
from adam_actor import adam_actor
from agent_runs import SEEDS
from defaults import PATHWISE, STEPS, measure
from record import FIGURES, once, recorded, show
from stable_baselines3 import SAC

from curvrl.agents import TRPO
from curvrl.common.plots import COLOURS, panels
from curvrl.envs import make_vec_env

ENVS = ("Humanoid-v5", "HalfCheetah-v5")
ADAM_STEPS, ADAM_RATES = 100_000, (1e-3, 3e-4)


def ours(env):
    return measure(env, SEEDS, **PATHWISE.get(env, {}))


def curve_of(model, stride, is_over):
    """Rows of steps, CPU seconds and the mean return of the last 100 training episodes."""
    started, curve = time.process_time(), []
    while not (curve and is_over(*curve[-1][:2])):
        model.learn(stride, reset_num_timesteps=False)
        if model.ep_info_buffer:
            mean = np.mean([episode["r"] for episode in model.ep_info_buffer])
            curve.append([model.num_timesteps, round(time.process_time() - started, 1), round(float(mean), 1)])
    return {"curve": curve}


def sac(method, env, seed):
    budget = np.mean([row["seconds"] for row in ours(env)])
    return curve_of(SAC("MlpPolicy", env, seed=seed, device="cpu"), 1000, lambda _, seconds: seconds >= budget)


def adam(method, env, seed, rate):
    with closing(make_vec_env(env, 16, seed, workers=1)) as worlds, adam_actor(rate):
        model = TRPO("MlpPolicy", worlds, gradient="pathwise", planned_steps=STEPS[env], seed=seed)
        return curve_of(model, 20_000, lambda steps, _: steps >= ADAM_STEPS)


def report(envs):
    speeds, controls = [], []
    with panels(FIGURES / "beside-sac.png", 1, len(envs)) as axes:
        for panel, env in zip(axes, envs, strict=True):
            rows, (peer,) = ours(env), recorded("beside-sac", method="sac", env=env)
            for colour, name, own in zip(COLOURS, ("curvrl, pathwise", "SB3's SAC"), (rows, [peer]), strict=False):
                for row in own:
                    panel.plot(*np.transpose(row["curve"])[1:], "-", color=colour, label=name if row is own[0] else "")
            panel.set(title=env, xlabel="seconds of one core", ylabel="training return")
            rate = STEPS[env] / np.mean([row["seconds"] for row in rows if row["processor"] == peer["processor"]])
            steps, seconds, reached = peer["curve"][-1]
            megabytes = max(row["megabytes"] for row in rows)
            speeds.append([env, rate, steps / seconds, rate * seconds / steps, steps, reached, megabytes])
            natural = [round(np.interp(ADAM_STEPS, *np.transpose(row["curve"])[::2])) for row in rows]
            for row in recorded("beside-sac", method="adam", env=env):
                controls.append([env, row["rate"], row["curve"][-1][2], str(natural)])
        axes[0].legend()
    show(["", "our steps a second", "SAC's", "ratio", "SAC's steps", "its return", "our megabytes"], speeds)
    show(["", "Adam's rate", f"its training return at {ADAM_STEPS:,} steps", "the natural step's"], controls)


def main(envs: tuple[str, ...] = ENVS, parts: tuple[str, ...] = ("sac", "adam", "plot")):
    torch.set_num_threads(1)
    for env in envs:
        if "sac" in parts:
            once("beside-sac", sac, method="sac", env=env, seed=SEEDS[0])
        for rate in ADAM_RATES if "adam" in parts else ():
            once("beside-sac", adam, method="adam", env=env, seed=SEEDS[0], rate=rate)
    if "plot" in parts:
        report(envs)


if __name__ == "__main__":
    tyro.cli(main)
