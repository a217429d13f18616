"""Runs compiled kernels: memory, threads and the native layer loop."""
