"""Learning from logs: as a start for a live run, offline, and by fine-tuning a clone.

The parts `hopper` and `live-hopper` need mujoco.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.common.bench import SEEDS, Bench
from benchmarks.common.episodes import EPISODES, EnvMaker, evaluate, play, run_parts, training_env
from benchmarks.common.examples import example
from benchmarks.common.results import Row
from curvrl.agents import TRPO

Predict = Callable[[Any], tuple[Any, None]]
PENDULUM = partial(gym.make, "Pendulum-v1")


def pendulum_log(random_share: float, episodes: int, seed: int) -> dict[str, np.ndarray]:
    """Episodes of the manual's controller, with this share of its actions replaced by uniformly random ones."""
    controller = example("Swing", "logged-data.md").cls()
    rng = np.random.default_rng(seed)

    def predict(observation: np.ndarray) -> tuple[np.ndarray, None]:
        return (rng.uniform(-2, 2, 1), None) if rng.random() < random_share else controller.predict(observation)

    return play(predict, PENDULUM, episodes, 1000 * seed).transitions


def log_of(predict: Predict, make_env: EnvMaker, steps: int, seed: int) -> dict[str, np.ndarray]:
    """Whole episodes, with `steps` steps or a few more in all."""
    episodes = []
    while sum(len(episode["rewards"]) for episode in episodes) < steps:
        episodes.append(play(predict, make_env, 1, 1000 * seed + len(episodes)).transitions)
    return {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}


def live(bench: Bench, seed: int) -> Row:
    """5,000 live steps of Pendulum, without logs and after adding 10,000 logged steps."""
    row = {}
    for name, random_share in bench.few({"random": 1.0, "mediocre": 0.6, "expert": 0.0, "none": None}.items()):
        with training_env(bench, PENDULUM, seed) as env:
            model = TRPO("MlpPolicy", env, seed=seed)
            if random_share is not None:
                model.add_transitions(pendulum_log(random_share, bench.size(50, 1), seed))
            model.learn(bench.steps(5000))
        row[name] = evaluate(bench, model, PENDULUM, EPISODES).mean_return
    return row


def live_hopper(bench: Bench, seed: int) -> Row:
    """15,000 live steps of Hopper, without logs and after adding 20,000 random steps."""
    make_env = partial(gym.make, "Hopper-v5")
    rng = np.random.default_rng(seed)
    log = log_of(lambda _: (rng.uniform(-1, 1, 3), None), make_env, bench.steps(20_000), seed)
    row = {}
    for name in bench.few(("random", "none")):
        with training_env(bench, make_env, seed) as env:
            model = TRPO("MlpPolicy", env, seed=seed)
            if name == "random":
                model.add_transitions(log)
            model.learn(bench.steps(15_000))
        row[name] = evaluate(bench, model, make_env, 20).mean_return
    return row


def pendulum(bench: Bench, seed: int) -> Row:
    """Offline, from 20,000 random steps."""
    model = TRPO("MlpPolicy", PENDULUM(), seed=seed).add_transitions(pendulum_log(1.0, bench.size(100, 1), seed))
    model.learn_offline(bench.size(5000, 10))
    return {"offline": evaluate(bench, model, PENDULUM, EPISODES).mean_return}


def hopper(bench: Bench, seed: int) -> Row:
    """Offline, from 200,000 steps of a policy that was stopped once it scored 1,000, with its action noise."""
    make_env = partial(gym.make, "Hopper-v5")
    with training_env(bench, make_env, seed) as env:
        teacher = TRPO("MlpPolicy", env, seed=seed, planned_steps=bench.steps(50_000))
        while teacher.num_timesteps < teacher.planned_steps:
            teacher.learn(bench.steps(1024), reset_num_timesteps=False)
            if play(teacher.predict, make_env, bench.size(3, 1)).mean_return > 1000:
                break
    log = log_of(teacher.predict, make_env, bench.steps(200_000), seed)
    n_episodes = np.count_nonzero(log["terminations"] | log["truncations"])
    clone = TRPO("MlpPolicy", make_env(), seed=seed).imitate(log)
    model = TRPO("MlpPolicy", make_env(), seed=seed).add_transitions(log).learn_offline(bench.size(20_000, 10))
    row = {"log": round(float(log["rewards"].sum() / n_episodes), 2)}
    for name, policy in (("teacher", teacher), ("clone", clone), ("offline", model)):
        row[name] = evaluate(bench, policy, make_env, 20).mean_return
    return row


def mountain_car(bench: Bench, seed: int) -> Row:
    """Clone ten episodes of pushing along the velocity, with no rewards in the data, and train for 5,000 steps."""
    make_env = partial(gym.make, "MountainCarContinuous-v0", max_episode_steps=bench.size(999, 50))
    log = play(lambda obs: (np.where(obs[1:] < 0, -1.0, 1.0), None), make_env, bench.size(10, 1), 1000 * seed)
    without_rewards = {name: column for name, column in log.transitions.items() if name != "rewards"}
    with training_env(bench, make_env, seed) as env:
        model = TRPO("MlpPolicy", env, seed=seed).imitate(without_rewards)
        clone_return = evaluate(bench, model, make_env, 20).mean_return
        model.learn(bench.steps(5000))
    return {"clone": clone_return, "tuned": evaluate(bench, model, make_env, 20).mean_return}


PARTS = {"live": live, "live-hopper": live_hopper, "pendulum": pendulum, "hopper": hopper, "mountain-car": mountain_car}


def main(bench: Bench, parts: tuple[str, ...] = tuple(PARTS), seeds: tuple[int, ...] = SEEDS) -> None:
    run_parts(bench, "logged-data", PARTS, dict.fromkeys(("hopper", "live-hopper"), ("mujoco",)), parts, seeds)
