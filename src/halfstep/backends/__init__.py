"""The devices that run fused layers."""
