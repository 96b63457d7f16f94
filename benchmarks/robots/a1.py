"""The quadruped of docs/robots.md: trained with and without `randomise`, and tried on robots that it never saw.

    python benchmarks/a1.py [--seeds S...] [--film]

Training runs in one process on one thread, so its CPU seconds bound the time on an idle machine. Each test plays the
policy's most likely actions for 10 seconds, at commands spread evenly from 0 to 1 m/s, with the example's pushes and
noise. An episode follows its command if it stays upright, and its speed over the last second is within 0.2 m/s of it.
"""

import time
from contextlib import closing

import numpy as np
import torch
import tyro
from examples import example
from PIL import Image, ImageDraw
from record import FIGURES, RUNS, once, show

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env

Dog, _, STEPS = example("Dog")
EPISODES = 40
TEST_SEED = 10**6
LAST_SECOND = 50
TESTS = {
    "the file's robot": {"randomise": {}},
    "20% more mass": {"randomise": {"mass": 1.2}},
    "two steps of delay": {"randomise": {"delay": 2}},
    "in PyBullet": {"randomise": {}, "engine": "pybullet"},
    "randomised": {},
}


def saved(seed, randomise):
    return RUNS / "a1" / f"seed{seed}-{'randomised' if randomise else 'plain'}.zip"


def train(seed, randomise, steps):
    started = time.process_time()
    with closing(make_vec_env(Dog, 16, seed, workers=1, env_kwargs={} if randomise else {"randomise": {}})) as env:
        model = TRPO("MlpPolicy", env, seed=seed).learn(steps)
    seconds = time.process_time() - started
    saved(seed, randomise).parent.mkdir(parents=True, exist_ok=True)
    model.save(saved(seed, randomise))
    return {"cpu_seconds": round(seconds)}


def play(model, dogs, commands):
    """Yields each step."""
    for world in range(dogs.count):
        dogs.reset(world, TEST_SEED + world)
    dogs.command[:] = commands
    seen = dogs.observe()
    while True:
        step = dogs.step(model.predict(seen.astype(np.float32), deterministic=True)[0])
        seen = step.observations
        yield step


def test(seed, randomise, condition):
    upright = np.ones(EPISODES, bool)
    speeds = []
    commands = np.linspace(0, 1, EPISODES)
    with closing(Dog(EPISODES, **TESTS[condition])) as dogs:
        for step in play(TRPO.load(saved(seed, randomise)), dogs, commands):
            upright &= ~step.terminated
            speeds.append(dogs.local_velocity()[:, 0])
            if step.truncated.all():
                break
    errors = np.abs(np.mean(speeds[-LAST_SECOND:], axis=0) - commands)
    return {"episodes": EPISODES, "upright": int(upright.sum()), "follows": int((upright & (errors < 0.2)).sum())}


def make_film(seed):
    class Filmed(Dog):
        def camera(self, world):
            x, y, _ = self.position()[world]
            return (x + 0.45, y - 0.95, 0.5), (x, y, 0.2)

    frames = []
    commands = np.repeat([0.2, 0.6, 1.0], 120)
    with closing(Filmed(1, randomise={}, pushes={})) as dog:
        for index, _ in zip(range(len(commands)), play(TRPO.load(saved(seed, True)), dog, commands[0]), strict=False):
            dog.command[:] = commands[index]
            if index % 3 == 0:
                frames.append(Image.fromarray(dog.render(0)))
                text = f"asked {commands[index]:.1f} m/s, going {dog.pace[0]:.1f}"
                ImageDraw.Draw(frames[-1]).text((8, 4), text, "black", font_size=15)
    palette = frames[-1].quantize(32)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(FIGURES / "a1.gif", save_all=True, append_images=rest, duration=60, loop=0)


def main(seeds: tuple[int, ...] = (100, 101, 102), film: bool = False):
    torch.set_num_threads(1)
    rows = []
    for randomise in (True, False):
        seconds = [
            once("a1-training", train, seed=seed, randomise=randomise, steps=STEPS)["cpu_seconds"] for seed in seeds
        ]
        print(f"CPU seconds {'with' if randomise else 'without'} randomise: {seconds}")
        for measure in ("upright", "follows"):
            rows.append([f"{'with' if randomise else 'without'} randomise", measure])
            for condition in TESTS:
                tests = [once("a1", test, seed=seed, randomise=randomise, condition=condition) for seed in seeds]
                share = sum(result[measure] for result in tests) / sum(result["episodes"] for result in tests)
                rows[-1].append(f"{share:.0%}")
    show(["trained", "", *TESTS], rows)
    if film:
        make_film(seeds[0])


if __name__ == "__main__":
    tyro.cli(main)
