"""The microseconds of a critic's forward and backward pass under a torch loss, compiled and in eager torch."""

import itertools
import time
from functools import partial

import torch
from torch import nn

from benchmarks.common.bench import Bench
from benchmarks.common.measuring import median_seconds
from benchmarks.common.results import Row, show_rows
from benchmarks.defaults import AGENTS
from curvrl.dense.mlp import MLP

INPUTS = 23  # HalfCheetah's observation and action
OUTPUTS = 35  # the three heads
BATCH_SIZE = 256
PASSES = 8


def measure(bench: Bench, width: int) -> Row:
    layers = []
    for size in itertools.pairwise((INPUTS, width, width, width)):
        layers += [nn.Linear(*size), nn.LayerNorm(width, elementwise_affine=False), nn.ReLU()]
    layers.append(nn.Linear(width, OUTPUTS))
    inputs = torch.randn(BATCH_SIZE, INPUTS)
    targets = torch.randn(BATCH_SIZE, OUTPUTS)

    def passes(model: nn.Module) -> None:
        parameters = list(model.parameters())
        for _ in range(PASSES):
            torch.autograd.grad(nn.functional.mse_loss(model(inputs), targets), parameters)

    functions = {"eager": partial(passes, nn.Sequential(*layers)), "compiled": partial(passes, MLP(*layers))}
    seconds = median_seconds(functions, bench.size(101, 1), time.thread_time)
    return {name: round(1e6 * seconds[name] / PASSES) for name in functions}


def main(bench: Bench) -> None:
    results = bench.results("critic-step", AGENTS)
    show_rows([results.once(partial(measure, bench), width=width) for width in bench.few((128, 256))])
