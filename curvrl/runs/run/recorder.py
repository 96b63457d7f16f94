"""The callback that writes a run's events, checkpoints and status as it trains."""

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
from curvrl.runs.run.evaluation import evaluate, evaluate_in
from curvrl.runs.run.folder import BEST, LATEST, Status
from curvrl.runs.run.stopping import Stopper

CHECKPOINT_SECONDS = 10.0
_STATUS_SECONDS = 1.0
_UPDATES_BETWEEN_BESTS = 10


class Recorder(BaseCallback, KVWriter):
    """An SB3 callback and log writer that saves only between updates, when the agent's state is consistent."""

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
        self._unlogged_info_keys = set(config.log_info)
        self._saved_transitions = agent.trainer.buffer.total if agent.num_timesteps else 0  # already in the folder
        self._saved_at = self._status_written_at = -math.inf
        self._is_evaluation_due = False
        self._episode_before_evaluation = self._last_episode()
        is_new = not (folder / LATEST).exists()
        self._offline_steps = 0 if is_new and config.learn_offline else None  # None once nothing is left to do offline
        self._events = EventWriter(folder)
        agent.set_logger(Logger(None, [self]))
        if is_new:
            self._events.add_settings(flat_settings(config.model_dump(exclude={"workers", "code"})))

    def learn_offline(self) -> None:
        """Do the run's offline learning, unless its checkpoint already has the result."""
        if self._offline_steps is not None:
            self._show_status()
            self._agent.learn_offline(self._config.learn_offline)
            self._offline_steps = None

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        """Log an update's values, then checkpoint and evaluate if due. SB3's logger calls this after each update."""
        values = {tag: value for tag, value in key_values.items() if "tensorboard" not in key_excluded[tag]}
        if self._offline_steps is not None:
            with self._stopper.held():
                self._events.add(step, values)
            self._offline_steps = step
            self._show_status()
            return
        with self._stopper.held():
            self._events.add(step, {**values, SECONDS_TAG: self._seconds()})
            previous_step = self._steps
            self._steps = step
            self._updates += 1
        self._unlogged_info_keys -= {tag.removeprefix("info/") for tag in values}
        keep_every = self._config.keep_every
        if keep_every and previous_step // keep_every < step // keep_every:
            self._write_checkpoint(f"step-{step}.ckpt")
        eval_every = self._config.eval_every if self._config.eval_episodes else 0
        if eval_every and step < self._config.steps:
            self._evaluate_if_due(previous_step // eval_every < step // eval_every)
        elif not eval_every and self._updates % _UPDATES_BETWEEN_BESTS == 0:
            self._save_if_best()

    def _on_rollout_start(self) -> None:
        if time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
            self.save()
        self._show_status()

    def _show_status(self) -> None:
        status = self._status()
        self._report(status)
        if time.monotonic() - self._status_written_at >= _STATUS_SECONDS:
            status.write(self._folder)
            self._status_written_at = time.monotonic()

    def _on_step(self) -> bool:
        return not self._stopper.is_stopping  # in case the environment has swallowed the KeyboardInterrupt

    def save(self) -> Status:
        """Save the replay buffer and the latest checkpoint. Unfinished offline learning has none, and starts again."""
        if self._offline_steps is not None:
            return self._status()
        replay_buffer = self._agent.trainer.buffer
        if replay_buffer.buffer_size:  # saved first, so that no checkpoint refers to transitions that are not on disk
            self._saved_transitions = save_replay(replay_buffer, self._folder, self._saved_transitions)
        self._write_checkpoint(LATEST)
        self._saved_at = time.monotonic()
        return self._status()

    def finish(self) -> Status:
        """Save, run the final evaluation, and make sure that a best checkpoint exists."""
        status = self.save()
        if self._unlogged_info_keys and status.training_return is not None:
            warnings.warn(
                f"No info held {', '.join(sorted(self._unlogged_info_keys))}, so --log-info logged nothing of it.",
                stacklevel=2,
            )
        evaluation = self._evaluate() if self._config.eval_episodes else None
        by_evaluation = evaluation is not None and self._config.eval_every
        self._save_if_best(evaluation if by_evaluation else None)
        if not (self._folder / BEST).exists():  # no episode has ended
            self._write_checkpoint(BEST)
        return dataclasses.replace(status, finished=True, evaluation=evaluation)

    def close(self) -> None:
        self._events.close()

    @property
    def _shares_env(self) -> bool:
        """Whether evaluation runs in the training environment. A single one may be a device that allows no second."""
        return self._config.n_envs == 1

    def _evaluate_if_due(self, has_become_due: bool) -> None:
        """Run a periodic evaluation, and keep the policy if it is the best.

        An evaluation in the training environment cuts the current episode short. So it waits until an episode has
        ended since the last one, or training might never see the end of an episode.
        """
        self._is_evaluation_due |= has_become_due
        if self._shares_env and self._last_episode() is self._episode_before_evaluation:
            if has_become_due:
                warnings.warn(
                    "With one environment, each evaluation waits until a training episode has ended. "
                    "Raise --eval-every, or shorten the episodes with --env-options max_episode_steps=N.",
                    stacklevel=2,
                )
        elif self._is_evaluation_due:
            self._is_evaluation_due = False
            self._save_if_best(self._evaluate())
            if self._shares_env:
                self._restart_training_episode()

    def _restart_training_episode(self) -> None:
        """Start a new episode after an evaluation, with a seed that neither training nor evaluation has used."""
        trainer = self._agent.trainer
        assert trainer.collector is not None
        env = trainer.collector.env
        env.seed(int(np.random.SeedSequence([self._config.seed, self._steps]).generate_state(1)[0]))
        trainer.start_episodes(env, env.reset())
        self._episode_before_evaluation = self._last_episode()

    def _last_episode(self) -> Any:
        episodes = self._agent.ep_info_buffer
        return episodes[-1] if episodes else None

    def _evaluate(self) -> dict[str, float]:
        config = self._config
        if self._shares_env:
            assert self._agent.env is not None
            result = evaluate_in(self._agent.env.unwrapped, self._agent, config, config.eval_episodes, config.seed)
        else:
            result = evaluate(self._agent, config, config.eval_episodes, config.seed)
        tags = {"mean_return": "eval/mean_reward", "success_rate": "eval/success_rate", "mean_cost": "eval/mean_cost"}
        tags |= {"win_rate": "eval/win_rate", "loss_rate": "eval/loss_rate"}
        values = {tag: result[name] for name, tag in tags.items() if name in result}
        self._events.add(self._steps, {**values, SECONDS_TAG: self._seconds()})
        return result

    def _save_if_best(self, evaluation: dict[str, float] | None = None) -> None:
        """Write the best checkpoint if the return, in `evaluation` or else in training, is the best so far.

        A policy that meets the cost limit beats any that does not. One that was calibrated to it beats all others,
        since the highest return among those that only seem to meet it is likely to come from exceeding it.
        """
        score = evaluation["mean_return"] if evaluation else self._training_return()
        limit = self._agent.cost_limit
        if score is None:
            return
        rank: Any = score
        if limit is not None:
            cost_limit = self._agent.trainer.cost_limit
            cost = evaluation["mean_cost"] if evaluation else cost_limit.deterministic_cost
            standing = 1 if cost_limit.is_calibrated_to(limit) else min(limit - cost, 0)
            rank = [standing, score]  # compared by the cost first, then by the return
        # A player goes on improving after it wins every game against the random one.
        is_later_equal = self._agent.env_properties.takes_turns and rank == self._best_score
        if self._best_score is None or rank > self._best_score or is_later_equal:
            self._best_score = rank
            self._write_checkpoint(BEST)

    def _write_checkpoint(self, name: str) -> None:
        progress = {"steps": self._steps, "seconds": self._seconds(), "best_score": self._best_score}
        write_checkpoint(self._folder / name, self._agent, self._config.plain(), **progress)

    def _status(self) -> Status:
        return Status(
            self._steps,
            self._config.steps,
            self._seconds(),
            self._training_return(),
            reward_per_step=self._agent.reward_per_step,
            offline=None if self._offline_steps is None else (self._offline_steps, self._config.learn_offline),
        )

    def _training_return(self) -> float | None:
        episodes = self._agent.ep_info_buffer
        return float(np.mean([episode["r"] for episode in episodes])) if episodes else None

    def _seconds(self) -> float:
        return time.monotonic() - self._started
