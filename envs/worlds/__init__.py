"""Several copies of an environment in one process, kept apart from each other."""
