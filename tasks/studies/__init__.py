"""The small experiments of the two papers."""
