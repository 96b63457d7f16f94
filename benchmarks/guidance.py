"""Goals, demonstrations and a limit on cost, with the defaults (install mujoco and panda-gym).

python benchmarks/guidance.py [--parts reach bits push clone rare limit] [--seeds S...]
"""

import time
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import torch
import tyro
from agent_runs import SEEDS
from examples import example
from record import once, recorded, show
from stable_baselines3.common import env_util
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env

EPISODES = 100
TEST_SEED = 10_000


class SpeedLimit(gym.Wrapper):
    def step(self, action):
        *rest, info = self.env.step(action)
        return *rest, info | {"cost": float(info["x_velocity"] > 3)}


class Upright(gym.Wrapper):
    """Pendulum with half its torque, from hanging, which pays only while it stands still at the top."""

    def __init__(self, env):
        super().__init__(env)
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.env.reset(seed=seed)
        self.unwrapped.state = np.array([np.pi, 0]) + self.np_random.uniform(-0.2, 0.2, 2)
        return self.step(np.zeros(1))[0], {}

    def step(self, action):
        seen, _, *rest = self.env.step(np.clip(action, -1, 1))
        return seen, float(seen[0] > 0.99 and abs(seen[2]) < 0.5), *rest


def play(policy, world, episodes, seed=TEST_SEED):
    """The columns of so many episodes, and each one's return, cost and success."""
    steps = []
    totals = []
    with closing(world()) as env:
        for episode in range(episodes):
            seen = env.reset(seed=seed + episode)[0]
            total = np.zeros(3)
            is_over = False
            while not is_over:
                action = policy(seen)[0]
                following, reward, *ends, info = env.step(action)
                steps.append((seen, action, reward, *ends))
                total += reward, info.get("cost", 0), 0
                seen = following
                is_over = any(ends)
                total[2] = info.get("is_success", 0)
            totals.append(total)
    names = ("observations", "actions", "rewards", "terminations", "truncations")
    return dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True)), np.mean(totals, 0).round(2)


def tested(model, world, episodes=EPISODES):
    return play(partial(model.predict, deterministic=True), world, episodes)[1]


def with_goals(world, steps, seed, workers=1):
    with closing(make_vec_env(world, 16, seed, workers=workers)) as env:
        started = time.perf_counter()
        model = TRPO("MultiInputPolicy", env, seed=seed).learn(steps)
    return {"seconds": round(time.perf_counter() - started), "success": tested(model, world)[2]}


def clone(seed):
    teacher = example("Swing", "logged-data.md")[0]().predict
    world = partial(gym.make, "Pendulum-v1")
    shown = play(teacher, world, 20, 100 * seed)[0]
    row = {"teacher": play(teacher, world, EPISODES)[1][0]}

    def score(model):
        """From the teacher's starts, in one batch, since it is asked after every 1,024 steps."""
        with closing(env_util.make_vec_env(world, EPISODES, TEST_SEED)) as env:
            return round(evaluate_policy(model, env, EPISODES)[0], 2)

    for gradient in ("pathwise", "score"):
        with closing(make_vec_env(world, 16, seed, workers=1)) as env:
            model = TRPO("MlpPolicy", env, gradient=gradient, planned_steps=20_000, seed=seed).imitate(shown)
            along = [score(model)]
            while model.num_timesteps < 20_000:
                along.append(score(model.learn(1024, reset_num_timesteps=False)))
        row |= {f"{gradient} clone": along[0], f"{gradient} worst": min(along[1:]), f"{gradient} last": along[-1]}
    return row


def rare(seed):
    def world():
        return Upright(gym.make("Pendulum-v1"))

    teacher = example("Swing", "logged-data.md")[0]().predict
    shown, (teachers, *_) = play(lambda seen: (teacher(seen)[0].clip(-1, 1),), world, 10, 100 * seed)
    row = {"teacher": teachers}
    for name in ("alone", "shown"):
        with closing(make_vec_env(world, 16, seed, workers=1)) as env:
            model = TRPO("MlpPolicy", env, seed=seed)
            row[name] = tested((model.imitate(shown) if name == "shown" else model).learn(30_000), world, 20)[0]
    return row


def limit(seed):
    def world():
        return SpeedLimit(gym.make("HalfCheetah-v5"))

    with closing(make_vec_env(world, 16, seed, workers=1)) as env:
        mean_return, cost, _ = tested(TRPO("MlpPolicy", env, cost_limit=25, seed=seed).learn(1_000_000), world, 20)
    return {"mean_return": mean_return, "cost": cost}


PARTS = {
    "reach": partial(with_goals, partial(gym.make, "panda_gym:PandaReach-v3"), 10_000),
    "bits": partial(with_goals, partial(BitFlippingEnv, 15), 100_000),
    "push": partial(with_goals, partial(gym.make, "panda_gym:PandaPush-v3"), 500_000),
    **{part.__name__: part for part in (clone, rare, limit)},
}


def main(parts: tuple[str, ...] = tuple(PARTS), seeds: tuple[int, ...] = SEEDS):
    torch.set_num_threads(1)
    for part in parts:
        for seed in seeds:
            once("guidance", lambda part, seed: PARTS[part](seed), part=part, seed=seed)
        rows = recorded("guidance", part=part)
        names = [name for name in rows[0] if name not in ("part", "processor", "cores")]
        show([part, *names], [["", *map(row.get, names)] for row in rows])


if __name__ == "__main__":
    tyro.cli(main)
