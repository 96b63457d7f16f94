"""From names and options to environments and their wrappers."""
