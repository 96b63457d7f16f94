"""Natural-gradient reinforcement learning with pluggable curvature solvers."""
