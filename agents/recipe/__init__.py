"""The settings, the rules that resolve them, and the values of one update. None of it needs torch."""
