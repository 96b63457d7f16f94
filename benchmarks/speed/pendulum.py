"""The time in which Pendulum is learned, by the method of sbx_peer.py. Run it on an idle machine.

python benchmarks/pendulum.py
"""

import time

import torch
from agent_runs import SEEDS
from record import once, show
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from curvrl.agents import TRPO


def pendulum(seed):
    """Until 20 episodes score -200."""
    model = TRPO("MlpPolicy", "Pendulum-v1", seed=seed)
    test = make_vec_env("Pendulum-v1", 20)
    seconds = 0
    while model.num_timesteps < 20_000 and (test.seed(0) and evaluate_policy(model, test, 20)[0] < -200):
        started = time.perf_counter()
        model.learn(400, reset_num_timesteps=False)
        seconds += time.perf_counter() - started
    model.get_env().close()
    return {"steps": model.num_timesteps, "seconds": round(seconds, 1)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    TRPO("MlpPolicy", "Pendulum-v1").learn(2000).get_env().close()  # as SBX is spared its compilation
    rows = [once("pendulum", pendulum, seed=seed) for seed in SEEDS]
    show(["seed", "steps", "seconds"], [[row["seed"], row["steps"], row["seconds"]] for row in rows])
