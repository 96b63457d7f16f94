"""Low-rank matrix completion (thesis 5.5)."""
