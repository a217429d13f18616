"""ONNX Runtime's GroupQueryAttention, whose cache is a buffer that each sample fills to its own length."""

import numpy as np

from halfstep.ir.graph import Node
from halfstep.ops.types import PartialType
from halfstep.passes.editor import Editor, Steps
from halfstep.passes.fused.dot_product import DotProduct, by_sample, places
from halfstep.passes.fused.heads import has_only, head_depth, join_heads, known_size, split_heads
from halfstep.passes.fused.rotary import rotated

_FLAGS = "causal", "do_rotary", "rotary_interleaved", "smooth_softmax", "qk_output"
_KINDS: dict[str, type] = dict.fromkeys(("num_heads", "kv_num_heads", "local_window_size", *_FLAGS), int)
_KINDS |= dict.fromkeys(("scale", "softcap", "qk_norm_epsilon"), float)
_PLAIN = {"sliding_window_cache": 0, "kv_cache_bit_width": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"}


def group_query_attention(editor: Editor, node: Node, steps: Steps) -> str | None:
    if not _is_plain(editor, node):
        return None
    x, _, _, past_key, past_value, last_places, total = node.padded_inputs(7)
    heads, key_heads, dtype = node.attributes["num_heads"], node.attributes["kv_num_heads"], editor.dtype(x)
    depth = head_depth(editor, x, heads if node.inputs[1] else heads + 2 * key_heads) or known_size(editor, past_key, 3)
    query, key, value = _by_head(node, steps, depth)

    total = steps.add("Reshape", steps.cast(total, np.int64), steps.integers(1))
    count, ends = steps.size(query, 2), steps.add("Add", by_sample(steps, last_places), steps.integers(1))
    # Only a first prompt may be padded, and it starts at 0 whatever its length.
    is_first = steps.add("Equal", count, total)
    starts = steps.add("Where", is_first, steps.integers(0), steps.add("Sub", ends, count))
    rows = steps.add("Add", places(steps, query, 2), starts)
    if node.attributes.get("do_rotary") == 1:
        query, key = _rotated(editor, node, steps, query, key, _positions(node, steps, rows, is_first), depth)
    if past_key:
        # A layer that shares another's cache has no keys of its own, and keeps all of that cache.
        kept = steps.add("Where", steps.add("Equal", steps.size(key, 2), steps.integers(0)), ends, starts)
        capacity = steps.add("Max", steps.size(past_key, 2), total)
    else:
        kept, capacity = steps.add("Mul", starts, steps.integers(0)), total
    key, value = _appended(steps, (past_key, past_value), (key, value), kept, capacity, dtype)
    steps.give(1, key)
    steps.give(2, value)

    product, value, softmax = _weights(editor, node, steps, (query, key, value), rows, ends)
    width = depth and heads * depth
    join_heads(steps, product.weighted(value, dtype), width)
    if (given := editor.known.types[x]).shape:  # The tables of angles may be an If's, with no types.
        editor.known.types.setdefault(node.outputs[0], PartialType(given.dtype, (*given.shape[:2], width)))
    return softmax


def _is_plain(editor: Editor, node: Node) -> bool:
    """With a cache of floats, and no norms."""
    x, key, value, past_key, past_value, last_places, total, cos, sin = node.padded_inputs(9)
    if not has_only(node, _KINDS, **_PLAIN) or any(node.inputs[12:]) or not (last_places and total):
        return False
    heads, key_heads = (node.attributes.get(name, 0) for name in ("num_heads", "kv_num_heads"))
    if min(heads, key_heads) < 1 or heads % key_heads:
        return False
    window, causal = node.attributes.get("local_window_size", -1), node.attributes.get("causal", 1)
    if window == 0 or (causal != 1 and window > 0):
        return False
    if (
        bool(key) != bool(value)
        or bool(past_key) != bool(past_value)
        or editor.dtype(past_key) not in (None, editor.dtype(x))
    ):
        return False
    return not node.attributes.get("do_rotary") or bool(cos and sin)


def _by_head(node: Node, steps: Steps, depth: int | None) -> tuple[str, str, str]:
    query, key, value = node.inputs[:3]
    heads, key_heads = node.attributes["num_heads"], node.attributes["kv_num_heads"]
    if key:
        key, value = (split_heads(steps, x, key_heads, depth) for x in (key, value))
        return split_heads(steps, query, heads, depth), key, value
    packed, both = split_heads(steps, query, heads + 2 * key_heads, depth), heads + key_heads
    return steps.slice(packed, 1, 0, heads), steps.slice(packed, 1, heads, both), steps.slice(packed, 1, both)


def _positions(node: Node, steps: Steps, rows: str, is_first: str) -> str:
    """As [batch, 1, tokens]. Of the positions that it is given, a first prompt counts on from the very first."""
    positions = steps.add("Squeeze", rows, steps.integers(3))
    if not (given := node.padded_inputs(10)[9]):
        return positions
    given = steps.unsqueeze(steps.slice(given, 1, 0, steps.size(positions, 2)), 1)
    return steps.add(
        "Where", is_first, steps.add("Add", positions, steps.slice(steps.slice(given, 0, 0, 1), 2, 0, 1)), given
    )


def _rotated(
    editor: Editor, node: Node, steps: Steps, query: str, key: str, positions: str, depth: int | None
) -> tuple[str, str]:
    cos, sin = node.inputs[7:9]
    is_whole = 2 * (known_size(editor, cos, 1) or 0) == depth
    cos, sin = (steps.add("Gather", table, positions) for table in (cos, sin))
    is_interleaved = node.attributes.get("rotary_interleaved") == 1
    key_cos, key_sin = (steps.slice(angles, 2, 0, steps.size(key, 2)) for angles in (cos, sin))
    return rotated(steps, query, cos, sin, is_interleaved, is_whole), rotated(
        steps, key, key_cos, key_sin, is_interleaved, is_whole
    )


def _appended(
    steps: Steps, pasts: tuple[str, str], news: tuple[str, str], kept: str, capacity: str, dtype: np.dtype | None
) -> list[str]:
    """For the keys and for the values: the first `kept` rows of the past, the new rows, and then zeros.

    The past comes last in what is picked from, so that a sample that claims more than the past holds is a bad index.
    """
    slots, count = steps.unsqueeze(steps.count_to(capacity), 0, 1, 3), steps.size(news[0], 2)
    among_new = steps.add("Sub", slots, kept)
    is_filled = steps.add("Less", among_new, count)
    picks = steps.add("Where", steps.add("Less", slots, kept), steps.add("Add", slots, count), among_new)
    picks = steps.add("Where", is_filled, picks, steps.integers(0))
    for_each_head = steps.add("Concat", steps.add("Shape", news[0], end=2), steps.integers(1, 1), axis=0)
    picks = steps.add("Expand", picks, for_each_head)
    presents = []
    for past, new in zip(pasts, news, strict=True):
        picked = steps.add("GatherND", steps.add("Concat", new, past, axis=2) if past else new, picks, batch_dims=2)
        presents.append(steps.add("Where", is_filled, picked, steps.constant(0, dtype)))
    return presents


def _weights(
    editor: Editor, node: Node, steps: Steps, operands: tuple[str, str, str], rows: str, ends: str
) -> tuple[DotProduct, str, str]:
    """The normalised scores, the values that they weigh, and the softmax. A sink is one more key, of value zero."""
    query, key, value = operands
    options, (bias, sink) = node.attributes, node.padded_inputs(12)[10:]
    heads, window = options["num_heads"], options.get("local_window_size", -1)
    if bias:  # The buffer may be longer than the bias.
        key, value = (steps.slice(x, 2, 0, steps.size(bias, -1)) for x in (key, value))
    length, has_sink = steps.size(key, 2), bool(sink) or options.get("smooth_softmax") == 1

    def widened(x: str, axis: int) -> str:
        return steps.add("Pad", x, steps.integers(0, 1), "", steps.integers(axis)) if has_sink else x

    key, value = widened(key, 2), widened(value, 2)
    product = DotProduct(editor, steps, query, key, options.get("scale") or None, heads, options["kv_num_heads"])
    product.cap(options.get("softcap", 0))
    if bias:
        product.add(widened(bias, 3), bias)
    columns, otherwise, has_keys = places(steps, key, 3), None, None
    allowed = steps.add("Less", columns, ends)
    if options.get("causal", 1):
        allowed = steps.add("And", allowed, steps.add("LessOrEqual", columns, rows))
    if window > 0:
        first = steps.add("Sub", rows, steps.integers(window - 1))
        allowed = steps.add("And", allowed, steps.add("GreaterOrEqual", columns, first))
        has_keys = steps.add("Less", steps.add("Max", first, steps.integers(0)), ends)
    if has_sink:
        logits = steps.cast(sink, np.float32) if sink else steps.add("ConstantOfShape", steps.integers(heads))
        is_sink = steps.add("Equal", columns, length)
        otherwise = steps.add("Where", is_sink, steps.unsqueeze(logits, 0, 2, 3), steps.constant(-np.inf, np.float32))
    product.keep(allowed, otherwise=otherwise)
    return product, value, product.normalise(has_keys)
