"""NVIDIA GPUs: layers become Triton kernels, which the CUDA driver runs as graphs."""
