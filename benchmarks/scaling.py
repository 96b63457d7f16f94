"""How the agent scales: the Fisher product, workers, the batch, the observation, and memory over a long run.

python benchmarks/scaling.py [--parts fisher workers batch width memory]
"""

import itertools
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import tyro
from gymnasium.spaces import Box
from measuring import added_megabytes, in_new_process, median_seconds
from record import once
from stable_baselines3.common.logger import Logger
from torch.nn.utils import parameters_to_vector

from curvrl.agents import TRPO
from curvrl.agents.natural_step.fisher import linearise
from curvrl.envs import Step, Worlds, make_vec_env
from curvrl.runs.run import training
from curvrl.runs.run.config import TrainConfig

ENV = "HopperBulletEnv-v0"


def fisher():
    model = TRPO("MlpPolicy", make_vec_env(ENV), gradient="score", seed=0)
    policy = model.policy
    observations = torch.randn(2048, *policy.observation_space.shape)
    actor = linearise(model.trainer.policy, model.trainer.policy.inputs(observations.numpy(), None))
    ours = actor.fisher_of(None)
    parameters = actor.layout.parameters
    vector = torch.randn(len(actor.params))
    new = policy.get_distribution(observations).distribution
    old = torch.distributions.Normal(new.loc.detach(), new.scale.detach())
    kl = torch.distributions.kl_divergence(old, new).sum(1).mean()
    slope = parameters_to_vector(torch.autograd.grad(kl, parameters, create_graph=True))

    def double_backward():
        return torch.cat(
            [part.flatten() for part in torch.autograd.grad(slope @ vector, parameters, retain_graph=True)]
        )

    seconds = median_seconds({"cached": lambda: ours(vector), "double_backward": double_backward}, 500)
    difference = (ours(vector) - double_backward()).norm() / double_backward().norm()
    return {**seconds, "speed_up": seconds["double_backward"] / seconds["cached"], "difference": float(difference)}


def workers():
    def collector(count):
        model = TRPO("MlpPolicy", make_vec_env(ENV, 16, 0, workers=count), gradient="score", overlap=0, seed=0).learn(1)
        return lambda: model.trainer.collect(128, None)

    seconds = median_seconds({"one": collector(1), "two": collector(2)}, 21)
    return {**seconds, "speed_up": seconds["one"] / seconds["two"]}


def _update_cost(n_steps):
    torch.set_num_threads(1)
    TRPO("MlpPolicy", make_vec_env(ENV), gradient="score", n_steps=8).learn(8)  # loads what the first update loads
    with closing(make_vec_env(ENV, 16, 0)) as env:
        model = TRPO("MlpPolicy", env, gradient="score", n_steps=n_steps, seed=0)
        model.set_logger(Logger(None, []))
        model.collect_rollouts(env, model._setup_learn(1)[1], model.rollout_buffer, n_steps)
        megabytes = added_megabytes(model.train)
        seconds = median_seconds({"update": model.train}, 7, time.process_time)
        model.n_critic_updates = 0
        return {"megabytes": megabytes, **seconds, **median_seconds({"actor": model.train}, 7, time.process_time)}


def batch():
    def median_cost(n_steps):  # a few megabytes depend on what the allocator happens to hold
        costs = [in_new_process(_update_cost, n_steps)[0] for _ in range(3)]
        return {name: np.median([cost[name] for cost in costs]) for name in costs[0]}

    return {str(16 * n_steps): median_cost(n_steps) for n_steps in (128, 1280)}


class Static(Worlds):
    """Noise that costs next to nothing to make."""

    action_space = Box(-1, 1, (6,))
    max_episode_steps = 100

    def __init__(self, count, width):
        self.count = count
        self.observation_space = Box(-np.inf, np.inf, (width,))
        self.age = 0
        self.table = np.random.default_rng(0).standard_normal((101, count, width), np.float32)

    def reset(self, index, seed=None, options=None):
        return self.table[0, index], {}

    def step(self, actions):
        self.age += 1
        never = np.zeros(self.count, bool)
        return Step(self.table[self.age % 101].copy(), actions[:, 0], never, never)


def _learning_cost(gradient, width):
    def learn(steps):
        TRPO("MlpPolicy", make_vec_env(Static, 16, 0, workers=1, env_kwargs={"width": width}), gradient=gradient).learn(
            steps
        )

    torch.set_num_threads(1)
    learn(1024)  # loads what the first update loads
    started = time.process_time()
    return {"megabytes": added_megabytes(lambda: learn(8192)), "seconds": round(time.process_time() - started, 2)}


def width():
    cases = itertools.product(("score", "pathwise"), (100, 1000))
    return {f"{gradient} {size}": in_new_process(_learning_cost, gradient, size)[0] for gradient, size in cases}


def _train_long():
    with tempfile.TemporaryDirectory() as folder:
        status = training.start(
            TrainConfig.parse({"env": ENV, "gradient": "score", "steps": 2_000_000, "workers": 2}), Path(folder)
        )
    return status.evaluation["mean_return"]


def memory():
    mean_return, samples = in_new_process(_train_long, every=2)
    tenths = [round(np.median(part)) for part in np.array_split(samples, 10)]
    return {"megabytes_by_tenth": tenths, "peak": round(max(samples)), "mean_return": mean_return}


PARTS = {part.__name__: part for part in (fisher, workers, batch, width, memory)}


def main(parts: tuple[str, ...] = tuple(PARTS)):
    torch.set_num_threads(1)
    for name in parts:
        print(once("scaling", lambda part: PARTS[part](), part=name))


if __name__ == "__main__":
    tyro.cli(main)
