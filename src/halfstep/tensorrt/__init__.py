"""What TensorRT's users already have: command lines, caches, specs and logs."""
