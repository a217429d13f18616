"""Turns the public functions' arguments into engines, data, tasks and targets."""
