"""Builds environments and their wrappers from names and options."""
