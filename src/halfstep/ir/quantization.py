"""How a graph holds narrow numbers: their types, and the nodes that convert to and from them."""

from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from halfstep.ir.graph import Graph, Node

PRECISION_OF: dict[np.dtype, str] = {
    np.dtype(ml_dtypes.uint4): "int4",
    np.dtype(ml_dtypes.int4): "int4",
    np.dtype(np.uint8): "int8",
    np.dtype(np.int8): "int8",
    np.dtype(ml_dtypes.float8_e4m3fn): "fp8",
    np.dtype(np.float16): "fp16",
    np.dtype(ml_dtypes.bfloat16): "bf16",
}
"""The precision of each narrow type that runs natively, the narrowest first."""
FLOAT8 = tuple(dtype for dtype in PRECISION_OF if dtype.name.startswith("float8"))
"""Only a Q makes these types, and only GEMMs, convolutions and conversions read them."""

QUANTIZE, DEQUANTIZE = QDQ_OPS = "QuantizeLinear", "DequantizeLinear"
WIDENING_OPS = (DEQUANTIZE, "Cast")
"""A layer reads a narrow tensor through one of these."""
CONVERSION_OPS = (*QDQ_OPS, "Cast")


@dataclass(frozen=True, eq=False)
class Qdq:
    """A Q or a DQ node: real = (narrow - zero_point) * scale."""

    node: Node
    scale: np.ndarray | None
    """None if it is computed at run time."""
    zero_point: np.ndarray | None
    """None if it is computed at run time. A node without one has a scalar uint8 zero."""
    dtype: np.dtype | None
    """The narrow type, if it is known."""

    @property
    def quantizes(self) -> bool:
        return self.node.op == QUANTIZE

    @property
    def axis(self) -> int:
        return int(self.node.attributes.get("axis", 1))

    @property
    def block_size(self) -> int:
        """0 unless scales are per block."""
        return int(self.node.attributes.get("block_size", 0))

    @property
    def tensor_scale(self) -> float | None:
        """The scale, if it is one constant for the whole tensor."""
        return float(self.scale.item()) if self.scale is not None and self.scale.size == 1 else None

    def broadcast(self, rank: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Scale and zero point in FP32, shaped for a tensor of that rank. None unless constant, and not per block."""
        if self.scale is None or self.zero_point is None or self.block_size:
            return None
        along_axis = (-1, *[1] * (rank - 1 - self.axis % max(rank, 1)))
        scale, zero_point = (
            each.astype(np.float32).reshape(() if each.size == 1 else along_axis)
            for each in (self.scale, self.zero_point)
        )
        return scale, zero_point


def parse_qdq(
    node: Node | None, constants: Mapping[str, np.ndarray], dtypes: Mapping[str, np.dtype | None] | None = None
) -> Qdq | None:
    """None for any other node. Without the tensors' `dtypes`, the narrow type is known only from a constant of it."""
    if node is None or node.op not in QDQ_OPS:
        return None
    _, scale, zero_point = (*node.inputs, "", "")[:3]
    narrow = node.outputs[0] if node.op == QUANTIZE else node.inputs[0]
    dtype = (dtypes or {}).get(narrow)
    if dtype is None:
        dtype = next((constants[name].dtype for name in (narrow, zero_point) if name in constants), None)
    return Qdq(node, constants.get(scale), constants.get(zero_point) if zero_point else np.zeros((), np.uint8), dtype)


def dequantizer_of(graph: Graph, tensor: str) -> Qdq | None:
    """The DQ that writes the tensor, if one does."""
    found = parse_qdq(graph.producers.get(tensor), graph.constants)
    return None if found is None or found.quantizes else found
