"""What lowering may ask of a backend, beyond the layers that all of them run."""

from typing import NamedTuple


class Abilities(NamedTuple):
    fp8: bool = False
    """Whether it stores and multiplies FP8. If not, FP8 values are held in FP16, which has them all."""
    top_k: bool = False
    """Whether it has a kernel for TopK. If not, ONNX Runtime runs that."""
    joins_products: bool = False
    """Whether products that share their left side are quicker as one."""
