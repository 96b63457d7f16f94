"""Playing a policy's most likely actions: for its raw returns, for a video, or in a window."""

import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from curvrl.agents.agent import Agent
from curvrl.agents.collect.collector import has_masks
from curvrl.agents.policy.predicting import predict
from curvrl.agents.policy.spaces import require_same_spaces
from curvrl.envs.source import Source
from curvrl.envs.worlds.batches import number
from curvrl.errors import TrainingError, require
from curvrl.runs.run.video import write_video

_WORLDS = 10
_SEED_OFFSET = 2**32  # training's seeds are all below this
_VIDEO_STEPS = 1000
_LONGEST_EPISODE = 30_000  # for environments without a time limit; Atari ends its own at 27,000


def evaluate(agent: Agent, source: Source, episodes: int, seed: int) -> dict[str, float]:
    with closing(_test_env(source, min(episodes, _WORLDS), seed)) as env:
        # Each world plays a fixed share: taking the first episodes to end would favour short ones.
        shares = [len(range(world, episodes, env.num_envs)) for world in range(env.num_envs)]
        endings = []
        time_limit = env.time_limit
        for ended in _play(agent, env):
            for world, info in ended.items():
                if shares[world] > 0:
                    shares[world] -= 1
                    endings.append(info)
            if not any(shares):
                break
    if (
        any(info["episode"]["l"] * source.action_repeat >= _LONGEST_EPISODE for info in endings)
        and "max_episode_steps" not in source.env_options
        and time_limit * source.action_repeat < _LONGEST_EPISODE + source.action_repeat
    ):
        warnings.warn(
            f"Evaluation cut episodes off at {_LONGEST_EPISODE:,} steps, since {source.env} has no time limit. "
            "Set one with --env-options max_episode_steps=N.",
            stacklevel=2,
        )
    returns = [info["episode"]["r"] for info in endings]
    result = {"mean_return": float(np.mean(returns)), "std_return": float(np.std(returns)), "episodes": episodes}
    if agent.ep_success_buffer or any("is_success" in info for info in endings):
        result["success_rate"] = float(np.mean([bool(info.get("is_success")) for info in endings]))
    if agent.cost_limit is not None:
        result |= {
            "mean_cost": float(np.mean([info["episode_cost"] for info in endings])),
            "cost_limit": agent.cost_limit,
        }
    return result


def require_render_mode(source: Source, mode: str) -> None:
    if mode == "human" and sys.platform == "linux":
        has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        require(has_display, "There is no display to open a window on. Film the policy instead, with --video FILE.")
    with closing(source.worlds(1, 0)) as env:
        modes = list(env.metadata.get("render_modes") or ())
    other = {"human": ("rgb_array", "--video FILE"), "rgb_array": ("human", "--watch")}[mode]
    require(
        mode in modes,
        f"{source.env} has no render mode {mode!r}, but {modes}." + (f" Use {other[1]}." if other[0] in modes else ""),
    )


def record_video(agent: Agent, source: Source, episodes: int, seed: int, path: Path) -> None:
    """Film whole episodes, starting no new one after a thousand steps."""

    def frames(left: int) -> Iterator[np.ndarray]:
        for step, ended in enumerate(_play(agent, env)):
            left -= len(ended)
            if ended and (left == 0 or step >= _VIDEO_STEPS):
                return
            frame = env.get_images()[0]
            require(isinstance(frame, np.ndarray), f"{source.env} draws no frames, so it has no video.")
            yield frame

    with closing(_test_env(source, 1, seed, render_mode="rgb_array")) as env:
        write_video(path, frames(episodes), _decisions_per_second(env))


def watch(agent: Agent, source: Source, episodes: int, seed: int) -> None:
    """Play in the environment's own window, no faster than real time."""
    with closing(_test_env(source, 1, seed, render_mode="human")) as env:
        pause = 1 / _decisions_per_second(env)
        shown = time.monotonic()
        for ended in _play(agent, env):
            episodes -= len(ended)
            if episodes == 0:
                break
            time.sleep(max(shown + pause - time.monotonic(), 0))
            shown = time.monotonic()


def _decisions_per_second(env: Any) -> float:
    return (env.metadata.get("render_fps") or 30) / env.action_repeat


def _play(agent: Agent, env: Any) -> Iterator[dict[int, dict[str, Any]]]:
    """For the reset and then for each of endless steps, the infos of the worlds whose episode has ended."""
    require_same_spaces(agent, env)
    agent.bypass_normalisers(env)
    observations = env.reset()
    is_masked = has_masks(env, agent.trainer.policy.parts)
    ages = np.zeros(env.num_envs, int)
    longest = 2 * max(_LONGEST_EPISODE, env.time_limit or 0)
    state = None
    dones = np.ones(env.num_envs, bool)
    costs = np.zeros(env.num_envs)
    yield {}
    while ages.max() <= longest:
        masks = env.action_masks() if is_masked else None
        actions, state = predict(agent.trainer.policy, observations, state, dones, True, masks)
        observations, _, dones, infos = env.step(actions)
        for world, info in enumerate(infos) if agent.cost_limit is not None else ():
            require(
                "cost" in info or "idle" in info, 'This policy has a cost_limit, but the steps give no info["cost"].'
            )
            info["episode_cost"] = costs[world] = costs[world] + number(info.get("cost", 0), 'info["cost"]')
        costs[dones] = 0
        ended = {world: info for world, info in enumerate(infos) if "episode" in info}
        ages += 1
        ages[list(ended)] = 0
        yield ended
    raise TrainingError(
        f"The environment's Monitor saw no episode end in {longest:,} steps. Put a time limit inside it."
    )


def _test_env(source: Source, count: int, seed: int, **options: Any) -> Any:
    def make(**more: Any) -> Any:
        changes = {"workers": 1, "env_options": source.env_options | options | more}
        return source.model_copy(update=changes).worlds(count, seed + _SEED_OFFSET)

    if (env := make()).time_limit is not None:
        return env
    env.close()
    return make(max_episode_steps=_LONGEST_EPISODE)  # without its noise, a policy may walk into a wall for ever
