"""Goals, demonstrations and a limit on cost, with the defaults.

The parts `reach` and `push` need panda-gym, and `limit` needs mujoco.
"""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common import env_util
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.common.bench import SEEDS, Bench, can_run
from benchmarks.common.examples import example
from benchmarks.common.results import Row, show_rows
from benchmarks.defaults import AGENTS
from curvrl.agents import TRPO
from curvrl.envs import make_vec_env
from curvrl.errors import require_choice

EnvMaker = Callable[[], gym.Env]
EPISODES = 100
TEST_SEED = 10_000
COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")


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


class Episodes(NamedTuple):
    """The transitions of some episodes, as `imitate` takes them, and the means over those episodes."""

    transitions: dict[str, np.ndarray]
    mean_return: float
    mean_cost: float
    success_rate: float


def play(predict: Callable[[Any], Any], make_env: EnvMaker, episodes: int, seed: int = TEST_SEED) -> Episodes:
    transitions = []
    total_reward = 0.0
    total_cost = 0.0
    successes = 0.0
    with closing(make_env()) as env:
        for episode in range(episodes):
            observation, _ = env.reset(seed=seed + episode)
            done = False
            while not done:
                action, _ = predict(observation)
                next_observation, reward, terminated, truncated, info = env.step(action)
                transitions.append((observation, action, reward, terminated, truncated))
                total_reward += float(reward)
                total_cost += info.get("cost", 0)
                observation = next_observation
                done = terminated or truncated
            successes += float(info.get("is_success", 0))
    columns = dict(zip(COLUMNS, map(np.array, zip(*transitions, strict=True)), strict=True))
    return Episodes(columns, *(round(total / episodes, 2) for total in (total_reward, total_cost, successes)))


def evaluate(bench: Bench, model: TRPO, make_env: EnvMaker, episodes: int) -> Episodes:
    return play(partial(model.predict, deterministic=True), make_env, bench.size(episodes, 1))


def training_env(bench: Bench, make_env: EnvMaker, seed: int) -> closing:
    return closing(make_vec_env(make_env, bench.size(16, 2), seed, workers=1))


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


PARTS = {
    "bits": partial(with_goals, partial(BitFlippingEnv, 15), 100_000),
    "clone": clone,
    "rare": rare,
    "limit": limit,
    "reach": partial(with_goals, partial(gym.make, "panda_gym:PandaReach-v3"), 10_000),
    "push": partial(with_goals, partial(gym.make, "panda_gym:PandaPush-v3"), 500_000),
}
MODULES = {"limit": ["mujoco"], "reach": ["panda_gym"], "push": ["panda_gym"]}


def main(bench: Bench, parts: tuple[str, ...] = tuple(PARTS), seeds: tuple[int, ...] = SEEDS) -> None:
    for part in parts:
        require_choice("part", part, PARTS)
    for part in parts:
        if not can_run(part, *MODULES.get(part, [])):
            continue
        results = bench.results("guidance", AGENTS, part=part)
        show_rows([results.once(partial(PARTS[part], bench), seed=seed) for seed in bench.few(seeds)])
