"""Spell out ONNX's RotaryEmbedding operator."""

import numpy as np

from halfstep.ir.graph import Node
from halfstep.passes.editor import Editor, Steps

_END = np.iinfo(np.int64).max


def expand_rotary(editor: Editor, node: Node, steps: Steps) -> str | None:
    """Where the two halves of a whole head are rotated against each other."""
    x, cos, sin, positions, *_ = (*node.inputs, "")
    options, shape = node.attributes, editor.known.shape(x)
    if options.get("interleaved") or shape is None or len(shape) not in (3, 4):
        return None
    heads = options.get("num_heads") if len(shape) == 3 else 1
    rotated = options.get("rotary_embedding_dim")
    if not heads or (rotated and rotated * heads != shape[-1]):
        return None

    def integers(*values: int) -> str:
        return steps.constant(values, np.int64)

    half = steps.add("Shape", cos, start=-1)
    if positions:
        cos, sin = (steps.add("Gather", table, positions) for table in (cos, sin))
    cos, sin = (steps.add("Unsqueeze", angles, integers(1 if len(shape) == 4 else 2)) for angles in (cos, sin))
    if len(shape) == 3:
        x = steps.add("Reshape", x, integers(0, 0, heads, -1))
    first = steps.add("Slice", x, integers(0), half, integers(-1))
    second = steps.add("Slice", x, half, integers(_END), integers(-1))
    real = steps.add("Sub", steps.add("Mul", first, cos), steps.add("Mul", second, sin))
    imaginary = steps.add("Add", steps.add("Mul", first, sin), steps.add("Mul", second, cos))
    result = steps.add("Concat", real, imaginary, axis=-1)
    if len(shape) == 3:
        steps.add("Reshape", result, integers(0, 0, -1))
    return result
