"""What an agent logs."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from curvrl.agents.update import Outcome

if TYPE_CHECKING:
    from curvrl.agents.agent import Agent


def note_episodes(agent: "Agent", endings: list[dict[str, Any]]) -> None:
    episodes, successes = agent.ep_info_buffer, agent.ep_success_buffer
    assert episodes is not None and successes is not None
    for info in endings:
        # Many environments speak of success only when there is one, so from the first on, silence is a failure.
        if info.get("is_success") is not None and not successes:
            successes.extend([False] * len(episodes))
        if info.get("is_success") is not None or (successes and ("episode" in info or not episodes)):
            successes.append(bool(info.get("is_success")))
        if "episode" in info:
            episodes.append(info["episode"])


def note_update(agent: "Agent", outcome: Outcome, bound: float, number: int) -> None:
    logger, buffer = agent.logger, agent.rollout_buffer
    numbers = {
        "train/is_line_search_success": float(outcome.refusal is None),
        "train/kl_divergence_loss": outcome.kl,
        "train/target_kl": bound,
        "train/gamma": buffer.gamma,
        "train/gae_lambda": buffer.gae_lambda,
        "train/policy_objective": outcome.gain,
        "train/step_cuts": outcome.cuts,
    }
    if getattr(agent.policy, "log_std", None) is not None:
        numbers["train/std"] = float(agent.policy.log_std.detach().exp().mean())
    for tag, value in (numbers | outcome.stats).items():
        logger.record(tag, value)
    logger.record("train/n_updates", number, exclude="tensorboard")
    logger.record("train/skip_reason", outcome.refusal)
    if outcome.refusal is None:
        del logger.name_to_value["train/skip_reason"], logger.name_to_excluded["train/skip_reason"]


def note_choices(agent: "Agent", sentences: dict[str, str]) -> None:
    for topic, sentence in sentences.items():
        agent.logger.record(f"choice/{topic}", sentence, exclude=("stdout", "log"))  # their table would cut it short
        if agent.verbose >= 1:
            print(sentence)


def dump(agent: "Agent", iteration: int) -> None:
    """The update's values stay in the logger, where SB3's callbacks read them during the next rollout."""
    logger, reported = agent.logger, defaultdict(list)
    for episode in agent.ep_info_buffer or ():
        for key, value in episode.get("info", {}).items():
            reported[key].append(value)
    for key, values in reported.items():
        logger.record(f"info/{key}", float(np.mean(values)))
    kept = {tag: value for tag, value in logger.name_to_value.items() if tag.startswith("train/")}
    excluded = dict(logger.name_to_excluded)
    agent.dump_logs(iteration)
    for tag, value in kept.items():
        logger.record(tag, value, excluded.get(tag))
