"""One translator for each native ONNX operator. Importing a module registers its operators."""

from halfstep.ops.operators import (  # noqa: F401
    convolution,
    elementwise,
    matmul,
    movement,
    normalization,
    pooling,
    quantization,
    resize,
    sampling,
    selection,
    views,
)
from halfstep.ops.operators.registry import TRANSLATORS, why_foreign

__all__ = ["TRANSLATORS", "why_foreign"]
