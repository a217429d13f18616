"""The inputs that must not be empty in ONNX Runtime, where it would end the process, hang, or leave results unwritten.

Any other standard operator either runs on empty tensors or fails cleanly.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from halfstep.ir.graph import Node

_FRAGILE = {
    "Attention": (0, 1, 2),
    "Conv": (1,),
    "ConvInteger": (1,),
    "ConvTranspose": (0, 1),
    "DFT": (0,),
    "GRU": (0,),
    "InstanceNormalization": (0,),
    "LSTM": (0,),
    "MatMulInteger": (1,),
    "QLinearConv": (3,),
    "QLinearMatMul": (3,),
    "QuantizeLinear": (1,),
    "RNN": (0,),
    "STFT": (2,),
    "Unique": (0,),
}
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_FRAGILE_BEFORE_1_32 = {"Gemm": (1,), "MatMul": (1,)} | dict.fromkeys(
    ("ArgMax", "ArgMin", "TopK", *(f"Reduce{kind}" for kind in _REDUCTIONS)), (0,)
)
# ONNX Runtime's own operators are taken for fragile in their first input, unless they are listed here.
_MICROSOFT = {
    "DynamicQuantizeMatMul": (1,),
    "FusedConv": (1,),
    "FusedGemm": (1,),
    "FusedMatMul": (1,),
    "GroupQueryAttention": (0, 1, 2),
    "MatMulIntegerToFloat": (1,),
    "MultiHeadAttention": (0, 1, 2),
    "QGemm": (3,),
    "SkipLayerNormalization": (0, 1),
    "SkipSimplifiedLayerNormalization": (0, 1),
} | dict.fromkeys(
    (
        *("Attention", "BiasGelu", "CDist", "EmbedLayerNormalization", "FastGelu", "GatherND", "Gelu", "MatMulNBits"),
        *("QLinearAdd", "QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearMul"),
        *("QLinearSigmoid", "QLinearSoftmax", "QuickGelu", "RotaryEmbedding", "Trilu"),
    ),
    (),
)


def fragile_inputs(node: Node) -> list[int]:
    """The positions of the node's inputs that must not be empty."""
    positions: Sequence[int]
    if node.domain:
        positions = _MICROSOFT.get(node.op, (0,)) if node.domain == "com.microsoft" else ()
    else:
        positions = range(len(node.inputs)) if node.op == "Einsum" else _standard().get(node.op, ())
    return [at for at in positions if any(node.inputs[at : at + 1])]


def is_empty(value: object) -> bool:
    return isinstance(value, np.ndarray) and not value.size


def is_fatal(node: Node, inputs: Sequence[object]) -> bool:
    return any(is_empty(inputs[at]) for at in fragile_inputs(node))


@cache
def _standard() -> dict[str, tuple[int, ...]]:
    import onnxruntime

    release = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    return {**_FRAGILE, **(_FRAGILE_BEFORE_1_32 if release < (1, 32) else {})}
