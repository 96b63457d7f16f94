"""What AdaCurv and SHP cost over their baselines. Run it on an idle machine."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.common.bench import BULLET_ROBOTS, Bench
from benchmarks.common.measuring import added_megabytes, median_seconds
from benchmarks.common.results import Row, show_rows
from benchmarks.defaults import AGENTS, OPTIMIZER
from curvrl.agents import TRPO
from curvrl.envs import make_vec_env
from curvrl.optim import NaturalGradient, SHPScheduler

Part = Literal["optimizer", "agent", "scheduler", "memory"]
#: A provider and its options.
VARIANTS = {
    "cg": ("cg", {"warm_start": 0.5}),  # as AdaCurv's, so that both make the same number of products
    "approximate": ("adacurv-adam", {}),
    "optimal": ("adacurv-adam", {"lag_rule": "optimal"}),
    "lanczos": ("adacurv-adam", {"shrinkage": "lanczos"}),
}


def make_problem(bench: Bench, batch_size: int, hidden: int) -> tuple[nn.Module, Iterator[tuple[Tensor, Tensor]]]:
    """A 784-hidden-10 network, and endless batches that a fixed linear teacher has labelled."""
    torch.manual_seed(0)
    samples = bench.size(12_000, 60)
    images = torch.randn(samples, 784)
    labels = (images @ torch.randn(784, 10) + 20 * torch.randn(samples, 10)).argmax(1)
    network = nn.Sequential(nn.Linear(784, hidden), nn.ReLU(), nn.Linear(hidden, 10))
    return network, itertools.cycle(zip(images.split(batch_size), labels.split(batch_size), strict=True))


def make_natural_step(bench: Bench, provider: str, options: Row, hidden: int) -> Callable[[], None]:
    network, batches = make_problem(bench, 500, hidden)
    optimizer = NaturalGradient(network, provider, provider_options=options)

    def step() -> None:
        images, labels = next(batches)

        def closure() -> tuple[Tensor, Tensor]:
            logits = network(images)
            return cross_entropy(logits, labels), logits

        optimizer.step(closure)

    return step


def relative(seconds: dict[str, float], baseline: str) -> Row:
    """The baseline's seconds, and each time as a multiple of them."""
    multiples = {name: round(duration / seconds[baseline], 3) for name, duration in seconds.items()}
    return {"seconds": seconds[baseline], **multiples}


def time_optimizer(bench: Bench) -> Row:
    steps = {name: make_natural_step(bench, *variant, bench.size(100, 2)) for name, variant in VARIANTS.items()}
    return relative(median_seconds(steps, bench.size(100, 1)), "cg")


def time_agent(bench: Bench) -> Row:
    """Rollouts and updates of the on-policy learner on Hopper."""
    learners = {}
    with ExitStack() as stack:
        for name, (provider, options) in bench.few(VARIANTS.items()):
            env = make_vec_env(BULLET_ROBOTS[0], bench.size(16, 1), 0, workers=bench.size(None, 1))
            stack.enter_context(closing(env))
            settings = {"provider": provider, "provider_options": options, "n_steps": 128}
            model = TRPO("MlpPolicy", env, gradient="score", seed=0, **settings)
            learners[name] = partial(model.learn, bench.size(4 * 2048, 1), reset_num_timesteps=False)
        return relative(median_seconds(learners, bench.size(7, 1)), "cg")


def time_scheduler(bench: Bench) -> Row:
    """The slides' batch of 60 and window of 240, over a window and its rest."""
    window = bench.size(240, 8)

    def make_training(**options: int) -> Callable[[], None]:
        network, batches = make_problem(bench, 60, bench.size(100, 2))
        sgd = torch.optim.SGD(network.parameters(), 0.01)
        scheduler = SHPScheduler(sgd, window, **options) if options else None

        def train() -> None:
            for images, labels in itertools.islice(batches, 7 * window):
                sgd.zero_grad()
                cross_entropy(network(images), labels).backward()
                sgd.step()
                if scheduler:
                    scheduler.step()

        train()  # the learning rate settles
        return train

    trainings = {"sgd": make_training(), "shp": make_training(rest=6 * window), "shp, no rest": make_training(rest=0)}
    return relative(median_seconds(trainings, bench.size(5, 1)), "sgd")


def step_megabytes(bench: Bench, provider: str, hidden: int) -> float:
    make_natural_step(bench, provider, {}, 2)()  # loads what the first step loads
    step = make_natural_step(bench, provider, {}, hidden)
    return added_megabytes(lambda: [step() for _ in range(3)])


def measure_memory(bench: Bench) -> Row:
    row = {}
    for provider in bench.few(("adacurv-adam", "shp")):
        for hidden in bench.size((126, 400, 1258), (2,)):
            parameters = (784 + 1) * hidden + (hidden + 1) * 10
            row[f"{provider}, {parameters} parameters"] = bench.in_new_process(step_megabytes, bench, provider, hidden)
    return row


PARTS = {"optimizer": time_optimizer, "agent": time_agent, "scheduler": time_scheduler, "memory": measure_memory}


def main(bench: Bench, parts: tuple[Part, ...] = get_args(Part)) -> None:
    for part in parts:
        results = bench.results("overheads", AGENTS if part == "agent" else OPTIMIZER, part=part)
        show_rows([results.once(partial(PARTS[part], bench))])
