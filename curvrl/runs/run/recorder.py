"""What a run leaves in its folder as it trains: events, checkpoints and status."""

import dataclasses
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger

from curvrl.agents.agent import Agent
from curvrl.agents.files.documents import write_checkpoint
from curvrl.agents.files.replay import save_replay
from curvrl.common.events import SECONDS_TAG, EventWriter
from curvrl.common.settings import flat_settings
from curvrl.runs.run.config import TrainConfig
from curvrl.runs.run.evaluation import evaluate
from curvrl.runs.run.folder import BEST, LATEST, Status
from curvrl.runs.run.stopping import Stopper

CHECKPOINT_SECONDS = 10.0
_STATUS_SECONDS = 1.0
_UPDATES_BETWEEN_BESTS = 10


class Recorder(BaseCallback, KVWriter):
    """Acts between updates, where the agent's state is whole."""

    needs_each_step = False

    def __init__(
        self,
        agent: Agent,
        config: TrainConfig,
        folder: Path,
        report: Callable[[Status], None],
        stopper: Stopper,
        seconds_before: float = 0.0,
        best_score: Any = None,
    ) -> None:
        super().__init__()
        self._stopper = stopper
        self._updates = agent.trainer.updates
        self._agent = agent
        self._config = config
        self._folder = folder
        self._report = report
        self._steps = agent.num_timesteps  # of whole updates only
        self._started = time.monotonic() - seconds_before
        self._best_score = best_score
        self._unseen = set(config.log_info)
        self._replayed = agent.trainer.buffer.total if agent.num_timesteps else 0  # rows that are in the folder
        self._saved_at = self._told_at = -math.inf
        self._events = EventWriter(folder)
        agent.set_logger(Logger(None, [self]))
        if self._steps == 0:
            self._events.add_settings(flat_settings(config.model_dump(exclude={"workers", "code"})))

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        """Called by SB3's logger after each update."""
        values = {tag: value for tag, value in key_values.items() if "tensorboard" not in key_excluded[tag]}
        with self._stopper.held():
            self._events.add(step, {**values, SECONDS_TAG: self._seconds()})
            before, self._steps, self._updates = self._steps, step, self._updates + 1
        self._unseen -= {tag.removeprefix("info/") for tag in values}
        if (every := self._config.keep_every) and before // every < step // every:
            self._write_checkpoint(f"step-{step}.ckpt")
        every = self._config.eval_every if self._config.eval_episodes else 0
        if every and before // every < step // every and step < self._config.steps:
            self._keep_if_best(self._evaluate())
        elif not every and self._updates % _UPDATES_BETWEEN_BESTS == 0:
            self._keep_if_best()

    def _on_rollout_start(self) -> None:
        if time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
            self.save()
        status = self._status()
        self._report(status)
        if time.monotonic() - self._told_at >= _STATUS_SECONDS:
            status.write(self._folder)
            self._told_at = time.monotonic()

    def _on_step(self) -> bool:
        return not self._stopper.is_stopping  # where the environment has swallowed the interruption

    def save(self) -> Status:
        if (
            memory := self._agent.trainer.buffer
        ).size:  # first, so that no checkpoint counts on rows that are not there
            self._replayed = save_replay(memory, self._folder, self._replayed)
        self._write_checkpoint(LATEST)
        self._saved_at = time.monotonic()
        return self._status()

    def finish(self) -> Status:
        status = self.save()
        if self._unseen and status.training_return is not None:
            warnings.warn(
                f"No info held {', '.join(sorted(self._unseen))}, so --log-info logged nothing of it.", stacklevel=2
            )
        evaluation = self._evaluate() if self._config.eval_episodes else None
        by_evaluation = evaluation is not None and self._config.eval_every
        self._keep_if_best(evaluation if by_evaluation else None)
        if not (self._folder / BEST).exists():  # no episode has ended
            self._write_checkpoint(BEST)
        return dataclasses.replace(status, finished=True, evaluation=evaluation)

    def close(self) -> None:
        self._events.close()

    def _evaluate(self) -> dict[str, float]:
        result = evaluate(self._agent, self._config, self._config.eval_episodes, self._config.seed)
        tags = {"mean_return": "eval/mean_reward", "success_rate": "eval/success_rate", "mean_cost": "eval/mean_cost"}
        values = {tag: result[name] for name, tag in tags.items() if name in result}
        self._events.add(self._steps, {**values, SECONDS_TAG: self._seconds()})
        return result

    def _keep_if_best(self, evaluation: dict[str, float] | None = None) -> None:
        """By that evaluation, or else by training. One that keeps the cost limit beats any that does not."""
        score = evaluation["mean_return"] if evaluation else self._training_return()
        limit = self._agent.cost_limit
        if score is None:
            return
        rank: Any = score
        if limit is not None:
            rank = [
                min(
                    limit
                    - (evaluation["mean_cost"] if evaluation else self._agent.trainer.scheduler.limit.episode_cost),
                    0,
                ),
                score,
            ]
        if self._best_score is None or rank > self._best_score:
            self._best_score = rank
            self._write_checkpoint(BEST)

    def _write_checkpoint(self, name: str) -> None:
        run = {"steps": self._steps, "seconds": self._seconds(), "best_score": self._best_score}
        write_checkpoint(self._folder / name, self._agent, self._config.plain(), **run)

    def _status(self) -> Status:
        return Status(
            self._steps,
            self._config.steps,
            self._seconds(),
            self._training_return(),
            reward_per_step=self._agent.reward_per_step,
        )

    def _training_return(self) -> float | None:
        episodes = self._agent.ep_info_buffer
        return float(np.mean([episode["r"] for episode in episodes])) if episodes else None

    def _seconds(self) -> float:
        return time.monotonic() - self._started
