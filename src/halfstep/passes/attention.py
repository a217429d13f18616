"""Spell out ONNX's Attention operator, in the form that exporters wrote before there was one."""

import numpy as np

from halfstep.ir.graph import Node
from halfstep.passes.editor import Editor, Steps


def expand_attention(editor: Editor, node: Node, steps: Steps) -> str | None:
    """Without a cache of keys or a window. A row with nothing to attend to gives zeros."""
    query, key, value, mask, *cache = (*node.inputs, "")
    options = node.attributes
    simple = {"is_causal", "scale", "softcap", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode"}
    if any(cache) or not simple.issuperset(options) or editor.dtype(query) != np.float32:
        return None
    if (rank := editor.rank(query)) not in (3, 4) or (mask and not _is_whole_mask(editor, mask, key)):
        return None

    def integers(*values: int) -> str:
        return steps.constant(values, np.int64)

    if rank == 3:
        counts = [options.get(name, 0) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
        splits = (
            steps.add("Reshape", x, integers(0, 0, n, -1)) for x, n in zip((query, key, value), counts, strict=True)
        )
        query, key, value = (steps.add("Transpose", x, perm=(0, 2, 1, 3)) for x in splits)
    else:
        counts = [(editor.known.shape(x) or (None, None))[1] for x in (query, key)]
    if counts[0] != counts[1] or counts[0] is None:
        key, value = (_repeat_heads(steps, x, query) for x in (key, value))

    scores = _scores(editor, node, steps, query, key)
    weights = softmax = steps.add("Softmax", scores, axis=-1)
    if mask:
        weights = steps.add("Where", steps.add("IsNaN", softmax), steps.constant(0, np.float32), softmax)
    result = steps.add("MatMul", weights, value)
    if rank == 3:
        steps.add("Reshape", steps.add("Transpose", result, perm=(0, 2, 1, 3)), integers(0, 0, -1))
    return softmax


def _scores(editor: Editor, node: Node, steps: Steps, query: str, key: str) -> str:
    options, mask = node.attributes, (*node.inputs, "")[3]
    scores = steps.add("MatMul", query, steps.add("Transpose", key, perm=(0, 1, 3, 2)))
    if "scale" in options:
        scores = steps.add("Mul", scores, steps.constant(options["scale"], np.float32))
    else:
        depth = steps.add("Squeeze", steps.add("Shape", query, start=-1))
        scores = steps.add("Mul", scores, steps.add("Reciprocal", steps.add("Sqrt", steps.add("Cast", depth, to=1))))
    if cap := options.get("softcap"):
        limit = steps.constant(cap, np.float32)
        scores = steps.add("Mul", steps.add("Tanh", steps.add("Div", scores, limit)), limit)
    zero, minus_infinity = steps.constant(0, np.float32), steps.constant(-np.inf, np.float32)
    if options.get("is_causal"):
        square = steps.add("Expand", minus_infinity, steps.add("Shape", scores, start=-2))
        scores = steps.add("Add", scores, steps.add("Trilu", square, steps.constant(1, np.int64)))
    if mask:
        bias = steps.add("Where", mask, zero, minus_infinity) if editor.dtype(mask) == np.bool_ else mask
        scores = steps.add("Add", scores, bias)
    return scores


def _is_whole_mask(editor: Editor, mask: str, key: str) -> bool:
    """From opset 24 a mask may be shorter than the keys, and is then padded."""
    mask_shape, key_shape = editor.known.shape(mask), editor.known.shape(key)
    if editor.dtype(mask) not in (np.bool_, np.float32) or not mask_shape or not key_shape:
        return False
    return editor.opset < 24 or (mask_shape[-1] is not None and mask_shape[-1] == key_shape[-2])


def _repeat_heads(steps: Steps, x: str, query: str) -> str:
    """Each head of keys or values serves several of queries. How many may be known only from the inputs' shapes."""
    wanted, present = (steps.add("Squeeze", steps.add("Shape", name, start=1, end=2)) for name in (query, x))
    heads = steps.add("Range", steps.constant(0, np.int64), wanted, steps.constant(1, np.int64))
    return steps.add("Gather", x, steps.add("Div", heads, steps.add("Div", wanted, present)), axis=1)
