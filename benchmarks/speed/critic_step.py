"""A critic's forward and backward pass on 256 samples under a torch loss, compiled and in eager torch."""

import itertools
import time
from functools import partial

import torch
from measuring import median_seconds
from record import once, show
from torch import nn

from curvrl.dense.mlp import MLP

INPUTS = 23  # HalfCheetah's observation and action
OUTPUTS = 35  # the three heads
BATCH = 256
STEPS = 8


def measure(width):
    sizes = list(itertools.pairwise((INPUTS, width, width, width)))
    hidden = [(nn.Linear(*size), nn.LayerNorm(width, elementwise_affine=False), nn.ReLU()) for size in sizes]
    layers = [*itertools.chain(*hidden), nn.Linear(width, OUTPUTS)]
    inputs = torch.randn(BATCH, INPUTS)
    targets = torch.randn(BATCH, OUTPUTS)

    def passes(model):
        parameters = list(model.parameters())
        for _ in range(STEPS):
            torch.autograd.grad(nn.functional.mse_loss(model(inputs), targets), parameters)

    functions = {"eager": partial(passes, nn.Sequential(*layers)), "compiled": partial(passes, MLP(*layers))}
    return {
        name: round(1e6 * seconds / STEPS) for name, seconds in median_seconds(functions, 101, time.thread_time).items()
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = [once("critic-step", measure, width=width) for width in (128, 256)]
    show(("width", "eager", "compiled"), [(row["width"], row["eager"], row["compiled"]) for row in rows])
