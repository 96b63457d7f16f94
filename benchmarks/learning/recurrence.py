"""Tasks that need a memory, beside frame stacking and sb3-contrib's RecurrentPPO (install popgym).

python benchmarks/memory.py [--parts returns peer shop speed]
"""

import itertools
import time
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import torch
import tyro
from agent_runs import SEEDS
from examples import example
from gymnasium.wrappers import FlattenObservation, FrameStackObservation, TransformObservation
from measuring import median_seconds
from record import once, recorded, show
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from stable_baselines3.common import env_util
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env

EPISODES = 100
FRAMES = 4


class Cue(gym.Env):
    """Shows one of two cues, and pays for naming it 20 steps later."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        self.age = 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.age += 1
        is_over = self.age > 20
        return np.float32([0, self.age == 20]), float(is_over and action == self.cue), is_over, False, {}


def showing(name, kept):
    env = gym.make(name)
    space = gym.spaces.Box(env.observation_space.low[kept], env.observation_space.high[kept])
    return TransformObservation(env, lambda seen: seen[kept], space)


#: rl-zoo3's settings for the first two tasks. Its settings for CartPole also serve the other choices.
FOR_CHOICES = {"n_envs": 8, "n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
FOR_CHOICES |= {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
FOR_PENDULUM = {"n_envs": 4, "n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True}
FOR_PENDULUM |= {"sde_sample_freq": 4}
POPGYM = ("RepeatFirstEasy", "RepeatPreviousEasy", "CountRecallEasy")
TASKS = {
    "CartPole, no velocities": (partial(showing, "CartPole-v1", [0, 2]), 100_000),
    "Pendulum, no velocity": (partial(showing, "Pendulum-v1", [0, 1]), 100_000),
    "a cue 20 steps back": (Cue, 200_000),
    **{name: (partial(gym.make, f"popgym:popgym-{name}-v0"), 200_000) for name in POPGYM},
}


def make(method, task, seed, workers=1):
    world = TASKS[task][0]
    if method == "RecurrentPPO":
        settings = dict(FOR_PENDULUM if "Pendulum" in task else FOR_CHOICES)
        # Its LSTM fails on a MultiDiscrete observation, which it would flatten in this same way.
        env = env_util.make_vec_env(world, settings.pop("n_envs"), seed, wrapper_class=FlattenObservation)
        env = VecNormalize(env, norm_obs=task not in POPGYM, gamma=settings["gamma"])
        network = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64]}
        return RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=network, seed=seed, **settings)
    if method == "frames":
        wrap = {
            "wrapper_class": lambda env: FrameStackObservation(FlattenObservation(env), FRAMES, padding_type="zero")
        }
        return TRPO("MlpPolicy", make_vec_env(world, 16, seed, workers=workers, **wrap), seed=seed)
    return TRPO("MlpLstmPolicy", make_vec_env(world, 16, seed, workers=workers), seed=seed)


def train(method, task, seed):
    started = time.process_time()
    model = make(method, task, seed)
    model.learn(TASKS[task][1])
    seconds = time.process_time() - started
    with closing(model.get_env()) as env:
        env.training = False  # of a VecNormalize
        env.seed(seed + 10_000)
        return {"mean_return": round(evaluate_policy(model, env, EPISODES)[0], 3), "cpu_seconds": round(seconds)}


def returns():
    for seed, task, method in itertools.product(SEEDS, TASKS, ("memory", "frames")):
        once("memory", train, method=method, task=task, seed=seed)


def peer():
    for task in POPGYM:
        once("memory", train, method="RecurrentPPO", task=task, seed=SEEDS[0])


def base_stock_profit(kind, rule, episodes, first_seed):
    """Whenever stock and orders come to `low` or less, they are topped up to `high` from the one supplier."""
    shop = kind()
    profit = 0
    (supplier, low, high) = rule
    for seed in range(first_seed, first_seed + episodes):
        shop.reset(seed=seed)
        for _ in range(100):
            held = shop.shelf + shop.coming.sum()
            orders = held <= low and shop.action_masks()[supplier]
            action = {"supplier": supplier if orders else 0, "quantity": [min(high - held, 30)]}
            profit += shop.step(action)[1]
    return profit / episodes


def shop():
    kind, _, steps = example("Shop", "spaces.md")

    def by_rule(**_):
        rules = [(supplier, low, high) for supplier in (1, 2) for high in range(8, 62, 2) for low in range(0, high, 2)]
        for episodes, kept in ((10, 40), (200, 1)):
            rules = sorted(rules, key=lambda rule: -base_stock_profit(kind, rule, episodes, 0))[:kept]
        return {"mean_return": round(base_stock_profit(kind, rules[0], 1000, 10_000), 1), "rule": rules[0]}

    def learned(seed, **_):
        with closing(make_vec_env(kind, 16, seed, workers=1, env_kwargs={"max_episode_steps": 100})) as env:
            model = TRPO("MlpLstmPolicy", env, critic_only=["season"], seed=seed).learn(steps)
            return {"mean_return": round(evaluate_masked(model, env, 1000)[0], 1)}

    once("memory", by_rule, method="base stock", task="shop")
    for seed in SEEDS:
        once("memory", learned, method="memory", task="shop", seed=seed)


def _rates(models, steps):
    learn = {name: partial(model.learn, steps[name], reset_num_timesteps=False) for name, model in models.items()}
    rates = {name: round(steps[name] / seconds) for name, seconds in median_seconds(learn, 3).items()}
    for model in models.values():
        model.get_env().close()
    return rates


def speed():
    """On an idle machine."""

    def beside_peer(task):
        steps = {"memory": 40_960, "RecurrentPPO": 4096}
        return _rates({method: make(method, task, 0, workers=None) for method in steps}, steps)

    def beside_twin(task):
        def model(wrap):
            env = make_vec_env(lambda: wrap(example("Shop", "spaces.md")[0]()), 16, 0, env_kwargs=limit)
            return TRPO("MlpPolicy", env, seed=0)

        limit = {"max_episode_steps": 100}
        models = {"nested": lambda env: env, "flat": FlattenObservation}
        return _rates({name: model(wrap) for name, wrap in models.items()}, dict.fromkeys(models, 40_960))

    for task in list(TASKS)[:3]:
        print(once("memory-speed", beside_peer, task=task))
    print(once("memory-speed", beside_twin, task="shop"))


def main(parts: tuple[str, ...] = ("returns", "peer", "shop", "speed")):
    torch.set_num_threads(1)
    for part in (returns, peer, shop, speed):
        if part.__name__ in parts:
            part()
    groups = {}
    for row in recorded("memory"):
        groups.setdefault((row["task"], row["method"]), []).append(row["mean_return"])
    show(
        ["task", "method", "mean return", "each seed"],
        [[*key, np.mean(returns), str(returns)] for key, returns in groups.items()],
    )


if __name__ == "__main__":
    tyro.cli(main)
