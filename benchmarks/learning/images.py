"""Learning from grids and frames with the defaults, and beside SB3's DQN and PPO.

Install minatar, ale-py and opencv-python-headless. Each run has one core and a process of its own, and is scored by
the deterministic policy. The part `pong` takes two hours. Run the part `on-policy` on an idle machine.
"""

import itertools
import resource
import time
from contextlib import closing
from functools import partial
from typing import Any, Literal, get_args

import gymnasium as gym
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common import env_util
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from benchmarks.common.bench import SEEDS, Bench, can_run
from benchmarks.common.results import Row, show_rows
from benchmarks.defaults import AGENTS, PEER
from benchmarks.learning._image_tasks import HELD_OUT, PONG, TASKS, ImageTask, pong
from curvrl.agents import TRPO
from curvrl.envs import make_vec_env

Part = Literal["returns", "held-out", "race", "on-policy", "pong"]
ALL_TASKS = TASKS | HELD_OUT | {"Pong": PONG}
TEST_SEED = 10_000
RACE_GAMES = ("Breakout", "SpaceInvaders")
PEER_SECONDS = 300
RACE_STEPS = 200_000
TIMED_STEPS = 16_384
#: rl-zoo3 has no settings for MinAtar, so these are its settings for Atari. PPO's rate and clip range decay linearly.
ZOO_DQN = {"buffer_size": 100_000, "learning_rate": 1e-4, "batch_size": 32, "learning_starts": 100_000, "train_freq": 4}
ZOO_DQN |= {"target_update_interval": 1000, "exploration_fraction": 0.1, "exploration_final_eps": 0.01}
ZOO_PPO = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "ent_coef": 0.01}
ZOO_PPO_RATE = 2.5e-4
ZOO_PPO_CLIP = 0.1
ZOO_PPO_ENVS = 8


class MinAtarCNN(BaseFeaturesExtractor):
    """The network of Young and Tian, MinAtar, since SB3's own does not fit a grid of 10x10."""

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__(space, 128)
        height, width, channels = space.shape
        linear = nn.Linear(16 * (height - 2) * (width - 2), 128)
        self.layers = nn.Sequential(nn.Conv2d(channels, 16, 3), nn.ReLU(), nn.Flatten(), linear, nn.ReLU())

    def forward(self, grids: Tensor) -> Tensor:
        return self.layers(grids.permute(0, 3, 1, 2))


def costs(started: float) -> Row:
    """The CPU time since `started`, and this process's peak memory."""
    kibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"cpu_seconds": round(time.process_time() - started, 1), "megabytes": round(kibibytes * 1024 / 1e6)}


def mean_return(bench: Bench, model: Any, task: ImageTask, seed: int) -> float:
    episodes = bench.size(task.episodes, 1)
    with closing(env_util.make_vec_env(task.make_env, min(episodes, 16), seed + TEST_SEED)) as env:
        return round(evaluate_policy(model, env, episodes)[0], 3)


def train(bench: Bench, task: str, steps: int, seed: int) -> Row:
    torch.set_num_threads(1)
    started = time.process_time()
    with closing(make_vec_env(ALL_TASKS[task].make_env, 16, seed, workers=1)) as env:
        model = TRPO("CnnPolicy", env, seed=seed).learn(steps)
    return costs(started) | {"mean_return": mean_return(bench, model, ALL_TASKS[task], seed)}


def train_peer(bench: Bench, method: str, task: str, seed: int) -> Row:
    """For a fixed CPU time, which the schedules follow as they would the steps."""
    torch.set_num_threads(1)
    started = time.process_time()

    def remaining() -> float:
        return max(1 - (time.process_time() - started) / bench.size(PEER_SECONDS, 0.3), 0)

    env = env_util.make_vec_env(TASKS[task].make_env, ZOO_PPO_ENVS if method == "PPO" else 1, seed)
    shared = {"seed": seed, "policy_kwargs": {"features_extractor_class": MinAtarCNN, "net_arch": []}}
    if method == "PPO":
        rates = {
            "learning_rate": lambda _: ZOO_PPO_RATE * remaining(),
            "clip_range": lambda _: ZOO_PPO_CLIP * remaining(),
        }
        model = PPO("CnnPolicy", env, **ZOO_PPO, **rates, **shared)
    else:
        model = DQN("CnnPolicy", env, **ZOO_DQN, **shared)
        epsilon = model.exploration_schedule
        model.exploration_schedule = lambda _: epsilon(remaining())
    model.learn(10**9, ConvertCallback(lambda *_: remaining() > 0))
    return (
        {"steps": model.num_timesteps} | costs(started) | {"mean_return": mean_return(bench, model, TASKS[task], seed)}
    )


def time_on_policy(bench: Bench, method: str) -> Row:
    torch.set_num_threads(1)
    if method == "PPO":
        env = env_util.make_vec_env(pong, ZOO_PPO_ENVS, 0)
        model = PPO("CnnPolicy", env, learning_rate=ZOO_PPO_RATE, clip_range=ZOO_PPO_CLIP, seed=0, **ZOO_PPO)
    else:
        model = TRPO("CnnPolicy", make_vec_env(pong, 16, 0, workers=1), gradient="score", seed=0)
    started = time.process_time()
    model.learn(bench.steps(TIMED_STEPS))
    return {"steps": model.num_timesteps} | costs(started)


def measure(bench: Bench, tasks: list[str], seeds: tuple[int, ...], steps: int | None = None) -> list[Row]:
    """Our rows for those of the tasks that are installed, at their own `steps` unless these are given."""
    results = bench.results("images", AGENTS, method="curvrl")

    def run(task: str, steps: int, seed: int) -> Row:
        return bench.in_new_process(train, bench, task, steps, seed)

    installed = [task for task in bench.few(tasks) if can_run(task, ALL_TASKS[task].module)]
    return [
        results.once(run, task=task, steps=bench.steps(steps or ALL_TASKS[task].steps), seed=seed)
        for seed, task in itertools.product(bench.few(seeds), installed)
    ]


def race(bench: Bench, tasks: list[str], seeds: tuple[int, ...]) -> list[Row]:
    """The peers for five minutes, and a far shorter run of ours."""
    if not can_run("the race", "minatar"):
        return []
    results = bench.results("images", PEER)

    def run(method: str, task: str, seed: int) -> Row:
        return bench.in_new_process(train_peer, bench, method, task, seed)

    cases = itertools.product(bench.few(seeds), bench.few(tasks), ("DQN", "PPO"))
    peers = [results.once(run, method=method, task=task, seed=seed) for seed, task, method in cases]
    return peers + measure(bench, tasks, seeds, RACE_STEPS)


def on_policy(bench: Bench) -> list[Row]:
    if not can_run("the on-policy learner on Pong", "ale_py", "cv2"):
        return []

    def run(method: str) -> Row:
        return bench.in_new_process(time_on_policy, bench, method)

    stamps = {"PPO": PEER, "curvrl on-policy": AGENTS}
    return [bench.results("images-on-policy", stamp).once(run, method=method) for method, stamp in stamps.items()]


def main(
    bench: Bench, parts: tuple[Part, ...] = get_args(Part), only: tuple[str, ...] = (), seeds: tuple[int, ...] = SEEDS
) -> None:
    """
    Args:
        only: the tasks to run, if not all of a part's.
    """

    def chosen(tasks: Any) -> list[str]:
        return [task for task in tasks if task in only or not only]

    runs = {
        "returns": partial(measure, bench, chosen(TASKS), seeds),
        "held-out": partial(measure, bench, chosen(HELD_OUT), seeds[:1]),
        "race": partial(race, bench, chosen(RACE_GAMES), seeds),
        "on-policy": partial(on_policy, bench),
        "pong": partial(measure, bench, ["Pong"], seeds[:1]),
    }
    for part in parts:
        show_rows(runs[part]())
