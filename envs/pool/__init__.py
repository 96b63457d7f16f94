"""Worlds spread over processes, as one vector environment that can also play whole rollouts."""
