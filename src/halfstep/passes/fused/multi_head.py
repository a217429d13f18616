"""ONNX Runtime's Attention and MultiHeadAttention, which share their masks."""

from itertools import accumulate, pairwise

import numpy as np

from halfstep.ir.graph import Node
from halfstep.passes.editor import Editor, Steps
from halfstep.passes.fused.dot_product import DotProduct, by_sample, places
from halfstep.passes.fused.heads import SWAP_HEADS_AND_TOKENS, has_only, head_depth, join_heads, known_size, split_heads

_KINDS: dict[str, type] = {"num_heads": int, "unidirectional": int, "scale": float, "mask_filter_value": float}


def projected_attention(editor: Editor, node: Node, steps: Steps) -> str | None:
    """Attention, which makes its own queries, keys and values. Its cache is the keys stacked on the values."""
    x, weights, bias, mask, past, score_bias = node.padded_inputs(6)
    kinds = _KINDS | {"qkv_hidden_sizes": tuple, "rotary_embedding_dim": int}
    if not has_only(node, kinds, do_rotary=0, past_present_share_buffer=0) or any(node.inputs[6:]):
        return None
    heads, columns = node.attributes.get("num_heads", 0), known_size(editor, weights, 1) or 0
    widths = node.attributes.get("qkv_hidden_sizes") or (columns // 3,) * 3
    if (
        heads < 1
        or len(widths) != 3
        or not all(isinstance(each, int) and each > 0 and each % heads == 0 for each in widths)
    ):
        return None
    if sum(widths) != columns or not _takes_masks(editor, mask, score_bias):
        return None

    def projected(start: int, end: int) -> str:
        y = steps.add("MatMul", x, steps.slice(weights, 1, start, end))
        y = steps.add("Add", y, steps.slice(bias, 0, start, end)) if bias else y
        return split_heads(steps, y, heads, (end - start) // heads)

    query, key, value = (projected(*bounds) for bounds in pairwise(accumulate(widths, initial=0)))
    if past or any(map(editor.is_read, node.outputs[1:])):
        present = steps.add("Concat", steps.unsqueeze(key, 0), steps.unsqueeze(value, 0), axis=0)
        if past:
            present = steps.add("Concat", past, present, axis=3)
            key, value = (steps.add("Gather", present, steps.constant(half, np.int64)) for half in range(2))
        steps.give(1, present)
    cached = steps.size(past, 3) if past else steps.integers(0)
    return _attend(editor, node, steps, (query, key, value), mask, score_bias, cached, widths[2])


def multi_head_attention(editor: Editor, node: Node, steps: Steps) -> str | None:
    mask, score_bias, past_key, past_value = node.padded_inputs(8)[4:]
    if not has_only(node, _KINDS) or any(node.inputs[8:]) or bool(past_key) != bool(past_value):
        return None
    if not _takes_masks(editor, mask, score_bias) or not (found := _by_head(editor, node, steps)):
        return None
    (query, key, value), width = found
    if past_key:
        key, value = steps.add("Concat", past_key, key, axis=2), steps.add("Concat", past_value, value, axis=2)
    steps.give(1, key)
    steps.give(2, value)
    cached = steps.size(past_key, 2) if past_key else steps.integers(0)
    return _attend(editor, node, steps, (query, key, value), mask, score_bias, cached, width)


def _by_head(editor: Editor, node: Node, steps: Steps) -> tuple[list[str], int | None] | None:
    """The queries, keys and values with their biases, from any of four layouts, and the width of the result."""
    query, key, value, bias, _, _, past = node.padded_inputs(7)
    if (heads := node.attributes.get("num_heads", 0)) < 1:
        return None

    def split(x: str, start: int | str, end: int | str) -> str:
        biased = steps.add("Add", x, steps.slice(bias, 0, start, end)) if bias else x
        return split_heads(steps, biased, heads, head_depth(editor, x, heads))

    def unpacked(x: str, count: int) -> list[str]:
        parts = (steps.add("Gather", x, steps.constant(part, np.int64), axis=3) for part in range(count))
        return [steps.add("Transpose", part, perm=SWAP_HEADS_AND_TOKENS) for part in parts]

    width = steps.size(query, -1)
    match [editor.rank(x) if x else 0 for x in (query, key, value)]:
        case [3, 3, 3]:
            both = steps.add("Add", width, width)
            parts = [split(query, 0, width), split(key, width, both), split(value, both, steps.size(bias or query, 0))]
            return parts, known_size(editor, value, 2)
        case [3, 4, 4] if not past:  # These keys and values have their biases already.
            return [split(query, 0, width), key, value], heads * (known_size(editor, value, 3) or 0)
        case [3, 5, 0] if not bias:
            return [split(query, 0, width), *unpacked(key, 2)], known_size(editor, query, 2)
        case [5, 0, 0] if not bias:
            return unpacked(query, 3), heads * (known_size(editor, query, 4) or 0)
    return None


def _takes_masks(editor: Editor, mask: str, score_bias: str) -> bool:
    return (not mask or editor.rank(mask) in (1, 2, 3)) and (not score_bias or editor.rank(score_bias) in (4, None))


def _attend(
    editor: Editor,
    node: Node,
    steps: Steps,
    operands: tuple[str, str, str],
    mask: str,
    score_bias: str,
    cached: str,
    width: int | None,
) -> str:
    """Masks are added to the scores and are finite, so a row with every key masked still attends to them."""
    query, key, value = operands
    options, bias = node.attributes, None
    product = DotProduct(editor, steps, query, key, options.get("scale") or None)
    zero = steps.constant(0, np.float32)
    if mask:
        hidden = steps.constant(options.get("mask_filter_value", -10000), np.float32)
        bias = steps.add("Where", _unmasked(editor, steps, mask, key), zero, hidden)
    if options.get("unidirectional") == 1:
        rows = places(steps, query, 2)
        # The last query sees every key, even where there are more new keys than queries.
        is_last = steps.add("Equal", rows, steps.add("Sub", steps.size(query, 2), steps.integers(1)))
        last = steps.add("Where", is_last, steps.size(key, 2), steps.add("Add", rows, cached))
        is_earlier = steps.add("LessOrEqual", places(steps, key, 3), last)
        bias = steps.add("Where", is_earlier, bias or zero, steps.constant(np.finfo(np.float32).min, np.float32))
    if score_bias:
        score_bias = steps.cast(score_bias, np.float32)
        bias = steps.add("Add", score_bias, bias) if bias else score_bias
    if bias:
        product.add(bias)
    softmax = product.normalise()
    join_heads(steps, product.weighted(value, editor.dtype(node.inputs[0])), width)
    return softmax


def _unmasked(editor: Editor, steps: Steps, mask: str, key: str) -> str:
    """A vector holds where each sample's keys end. If it has two numbers for each sample, their starts follow."""
    if (rank := editor.rank(mask)) != 1:
        is_set = steps.add("Greater", mask, steps.constant(0, editor.dtype(mask)))
        return steps.unsqueeze(is_set, *((1, 2) if rank == 2 else (1,)))
    batch, columns, bounds = steps.size(key, 0), places(steps, key, 3), by_sample(steps, mask)
    has_starts = steps.add("Equal", steps.size(mask, 0), steps.add("Add", batch, batch))
    first = steps.add("Where", has_starts, batch, steps.integers(0))
    ends, starts = steps.slice(bounds, 0, 0, batch), steps.slice(bounds, 0, first, steps.add("Add", first, batch))
    is_started = steps.add("Or", steps.add("GreaterOrEqual", columns, starts), steps.add("Not", has_starts))
    return steps.add("Less", columns, steps.add("Where", is_started, ends, steps.integers(0)))
