"""Learning from logged steps and teachers: their readers, behaviour cloning, and offline reinforcement learning."""
