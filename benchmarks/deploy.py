"""An exported Hopper in a process without curvrl, and fine-tuning basketball for a hoop that is further away.

python benchmarks/deploy.py [--parts export tuning] [--seeds S...]
"""

import signal
import subprocess
import sys

import numpy as np
import tyro
from agent_runs import SEEDS, run_folder, train
from record import once, show

from curvrl.runs.compare.curves import read_curve
from curvrl.runs.policy import open_model
from curvrl.runs.run import training
from curvrl.runs.run.config import TrainConfig
from curvrl.runs.run.evaluation import evaluate

HOPPER = "HopperBulletEnv-v0"
COURT = "curvrl/Basketball-v0"
EPISODES = 20
FIRST_STEPS = 250_000
MOST_STEPS = 1_000_000
FURTHER = 2.0
GOAL = 0.9
ALONE = f"""
import sys, gymnasium, onnxruntime
session, env = onnxruntime.InferenceSession(sys.argv[1]), gymnasium.make("pybullet_envs_gymnasium:{HOPPER}")
total = 0.0
for seed in range({EPISODES}):
    observation, done = env.reset(seed=seed)[0], False
    while not done:
        observation, reward, *ends, _ = env.step(session.run(None, {{"observation": observation[None]}})[0][0])
        total, done = total + reward, any(ends)
assert not {{"torch", "curvrl"}} & sys.modules.keys()
open(sys.argv[2], "w").write(str(total / {EPISODES}))
"""


def exported(seed, steps):
    train(folder := run_folder("export", seed=seed), steps, env=HOPPER, seed=seed, workers=1)
    agent, source = open_model(folder)
    agent.export(folder / "policy.onnx")
    subprocess.run([sys.executable, "-c", ALONE, folder / "policy.onnx", folder / "alone.txt"], check=True)
    ours = evaluate(agent, source, EPISODES, 0)["mean_return"]
    return {"curvrl evaluate": round(ours, 1), "onnxruntime": round(float((folder / "alone.txt").read_text()), 1)}


def steps_to_goal(start, seed):
    """Until 90% of the last 100 training throws score, at the further hoop."""
    settings = {"env": COURT, "seed": seed, "workers": 1, "env_options": {"distance": FURTHER}, "steps": MOST_STEPS}
    if start == "trained":
        train(first := run_folder("tuning", start="first"), FIRST_STEPS, env=COURT, seed=SEEDS[0], workers=1)
        settings["init_from"] = str(first)
    folder = run_folder("tuning", start=start, seed=seed)

    def reached():
        curve = read_curve(folder, "rollout/success_rate")
        return [] if curve is None else curve.steps[curve.values >= GOAL]

    training.start(TrainConfig.parse(settings), folder, lambda _: len(reached()) and stop_once(folder / "stopped"))
    return {"steps": int(reached()[0]) if len(reached()) else None}


def stop_once(mark):
    if not mark.exists():
        mark.touch()
        signal.raise_signal(signal.SIGINT)


def main(parts: tuple[str, ...] = ("export", "tuning"), seeds: tuple[int, ...] = SEEDS):
    if "export" in parts:
        print(once("export", exported, seed=seeds[0], steps=400_000))
    if "tuning" in parts:
        starts = ("trained", "fresh")
        steps = np.transpose(
            [
                [once("fine-tuning", steps_to_goal, start=start, seed=seed)["steps"] for start in starts]
                for seed in seeds
            ]
        )
        show(
            ["start", "steps to 90%, for each seed"],
            [[start, str(row.tolist())] for start, row in zip(starts, steps, strict=True)],
        )


if __name__ == "__main__":
    tyro.cli(main)
