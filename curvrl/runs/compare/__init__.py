"""Comparing runs: learning curves and a table with error bars, from their event files."""
