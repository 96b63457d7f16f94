"""A trained run's policy, for use in the user's own program."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from curvrl.agents.base import Agent
from curvrl.runs.evaluation import saved_agent

__all__ = ["load_policy"]


@dataclass(frozen=True)
class TrainedPolicy:
    _agent: Agent

    def predict(
        self, observation: Any, state: Any = None, episode_start: np.ndarray | None = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """SB3's `predict`, for one raw observation or a batch of them."""
        normaliser = self._agent.get_vec_normalize_env()
        seen = normaliser.normalize_obs(observation) if normaliser else observation
        return self._agent.predict(seen, state, episode_start, deterministic)


def load_policy(path: str | Path) -> TrainedPolicy:
    """The policy in a checkpoint of `curvrl train`, or in a run folder's latest, with its observation statistics."""
    with saved_agent(Path(path)) as (agent, _):
        return TrainedPolicy(agent)
