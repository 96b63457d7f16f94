"""Batched robot environments, built from URDF or MJCF files."""
