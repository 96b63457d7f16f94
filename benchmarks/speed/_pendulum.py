"""One way to time the learning of Pendulum, for any model with SB3's interface."""

import time
from contextlib import closing
from typing import Any

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.common.bench import Bench
from benchmarks.common.results import Row

TARGET_RETURN = -200


def time_to_solve(bench: Bench, model: Any) -> Row:
    """The steps and seconds of training until 20 episodes reach the target. The tests are not timed."""
    episodes = bench.size(20, 1)
    seconds = 0.0
    with closing(make_vec_env("Pendulum-v1", episodes)) as test_env, closing(model.get_env()):
        while model.num_timesteps < bench.size(20_000, 1):
            test_env.seed(0)
            if evaluate_policy(model, test_env, episodes)[0] >= TARGET_RETURN:
                break
            started = time.perf_counter()
            model.learn(bench.size(400, 8), reset_num_timesteps=False)
            seconds += time.perf_counter() - started
    return {"steps": model.num_timesteps, "seconds": round(seconds, 1)}
