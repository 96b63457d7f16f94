"""A physics-informed network for -Δu = f: the line search beside Adam and L-BFGS, in seconds of one core.

    python benchmarks/poisson.py [--seconds S]

The solution on the unit square is sin(πx) sin(πy). Each method takes the settings that do best on a seed of its own in
half the time, and then runs on five new seeds until it reaches the target.
"""

import math
import time

import numpy as np
import torch
import tyro
from record import once, show
from torch import nn

from curvrl.optim import NaturalGradient

TARGET = 1e-4
SEEDS = range(10, 15)
CANDIDATES = {
    "line-search": [{"tolerance": share} for share in (3e-4, 1e-3, 3e-3)],
    "adam": [{"lr": lr} for lr in (0.003, 0.01, 0.03)],
    "l-bfgs": [{"history_size": size} for size in (30, 100, 300)],
}


def solution(points):
    return torch.sin(math.pi * points).prod(1)


def make_problem(seed):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    inside = torch.quasirandom.SobolEngine(2, scramble=True, seed=seed).draw(400).requires_grad_()
    along = torch.arange(25) / 25
    zeros = torch.zeros(25)
    edge = torch.cat([torch.stack([along, zeros], 1), torch.stack([zeros + 1, along], 1)])
    edge = torch.cat([edge, 1 - edge])
    source = 2 * math.pi**2 * solution(inside.detach())

    def closure():
        (slope,) = torch.autograd.grad(network(inside).sum(), inside, create_graph=True)
        bends = [torch.autograd.grad(slope[:, i].sum(), inside, create_graph=True)[0][:, i] for i in range(2)]
        residual = sum(bends) + source
        boundary = network(edge)
        return residual.square().mean() + 100 * boundary.square().mean(), (residual, boundary)

    return network, closure


def make_step(method, options, network, closure):
    """A function that makes some progress, given the share of the time that is spent."""
    if method == "line-search":
        natural = NaturalGradient(network, "cg", step="line-search", provider_options=options)
        return lambda _: natural.step(closure)

    def backward():
        network.zero_grad()
        # L-BFGS drops a pair whose curvature is under an absolute 1e-10, which a small loss would hit.
        loss = closure()[0] * (1e6 if method == "l-bfgs" else 1)
        loss.backward(inputs=list(network.parameters()))
        return loss.detach()

    if method == "l-bfgs":
        exact = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
        lbfgs = torch.optim.LBFGS(network.parameters(), max_iter=50, **exact, **options)
        return lambda _: lbfgs.step(backward)
    adam = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True, **options)

    def step(spent):
        adam.param_groups[0]["lr"] = options["lr"] * (1 - spent)
        for _ in range(20):
            adam.step(backward)

    return step


def solve(method, options, seed, seconds):
    """The least relative L2 error within `seconds`, and when it first fell under each power of ten."""
    network, closure = make_problem(seed)
    step = make_step(method, options, network, closure)
    points = torch.rand(4000, 2)
    spent = 0.0
    least = math.inf
    reached = {}
    while spent < seconds and least > TARGET:
        started = time.process_time()
        step(spent / seconds)
        spent += time.process_time() - started
        with torch.no_grad():
            least = min(least, float((network(points)[:, 0] - solution(points)).norm() / solution(points).norm()))
        reached = {str(level): round(spent, 2) for level in (1e-3, TARGET) if least <= level} | reached
    return {"error": least, "reached": reached}


def main(seconds: float = 20):
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    rows = []
    for method, candidates in CANDIDATES.items():
        tried = [
            once("poisson", solve, method=method, options=options, seed=0, seconds=seconds / 2)
            for options in candidates
        ]
        best = min(tried, key=lambda run: (run["reached"].get(str(TARGET), math.inf), run["error"]))["options"]
        runs = [once("poisson", solve, method=method, options=best, seed=seed, seconds=seconds) for seed in SEEDS]
        times = [[run["reached"].get(str(level), "-") for run in runs] for level in (1e-3, TARGET)]
        rows.append([method, best, *map(str, times), f"{np.median([run['error'] for run in runs]):.1e}"])
    show(["method", "settings", "seconds to 1e-3", "seconds to 1e-4", "median error"], rows)


if __name__ == "__main__":
    tyro.cli(main)
