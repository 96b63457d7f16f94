"""The adapter to Stable-Baselines3: its attributes, callbacks, rollout buffer, wrappers and logs."""
