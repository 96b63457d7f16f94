"""Learning from logged steps, by behaviour cloning or offline reinforcement learning, and cloning a teacher."""
