"""A trained run's policy, for use in the user's own program."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from curvrl.agents.agent import TRPO, Agent
from curvrl.agents.files.documents import load_for_inference
from curvrl.envs.source import Source

__all__ = ["load_policy"]


@dataclass(frozen=True)
class TrainedPolicy:
    """A loaded policy that offers only `predict`."""

    _agent: Agent

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """SB3's `predict`, for one raw observation, a batch of them, or a dict of them by agent."""
        return self._agent.predict(observation, state, episode_start, deterministic, action_masks)


def load_policy(path: str | Path) -> TrainedPolicy:
    """Load the policy from a run folder's latest checkpoint, a checkpoint or a saved zip.

    No code that the file names is run.
    """
    return TrainedPolicy(open_model(Path(path))[0])


def open_model(path: Path) -> tuple[Agent, Source | None]:
    """Load an agent that takes raw observations, and the source of its environment if the file names one."""
    agent = load_for_inference(TRPO, path)
    return agent, agent.source
