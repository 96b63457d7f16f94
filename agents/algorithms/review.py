"""Compares the off-policy critic's values with the returns that really followed, for the log."""

import numpy as np

from curvrl.agents.algorithms.base import Learner
from curvrl.agents.buffers.samplers import RowSequences
from curvrl.agents.recipe.constants import OffPolicyConstants
from curvrl.agents.recipe.schedule import Schedule


def q_beside_returns(learner: Learner, schedule: Schedule, constants: OffPolicyConstants) -> dict[str, float]:
    """`train/q` and `train/q_real`, for the newest transitions that are three horizons old."""
    buffer = learner.buffer
    gamma = schedule.gamma
    length = min(round(3 / max(1 - gamma, 1e-3)), constants.longest_review)
    start = max(buffer.total - (length + 1) * len(buffer.latest) - constants.reviewed_transitions, buffer.first)
    chain = [np.arange(start, buffer.total)[: constants.reviewed_transitions]]
    for _ in range(length):
        chain.append(buffer.after(chain[-1]))
    runs = RowSequences(np.array(chain[:-1]), np.array(chain[1:]))
    is_transition = runs.is_transition[0]
    if not is_transition.any():
        return {}

    def values(rows: np.ndarray) -> np.ndarray:
        return learner.policy.values(buffer.read("observations", rows), buffer.read("states", rows))

    # Truncated episodes are bootstrapped from Q. Leaving them out would keep mostly the ones that terminate.
    has_terminated = (buffer.read("terminated", runs.rows) & runs.is_transition).any(0)
    bootstrap = values(chain[-1]) * gamma ** runs.is_transition.sum(0) * ~has_terminated
    returns = gamma ** np.arange(length) @ (learner.rewards(runs.rows, schedule) * runs.is_transition) + bootstrap
    return {
        "train/q": float(values(chain[0])[is_transition].mean()),
        "train/q_real": float(returns[is_transition].mean()),
    }
