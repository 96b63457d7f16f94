"""`predict`, and all that it needs to know of a policy. Nothing here imports torch or Stable-Baselines3."""
