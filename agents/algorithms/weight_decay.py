"""A weight decay for the critic that grows with the noise in its targets."""

import torch
from torch import Tensor

from curvrl.agents.recipe.constants import OffPolicyConstants


class AdaptiveWeightDecay:
    """As in ridge regression, the best penalty is the noise's variance over the signal's, and falls with more data.

    Without it, the critic credits a rare, random reward to the few states in which it happened to come.

    Attributes:
        noise: the running mean of the squared TD error.
        signal: the running variance of Q over replayed transitions.
    """

    def __init__(self, constants: OffPolicyConstants) -> None:
        self._constants = constants
        self.noise = 0.0
        self.signal = 0.0

    def observe(self, q: Tensor, td_target: Tensor) -> None:
        rate = self._constants.noise_statistics_rate
        self.noise += rate * (float(torch.square(q - td_target).mean()) - self.noise)
        self.signal += rate * (float(q.var(correction=0)) - self.signal)

    def value(self, coefficient: float, transitions: int) -> float:
        """What to add to the critic's weight decay, for a replay buffer of so many `transitions`."""
        if not self.signal:
            return 0.0
        data_share = min(self._constants.noise_decay_transitions / transitions, 1)
        return min(coefficient * data_share * self.noise / self.signal, self._constants.largest_weight_decay)
