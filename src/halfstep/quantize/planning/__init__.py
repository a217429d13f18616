"""Chooses each layer's precision and scales."""
