"""Graphs, tensors and feeds."""
