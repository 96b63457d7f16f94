"""Collecting rollouts: all at once in the workers, or step by step with the same result."""
