"""Training on a turn-based game. The learners get each agent's moves as ordinary episodes, and know nothing of turns."""
