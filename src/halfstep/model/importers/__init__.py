"""Models from frameworks, brought to ONNX by their own exporters."""
