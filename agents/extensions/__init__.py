"""Additions to a learner that only some runs use."""
