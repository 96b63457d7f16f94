"""A trained run's policy, for use in the user's own program."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from curvrl.agents.agent import TRPO, Agent
from curvrl.agents.checkpoint import LATEST, is_saved_model, read_checkpoint
from curvrl.agents.saving import from_checkpoint, take_raw_observations
from curvrl.envs.source import Source
from curvrl.errors import require

__all__ = ["load_policy"]

# Acting needs neither the provider, whose module may be gone, nor the device that it trained on.
_ACTING: dict[str, Any] = {"provider": "cg"}


@dataclass(frozen=True)
class TrainedPolicy:
    _agent: Agent

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        """SB3's `predict`, for one raw observation or a batch of them."""
        return self._agent.predict(observation, state, episode_start, deterministic, action_masks)


def load_policy(path: str | Path) -> TrainedPolicy:
    """The policy in a checkpoint of `curvrl train`, or in a run folder's latest. It runs no pickle."""
    return TrainedPolicy(_open_checkpoint(Path(path))[0])


def open_model(path: Path) -> tuple[Agent, Source | None]:
    """An agent that takes raw observations, from a run, a checkpoint or a zip; and its environment, where it says."""
    if not (is_saved_model(path) and (path.is_file() or Path(f"{path}.zip").is_file())):
        return _open_checkpoint(path)
    agent = TRPO.load(path, device="cpu", custom_objects={"provider": "cg", "provider_options": {}}, **_ACTING)
    take_raw_observations(agent, path)
    return agent, None


def _open_checkpoint(path: Path) -> tuple[Agent, Source]:
    require(path.exists(), f"There is no checkpoint, run folder or saved model {path}.")
    checkpoint = read_checkpoint(path / LATEST if path.is_dir() else path)
    return from_checkpoint(TRPO, checkpoint, "cpu", _ACTING), Source.from_file(checkpoint["config"], path)
