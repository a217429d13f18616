"""ONNX Runtime, which runs the nodes that have no native layer."""
