"""Fused layers, and the lowering of a graph to them."""
