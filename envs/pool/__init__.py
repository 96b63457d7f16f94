"""Environments spread over processes, as one vector environment that can also collect whole rollouts."""
