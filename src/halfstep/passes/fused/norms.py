"""RMSNorm, and the norms that ONNX Runtime joins to the sum before them."""

import numpy as np

from halfstep.ir.graph import Node
from halfstep.ir.tensors import onnx_type
from halfstep.passes.editor import Editor, Steps


def rms_norm(editor: Editor, node: Node, steps: Steps) -> str | None:
    x, axis = node.inputs[0], node.attributes.get("axis", -1)
    if (rank := editor.rank(x)) is None and axis >= 0:
        return None
    if len(node.inputs) != 2 or editor.dtype(node.inputs[1]) != editor.dtype(x):
        return None
    axes = range(axis - (rank or 0) if axis >= 0 else axis, 0)
    return _scale_by_rms(steps, x, node.inputs[1], list(axes), node.attributes.get("epsilon", 1e-5), editor.dtype(x))


def _scale_by_rms(steps: Steps, x: str, scale: str, axes: list[int], epsilon: float, dtype: np.dtype | None) -> str:
    wide = steps.add("Cast", x, to=onnx_type(np.dtype(np.float32)))
    mean_square = steps.add("ReduceMean", steps.add("Mul", wide, wide), steps.constant(axes, np.int64))
    root = steps.add("Sqrt", steps.add("Add", mean_square, steps.constant(epsilon, np.float32)))
    return steps.add("Mul", steps.add("Cast", steps.add("Div", wide, root), to=onnx_type(np.dtype(dtype))), scale)


def skip_norm(editor: Editor, node: Node, steps: Steps) -> str | None:
    """The fourth output is the sum before it is normalised."""
    if len(node.inputs) < 3:
        return None
    is_rms = node.op == "SkipSimplifiedLayerNormalization"
    x, skip, scale, *rest = (*node.inputs, "", "")
    shift, bias = ("", rest[0]) if is_rms else rest[:2]
    total = steps.add("Add", steps.add("Add", x, bias) if bias else x, skip)
    if any(node.outputs[3:]):
        total = steps.rename_last(node.outputs[3])
    epsilon = node.attributes.get("epsilon", 1e-12)
    if is_rms:
        return _scale_by_rms(steps, total, scale, [-1], epsilon, editor.dtype(x))
    return steps.add("LayerNormalization", *filter(None, (total, scale, shift)), axis=-1, epsilon=epsilon)


def embed_norm(editor: Editor, node: Node, steps: Steps) -> str | None:
    """The second output counts the ones in each row of the mask, and the third is the sum before it is normalised."""
    ids, segment_ids, words, places, segments, scale, shift, mask, positions = node.padded_inputs(9)
    if not (ids and places and scale and shift) or bool(segment_ids) != bool(segments):
        return None
    positions = positions or steps.count_to(steps.size(ids, 1))
    total = steps.add("Add", steps.add("Gather", words, ids), steps.add("Gather", places, positions))
    if segments:
        total = steps.add("Add", total, steps.add("Gather", segments, segment_ids))
    steps.give(2, total)
    if mask:
        ones = steps.cast(steps.add("Equal", mask, steps.constant(1, np.int32)), np.float32)
        steps.give(1, steps.cast(steps.add("ReduceSum", ones, steps.integers(1), keepdims=0), np.int32))
    else:
        steps.give(1, steps.add("ConstantOfShape", steps.size(ids, 0), value=np.zeros(1, np.int32)))
    return steps.add("LayerNormalization", total, scale, shift, axis=-1, epsilon=node.attributes.get("epsilon", 1e-12))
