"""Write fused operators, ONNX's newer ones and ONNX Runtime's own, as the plain nodes that lowering fuses itself.

A use that cannot be written out exactly stays for ONNX Runtime.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from halfstep.ir.graph import Node
from halfstep.ir.quantization import QDQ_OPS
from halfstep.passes.editor import Editor, Steps
from halfstep.passes.fused.activations import fused_matmul, gelu, swish, with_activation
from halfstep.passes.fused.attention import attention
from halfstep.passes.fused.einsum import einsum
from halfstep.passes.fused.group_query import group_query_attention
from halfstep.passes.fused.multi_head import multi_head_attention, projected_attention
from halfstep.passes.fused.norms import embed_norm, rms_norm, skip_norm
from halfstep.passes.fused.rotary import microsoft_rotary, rotary

_MICROSOFT = "com.microsoft"
_FLOATS = (np.float32, np.float16)

Expansion = Callable[[Editor, Node, Steps], str | None]
"""Adds the steps and returns the main one's output, or returns None to leave the node alone."""


def expand_fused(editor: Editor, node: Node) -> Sequence[Node] | None:
    if node.domain == _MICROSOFT and node.op in QDQ_OPS:
        return [replace(node, domain="")]
    expansion = _EXPANSIONS.get((node.domain, node.op))
    first_float = node.padded_inputs(3)[2 if expansion is embed_norm else 0]
    floats = (*_FLOATS, ml_dtypes.bfloat16) if expansion is attention else _FLOATS
    if not expansion or not any(node.outputs[:1]) or editor.dtype(first_float) not in floats:
        return None
    steps = Steps(editor, node)
    replacement = steps.finish(main) if (main := expansion(editor, node, steps)) else []
    made = {name for step in replacement for name in step.outputs}
    return replacement if main and not any(map(editor.is_read, set(node.outputs) - made)) else None


_EXPANSIONS: dict[tuple[str, str], Expansion] = {
    ("", "Attention"): attention,
    ("", "Einsum"): einsum,
    ("", "RMSNormalization"): rms_norm,
    ("", "RotaryEmbedding"): rotary,
    ("", "SimplifiedLayerNormalization"): rms_norm,
    ("", "Swish"): swish,
    (_MICROSOFT, "Attention"): projected_attention,
    (_MICROSOFT, "BiasGelu"): gelu,
    (_MICROSOFT, "EmbedLayerNormalization"): embed_norm,
    (_MICROSOFT, "FastGelu"): gelu,
    (_MICROSOFT, "FusedConv"): with_activation,
    (_MICROSOFT, "FusedGemm"): with_activation,
    (_MICROSOFT, "FusedMatMul"): fused_matmul,
    (_MICROSOFT, "Gelu"): gelu,
    (_MICROSOFT, "GroupQueryAttention"): group_query_attention,
    (_MICROSOFT, "MultiHeadAttention"): multi_head_attention,
    (_MICROSOFT, "QuickGelu"): swish,
    (_MICROSOFT, "RotaryEmbedding"): microsoft_rotary,
    (_MICROSOFT, "SkipLayerNormalization"): skip_norm,
    (_MICROSOFT, "SkipSimplifiedLayerNormalization"): skip_norm,
}
