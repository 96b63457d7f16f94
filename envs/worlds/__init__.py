"""Several copies of an environment in one process, isolated from each other."""
