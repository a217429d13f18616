"""Engines, their file and their targets."""
