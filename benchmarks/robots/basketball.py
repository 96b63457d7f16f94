"""Basketball: the default agent's baskets, each provider's steps to 50%, and the thesis's figure 5.6.

python benchmarks/basketball.py [--parts defaults early providers batches pictures] [--seeds S...]
"""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import tyro
from agent_runs import SEEDS, run_folder, summary, train
from PIL import Image
from record import FIGURES, once, show
from scipy.stats import gaussian_kde
from sklearn.decomposition import PCA

from curvrl.common.plots import COLOURS, panels
from curvrl.runs.compare.curves import read_curve
from curvrl.runs.policy import load_policy

ENV = "curvrl/Basketball-v0"
TAG = "rollout/success_rate"
DAMPINGS = (0.01, 0.1, 1.0, 10.0)
_STRIDE = 20_480
_MOST_STEPS = 409_600
measure = partial(summary, "basketball", tag=TAG, eval_episodes=200, env=ENV)


def defaults(seeds):
    runs = [once("basketball", measure, steps=1_000_000, seed=seed) for seed in seeds]
    show(["seed", "baskets", "seconds"], [[run["seed"], run["success_rate"], run["seconds"]] for run in runs])


def early(seeds):
    """The preset has no schedule, so a short run compares with the start of a long one."""
    rows = []
    for seed in seeds:
        short, long = (once("basketball", measure, steps=steps, seed=seed) for steps in (200_000, 1_000_000))
        steps, _, rates = np.transpose(long["curve"])
        rows.append([seed, short["success_rate"], short["curve"][-1][2], np.interp(200_000, steps, rates)])
    show(["seed", "baskets after 200,000 steps", "in training", "the long run's then"], rows)


def steps_to_half(provider, damping, seed):
    settings = {"env": ENV, "provider": provider, "provider_options": {"damping": damping}, "seed": seed}
    folder = run_folder("basketball-half", **settings)
    for steps in range(_STRIDE, _MOST_STEPS + 1, _STRIDE):
        if not train(folder, steps, eval_episodes=0, **settings).finished:
            raise KeyboardInterrupt
        curve = read_curve(folder, TAG)
        if curve.values.max() >= 0.5:
            return {"steps": int(curve.steps[np.argmax(curve.values >= 0.5)])}
    return {"steps": None}


def providers(seeds):
    """Every provider gets the same search for its damping, on seed 0."""

    def steps(provider, damping, seed):
        row = once("basketball-half", steps_to_half, provider=provider, damping=damping, seed=seed)
        return row["steps"] or np.inf

    rows = []
    for provider in ("cg", "adacurv-adam", "shp"):
        tried = [steps(provider, damping, 0) for damping in DAMPINGS]
        best = DAMPINGS[np.argmin(tried)]
        counts = [steps(provider, best, seed) for seed in seeds]
        rows.append([provider, str(tried), best, np.mean(counts), str(counts)])
    show(["provider", f"seed 0 at {DAMPINGS}", "damping", "steps to 50%", "each seed"], rows)


def batches(seeds):
    rows = []
    with panels(FIGURES / "basketball-batches.png", 1, 2) as axes:
        for panel, (n_steps, total) in zip(axes, ((128, 163_840), (512, 327_680)), strict=True):
            for provider in ("adacurv-adam", "cg"):
                key = {"steps": total, "provider": provider, "n_steps": n_steps, "seed": seeds[0]}
                steps, _, rates = np.array(once("basketball-batches", measure, **key)["curve"]).T
                panel.plot(steps / 1000, rates, label=provider)
                rows.append([16 * n_steps, provider, min(steps[rates >= 0.5], default=None)])
            panel.set(
                title=f"{16 * n_steps} steps an update", xlabel="thousand steps", ylabel="baskets", ylim=(0, 1.02)
            )
        axes[0].legend()
    show(["steps an update", "provider", "steps to 50%"], rows)


def throw(agent, env, angle):
    """Each observation of a throw, as it is made."""
    observation = env.reset(options={"angle": angle})[0]
    done = False
    while not done:
        yield observation
        action, _ = agent.predict(observation, deterministic=True)
        observation, _, done, _, _ = env.step(action)


def plot_trajectories(agent):
    with closing(gym.make(ENV)) as env:
        paths = [np.array(list(throw(agent, env, angle)))[:, :12] for angle in np.linspace(15, -15, 100)]
    pca = PCA(2).fit(np.concatenate(paths))
    points = pca.transform(np.concatenate(paths))
    margin = 0.15 * np.ptp(points, axis=0)
    grid = np.meshgrid(*np.linspace(points.min(0) - margin, points.max(0) + margin, 100).T)
    density = gaussian_kde(points.T)(np.reshape(grid, (2, -1))).reshape(grid[0].shape)
    with panels(FIGURES / "basketball-pca.png", size=(6, 4)) as (panel,):
        panel.contourf(*grid, density, 12, cmap="Greys")
        for colour, name, path in zip(
            COLOURS, ("on the left", "in the middle", "on the right"), (0, 50, 99), strict=False
        ):
            panel.plot(*pca.transform(paths[path]).T, ".-", color=colour, label=f"hoop {name}")
        shares = pca.explained_variance_ratio_
        panel.set(xlabel=f"first component ({shares[0]:.0%})", ylabel=f"second component ({shares[1]:.0%})")
        panel.set_title("joint angles in 100 throws")
        panel.legend()


def film(agent):
    with closing(gym.make(ENV, render_mode="rgb_array")) as env:
        frames = [Image.fromarray(env.render()) for angle in (-13, 13) for _ in throw(agent, env, angle)]
    palette = frames[len(frames) // 4].quantize(128)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(FIGURES / "basketball.gif", save_all=True, append_images=rest, duration=40, loop=0)


def pictures(seeds):
    measure(steps=1_000_000, seed=seeds[0])
    agent = load_policy(run_folder("basketball", env=ENV, seed=seeds[0], steps=1_000_000))
    plot_trajectories(agent)
    film(agent)


PARTS = {part.__name__: part for part in (defaults, early, providers, batches, pictures)}


def main(parts: tuple[str, ...] = tuple(PARTS), seeds: tuple[int, ...] = SEEDS):
    for part in parts:
        PARTS[part](seeds)


if __name__ == "__main__":
    tyro.cli(main)
