"""The two learners."""

from curvrl.agents.algorithms.off_policy import Batch, OffPolicyLearner

__all__ = ["Batch", "OffPolicyLearner"]
