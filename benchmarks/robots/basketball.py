"""Basketball: the default agent's baskets, each provider's steps to 50%, and the thesis's figure 5.6."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import gymnasium as gym
import numpy as np
from PIL import Image
from scipy.stats import gaussian_kde

from benchmarks.common.bench import SEEDS, Bench
from benchmarks.common.results import Row, show
from benchmarks.common.training import SUCCESS_TAG, steps_to_success, summary, train
from benchmarks.defaults import AGENTS
from benchmarks.robots._animation import save_gif
from curvrl.common.plots import COLOURS, panels
from curvrl.runs.policy import load_policy

Part = Literal["defaults", "providers", "batches", "pictures"]
ENV = "curvrl/Basketball-v0"
DAMPINGS = (0.01, 0.1, 1.0, 10.0)
STEPS = 200_000
N_ENVS = 16
JOINTS = 12


def run(bench: Bench, steps: int, **settings: Any) -> Path:
    return train(bench, f"basketball-{steps}", steps, env=ENV, eval_episodes=200, **settings)


def measure(bench: Bench, steps: int, **settings: Any) -> Row:
    return summary(run(bench, steps, **settings), SUCCESS_TAG)


def defaults(bench: Bench, seeds: Sequence[int]) -> None:
    results = bench.results("basketball", AGENTS)
    rows = [results.once(partial(measure, bench), steps=bench.steps(STEPS), seed=seed) for seed in seeds]
    lines = [[row["seed"], row["success_rate"], row["mean_return"], row["seconds"]] for row in rows]
    show(["seed", "baskets", "return", "seconds"], lines)


def steps_to_half(bench: Bench, provider: str, damping: float, seed: int) -> Row:
    settings = {"env": ENV, "provider": provider, "provider_options": {"damping": damping}, "seed": seed}
    return {"steps": steps_to_success(bench, "basketball-half", 0.5, 409_600, **settings)}


def providers(bench: Bench, seeds: Sequence[int]) -> None:
    """Every provider gets the same search for its damping, on seed 0."""
    results = bench.results("basketball-half", AGENTS)

    def steps(provider: str, damping: float, seed: int) -> float:
        row = results.once(partial(steps_to_half, bench), provider=provider, damping=damping, seed=seed)
        return row["steps"] or math.inf

    lines = []
    for provider in bench.few(("cg", "adacurv-adam", "shp")):
        trials = {damping: steps(provider, damping, 0) for damping in bench.few(DAMPINGS)}
        best_damping = min(trials, key=trials.get)
        each_seed = [steps(provider, best_damping, seed) for seed in bench.size(seeds, [0])]
        lines.append([provider, trials, best_damping, statistics.fmean(each_seed), ", ".join(map(str, each_seed))])
    show(["provider", "seed 0 at each damping", "damping", "steps to 50%", "each seed"], lines)


def batches(bench: Bench, seeds: Sequence[int]) -> None:
    results = bench.results("basketball-batches", AGENTS)
    cases = bench.few(((128, 163_840), (512, 327_680)))
    lines = []
    with panels(bench.figure_path("basketball-batches.png"), 1, len(cases)) as axes:
        for panel, (n_steps, total_steps) in zip(axes, cases, strict=True):
            for provider in bench.few(("adacurv-adam", "cg")):
                key = {"steps": bench.steps(total_steps), "provider": provider, "n_steps": n_steps, "seed": seeds[0]}
                steps, _, rates = np.transpose(results.once(partial(measure, bench), **key)["curve"])
                panel.plot(steps / 1000, rates, label=provider)
                lines.append([N_ENVS * n_steps, provider, min(steps[rates >= 0.5], default=None)])
            title = f"{N_ENVS * n_steps} steps an update"
            panel.set(title=title, xlabel="thousand steps", ylabel="baskets", ylim=(0, 1.02))
        axes[0].legend()
    show(["steps an update", "provider", "steps to 50%"], lines)


def throw(agent: Any, env: gym.Env, angle: float) -> Iterator[np.ndarray]:
    """Yield each observation of a throw, as it is made."""
    observation, _ = env.reset(options={"angle": angle})
    terminated = False
    while not terminated:
        yield observation
        action, _ = agent.predict(observation, deterministic=True)
        observation, _, terminated, _, _ = env.step(action)


def plot_trajectories(bench: Bench, agent: Any) -> None:
    """The density of the joint angles in their first two principal components."""
    with closing(gym.make(ENV)) as env:
        angles = np.linspace(15, -15, bench.size(100, 3))
        paths = [np.array(list(throw(agent, env, angle)))[:, :JOINTS] for angle in angles]
    joint_angles = np.concatenate(paths)
    centre = joint_angles.mean(0)
    _, singular_values, components = np.linalg.svd(joint_angles - centre, full_matrices=False)
    variance_shares = singular_values**2 / np.sum(singular_values**2)

    def project(path: np.ndarray) -> np.ndarray:
        return (path - centre) @ components[:2].T

    points = project(joint_angles)
    margin = 0.15 * np.ptp(points, axis=0)
    grid = np.meshgrid(*np.linspace(points.min(0) - margin, points.max(0) + margin, 100).T)
    density = gaussian_kde(points.T)(np.reshape(grid, (2, -1))).reshape(grid[0].shape)
    examples = {"on the left": paths[0], "in the middle": paths[len(paths) // 2], "on the right": paths[-1]}
    with panels(bench.figure_path("basketball-pca.png"), size=(6, 4)) as (panel,):
        panel.contourf(*grid, density, 12, cmap="Greys")
        for colour, (name, path) in zip(COLOURS, examples.items(), strict=False):
            panel.plot(*project(path).T, ".-", color=colour, label=f"hoop {name}")
        panel.set_xlabel(f"first component ({variance_shares[0]:.0%})")
        panel.set_ylabel(f"second component ({variance_shares[1]:.0%})")
        panel.set_title(f"joint angles in {len(paths)} throws")
        panel.legend()


def make_film(bench: Bench, agent: Any) -> None:
    with closing(gym.make(ENV, render_mode="rgb_array")) as env:
        renders = (Image.fromarray(env.render()) for angle in (-13, 13) for _ in throw(agent, env, angle))
        frames = bench.few(renders, 2)
    save_gif(bench.figure_path("basketball.gif"), frames, frames[len(frames) // 4].quantize(128), milliseconds=40)


def pictures(bench: Bench, seeds: Sequence[int]) -> None:
    agent = load_policy(run(bench, bench.steps(STEPS), seed=seeds[0]))
    plot_trajectories(bench, agent)
    make_film(bench, agent)


PARTS = {"defaults": defaults, "providers": providers, "batches": batches, "pictures": pictures}


def main(bench: Bench, parts: tuple[Part, ...] = get_args(Part), seeds: tuple[int, ...] = SEEDS) -> None:
    for part in parts:
        PARTS[part](bench, bench.few(seeds))
