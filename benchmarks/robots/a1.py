"""The quadruped of docs/robots.md, trained with and without `randomise`, and tested on robots that it never saw.

Training runs in one process on one thread, so its CPU seconds bound the time on an idle machine. Each test plays the
deterministic policy for 10 seconds, at commands spread evenly from 0 to 1 m/s, with the example's pushes and noise.
An episode follows its command if it stays upright, and its speed over the last second is within 0.2 m/s of it.
"""

import itertools
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.common.bench import SEEDS, Bench, can_run
from benchmarks.common.examples import example
from benchmarks.common.results import Row, show, show_rows
from benchmarks.defaults import AGENTS
from benchmarks.robots._animation import save_gif
from curvrl.agents import TRPO
from curvrl.envs import Step, make_vec_env

Dog, _, STEPS = example("Dog", "robots.md")
EPISODES = 40
TEST_SEED = 10**6
STEPS_PER_SECOND = 50
#: The robot's options in each test.
CONDITIONS = {
    "the file's robot": {"randomise": {}},
    "20% more mass": {"randomise": {"mass": 1.2}},
    "two steps of delay": {"randomise": {"delay": 2}},
    "in PyBullet": {"randomise": {}, "engine": "pybullet"},
    "randomised": {},
}


def train(bench: Bench, path: Path, seed: int, randomise: bool) -> float:
    """Train and save a policy, and return the CPU seconds."""
    started = time.process_time()
    options = {} if randomise else {"randomise": {}}
    with closing(make_vec_env(Dog, bench.size(16, 2), seed, workers=1, env_kwargs=options)) as env:
        model = TRPO("MlpPolicy", env, seed=seed).learn(bench.steps(STEPS))
    seconds = time.process_time() - started
    path.parent.mkdir(parents=True, exist_ok=True)
    model.save(path)
    return seconds


def model_path(bench: Bench, seed: int, randomise: bool) -> Path:
    return bench.run_path("a1", f"seed{seed}-{'randomised' if randomise else 'plain'}.zip")


def play(model: TRPO, dogs: Any, commands: np.ndarray) -> Iterator[Step]:
    for index in range(dogs.count):
        dogs.reset(index, TEST_SEED + index)
    dogs.command[:] = commands
    observations = dogs.observe()
    while True:
        step = dogs.step(model.predict(observations.astype(np.float32), deterministic=True)[0])
        observations = step.observations
        yield step


def evaluate(bench: Bench, model: TRPO, condition: str) -> Row:
    """The shares of the episodes that stay upright, and that follow their command."""
    commands = np.linspace(0, 1, bench.size(EPISODES, 1))
    is_upright = np.ones(len(commands), bool)
    speeds = []
    with closing(Dog(len(commands), **CONDITIONS[condition])) as dogs:
        for step in itertools.islice(play(model, dogs, commands), bench.size(10 * STEPS_PER_SECOND, 2)):
            is_upright &= ~step.terminated
            speeds.append(dogs.local_velocity()[:, 0])
    errors = np.abs(np.mean(speeds[-STEPS_PER_SECOND:], axis=0) - commands)
    return {"upright": float(is_upright.mean()), "follows": float((is_upright & (errors < 0.2)).mean())}


def measure(bench: Bench, seed: int, randomise: bool) -> Row:
    path = model_path(bench, seed, randomise)
    seconds = train(bench, path, seed, randomise)
    model = TRPO.load(path)
    tests = {condition: evaluate(bench, model, condition) for condition in bench.few(CONDITIONS)}
    return {"cpu_seconds": round(seconds), "tests": tests}


def make_film(bench: Bench, seed: int) -> None:
    class FollowedDog(Dog):
        def camera(self, index: int) -> tuple[tuple[float, ...], ...]:
            x, y, _ = self.position()[index]
            return (x + 0.45, y - 0.95, 0.5), (x, y, 0.2)

    path = model_path(bench, seed, randomise=True)
    if not path.exists():
        train(bench, path, seed, randomise=True)
    frames = []
    commands = np.repeat([0.2, 0.6, 1.0], bench.size(120, 1))
    with closing(FollowedDog(1, randomise={}, pushes={})) as dog:
        steps = play(TRPO.load(path), dog, commands[:1])
        for index, command in enumerate(commands):
            next(steps)
            dog.command[:] = command
            if index % 3 == 0:
                frame = Image.fromarray(dog.render(0))
                caption = f"asked {command:.1f} m/s, going {dog.pace[0]:.1f}"
                ImageDraw.Draw(frame).text((8, 4), caption, "black", font_size=15)
                frames.append(frame)
    save_gif(bench.figure_path("a1.gif"), frames, frames[-1].quantize(32), milliseconds=60)


def main(bench: Bench, seeds: tuple[int, ...] = SEEDS, film: bool = False) -> None:
    if not can_run("the quadruped", "mujoco"):
        return
    row = partial(bench.results("a1", AGENTS).once, partial(measure, bench))
    lines = []
    for randomise in bench.few((True, False)):
        runs = [row(seed=seed, randomise=randomise) for seed in bench.few(seeds)]
        show_rows([{name: run[name] for name in ("randomise", "seed", "cpu_seconds")} for run in runs])
        for outcome in ("upright", "follows"):
            shares = [np.mean([run["tests"][name][outcome] for run in runs]) for name in bench.few(CONDITIONS)]
            lines.append([randomise, outcome, *(f"{share:.0%}" for share in shares)])
    show(["randomise", "", *bench.few(CONDITIONS)], lines)
    if film:
        make_film(bench, seeds[0])
