"""Recurrent policies beside frame stacking, sb3-contrib's RecurrentPPO and a rule for the shop of docs/spaces.md.

Install popgym. Run the part `speed` on an idle machine.
"""

import itertools
import time
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers import FlattenObservation, FrameStackObservation, TransformObservation
from stable_baselines3.common import env_util
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.common.bench import SEEDS, Bench, can_run
from benchmarks.common.examples import example
from benchmarks.common.measuring import median_seconds
from benchmarks.common.results import Row, show_rows
from benchmarks.defaults import AGENTS, PEER
from curvrl.agents import TRPO
from curvrl.envs import make_vec_env

Part = Literal["returns", "peer", "shop", "speed"]
EPISODES = 100
FRAMES = 4
SHOP_DAYS = 100
TEST_SEED = 10_000
#: rl-zoo3's settings of RecurrentPPO for the first two tasks. Those for CartPole serve the other discrete tasks too.
ZOO_DISCRETE = {
    "n_envs": 8,
    "n_steps": 32,
    "batch_size": 256,
    "gae_lambda": 0.8,
    "gamma": 0.98,
    "n_epochs": 20,
    "learning_rate": lambda remaining: 1e-3 * remaining,
    "clip_range": lambda remaining: 0.2 * remaining,
}
ZOO_PENDULUM = {
    "n_envs": 4,
    "n_steps": 1024,
    "gamma": 0.9,
    "learning_rate": 1e-3,
    "use_sde": True,
    "sde_sample_freq": 4,
}


class Cue(gym.Env):
    """Shows one of two cues, and pays for naming it 20 steps later."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Row]:
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        self.age = 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Row]:
        self.age += 1
        terminated = self.age > 20
        return np.float32([0, self.age == 20]), float(terminated and action == self.cue), terminated, False, {}


def partly_observed(env_id: str, features: list[int]) -> gym.Env:
    env = gym.make(env_id)
    space = gym.spaces.Box(env.observation_space.low[features], env.observation_space.high[features])
    return TransformObservation(env, lambda observation: observation[features], space)


def stack_frames(env: gym.Env) -> gym.Env:
    return FrameStackObservation(FlattenObservation(env), FRAMES, padding_type="zero")


#: The function that makes each task, and its steps of training.
SMALL_TASKS = {
    "CartPole, no velocities": (partial(partly_observed, "CartPole-v1", [0, 2]), 100_000),
    "Pendulum, no velocity": (partial(partly_observed, "Pendulum-v1", [0, 1]), 100_000),
    "a cue 20 steps back": (Cue, 200_000),
}
POPGYM = ("RepeatFirstEasy", "RepeatPreviousEasy", "CountRecallEasy")
TASKS = SMALL_TASKS | {name: (partial(gym.make, f"popgym:popgym-{name}-v0"), 200_000) for name in POPGYM}


def make_recurrent_ppo(bench: Bench, task: str, seed: int) -> Any:
    from sb3_contrib import RecurrentPPO

    settings = (ZOO_PENDULUM if "Pendulum" in task else ZOO_DISCRETE) | bench.size({}, {"n_epochs": 1})
    # Its LSTM fails on a MultiDiscrete observation, which it would flatten in this same way.
    env = env_util.make_vec_env(TASKS[task][0], settings.pop("n_envs"), seed, wrapper_class=FlattenObservation)
    env = VecNormalize(env, norm_obs=task not in POPGYM, gamma=settings["gamma"])
    network = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64]}
    return RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=network, seed=seed, **settings)


def make_ours(bench: Bench, method: str, task: str, seed: int, workers: int | None = 1) -> TRPO:
    """`method` is "memory" for a recurrent policy, or "frames" for stacked frames."""
    wrapper = stack_frames if method == "frames" else None
    env = make_vec_env(TASKS[task][0], 16, seed, workers=workers, wrapper_class=wrapper)
    policy = "MlpPolicy" if method == "frames" else "MlpLstmPolicy"
    return TRPO(policy, env, seed=seed, **bench.size({}, {"n_steps": 16}))


def train(bench: Bench, method: str, task: str, seed: int) -> Row:
    started = time.process_time()
    model = make_recurrent_ppo(bench, task, seed) if method == "RecurrentPPO" else make_ours(bench, method, task, seed)
    model.learn(bench.steps(TASKS[task][1]))
    seconds = time.process_time() - started
    with closing(model.get_env()) as env:
        env.training = False  # of a VecNormalize
        env.seed(seed + TEST_SEED)
        mean_return, _ = evaluate_policy(model, env, bench.size(EPISODES, 1))
    return {"mean_return": round(mean_return, 3), "cpu_seconds": round(seconds)}


def returns(bench: Bench) -> list[Row]:
    results = bench.results("recurrence", AGENTS)
    tasks = TASKS if can_run("POPGym's tasks", "popgym") else SMALL_TASKS
    cases = itertools.product(bench.few(tasks), ("memory", "frames"), bench.few(SEEDS))
    return [results.once(partial(train, bench), method=method, task=task, seed=seed) for task, method, seed in cases]


def peer(bench: Bench) -> list[Row]:
    """RecurrentPPO on POPGym. For the other tasks, rl-zoo3 has published its returns."""
    results = bench.results("recurrence", PEER)
    if not can_run("RecurrentPPO on POPGym", "popgym"):
        return []
    tasks = bench.few(POPGYM)
    return [results.once(partial(train, bench), method="RecurrentPPO", task=task, seed=SEEDS[0]) for task in tasks]


class BaseStock(NamedTuple):
    """Whenever stock and orders come to `low` or less, this rule tops them up to `high` from one supplier."""

    supplier: int
    low: int
    high: int

    def mean_profit(self, shop: Any, episodes: int, first_seed: int = 0) -> float:
        profit = 0.0
        for seed in range(first_seed, first_seed + episodes):
            shop.reset(seed=seed)
            for _ in range(SHOP_DAYS):
                stock = shop.shelf + shop.coming.sum()
                should_order = stock <= self.low and shop.action_masks()[self.supplier]
                action = {"supplier": self.supplier if should_order else 0, "quantity": [min(self.high - stock, 30)]}
                profit += shop.step(action)[1]
        return profit / episodes


def best_base_stock(bench: Bench) -> Row:
    """Rank all rules on a few episodes, and the best 40 on many. The winner is tested on new ones."""
    env = example("Shop", "spaces.md").cls()
    rules = bench.few(
        BaseStock(supplier, low, high) for supplier in (1, 2) for high in range(8, 62, 2) for low in range(0, high, 2)
    )
    finalists = sorted(rules, key=lambda rule: -rule.mean_profit(env, bench.size(10, 1)))[:40]
    best = max(finalists, key=lambda rule: rule.mean_profit(env, bench.size(200, 1)))
    return {"mean_return": round(best.mean_profit(env, bench.size(1000, 1), TEST_SEED), 1), "rule": best}


def train_shop(bench: Bench, seed: int) -> Row:
    from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked

    shop_class, _, steps = example("Shop", "spaces.md")
    with closing(make_vec_env(shop_class, 16, seed, workers=1, env_kwargs={"max_episode_steps": SHOP_DAYS})) as env:
        model = TRPO("MlpLstmPolicy", env, critic_only=["season"], seed=seed, **bench.size({}, {"n_steps": 16}))
        model.learn(bench.steps(steps))
        return {"mean_return": round(evaluate_masked(model, env, bench.size(1000, 1))[0], 1)}


def shop(bench: Bench) -> list[Row]:
    rule = bench.results("recurrence", PEER, method="base stock", task="shop").once(partial(best_base_stock, bench))
    results = bench.results("recurrence", AGENTS, method="memory", task="shop")
    return [rule, *(results.once(partial(train_shop, bench), seed=seed) for seed in bench.few(SEEDS))]


def steps_per_second(bench: Bench, task: str) -> Row:
    models = {
        "memory": make_ours(bench, "memory", task, 0, workers=bench.size(None, 1)),
        "RecurrentPPO": make_recurrent_ppo(bench, task, 0),
    }
    steps = {"memory": bench.steps(40_960), "RecurrentPPO": bench.steps(4096)}
    learners = {name: partial(model.learn, steps[name], reset_num_timesteps=False) for name, model in models.items()}
    with ExitStack() as stack:
        for model in models.values():
            stack.enter_context(closing(model.get_env()))
        seconds = median_seconds(learners, bench.size(3, 1))
    return {name: round(steps[name] / seconds[name]) for name in models}


def speed(bench: Bench) -> list[Row]:
    results = bench.results("recurrence-speed", AGENTS)
    return [results.once(partial(steps_per_second, bench), task=task) for task in bench.few(SMALL_TASKS)]


PARTS = {"returns": returns, "peer": peer, "shop": shop, "speed": speed}


def main(bench: Bench, parts: tuple[Part, ...] = get_args(Part)) -> None:
    for part in parts:
        if part == "returns" or can_run(part, "sb3_contrib"):
            show_rows(PARTS[part](bench))
