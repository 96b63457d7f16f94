"""Which provider is better, and when: all six with the on-policy learner, on three robots and basketball.

Each provider gets the same tuning in each environment: three values of its main setting, on two seeds that are not
reported. NPG takes TRPO's value. The curves are of training episodes, and a run has one core.
"""

from collections.abc import Sequence
from contextlib import closing
from functools import cache, partial
from typing import Literal, NamedTuple, get_args

import numpy as np

from benchmarks.common.bench import BULLET_ROBOTS, SEEDS, Bench
from benchmarks.common.results import Row, show
from benchmarks.common.training import RETURN_TAG, SUCCESS_TAG, compare, summary, train
from benchmarks.defaults import AGENTS
from curvrl.agents import TRPO
from curvrl.envs import make_vec_env
from curvrl.runs.compare.scores import with_interval
from curvrl.runs.compare.statistics import bootstrap_interval

Part = Literal["study", "robustness"]
BASKETBALL = "curvrl/Basketball-v0"
STEPS = dict.fromkeys(BULLET_ROBOTS[:3], 400_000) | {BASKETBALL: 200_000}
PROVIDERS = ("cg", "adacurv-adam", "shp", "kfac", "ekfac", "adam")
NPG_PROVIDERS = PROVIDERS[:3]
TUNING_FACTORS = (1, 0.3, 3)
TUNING_SEEDS = (0, 1)
#: The threshold is this share of the final value of tuned `cg` on the tuning seeds.
THRESHOLD_SHARE = 0.8
ROBUSTNESS_PROVIDERS = (*NPG_PROVIDERS, "adam")
SMALL_N_STEPS = 16
_PERTURBED = "benchmarks.learning._perturbed"


class Variant(NamedTuple):
    """One way to train: `change` names what differs from the defaults, and `factor` says by how much."""

    provider: str
    change: Literal["setting", "measurement", "small batch", "bad scales"] = "setting"
    factor: float = 1
    algo: str = "trpo"


@cache
def default_settings(env: str, provider: str) -> Row:
    with closing(make_vec_env(env, 1, workers=1)) as vec_env:
        agent = TRPO("MlpPolicy", vec_env, provider=provider, gradient="score")
        return {"provider_options": agent.provider_options, "target_kl": agent.target_kl}


def settings_of(env: str, variant: Variant) -> Row:
    """A provider's main setting is its damping. Adam's is its step's length, which grows as the KL bound's root."""
    provider, change, factor, algo = variant
    settings = {"env": env, "algo": algo, "gradient": "score", "provider": provider}
    defaults = default_settings(env, provider)
    options = defaults["provider_options"]
    if change == "small batch":
        return settings | {"n_steps": SMALL_N_STEPS}
    if change == "bad scales":
        return settings | {"wrappers": [f"{_PERTURBED}:BadlyScaled"], "normalize_observations": False}
    if change == "measurement":
        name = {"adacurv-adam": "ScaledShrinkage", "shp": "ScaledRate"}[provider]
        return settings | {"provider": f"{_PERTURBED}:{name}", "provider_options": options | {"factor": factor}}
    if provider == "adam":
        return settings | {"target_kl": factor**2 * defaults["target_kl"]}
    return settings | {"provider_options": {"damping": round(factor * options["damping"], 6)}}


def runs(bench: Bench, jobs: int, env: str, variant: Variant, seeds: Sequence[int]) -> list[Row]:
    settings = settings_of(env, variant)

    def measure(steps: int, seed: int, **_: object) -> Row:
        folder = train(bench, "solvers", steps, **settings, seed=seed)
        return summary(folder, SUCCESS_TAG if env == BASKETBALL else RETURN_TAG)

    row = partial(bench.results("solvers", AGENTS).once, measure, env=env, **variant._asdict())
    steps = bench.steps(STEPS[env])
    return bench.side_by_side([partial(row, steps=steps, seed=seed) for seed in bench.few(seeds)], jobs)


def areas(rows: Sequence[Row]) -> np.ndarray:
    """The mean height of each run's curve, whose points are evenly spaced in steps."""
    return np.array([np.mean([value for _, _, value in row["curve"]]) for row in rows])


def finals(rows: Sequence[Row]) -> np.ndarray:
    return np.array([row["curve"][-1][2] for row in rows])


def first_reached(row: Row, threshold: float) -> Sequence[float]:
    """The curve's first point that reaches the threshold, or else its last."""
    return next((point for point in row["curve"] if point[2] >= threshold), row["curve"][-1])


def mean_with_interval(values: np.ndarray) -> str:
    return with_interval(float(values.mean()), *bootstrap_interval(partial(np.mean, axis=-1), [values]))


def tuned(bench: Bench, jobs: int, env: str, provider: str) -> Variant:
    variants = [Variant(provider, factor=factor) for factor in bench.few(TUNING_FACTORS)]
    return max(variants, key=lambda variant: areas(runs(bench, jobs, env, variant, TUNING_SEEDS)).mean())


def study(bench: Bench, envs: Sequence[str], seeds: Sequence[int], jobs: int) -> None:
    """A run that never reaches the threshold counts with its whole length."""
    lines = []
    curves = []
    for env in envs:
        best = {provider: tuned(bench, jobs, env, provider) for provider in bench.few(PROVIDERS)}
        threshold = THRESHOLD_SHARE * finals(runs(bench, jobs, env, best["cg"], TUNING_SEEDS)).mean()
        methods = {f"trpo {provider}": variant for provider, variant in best.items()}
        methods |= {f"trpo {provider}, untuned": Variant(provider) for provider in bench.few(NPG_PROVIDERS[1:])}
        methods |= {f"npg {provider}": best[provider]._replace(algo="npg") for provider in bench.few(NPG_PROVIDERS)}
        for method, variant in methods.items():
            rows = runs(bench, jobs, env, variant, seeds)
            steps, seconds, values = np.transpose([first_reached(row, threshold) for row in rows])
            whole_seconds = np.array([row["seconds"] for row in rows])
            figures = map(mean_with_interval, (areas(rows), finals(rows), steps, seconds, whole_seconds))
            lines.append([env, method, variant.factor, threshold, int((values >= threshold).sum()), *figures])
            curves += [row | {"method": method} for row in rows if variant in best.values() and "," not in method]
    header = ["environment", "method", "factor", "threshold", "runs that reach it", "area", "final"]
    show([*header, "steps to it", "seconds to it", "seconds in all"], lines)
    compare(bench, curves, figure="solvers.png")


def robustness(bench: Bench, env: str, seeds: Sequence[int], jobs: int) -> None:
    """The final return under each change, as a share of the same provider's with its defaults.

    AdaCurv's shrinkage and SHP's step size are measured in the run, so it is the measurement that is scaled.
    """
    lines = []
    for provider in bench.size(ROBUSTNESS_PROVIDERS, ["shp"]):
        scaled = "measurement" if provider in ("adacurv-adam", "shp") else "setting"
        changes = [(scaled, 0.1), (scaled, 10), ("small batch", 1), ("bad scales", 1)]
        usual = finals(runs(bench, jobs, env, Variant(provider), seeds)).mean()
        changed = [finals(runs(bench, jobs, env, Variant(provider, *change), seeds)) for change in changes]
        lines.append([provider, usual, *(mean_with_interval(returns / usual) for returns in changed)])
    show(["provider", "final return", "a tenth", "ten times", "a small batch", "badly scaled observations"], lines)


def main(
    bench: Bench,
    parts: tuple[Part, ...] = get_args(Part),
    envs: tuple[str, ...] = tuple(STEPS),
    seeds: tuple[int, ...] = (*SEEDS, 103, 104),
    jobs: int = 2,
) -> None:
    """
    Args:
        envs: of the study. The part `robustness` takes the first.
    """
    if "study" in parts:
        study(bench, bench.few(envs), seeds, jobs)
    if "robustness" in parts:
        robustness(bench, envs[0], seeds, jobs)
