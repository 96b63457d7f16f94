"""The actor's natural gradient step: its objective, the Fisher matrix, the provider's call and the step size."""
