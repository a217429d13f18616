"""Turns placed layers into kernel launches, layer by layer or depth-first."""
