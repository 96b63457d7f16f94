"""How the agent scales: the Fisher product, workers, the batch, the observation, and memory over a long run."""

import itertools
import time
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from benchmarks.common.bench import BULLET_ROBOTS, Bench
from benchmarks.common.measuring import added_megabytes, median_seconds
from benchmarks.common.results import Row, show_rows
from benchmarks.defaults import AGENTS
from benchmarks.speed._whole_run import time_training
from curvrl.agents import TRPO
from curvrl.agents.natural_step.fisher import linearise
from curvrl.envs import Step, Worlds, make_vec_env

Part = Literal["fisher", "workers", "batch", "width", "memory"]
HOPPER = BULLET_ROBOTS[0]
N_ENVS = 16


class Noise(Worlds):
    """Observations of `width` random numbers, which cost next to nothing to make."""

    action_space = Box(-1, 1, (6,))
    max_episode_steps = 100

    def __init__(self, count: int, width: int) -> None:
        self.count = count
        self.observation_space = Box(-np.inf, np.inf, (width,))
        self.table = np.random.default_rng(0).standard_normal((101, count, width), np.float32)
        self.steps = 0

    def reset(self, index: int, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Row]:
        return self.table[0, index], {}

    def step(self, actions: np.ndarray) -> Step:
        self.steps += 1
        never = np.zeros(self.count, bool)
        return Step(self.table[self.steps % len(self.table)].copy(), actions[:, 0], never, never)


def fisher(bench: Bench) -> Row:
    """Our Fisher-vector product beside the usual double backward pass through the KL."""
    with closing(make_vec_env(HOPPER, 1, workers=1)) as env:
        model = TRPO("MlpPolicy", env, gradient="score", seed=0)
    observations = torch.randn(2048, *model.observation_space.shape)
    actor = linearise(model.trainer.policy, model.trainer.policy.inputs(observations.numpy(), None))
    parameters = actor.layout.parameters
    vector = torch.randn(len(actor.params))
    our_product = partial(actor.fisher_of(None), vector)
    new = model.policy.get_distribution(observations).distribution
    old = torch.distributions.Normal(new.loc.detach(), new.scale.detach())
    kl = torch.distributions.kl_divergence(old, new).sum(1).mean()
    kl_gradient = parameters_to_vector(torch.autograd.grad(kl, parameters, create_graph=True))

    def double_backward() -> Tensor:
        parts = torch.autograd.grad(kl_gradient @ vector, parameters, retain_graph=True)
        return torch.cat([part.flatten() for part in parts])

    seconds = median_seconds({"ours": our_product, "double_backward": double_backward}, bench.size(500, 1))
    difference = (our_product() - double_backward()).norm() / double_backward().norm()
    return {**seconds, "speed_up": seconds["double_backward"] / seconds["ours"], "difference": float(difference)}


def workers(bench: Bench) -> Row:
    """The seconds in which each number of workers collects a rollout."""
    collectors = {}
    with ExitStack() as stack:
        for count in bench.few((1, 2)):
            env = stack.enter_context(closing(make_vec_env(HOPPER, bench.size(N_ENVS, 1), 0, workers=count)))
            model = TRPO("MlpPolicy", env, gradient="score", n_steps=128, overlap=0, seed=0).learn(1)
            collectors[f"{count} workers"] = partial(model.trainer.collect, 128, None)
        return median_seconds(collectors, bench.size(21, 1))


def learning_cost(width: int, steps: int, settings: Row) -> Row:
    """The memory and the CPU seconds that `steps` of learning take, in an environment that costs next to nothing."""

    def learn(steps: int, **settings: Any) -> None:
        with closing(make_vec_env(Noise, N_ENVS, 0, workers=1, env_kwargs={"width": width})) as env:
            TRPO("MlpPolicy", env, seed=0, **settings).learn(steps)

    torch.set_num_threads(1)
    learn(min(steps, 2048), gradient=settings["gradient"])  # loads what the first update loads
    started = time.process_time()
    megabytes = added_megabytes(partial(learn, steps, **settings))
    return {"megabytes": megabytes, "seconds": round(time.process_time() - started, 2)}


def batch(bench: Bench) -> Row:
    """Eight updates of the on-policy learner at each batch size, with an observation as wide as Hopper's."""
    row = {}
    for n_steps in bench.size((128, 1280), (2,)):
        batch_size = N_ENVS * n_steps
        settings = {"gradient": "score", "n_steps": n_steps}
        row[f"batch {batch_size}"] = bench.in_new_process(learning_cost, 15, 8 * batch_size, settings)
    return row


def width(bench: Bench) -> Row:
    row = {}
    for gradient, size in bench.few(itertools.product(("pathwise", "score"), (100, 1000))):
        row[f"{gradient} {size}"] = bench.in_new_process(learning_cost, size, bench.steps(8192), {"gradient": gradient})
    return row


def memory(bench: Bench) -> Row:
    """The peak megabytes of a run and of one ten times as long. A leak would set them apart."""
    lengths = bench.size((200_000, 2_000_000), (256,))
    return {f"{steps:,} steps": time_training(bench, HOPPER, steps, 0)["megabytes"] for steps in lengths}


PARTS = {"fisher": fisher, "workers": workers, "batch": batch, "width": width, "memory": memory}


def main(bench: Bench, parts: tuple[Part, ...] = get_args(Part)) -> None:
    for part in parts:
        show_rows([bench.results("scaling", AGENTS, part=part).once(partial(PARTS[part], bench))])
