"""Cloning demonstrations, or a teacher that is asked."""
