"""Training on a turn-based game. The learners get each agent's moves as ordinary episodes."""
