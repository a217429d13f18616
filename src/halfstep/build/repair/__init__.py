"""Finds the layers that cost a plan most accuracy, and repairs or widens them."""
