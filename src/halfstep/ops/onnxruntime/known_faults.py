"""Where ONNX Runtime cannot be trusted: the empty inputs that it cannot take, and the graph rewrites that err."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from halfstep.ir.graph import Node

# The inputs that must not be empty, as ONNX Runtime would end the process, hang, or leave results unwritten. Any other
# standard operator either runs on empty tensors or fails cleanly.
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

# ONNX Runtime's pattern fusions go by a pattern's operators and check few of its constants, axes or shapes, so they
# also take arithmetic that only resembles a layer norm or a GELU. The passes have already recognised the true ones.
# It takes only a list of rewrites to leave out, so all are named here, and a test fails when a release adds one.
# The kept ones remove or reorder no arithmetic, or ONNX Runtime cannot do without them.
KEPT = (
    "Avx2WeightS8ToU8Transformer",
    "CastElimination",
    "CastFloat16Transformer",
    "ConstantFolding",
    "ConstantSharing",
    "ConvActivationFusion",
    "EliminateDropout",
    "EliminateIdentity",
    "EnsureUniqueDQForNodeUnit",
    "FreeDimensionOverrideTransformer",
    "GemmActivationFusion",
    "Level1_RuleBasedTransformer",
    "MemcpyTransformer",
    "RemoveDuplicateCastTransformer",
    "UnsqueezeElimination",
)
BLOCKED_LAYOUT = ("NchwcTransformer",)
QUANTISED = (
    "DoubleQDQPairsRemover",
    "DynamicQuantizeMatMulFusion",
    "MatMulIntegerToFloatFusion",
    "NhwcTransformer",
    "QDQFinalCleanupTransformer",
    "QDQPropagationTransformer",
    "QDQS8ToU8Transformer",
    "QDQSelectorActionTransformer",
)
LEFT_OUT = (
    # The rules within Level1_RuleBasedTransformer.
    "CastChainElimination",
    "ConvAddFusion",
    "ConvBNFusion",
    "ConvMulFusion",
    "DivMulFusion",
    "EliminateSlice",
    "ExpandElimination",
    "FuseReluClip",
    "GemmSumFusion",
    "GemmTransposeFusion",
    "LabelEncoderFusion",
    "MatMul_BatchNormalization_Fusion",
    "NoopElimination",
    "NotWhereFusion",
    "Pad_Fusion",
    "PreShapeNodeElimination",
    # Whole passes.
    "AttentionFusion",
    "BiasDropoutFusion",
    "BiasGeluFusion",
    "BiasSkipLayerNormFusion",
    "BiasSoftmaxFusion",
    "CommonSubexpressionElimination",
    "ConvAddActivationFusion",
    "DQMatMulNBitsFusion",
    "EmbedLayerNormFusion",
    "FastGeluFusion",
    "FuseFp16InitializerToFp32NodeTransformer",
    "GatherSliceToSplitFusion",
    "GatherToSliceFusion",
    "GeluFusionL1",
    "GeluFusionL2",
    "GroupQueryAttentionFusion",
    "GroupQueryAttentionPreNormFusion",
    "LayerNormFusionL1",
    "LayerNormFusionL2",
    "Level2_RuleBasedTransformer",
    "MatMulActivationFusion",
    "MatMulAddFusion",
    "MatMulNBitsFusion",
    "MatMulScaleFusion",
    "MatmulTransposeFusion",
    "QuickGeluFusion",
    "ReshapeFusion",
    "SimplifiedLayerNormFusion",
    "SkipLayerNormFusion",
    "SliceConcatToSpaceToDepthFusion",
    "SwiGluFusion",
    "TransposeOptimizer",
    "TransposeOptimizer_CPUExecutionProvider",
    "WeightBiasQuantization",
    "WhereDummyDq",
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


def disabled_optimisers(fuse_quantised: bool, block_channels: bool) -> list[str]:
    return [*LEFT_OUT, *(() if fuse_quantised else QUANTISED), *(() if block_channels else BLOCKED_LAYOUT)]
