"""What each ONNX operator is: its shapes, its meaning, and how ONNX Runtime runs it."""
