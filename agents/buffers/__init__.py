"""The replay buffer of raw transitions, which both learners use, and the ways to sample from it."""
