"""Robots from their files, in many worlds at once."""
