"""Kernels that are built as LLVM IR in Python and compiled for the host."""
