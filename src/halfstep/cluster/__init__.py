"""Shares jobs with the workers of a Ray cluster. See docs/reference.md."""
