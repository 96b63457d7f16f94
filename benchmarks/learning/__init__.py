"""The returns that the agents reach."""
