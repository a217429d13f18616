"""Finds where an engine goes wrong."""
