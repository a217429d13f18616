"""PyTorch's functional ATen graphs, brought to ONNX with their sizes still symbolic."""
