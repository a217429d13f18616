"""One record for each operator, the shapes that follow from them, and ONNX Runtime."""
