"""The objective, the Fisher matrix, the solver and the two rules for a step."""
