"""Engines: building, tuning, saving and running them."""
