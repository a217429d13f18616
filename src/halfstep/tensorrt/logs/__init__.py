"""Reads what TensorRT's tools printed and exported, and says what it shows."""
