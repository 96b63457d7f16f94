"""What AdaCurv and SHP cost over their baselines. Run it on an idle machine.

python benchmarks/overheads.py [--parts optimizer agent scheduler memory]
"""

import itertools

import torch
import tyro
from measuring import added_megabytes, in_new_process, median_seconds
from record import once
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.nn.functional import cross_entropy

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env
from curvrl.optim import NaturalGradient, SHPScheduler

VARIANTS = {
    "cg": ("cg", {"warm_start": 0.5}),  # as AdaCurv's, so that both make the same number of products
    "approximate": ("adacurv-adam", {}),
    "optimal": ("adacurv-adam", {"lag_rule": "optimal"}),
    "lanczos": ("adacurv-adam", {"shrinkage": "lanczos"}),
}


def make_problem(batch_size, hidden=100):
    """A 784-hidden-10 network, and endless batches that a fixed linear teacher has labelled."""
    torch.manual_seed(0)
    images = torch.randn(12_000, 784)
    labels = (images @ torch.randn(784, 10) + 20 * torch.randn(12_000, 10)).argmax(1)
    network = nn.Sequential(nn.Linear(784, hidden), nn.ReLU(), nn.Linear(hidden, 10))
    return network, itertools.cycle(zip(images.split(batch_size), labels.split(batch_size), strict=True))


def natural_step(provider, options, hidden=100):
    network, batches = make_problem(500, hidden)
    optimizer = NaturalGradient(network, provider, provider_options=options)

    def step():
        images, labels = next(batches)
        optimizer.step(lambda: (cross_entropy(logits := network(images), labels), logits))

    return step


def relative(seconds, baseline):
    return {
        "seconds": seconds[baseline],
        **{name: round(duration / seconds[baseline], 3) for name, duration in seconds.items()},
    }


def optimizer():
    return relative(median_seconds({name: natural_step(*variant) for name, variant in VARIANTS.items()}, 100), "cg")


def agent():
    """Rollouts and updates on Hopper."""

    def learner(provider, options):
        env = VecNormalize(make_vec_env("HopperBulletEnv-v0", 16, 0))
        model = TRPO("MlpPolicy", env, gradient="score", provider=provider, provider_options=options, seed=0)
        return lambda: model.learn(4 * 2048, reset_num_timesteps=False)

    return relative(median_seconds({name: learner(*variant) for name, variant in VARIANTS.items()}, 7), "cg")


def scheduler():
    """The slides' batch of 60 and window of 240, over a window and its rest."""

    def trainer(**options):
        network, batches = make_problem(60)
        sgd = torch.optim.SGD(network.parameters(), 0.01)
        shp = SHPScheduler(sgd, **options) if options else None

        def train():
            for images, labels in itertools.islice(batches, 7 * 240):
                sgd.zero_grad()
                cross_entropy(network(images), labels).backward()
                sgd.step()
                if shp:
                    shp.step()

        train()  # the rate settles
        return train

    trainers = {"sgd": trainer(), "shp": trainer(window=240), "shp, no rest": trainer(rest=0)}
    return relative(median_seconds(trainers, 5), "sgd")


def _step_megabytes(provider, hidden):
    natural_step(provider, {}, 2)()  # loads what the first step loads
    step = natural_step(provider, {}, hidden)
    return added_megabytes(lambda: [step() for _ in range(3)])


def memory():
    return {
        f"{provider}, {795 * hidden + 10} parameters": in_new_process(_step_megabytes, provider, hidden)[0]
        for provider in ("adacurv-adam", "shp")
        for hidden in (126, 400, 1258)
    }


PARTS = {part.__name__: part for part in (optimizer, agent, scheduler, memory)}


def main(parts: tuple[str, ...] = tuple(PARTS)):
    torch.set_num_threads(1)
    for name in parts:
        print(once("overheads", lambda part: PARTS[part](), part=name))


if __name__ == "__main__":
    tyro.cli(main)
