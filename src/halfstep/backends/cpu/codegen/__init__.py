"""Builds LLVM IR through typed values, compiles it and loads it."""
