"""Checks that an engine computes on this machine what it should."""
