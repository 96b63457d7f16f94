"""Each kind of training, through each way of calling it, beside the nearest algorithm of SB3 or sb3-contrib."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.common.bench import Bench
from benchmarks.common.command import run_curvrl
from benchmarks.speed._sized_envs import env_id
from curvrl.agents import TRPO

N_ENVS = 16
#: As many samples in an update as ours has, in minibatches of rl-zoo3's larger size.
_ON_POLICY = {"n_steps": 128, "batch_size": 256}
#: Both sides take one minibatch for every four steps, which is DQN's default. Our own default starts above it, and
#: falls to an eighth of it.
_OUR_OFF_POLICY = {"update_ratio": 0.25, "learning_starts": 1600}
_OFF_POLICY = {"train_freq": 1, "gradient_steps": N_ENVS // 4, "learning_starts": 1600, "buffer_size": 10_000}


class Training(NamedTuple):
    env: str
    steps: int
    settings: dict[str, Any]
    peer: Callable[..., Any]
    policy: str = "MlpPolicy"
    peer_policy: str | None = None


TRAININGS = {
    "on-policy": Training("Drift", 40_960, {"gradient": "score"}, partial(PPO, **_ON_POLICY)),
    "off-policy": Training("Drift", 4096, _OUR_OFF_POLICY, partial(SAC, **_OFF_POLICY)),
    "images": Training("Frames", 2560, _OUR_OFF_POLICY, partial(DQN, **_OFF_POLICY, batch_size=64), "CnnPolicy"),
    "recurrence": Training(
        "Drift",
        8192,
        {"gradient": "score", "memory": 64},
        partial(RecurrentPPO, **_ON_POLICY, policy_kwargs={"lstm_hidden_size": 64}),
        peer_policy="MlpLstmPolicy",
    ),
    "goals": Training(
        "Goal",
        4096,
        _OUR_OFF_POLICY,
        partial(SAC, **_OFF_POLICY, replay_buffer_class=HerReplayBuffer),
        "MultiInputPolicy",
    ),
    "masks": Training("Masked", 40_960, {"gradient": "score"}, partial(MaskablePPO, **_ON_POLICY)),
    "cost limit": Training("Drift", 40_960, {"gradient": "score", "cost_limit": 100}, partial(PPO, **_ON_POLICY)),
}


class ReadsEachStep(BaseCallback):
    total_reward = 0.0

    def _on_step(self) -> bool:
        self.total_reward += self.locals["rewards"].sum()
        return True


def training_calls(name: str, bench: Bench, size: str) -> dict[str, Callable[[], object]]:
    training = TRAININGS[name]
    env = env_id(training.env, size)
    steps = bench.steps(training.steps)
    settings = training.settings | bench.size({}, {"n_steps": 16, "n_envs": 2})

    def own_env() -> Any:
        return make_vec_env(partial(gym.make, env), bench.size(N_ENVS, 2), seed=0)

    def learn(model: Any, callback: BaseCallback | None = None) -> None:
        with closing(model.get_env()):
            model.learn(steps, callback)

    def ours(env: Any) -> TRPO:
        return TRPO(training.policy, env, seed=0, **settings)

    def command() -> None:
        flags = [word for key, value in settings.items() for word in (f"--{key.replace('_', '-')}", value)]
        with tempfile.TemporaryDirectory() as folder:
            arguments = ["train", "--env", env, "--steps", steps, "--eval-episodes", 0, "--out", folder, *flags]
            run_curvrl(bench, arguments, one_thread=False)

    return {
        "peer": lambda: learn(training.peer(training.peer_policy or training.policy, own_env(), seed=0)),
        "Python": lambda: learn(ours(env)),
        "own VecEnv": lambda: learn(ours(own_env())),
        "callback": lambda: learn(ours(env), ReadsEachStep()),
        "command": command,
    }
