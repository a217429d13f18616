"""Data sets, labels, tasks and preprocessing."""
