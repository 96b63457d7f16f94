"""A physics-informed network for -Δu = f: the line search beside Adam and L-BFGS.

The solution on the unit square is sin(πx) sin(πy). Each method takes the settings that do best on a separate seed in
half the time, and then runs on five new seeds until it reaches the target. Seconds are those of one core.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.common.bench import Bench
from benchmarks.common.results import Row, show
from benchmarks.defaults import OPTIMIZER
from curvrl.optim import NaturalGradient

Closure = Callable[[], tuple[Tensor, tuple[Tensor, Tensor]]]
TARGET_ERROR = 1e-4
REPORTED_ERRORS = (1e-3, TARGET_ERROR)
SEEDS = range(10, 15)
CANDIDATES = {
    "line-search": [{"tolerance": tolerance} for tolerance in (3e-4, 1e-3, 3e-3)],
    "adam": [{"lr": lr} for lr in (0.003, 0.01, 0.03)],
    "l-bfgs": [{"history_size": size} for size in (30, 100, 300)],
}


def solution(points: Tensor) -> Tensor:
    return torch.sin(math.pi * points).prod(1)


def make_problem(seed: int, interior_points: int) -> tuple[nn.Module, Closure]:
    """The network, and a closure that returns the loss and the residuals, as `NaturalGradient` takes it."""
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    interior = torch.quasirandom.SobolEngine(2, scramble=True, seed=seed).draw(interior_points).requires_grad_()
    along = torch.arange(25) / 25
    two_sides = torch.cat([torch.stack([along, torch.zeros(25)], 1), torch.stack([torch.ones(25), along], 1)])
    boundary = torch.cat([two_sides, 1 - two_sides])
    source = 2 * math.pi**2 * solution(interior.detach())

    def derivatives(values: Tensor) -> Tensor:
        return torch.autograd.grad(values.sum(), interior, create_graph=True)[0]

    def closure() -> tuple[Tensor, tuple[Tensor, Tensor]]:
        gradient = derivatives(network(interior))
        laplacian = sum(derivatives(gradient[:, axis])[:, axis] for axis in range(2))
        residual = laplacian + source
        boundary_values = network(boundary)
        return residual.square().mean() + 100 * boundary_values.square().mean(), (residual, boundary_values)

    return network, closure


def make_step(method: str, options: Row, network: nn.Module, closure: Closure) -> Callable[[float], object]:
    """A function that optimises for a moment, given the share of the time that is spent."""
    if method == "line-search":
        natural_gradient = NaturalGradient(network, "cg", step="line-search", provider_options=options)
        return lambda _: natural_gradient.step(closure)

    def backward() -> Tensor:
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

    def adam_steps(progress: float) -> None:
        adam.param_groups[0]["lr"] = options["lr"] * (1 - progress)
        for _ in range(20):
            adam.step(backward)

    return adam_steps


@contextmanager
def float64() -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@float64()
def solve(bench: Bench, method: str, options: Row, seed: int, seconds: float) -> Row:
    """The least relative L2 error within `seconds`, and when it first fell under each reported error."""
    network, closure = make_problem(seed, bench.size(400, 10))
    step = make_step(method, options, network, closure)
    points = torch.rand(4000, 2)
    exact = solution(points)
    spent = 0.0
    least_error = math.inf
    reached: dict[str, float] = {}
    while spent < seconds and least_error > TARGET_ERROR:
        started = time.process_time()
        step(spent / seconds)
        spent += time.process_time() - started
        with torch.no_grad():
            least_error = min(least_error, float((network(points)[:, 0] - exact).norm() / exact.norm()))
        for level in REPORTED_ERRORS:
            if least_error <= level:
                reached.setdefault(str(level), round(spent, 2))
    return {"error": least_error, "reached": reached}


def main(bench: Bench, seconds: float = 20) -> None:
    seconds = bench.size(seconds, 0.001)
    row = partial(bench.results("poisson", OPTIMIZER).once, partial(solve, bench))
    lines = []
    for method, candidates in CANDIDATES.items():
        trials = [row(method=method, options=options, seed=0, seconds=seconds / 2) for options in bench.few(candidates)]
        best = min(trials, key=lambda trial: (trial["reached"].get(str(TARGET_ERROR), math.inf), trial["error"]))
        runs = [row(method=method, options=best["options"], seed=seed, seconds=seconds) for seed in bench.few(SEEDS)]
        times = [", ".join(str(run["reached"].get(str(level), "-")) for run in runs) for level in REPORTED_ERRORS]
        lines.append([method, best["options"], *times, f"{statistics.median(run['error'] for run in runs):.1e}"])
    show(["method", "settings", "seconds to 1e-3", "seconds to 1e-4", "median error"], lines)
