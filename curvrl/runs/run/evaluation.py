"""Running a policy's deterministic actions: to measure its raw returns, to record a video, or in a window."""

import math
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from curvrl.agents.agent import Agent
from curvrl.agents.collect.collector import has_masks
from curvrl.agents.policy.spaces import require_same_spaces
from curvrl.agents.sb3.own_env import add_state_if_asked
from curvrl.envs.multiagent.roster import copy_count, roster_of, rows_per_copy
from curvrl.envs.multiagent.turns import LAST_FRAME_KEY
from curvrl.envs.source import Source
from curvrl.envs.worlds.base import env_seeds
from curvrl.envs.worlds.batches import number
from curvrl.errors import TrainingError, require
from curvrl.runs.run.players import Match, Opponent, Solo, Team
from curvrl.runs.run.video import write_video

_MAX_ENVS = 10
_SEED_OFFSET = 2**32  # training's seeds are all below this
_VIDEO_STEPS = 1000
_LONGEST_EPISODE = 30_000  # for environments without a time limit; Atari ends its own at 27,000


def evaluate(agent: Agent, source: Source, episodes: int, seed: int) -> dict[str, float]:
    """Open the environment, evaluate the policy in it, and close it."""
    with closing(make_eval_env(source, copies_for(agent, episodes), seed)) as env:
        return evaluate_in(env, agent, source, episodes, seed)


def copies_for(agent: Agent, episodes: int) -> int:
    """How many copies of the agent's own environment to evaluate in. One that trained alone may be a real device."""
    return 1 if agent.recipe.n_envs == 1 else min(episodes, _MAX_ENVS)


def make_eval_env(source: Source, count: int, seed: int, **options: Any) -> Any:
    """Build `count` environments in this process, with evaluation seeds and these further options."""
    changes = {"workers": 1, "env_options": source.env_options | options}
    return source.model_copy(update=changes).make_envs(count, seed + _SEED_OFFSET)


def evaluate_in(
    env: Any, agent: Agent, source: Source, episodes: int, seed: int, opponent: Opponent | None = None
) -> dict[str, float]:
    """Play `episodes` episodes and return the mean and deviation of the returns, with any success rate and cost.

    `env` is a `ShardedVecEnv` that was made from `source`. It is seeded and reset, and stays open. In a turn-based
    game the policy plays each agent in turn against `opponent`, which by default moves at random.
    """
    n_copies = copy_count(env)
    # A single environment takes the seeds of all the copies in turn, so that it plays the episodes that they would.
    n_seeds = min(episodes, _MAX_ENVS) if n_copies == 1 else n_copies
    seeds = env_seeds(seed + _SEED_OFFSET, n_seeds)
    # Each seed gets a fixed number of episodes: taking the first to end would favour short ones.
    episodes_per_seed = [len(range(seed_index, episodes, n_seeds)) for seed_index in range(n_seeds)]
    final_infos = []
    with _time_limited(env):
        for first in range(0, n_seeds, n_copies):
            turn = slice(first, first + n_copies)
            env.seed_each(seeds[turn])
            steps = _play(agent, env, opponent, seeds[turn], first)
            final_infos += _play_episodes(steps, episodes_per_seed[turn])
    if (
        env.time_limit is None
        and "max_episode_steps" not in source.env_options
        and any(info["episode"]["l"] * source.action_repeat >= _LONGEST_EPISODE for info in final_infos)
    ):
        warnings.warn(
            f"Evaluation cut episodes off at {_LONGEST_EPISODE:,} steps, since {source.env} has no time limit. "
            "Set one with --env-options max_episode_steps=N.",
            stacklevel=2,
        )
    returns = [info["episode"]["r"] for info in final_infos]
    result = {"mean_return": float(np.mean(returns)), "std_return": float(np.std(returns)), "episodes": episodes}
    if agent.ep_success_buffer or any("is_success" in info for info in final_infos):
        successes = [info["episode"].get("success_rate", bool(info.get("is_success"))) for info in final_infos]
        result["success_rate"] = float(np.mean(successes))
    if agent.env_properties.takes_turns:
        margins = np.array([info["episode"]["margin"] for info in final_infos])
        result |= {"win_rate": float(np.mean(margins > 0)), "loss_rate": float(np.mean(margins < 0))}
    if agent.cost_limit is not None:
        result |= {
            "mean_cost": float(np.mean([info["episode_cost"] for info in final_infos])),
            "cost_limit": agent.cost_limit,
        }
    return result


def require_display() -> None:
    has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    require(has_display, "There is no display to open a window on. Film the policy instead, with --video FILE.")


def require_render_mode(env: Any, source: Source, mode: str) -> None:
    """Raise a `UserError` unless the environment can render in `mode`, suggesting the other mode if it has that."""
    modes = list(env.metadata.get("render_modes") or ())
    other_mode, other_flag = {"human": ("rgb_array", "--video FILE"), "rgb_array": ("human", "--watch")}[mode]
    hint = f" Use {other_flag}." if other_mode in modes else ""
    require(mode in modes, f"{source.env} has no render mode {mode!r}, but {modes}.{hint}")


def record_video(
    agent: Agent, source: Source, episodes: int, seed: int, path: Path, opponent: Opponent | None = None
) -> None:
    """Record whole episodes to a video file, starting no new one after `_VIDEO_STEPS` steps."""

    def frames(episodes_left: int) -> Iterator[np.ndarray]:
        for step, ended in enumerate(_play(agent, env, opponent, [seed])):
            episodes_left -= len(ended)
            yield from (info[LAST_FRAME_KEY] for info in ended.values() if LAST_FRAME_KEY in info)
            if ended and (episodes_left == 0 or step >= _VIDEO_STEPS):
                return
            frame = env.get_images()[0]
            require(isinstance(frame, np.ndarray), f"{source.env} draws no frames, so it has no video.")
            yield frame

    with closing(make_eval_env(source, 1, seed, render_mode="rgb_array")) as env, _time_limited(env):
        if agent.env_properties.takes_turns:
            env.set_attr("keeps_last_frame", True)
        write_video(path, frames(episodes), _decisions_per_second(env))


def watch(agent: Agent, source: Source, episodes: int, seed: int, opponent: Opponent | None = None) -> None:
    """Play in the environment's own window, no faster than real time."""
    with closing(make_eval_env(source, 1, seed, render_mode="human")) as env, _time_limited(env):
        step_seconds = 1 / _decisions_per_second(env)
        last_frame_time = time.monotonic()
        for ended in _play(agent, env, opponent, [seed]):
            episodes -= len(ended)
            if episodes == 0:
                break
            time.sleep(max(last_frame_time + step_seconds - time.monotonic(), 0))
            last_frame_time = time.monotonic()


def _decisions_per_second(env: Any) -> float:
    return (env.metadata.get("render_fps") or 30) / env.action_repeat


def _play_episodes(steps: Iterator[dict[int, dict[str, Any]]], counts: list[int]) -> list[dict[str, Any]]:
    """Play as many episodes in each environment as `counts` says, and return their last infos."""
    episodes_left = list(counts)
    final_infos = []
    for ended in steps:
        for env_index, info in ended.items():
            if episodes_left[env_index] > 0:
                episodes_left[env_index] -= 1
                final_infos.append(info)
        if not any(episodes_left):
            break
    return final_infos


def _play(
    agent: Agent, env: Any, opponent: Opponent | None, seeds: Sequence[int], first_copy: int = 0
) -> Iterator[dict[int, dict[str, Any]]]:
    """Step the policy indefinitely, yielding the infos of the episodes that just ended, by the environment's copy.

    The first item, for the reset, is empty. `seeds` are for each copy's random opponent, and `first_copy` is the
    number of copies that have been played before these.
    """
    add_state_if_asked(env, agent.critic_only)
    require_same_spaces(agent, env, has_normaliser_space=agent.env_properties.has_normaliser_space)
    agent.bypass_normalisers(env)
    observations = env.reset()
    policy = agent.trainer.policy
    roster = roster_of(env)
    players: Solo | Match = Team(policy) if roster else Solo(policy)
    if roster and roster.takes_turns:
        players = Match(policy, env, opponent, seeds, range(first_copy, first_copy + len(seeds)))
    is_masked = has_masks(env, policy.parts)
    episode_lengths = np.zeros(copy_count(env), int)
    max_length = 2 * max(_LONGEST_EPISODE, env.time_limit or 0)
    costs = np.zeros(env.num_envs)
    yield {}
    while episode_lengths.max() <= max_length:
        masks = env.action_masks() if is_masked else None
        observations, _, dones, infos = env.step(players.act(observations, masks))
        players.follow(dones, infos)
        if agent.cost_limit is not None:
            for env_index, info in enumerate(infos):
                require(
                    "cost" in info or "idle" in info,
                    'This policy has a cost_limit, but the steps give no info["cost"].',
                )
                episode_cost = costs[env_index] + number(info.get("cost", 0), 'info["cost"]')
                info["episode_cost"] = episode_cost
                costs[env_index] = episode_cost
        costs[dones] = 0
        ended = {index // rows_per_copy(env): info for index, info in enumerate(infos) if "episode" in info}
        episode_lengths += 1
        episode_lengths[list(ended)] = 0
        yield ended
    raise TrainingError(
        f"The environment's Monitor saw no episode end in {max_length:,} steps. Put a time limit inside it."
    )


@contextmanager
def _time_limited(env: Any) -> Iterator[None]:
    """Give `env` a time limit for a while if it has none, since a deterministic policy may never end an episode."""
    if env.has_attr("allow_early_resets"):  # without this, SB3's Monitor refuses to have an episode cut short
        env.set_attr("allow_early_resets", True)
    if env.time_limit is None:
        env.cut_episodes_at(math.ceil(_LONGEST_EPISODE / env.action_repeat))
    yield
    env.cut_episodes_at(None)
