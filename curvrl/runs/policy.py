"""A trained run's policy, for use in the user's own program."""

from pathlib import Path
from typing import TYPE_CHECKING

from curvrl.agents.files.locating import locate
from curvrl.agents.files.numpy_policy import NumpyPolicy, read_numpy_policy

if TYPE_CHECKING:
    from curvrl.agents.agent import Agent
    from curvrl.envs.source import Source

__all__ = ["load_policy"]


class _TorchPolicy:
    """Offers only an agent's `predict`."""

    def __init__(self, agent: "Agent") -> None:
        self.predict = agent.predict


def load_policy(path: str | Path) -> NumpyPolicy | _TorchPolicy:
    """Load the policy from a run folder's latest checkpoint, a checkpoint or a saved zip.

    No code that the file names is run. A standard MLP or GRU is loaded without importing torch.
    """
    return read_numpy_policy(locate(Path(path))) or _TorchPolicy(open_model(Path(path))[0])


def open_model(path: Path) -> "tuple[Agent, Source | None]":
    """Load an agent that takes raw observations, and the source of its environment if the file names one."""
    from curvrl.agents.agent import TRPO
    from curvrl.agents.files.documents import load_for_inference

    agent = load_for_inference(TRPO, path)
    return agent, agent.source
