"""Rollouts: whole ones in the workers, or the very same step by step."""
