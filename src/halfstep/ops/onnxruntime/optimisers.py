"""Which of ONNX Runtime's graph rewrites a session may use.

Its pattern fusions go by a pattern's operators and check few of its constants, axes or shapes, so they also take
arithmetic that only resembles a layer norm or a GELU. The passes have already recognised the true ones. ONNX Runtime
takes only a list of rewrites to leave out, so all are named here, and a test fails when a release adds one.
"""

# These remove or reorder no arithmetic, or ONNX Runtime cannot do without them.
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


def disabled_optimisers(fuse_quantised: bool, block_channels: bool) -> list[str]:
    return [*LEFT_OUT, *(() if fuse_quantised else QUANTISED), *(() if block_channels else BLOCKED_LAYOUT)]
