"""The time until 20 episodes of Pendulum score -200, with the defaults."""

from functools import partial

from benchmarks.common.bench import SEEDS, Bench
from benchmarks.common.results import Row, show_rows
from benchmarks.defaults import AGENTS
from benchmarks.speed._racing import PENDULUM, time_to_solve
from curvrl.agents import TRPO


def measure(bench: Bench, seed: int) -> Row:
    # Compilation is not timed, as it is not for SBX.
    TRPO("MlpPolicy", "Pendulum-v1").learn(bench.steps(2000)).get_env().close()
    return time_to_solve(bench, TRPO("MlpPolicy", "Pendulum-v1", seed=seed), PENDULUM)


def main(bench: Bench, seeds: tuple[int, ...] = SEEDS) -> None:
    results = bench.results("pendulum", AGENTS)
    show_rows([results.once(partial(measure, bench), seed=seed) for seed in bench.few(seeds)])
