"""One way to time how long a task takes to learn, for any model with SB3's interface."""

import math
import time
from contextlib import closing
from typing import Any, NamedTuple

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.common.bench import Bench
from benchmarks.common.results import Row


class Race(NamedTuple):
    """Training ends when the mean of `episodes` deterministic episodes reaches `target`, or after `most_steps`."""

    env: str
    target: float
    episodes: int
    steps_between_tests: int
    most_steps: int


PENDULUM = Race("Pendulum-v1", -200, 20, 400, 20_000)


def time_to_solve(bench: Bench, model: Any, race: Race, most_seconds: float = math.inf) -> Row:
    """The steps and seconds of training until the race ends, and whether it was won. The tests are not timed."""
    episodes = bench.size(race.episodes, 1)
    seconds = 0.0
    is_solved = False
    with closing(make_vec_env(race.env, episodes)) as test_env, closing(model.get_env()):
        while not is_solved and model.num_timesteps < bench.size(race.most_steps, 1) and seconds < most_seconds:
            started = time.perf_counter()
            model.learn(bench.size(race.steps_between_tests, 8), reset_num_timesteps=False)
            seconds += time.perf_counter() - started
            test_env.seed(0)
            is_solved = bool(evaluate_policy(model, test_env, episodes)[0] >= race.target)
    return {"steps": model.num_timesteps, "seconds": round(seconds, 1), "is_solved": is_solved}
