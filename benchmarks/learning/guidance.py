"""Goals, demonstrations and a limit on cost, with the defaults.

The parts `reach` and `push` need panda-gym, and `limit` needs mujoco.
"""

import time
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import env_util
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.common.bench import SEEDS, Bench
from benchmarks.common.episodes import EPISODES, TEST_SEED, EnvMaker, evaluate, play, run_parts, training_env
from benchmarks.common.examples import example
from benchmarks.common.results import Row
from curvrl.agents import TRPO


class SpeedLimit(gym.Wrapper):
    """A step costs 1 if the robot goes faster than 3 m/s."""

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        *rest, info = self.env.step(action)
        return *rest, info | {"cost": float(info["x_velocity"] > 3)}


class Upright(gym.Wrapper):
    """Pendulum with half its torque, which starts hanging and pays only while it stands still at the top."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Row]:
        self.env.reset(seed=seed)
        self.unwrapped.state = np.array([np.pi, 0]) + self.np_random.uniform(-0.2, 0.2, 2)
        return self.step(np.zeros(1))[0], {}

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        observation, _, *rest = self.env.step(np.clip(action, -1, 1))
        cos, _, speed = observation
        return observation, float(cos > 0.99 and abs(speed) < 0.5), *rest


class Offers(gym.Env):
    """Twenty offers, each worth a uniform draw from 0 to 1. Taking one costs 1."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)
    COUNT = 20

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Row]:
        super().reset(seed=seed)
        self.seen = 0
        self.offer = self.np_random.random(1, np.float32)
        return self.offer, {}

    def step(self, action: int) -> tuple[Any, ...]:
        reward = float(action * self.offer[0])
        self.seen += 1
        self.offer = self.np_random.random(1, np.float32)
        return self.offer, reward, False, self.seen == self.COUNT, {"cost": float(action)}


def with_goals(make_env: EnvMaker, steps: int, bench: Bench, seed: int) -> Row:
    with training_env(bench, make_env, seed) as env:
        started = time.perf_counter()
        model = TRPO("MultiInputPolicy", env, seed=seed).learn(bench.steps(steps))
    seconds = round(time.perf_counter() - started)
    return {"seconds": seconds, "success": evaluate(bench, model, make_env, EPISODES).success_rate}


def clone(bench: Bench, seed: int) -> Row:
    """Clone a controller of Pendulum, and fine-tune the clone with each learner, testing it as it goes."""
    teacher = example("Swing", "logged-data.md").cls().predict
    make_env = partial(gym.make, "Pendulum-v1")
    episodes = bench.size(EPISODES, 1)
    steps = bench.steps(20_000)
    demonstrations = play(teacher, make_env, bench.size(20, 1), 100 * seed).transitions
    row = {"teacher": play(teacher, make_env, episodes).mean_return}

    def mean_return(model: TRPO) -> float:
        """From the teacher's starts. The episodes run as one batch, since there are many such tests."""
        with closing(env_util.make_vec_env(make_env, episodes, TEST_SEED)) as env:
            return round(evaluate_policy(model, env, episodes)[0], 2)

    for gradient in bench.few(("pathwise", "score")):
        with training_env(bench, make_env, seed) as env:
            model = TRPO("MlpPolicy", env, gradient=gradient, planned_steps=steps, seed=seed).imitate(demonstrations)
            row[f"{gradient} clone"] = mean_return(model)
            returns = []
            while model.num_timesteps < steps:
                model.learn(bench.steps(1024), reset_num_timesteps=False)
                returns.append(mean_return(model))
        row[f"{gradient} worst"] = min(returns)
        row[f"{gradient} last"] = returns[-1]
    return row


def rare(bench: Bench, seed: int) -> Row:
    """Learn a sparse reward without demonstrations, and with them."""

    def make_env() -> gym.Env:
        return Upright(gym.make("Pendulum-v1"))

    controller = example("Swing", "logged-data.md").cls()

    def teacher(observation: np.ndarray) -> tuple[np.ndarray, None]:
        return controller.predict(observation)[0].clip(-1, 1), None

    demonstrations = play(teacher, make_env, bench.size(10, 1), 100 * seed)
    row = {"teacher": demonstrations.mean_return}
    for name in bench.few(("alone", "shown")):
        with training_env(bench, make_env, seed) as env:
            model = TRPO("MlpPolicy", env, seed=seed)
            if name == "shown":
                model.imitate(demonstrations.transitions)
            model.learn(bench.steps(30_000))
        row[name] = evaluate(bench, model, make_env, 20).mean_return
    return row


def limit(bench: Bench, seed: int) -> Row:
    """HalfCheetah, which may exceed a speed in 25 steps of an episode."""

    def make_env() -> gym.Env:
        return SpeedLimit(gym.make("HalfCheetah-v5", max_episode_steps=bench.size(1000, 50)))

    with training_env(bench, make_env, seed) as env:
        model = TRPO("MlpPolicy", env, cost_limit=25, seed=seed).learn(bench.steps(1_000_000))
    episodes = evaluate(bench, model, make_env, 20)
    return {"mean_return": episodes.mean_return, "cost": episodes.mean_cost}


def offers(gradient: str, bench: Bench, seed: int) -> Row:
    """For each limit, the final policy's exact cost as a share of it, and its return as a share of the optimum."""
    values = np.linspace(0, 1, 10_001, dtype=np.float32)
    row = {}
    for cost_limit in bench.few((1, 2, 5)):
        with training_env(bench, Offers, seed) as env:
            model = TRPO("MlpPolicy", env, gradient=gradient, cost_limit=cost_limit, seed=seed)
            model.learn(bench.steps(100_000))
        is_taken = model.predict(values[:, None], deterministic=True)[0]
        optimum = cost_limit - cost_limit**2 / (2 * Offers.COUNT)  # of taking just the best offers
        row[f"cost at {cost_limit}"] = round(float(Offers.COUNT * is_taken.mean() / cost_limit), 3)
        row[f"return at {cost_limit}"] = round(float(Offers.COUNT * (is_taken * values).mean() / optimum), 3)
    return row


PARTS = {
    "bits": partial(with_goals, partial(BitFlippingEnv, 15), 100_000),
    "clone": clone,
    "rare": rare,
    "offers-on-policy": partial(offers, "score"),
    "offers-off-policy": partial(offers, "pathwise"),
    "limit": limit,
    "reach": partial(with_goals, partial(gym.make, "panda_gym:PandaReach-v3"), 10_000),
    "push": partial(with_goals, partial(gym.make, "panda_gym:PandaPush-v3"), 500_000),
}
MODULES = {"limit": ["mujoco"], "reach": ["panda_gym"], "push": ["panda_gym"]}


def main(bench: Bench, parts: tuple[str, ...] = tuple(PARTS), seeds: tuple[int, ...] = SEEDS) -> None:
    run_parts(bench, "guidance", PARTS, MODULES, parts, seeds)
