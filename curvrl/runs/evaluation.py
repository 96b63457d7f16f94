"""Playing a policy's most likely actions, for its raw returns or for a video."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from curvrl.agents.base import Agent
from curvrl.envs import make_vec_env
from curvrl.envs.factory import has_time_limit
from curvrl.errors import require
from curvrl.runs.checkpoint import read_checkpoint
from curvrl.runs.config import TrainConfig
from curvrl.runs.folder import LATEST
from curvrl.runs.model import build_agent, restore_policy

_WORLDS = 10
_SEED_OFFSET = 2**32  # training's seeds are all below this
_VIDEO_STEPS = 1000
_LONGEST_EPISODE = 30_000  # for environments without a time limit; Atari ends its own at 27,000


def evaluate(agent: Agent, config: TrainConfig, episodes: int, seed: int) -> dict[str, float]:
    with closing(_test_env(config, min(episodes, _WORLDS), seed)) as env:
        # Each world plays a fixed share: taking the first episodes to end would favour short ones.
        shares = [len(range(world, episodes, env.num_envs)) for world in range(env.num_envs)]
        endings = []
        for dones, infos in play(agent, env):
            for world in dones.nonzero()[0]:
                if shares[world] > 0:
                    shares[world] -= 1
                    endings.append(infos[world])
            if not any(shares):
                break
    if any(info["episode"]["l"] == _LONGEST_EPISODE for info in endings) and not _is_limited(config):
        warnings.warn(
            f"Evaluation cut episodes off at {_LONGEST_EPISODE:,} steps, since {config.env} has no time limit. "
            "Train with --env-options max_episode_steps=N to set one.",
            stacklevel=2,
        )
    returns = [info["episode"]["r"] for info in endings]
    result = {"mean_return": float(np.mean(returns)), "std_return": float(np.std(returns)), "episodes": episodes}
    if any("is_success" in info for info in endings):
        result["success_rate"] = float(np.mean([bool(info.get("is_success")) for info in endings]))
    return result


def record_video(agent: Agent, config: TrainConfig, episodes: int, seed: int, path: Path) -> None:
    """Film whole episodes, starting no new one after a thousand steps."""
    with closing(_test_env(config, 1, seed, render_mode="rgb_array")) as env:
        steps = play(agent, env)
        next(steps)
        require(isinstance(env.get_images()[0], np.ndarray), f"{config.env} draws no frames, so it has no video.")
        fps: Any = env.metadata.get("render_fps", 30)
        is_gif = path.suffix.lower() == ".gif"
        timing = {"duration": max(1000 / fps, 20), "loop": 0} if is_gif else {"fps": fps, "macro_block_size": 2}
        path.parent.mkdir(parents=True, exist_ok=True)
        with imageio.get_writer(path, **timing) as video:
            for step, (dones, _) in enumerate(steps):
                episodes -= dones[0]
                if dones[0] and (episodes == 0 or step >= _VIDEO_STEPS):
                    break
                video.append_data(np.asarray(env.get_images()[0]))


def play(agent: Agent, env: VecEnv) -> Iterator[tuple[np.ndarray, list[dict[str, Any]]]]:
    """The dones and infos of endless steps in a raw environment, starting with those of its reset."""
    normaliser = agent.get_vec_normalize_env()
    observations: Any = env.reset()
    yield np.zeros(env.num_envs, bool), env.reset_infos
    while True:
        seen = normaliser.normalize_obs(observations) if normaliser else observations
        observations, _, dones, infos = env.step(agent.predict(seen, deterministic=True)[0])
        yield dones, infos


@contextmanager
def saved_agent(path: Path) -> Iterator[tuple[Agent, TrainConfig]]:
    """The policy in a checkpoint file, or in a run folder's latest."""
    checkpoint = read_checkpoint(path / LATEST if path.is_dir() else path)
    config = TrainConfig.parse(checkpoint["config"])
    # Acting needs neither the provider, whose module may be gone, nor the device that it trained on.
    acting = config.model_copy(update={"provider": "cg", "provider_options": {}, "device": "cpu", "n_steps": 2})
    with closing(_test_env(config, 1, 0)) as env:
        agent = build_agent(acting.model_copy(update={"sub_sampling_factor": 1}), env)
        restore_policy(agent, checkpoint["agent"])
        yield agent, config


def _is_limited(config: TrainConfig) -> bool:
    return has_time_limit(config.env, config.env_options)


def _test_env(config: TrainConfig, count: int, seed: int, **options: Any) -> VecEnv:
    if not _is_limited(config):  # without its noise, a policy may walk into a wall for ever
        options["max_episode_steps"] = _LONGEST_EPISODE
    return make_vec_env(config.env, count, seed + _SEED_OFFSET, workers=1, env_kwargs=config.env_options | options)
