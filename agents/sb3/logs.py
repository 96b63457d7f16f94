"""What an agent logs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from curvrl.agents.natural_step.steps import Outcome
from curvrl.agents.trainer import Trainer
from curvrl.envs.pool.rollout import STAGGERED

#: The entries of an episode's record that hold named numbers, and the folder of their tags.
NAMED = {"info": "info", "terms": "reward"}


def note_episodes(agent: OnPolicyAlgorithm, endings: Iterable[dict[str, Any]]) -> None:
    episodes = agent.ep_info_buffer
    successes = agent.ep_success_buffer
    assert episodes is not None and successes is not None
    for info in (info for info in endings if STAGGERED not in info):
        # Many environments speak of success only when there is one, so from the first on, silence is a failure.
        if info.get("is_success") is not None and not successes:
            successes.extend([False] * len(episodes))
        if info.get("is_success") is not None or (successes and ("episode" in info or not episodes)):
            successes.append(bool(info.get("is_success")))
        if "episode" in info:
            episodes.append(info["episode"])


def note_update(agent: OnPolicyAlgorithm, trainer: Trainer, outcome: Outcome) -> None:
    logger = agent.logger
    schedule = trainer.schedule()
    limit = trainer.scheduler.limit
    numbers = {
        "train/is_line_search_success": float(bool(outcome.kl or outcome.gain)),
        "train/kl_divergence_loss": outcome.kl,
        "train/target_kl": schedule.kl_bound,
        "train/gamma": schedule.gamma,
        "train/gae_lambda": schedule.gae_lambda,
        "train/learning_rate": schedule.learning_rate,
        "train/policy_objective": outcome.gain,
        "train/step_cuts": outcome.cuts,
    }
    if schedule.recipe.gradient == "pathwise":
        samples = trainer.steps[1] - trainer.steps[0]
        numbers["train/update_ratio"] = schedule.actor_steps * schedule.critic_steps / max(samples, 1)
        if not trainer.task.n_continuous:
            numbers["rollout/exploration_rate"] = schedule.epsilon
        numbers["train/actor_is_waiting"] = float(trainer.is_waiting or schedule.steps < schedule.actor_starts)
    elif trainer.scheduler.is_inherited:
        numbers["train/actor_is_waiting"] = float(trainer.is_waiting)
    if (log_std := getattr(trainer.policy.network, "log_std", None)) is not None:
        numbers["train/std"] = float(log_std.detach().exp().mean())
    if schedule.recipe.cost_limit is not None:
        numbers |= {"train/cost_limit": schedule.recipe.cost_limit, "train/cost_multiplier": schedule.cost_multiplier}
        numbers |= {"rollout/ep_cost_mean": limit.episode_cost} if limit.episodes else {}
    for tag, value in (numbers | outcome.stats).items():
        logger.record(tag, value)
    logger.record("train/n_updates", trainer.updates, exclude="tensorboard")
    logger.record("train/skip_reason", outcome.refusal)
    if outcome.refusal is None:
        del logger.name_to_value["train/skip_reason"], logger.name_to_excluded["train/skip_reason"]


def note_choices(agent: OnPolicyAlgorithm, sentences: dict[str, str]) -> None:
    for topic, sentence in sentences.items():
        agent.logger.record(f"choice/{topic}", sentence, exclude=("stdout", "log"))  # their table would cut it short
        if agent.verbose >= 1:
            print(sentence)


def dump(agent: OnPolicyAlgorithm, iteration: int) -> None:
    """The update's values stay in the logger, where SB3's callbacks read them during the next rollout."""
    logger = agent.logger
    reported = defaultdict(list)
    for episode in agent.ep_info_buffer or ():
        for entry in NAMED.keys() & episode.keys():
            for key, value in episode[entry].items():
                reported[f"{NAMED[entry]}/{key}"].append(value)
    for tag, values in reported.items():
        logger.record(tag, float(np.mean(values)))
    kept = {tag: value for tag, value in logger.name_to_value.items() if tag.startswith("train/")}
    excluded = dict(logger.name_to_excluded)
    agent.dump_logs(iteration)
    for tag, value in kept.items():
        logger.record(tag, value, excluded.get(tag))
