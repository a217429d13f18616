"""Scores engines on the same samples."""
