"""Supervised learning, matrix completion and the papers' small studies, all through `NaturalGradient`."""

from curvrl.tasks.completion.fit import Completion, complete

__all__ = ["Completion", "complete"]
