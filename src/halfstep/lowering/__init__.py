"""The lowering of a graph to fused layers."""
