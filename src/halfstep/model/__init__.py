"""ONNX models: loading, preparing, shapes, and evaluation through ONNX Runtime."""
