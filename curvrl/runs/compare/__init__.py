"""From the runs' events to curves and a table with error bars."""
