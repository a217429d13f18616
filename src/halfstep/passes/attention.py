"""Spell out ONNX's Attention and RotaryEmbedding, in the forms that exporters wrote before those operators."""

import numpy as np

from halfstep.ir.graph import Node
from halfstep.passes.editor import Editor, Steps

_END = np.iinfo(np.int64).max


def expand_attention(editor: Editor, node: Node, steps: Steps) -> str | None:
    """Without a cache of keys or a window. A row with nothing to attend to gives zeros."""
    query, key, value, mask, *cache = (*node.inputs, "")
    options = node.attributes
    simple = {"is_causal", "scale", "softcap", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode"}
    if any(cache) or not simple.issuperset(options) or editor.dtype(query) != np.float32:
        return None
    if (rank := editor.rank(query)) not in (3, 4) or (mask and not _is_whole_mask(editor, mask, key)):
        return None

    if rank == 3:
        counts = [options.get(name, 0) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
        splits = (
            steps.add("Reshape", x, steps.integers(0, 0, n, -1))
            for x, n in zip((query, key, value), counts, strict=True)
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
        steps.add("Reshape", steps.add("Transpose", result, perm=(0, 2, 1, 3)), steps.integers(0, 0, -1))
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

    half = steps.add("Shape", cos, start=-1)
    if positions:
        cos, sin = (steps.add("Gather", table, positions) for table in (cos, sin))
    cos, sin = (steps.add("Unsqueeze", angles, steps.integers(1 if len(shape) == 4 else 2)) for angles in (cos, sin))
    if len(shape) == 3:
        x = steps.add("Reshape", x, steps.integers(0, 0, heads, -1))
    first = steps.add("Slice", x, steps.integers(0), half, steps.integers(-1))
    second = steps.add("Slice", x, half, steps.integers(_END), steps.integers(-1))
    real = steps.add("Sub", steps.add("Mul", first, cos), steps.add("Mul", second, sin))
    imaginary = steps.add("Add", steps.add("Mul", first, sin), steps.add("Mul", second, cos))
    result = steps.add("Concat", real, imaginary, axis=-1)
    if len(shape) == 3:
        steps.add("Reshape", result, steps.integers(0, 0, -1))
    return result
