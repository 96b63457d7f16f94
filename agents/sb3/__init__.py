"""What only Stable-Baselines3 needs: its attributes, callbacks, buffer, wrappers and logs."""
