"""Plumbing that several folders share: files, processes, settings, tables and events."""
