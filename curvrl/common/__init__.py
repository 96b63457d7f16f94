"""Utilities shared by several packages: files, processes, settings, tables and TensorBoard events."""
