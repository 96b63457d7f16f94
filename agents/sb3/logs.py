"""The metrics that an agent writes to SB3's logger."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import configure_logger

from curvrl.agents.natural_step.steps import Outcome
from curvrl.agents.trainer import Trainer
from curvrl.envs.pool.rollout import STAGGERED

#: The entries of an episode's record that are dicts of numbers, and the prefix of their log tags.
EPISODE_TAG_PREFIXES = {"info": "info", "terms": "reward"}


def record_episodes(agent: OnPolicyAlgorithm, endings: Iterable[dict[str, Any]]) -> None:
    """Add finished episodes to SB3's episode and success buffers. Early resets are left out."""
    episodes = agent.ep_info_buffer
    successes = agent.ep_success_buffer
    assert episodes is not None and successes is not None
    for info in (info for info in endings if STAGGERED not in info):
        # Many environments set `is_success` only on success. Once one has, an episode without it counts as a failure.
        if info.get("is_success") is not None and not successes:
            successes.extend([False] * len(episodes))
        if info.get("is_success") is not None or (successes and ("episode" in info or not episodes)):
            successes.append(bool(info.get("is_success")))
        if "episode" in info:
            episodes.append(info["episode"])


def record_update(agent: OnPolicyAlgorithm, trainer: Trainer, outcome: Outcome) -> None:
    """Record the metrics of one update."""
    logger = agent.logger
    schedule = trainer.schedule()
    limit = trainer.scheduler.limit
    metrics = {
        "train/is_line_search_success": float(bool(outcome.kl or outcome.gain)),
        "train/kl_divergence_loss": outcome.kl,
        "train/target_kl": schedule.kl_bound,
        "train/gamma": schedule.gamma,
        "train/gae_lambda": schedule.gae_lambda,
        "train/learning_rate": schedule.learning_rate,
        "train/policy_objective": outcome.gain,
        "train/step_cuts": outcome.backtracks,
    }
    if schedule.recipe.gradient == "pathwise":
        samples = trainer.steps[1] - trainer.steps[0]
        metrics["train/update_ratio"] = schedule.actor_steps * schedule.critic_steps / max(samples, 1)
        if not trainer.task.n_continuous:
            metrics["rollout/exploration_rate"] = schedule.epsilon
        has_started = schedule.steps >= max(schedule.actor_starts, schedule.learning_starts)
        metrics["train/actor_is_waiting"] = float(trainer.is_waiting or not has_started)
    elif trainer.scheduler.is_inherited:
        metrics["train/actor_is_waiting"] = float(trainer.is_waiting)
    if (log_std := getattr(trainer.policy.network, "log_std", None)) is not None:
        metrics["train/std"] = float(log_std.detach().exp().mean())
    if schedule.recipe.cost_limit is not None:
        metrics |= {"train/cost_limit": schedule.recipe.cost_limit, "train/cost_multiplier": schedule.cost_multiplier}
        metrics["rollout/deterministic_cost"] = trainer.cost_limit.deterministic_cost
        metrics["train/is_calibrating"] = float(trainer.cost_limit.calibration is not None)
        if limit.episodes:
            metrics["rollout/ep_cost_mean"] = float(np.mean(limit.episodes))
    for tag, value in (metrics | outcome.stats).items():
        logger.record(tag, value)
    logger.record("train/n_updates", trainer.updates, exclude="tensorboard")
    logger.record("train/skip_reason", outcome.refusal)
    if outcome.refusal is None:
        del logger.name_to_value["train/skip_reason"], logger.name_to_excluded["train/skip_reason"]


def record_choices(agent: OnPolicyAlgorithm, sentences: dict[str, str]) -> None:
    """Record the sentences that explain automatic choices, and print them if the agent is verbose."""
    for topic, sentence in sentences.items():
        agent.logger.record(f"choice/{topic}", sentence, exclude=("stdout", "log"))  # their tables truncate text
        if agent.verbose >= 1:
            print(sentence)


def dump(agent: OnPolicyAlgorithm, iteration: int) -> None:
    """Write the logs. The `train/` values stay in the logger, where SB3's callbacks read them in the next rollout."""
    logger = agent.logger
    values_by_tag = defaultdict(list)
    for episode in agent.ep_info_buffer or ():
        for entry in EPISODE_TAG_PREFIXES.keys() & episode.keys():
            for key, value in episode[entry].items():
                values_by_tag[f"{EPISODE_TAG_PREFIXES[entry]}/{key}"].append(value)
    for tag, values in values_by_tag.items():
        logger.record(tag, float(np.mean(values)))
    train_metrics = {tag: value for tag, value in logger.name_to_value.items() if tag.startswith("train/")}
    excluded = dict(logger.name_to_excluded)
    agent.dump_logs(iteration)
    for tag, value in train_metrics.items():
        logger.record(tag, value, excluded.get(tag))


def start_offline(agent: OnPolicyAlgorithm) -> None:
    """Give the agent a logger for `learn_offline`, unless the user has set one."""
    if not agent._custom_logger:
        agent._logger = configure_logger(agent.verbose, agent.tensorboard_log, f"{type(agent).__name__}_offline")
    agent.logger.name_to_value.clear()  # a `learn` leaves its last values, which would be logged at gradient steps
    agent.logger.name_to_excluded.clear()


def dump_offline(agent: OnPolicyAlgorithm, stats: dict[str, float], gradient_steps: int) -> None:
    """Write the learner's metrics under `offline/`, since their steps are the critic's and not the environment's."""
    for tag, value in stats.items():
        agent.logger.record(tag.replace("train/", "offline/"), value)
    agent.logger.dump(gradient_steps)
