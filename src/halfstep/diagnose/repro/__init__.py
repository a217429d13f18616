"""Shrinks a difference or a crash to the least that still shows it."""
