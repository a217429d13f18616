"""Winograd's convolution: Y = At [(G w Gt) * (Bt x B)] A, along one axis or two.

A task transforms a block of patches into scratch memory. Then for each panel it does one GEMM for every
position in the patch, and transforms the sums back straight into the epilogue.
A patch of floats that holds an outlier is computed by the definition instead.
"""
