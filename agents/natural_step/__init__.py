"""The objective, the Fisher matrix, the call of the provider, and the two rules for a step."""
