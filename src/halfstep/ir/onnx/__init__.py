"""Graphs as ONNX's messages and files, and back."""
