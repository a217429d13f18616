"""Models from other formats, brought to ONNX."""
