"""Those whom the policy plays besides itself: a random player, and its own earlier weights."""

from collections import deque
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe.constants import SELF_PLAY
from curvrl.envs.pool.actor import Actor

OpponentKind = Literal["itself", "random", "snapshots"]


class RandomActor(Actor):
    """Takes each legal action with the same probability, whatever noise it is given."""

    def __init__(self, policy: Policy, rng: np.random.Generator) -> None:
        parts = policy.parts
        widths = np.maximum(parts.high - parts.low, np.finfo(np.float32).tiny)
        super().__init__(policy.encoder, (0, 1, np.inf), (), parts, np.log(widths))
        self._rng = rng

    def act(self, observations: Any, state: Any, noise: np.ndarray | None, masks: Any) -> tuple[Any, ...]:
        return super().act(observations, state, self._rng.uniform(-0.5, 0.5, (len(state), self.parts.outputs)), masks)

    def network_outputs(self, observations: Any, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The middle of each continuous action's range, and equal logits."""
        parts = self.parts
        outputs = np.zeros((len(state), parts.outputs))
        outputs[:, : parts.n_continuous] = parts.middle[: parts.n_continuous]
        return outputs, state


class League:
    """The snapshots of a run, and the latest results against each kind of opponent.

    A policy that only ever plays itself can forget how to beat its earlier selves, and so go in circles.

    Attributes:
        snapshots: weights without the critic's, evenly spread over the run so far, oldest first.
    """

    def __init__(self) -> None:
        self.snapshots: list[dict[str, Tensor]] = []
        self._interval = SELF_PLAY.first_snapshot_interval
        self._next_snapshot = 0
        self._results: dict[OpponentKind, deque[tuple[float, float]]] = {}

    def take_snapshot_if_due(self, network: nn.Module, steps: int) -> None:
        if steps < self._next_snapshot and self.snapshots:
            return
        weights = network.state_dict().items()
        self.snapshots.append({name: value.cpu().clone() for name, value in weights if "critic" not in name})
        if len(self.snapshots) > SELF_PLAY.most_snapshots:
            self.snapshots = self.snapshots[::2]
            self._interval *= 2
        self._next_snapshot = steps + self._interval

    def draw_opponent(self, rng: np.random.Generator) -> OpponentKind:
        draw = rng.random()
        if draw < SELF_PLAY.random_share:
            return "random"
        return "snapshots" if draw < SELF_PLAY.random_share + SELF_PLAY.snapshot_share else "itself"

    def record(self, opponent: OpponentKind, episode_return: float, margin: float) -> None:
        self._results.setdefault(opponent, deque(maxlen=SELF_PLAY.logged_games)).append((episode_return, margin))

    @property
    def stats(self) -> dict[str, float]:
        """The metrics to log, by their tags."""
        stats = {}
        for opponent, results in self._results.items():
            returns, margins = np.array(results).T
            stats[f"self_play/return_vs_{opponent}"] = float(returns.mean())
            stats[f"self_play/win_rate_vs_{opponent}"] = float((margins > 0).mean())
            stats[f"self_play/loss_rate_vs_{opponent}"] = float((margins < 0).mean())
        return stats

    def state_dict(self) -> dict[str, Any] | None:
        state = {"snapshots": self.snapshots, "interval": self._interval, "next_snapshot": self._next_snapshot}
        return state if self.snapshots else None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.snapshots = [dict(weights) for weights in state["snapshots"]]
        self._interval = int(state["interval"])
        self._next_snapshot = int(state["next_snapshot"])
