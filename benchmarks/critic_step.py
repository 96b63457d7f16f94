"""One step of a critic on 256 samples, beside eager torch and beside its matrix products alone."""

import itertools
import time

import numpy as np
import torch
from measuring import median_seconds
from record import once, show
from torch import nn

from curvrl.dense.network import AdamSettings, Dense

INPUTS, BATCH, STEPS = 23, 256, 8  # HalfCheetah's observation and action


def measure(width):
    sizes = list(itertools.pairwise((INPUTS, width, width, 1)))
    hidden = [(nn.Linear(*own), nn.LayerNorm(width, elementwise_affine=False), nn.ReLU()) for own in sizes[:-1]]
    model = nn.Sequential(*itertools.chain(*hidden), nn.Linear(width, 1))
    inputs, targets = torch.randn(STEPS * BATCH, INPUTS), torch.randn(STEPS * BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    dense, weights = Dense.recognise(list(model)), nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    state, adam = [weights, 0 * weights, 0 * weights], AdamSettings(1e-3, 0.9, 0.999, 1e-8, 0, 0.01)
    batches = np.random.permutation(len(inputs)), BATCH * np.arange(1, STEPS + 1)
    factors = []
    for depth, (before, after) in enumerate(sizes):
        x, weight, slopes = torch.randn(BATCH, before), torch.randn(after, before), torch.randn(BATCH, after)
        factors += [(x, weight.T), (slopes.T, x), (slopes, weight)][: 3 if depth else 2]
    results = [a @ b for a, b in factors]

    def products():
        for _ in range(STEPS):
            for (a, b), out in zip(factors, results, strict=True):
                torch.mm(a, b, out=out)

    def eager():
        for x, y in zip(inputs.split(BATCH), targets.split(BATCH), strict=True):
            optimizer.zero_grad()
            (model(x)[:, 0] - y).square().mean().backward()
            optimizer.step()

    def compiled():
        dense.regress(state, inputs.numpy(), targets.numpy(), np.zeros(len(inputs), int), batches, 0, adam)

    seconds = median_seconds({own.__name__: own for own in (products, eager, compiled)}, 101, time.thread_time)
    return {name: round(1e6 * own / STEPS) for name, own in seconds.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = [once("critic-step", measure, width=width) for width in (128, 256)]
    names = ("products", "eager", "compiled")
    show(("width", *names, "ratio"), [(r["width"], *map(r.get, names), r["compiled"] / r["products"]) for r in rows])
