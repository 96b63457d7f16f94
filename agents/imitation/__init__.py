"""Behaviour cloning from demonstrations, or from a teacher that is queried for actions."""
