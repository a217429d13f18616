"""Contexts, which hold the state of a sequence or a stream between calls."""
