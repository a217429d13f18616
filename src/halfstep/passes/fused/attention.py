"""ONNX's Attention."""

from functools import partial, reduce
from typing import Any

import numpy as np

from halfstep.ir.graph import Node
from halfstep.passes.editor import Editor, Steps
from halfstep.passes.fused.dot_product import DotProduct, by_sample, places
from halfstep.passes.fused.heads import has_only, head_depth, join_heads, known_size, split_heads

_SHORT_MASK_OPSET = 24
_COUNTS = "q_num_heads", "kv_num_heads", "kv_num_heads"
_WINDOWS = "left_window_size", "right_window_size"
_KINDS: dict[str, type] = {"scale": float, "softcap": float}
_KINDS |= dict.fromkeys((*_COUNTS, *_WINDOWS, "is_causal", "qk_matmul_output_mode", "softmax_precision"), int)


def attention(editor: Editor, node: Node, steps: Steps) -> str | None:
    query, key, value, mask, past_key, past_value, lengths = node.padded_inputs(7)
    options, dtype, rank = node.attributes, editor.dtype(query), editor.rank(query)
    if not has_only(node, _KINDS) or rank not in (3, 4) or bool(past_key) != bool(past_value) or (past_key and lengths):
        return None
    if mask and (editor.dtype(mask) not in (np.bool_, dtype) or editor.rank(mask) not in (1, 2, 3, 4)):
        return None
    operands, width = (query, key, value), None
    counts: list[Any] = (
        [options.get(name, 0) for name in _COUNTS] if rank == 3 else [known_size(editor, x, 1) for x in operands]
    )
    heads, key_heads, _ = counts
    if any(count is not None and count < 1 for count in counts) or (heads and key_heads and heads % key_heads):
        return None
    if rank == 3:
        width = (head_depth(editor, value, key_heads) or 0) * heads
        query, key, value = (
            split_heads(steps, x, n, head_depth(editor, x, n)) for x, n in zip(operands, counts, strict=True)
        )
    if past_key:
        key, value = steps.add("Concat", past_key, key, axis=2), steps.add("Concat", past_value, value, axis=2)
    steps.give(1, key)
    steps.give(2, value)
    if not (heads and key_heads):
        key, value, heads, key_heads = _repeat_heads(steps, key, query), _repeat_heads(steps, value, query), 1, 1

    product = DotProduct(editor, steps, query, key, options.get("scale"), heads, key_heads)

    def show_scores(stage: int) -> None:
        if stage == options.get("qk_matmul_output_mode", 0):
            steps.give(3, steps.cast(product.scores, dtype))

    show_scores(0)
    product.cap(options.get("softcap", 0))
    show_scores(1)
    has_keys = _hide_keys(editor, node, steps, product, query, key)
    show_scores(2)
    softmax = product.normalise(has_keys, mask or None)
    show_scores(3)
    result = product.weighted(value, dtype)
    if rank == 3:
        join_heads(steps, result, width)
    return softmax


def _hide_keys(editor: Editor, node: Node, steps: Steps, product: DotProduct, query: str, key: str) -> str | None:
    """Applies the mask and the limits. Returns which rows are left with a key, unless all must be."""
    mask, _, _, lengths = node.padded_inputs(7)[3:]
    visible = []
    if mask and editor.dtype(mask) == np.bool_:
        visible.append(_whole_mask(editor, node, steps, key))
        product.keep(visible[-1], mask)
    elif mask:
        bias = steps.cast(_whole_mask(editor, node, steps, key), np.float32)
        visible.append(steps.add("Not", steps.add("Equal", bias, steps.constant(-np.inf, np.float32))))
        product.add(bias, mask)
    if limits := _limits(node, steps, query, key):
        visible.append(reduce(partial(steps.add, "And"), limits))
        product.keep(visible[-1])
    if not (mask or lengths or node.attributes.get("left_window_size", -1) >= 0):
        return None
    flags = steps.cast(reduce(partial(steps.add, "And"), visible), np.int32)
    return steps.add("Greater", steps.add("ReduceMax", flags, steps.integers(3)), steps.constant(0, np.int32))


def _whole_mask(editor: Editor, node: Node, steps: Steps, key: str) -> str:
    """With four axes. A mask may be shorter than the keys, and then hides the rest."""
    _, new_key, _, mask, past_key = node.padded_inputs(5)
    whole = steps.unsqueeze(mask, *missing) if (missing := range(4 - (editor.rank(mask) or 0))) else mask
    length = known_size(editor, mask, -1)
    if editor.opset < _SHORT_MASK_OPSET or (length and not past_key and length == known_size(editor, new_key, -2)):
        return whole
    pads = steps.add("Concat", steps.integers(0), steps.add("Sub", steps.size(key, 2), steps.size(mask, -1)), axis=0)
    hidden = steps.constant(False if editor.dtype(mask) == np.bool_ else -np.inf, editor.dtype(mask))
    return steps.add("Pad", whole, pads, hidden, steps.integers(3))


def _limits(node: Node, steps: Steps, query: str, key: str) -> list[str]:
    """The conditions on the places of a query and a key. The first query comes just after the cached keys."""
    past_key, _, lengths = node.padded_inputs(7)[4:]
    rows, columns, limits = places(steps, query, 2), places(steps, key, 3), []
    if past_key:
        rows = steps.add("Add", rows, steps.size(past_key, 2))
    if lengths:
        ends = by_sample(steps, lengths)
        rows = steps.add("Add", rows, steps.add("Sub", ends, steps.size(query, 2)))
        limits.append(steps.add("Less", columns, ends))
    left, right = (node.attributes.get(name, -1) for name in _WINDOWS)
    if left >= 0:
        limits.append(steps.add("GreaterOrEqual", columns, steps.add("Sub", rows, steps.integers(left))))
    if node.attributes.get("is_causal"):
        limits.append(steps.add("LessOrEqual", columns, rows))
    elif right >= 0:
        limits.append(steps.add("LessOrEqual", columns, steps.add("Add", rows, steps.integers(right))))
    return limits


def _repeat_heads(steps: Steps, x: str, query: str) -> str:
    """For when only the inputs' shapes tell how many heads of queries each head of keys or values serves."""
    wanted = steps.size(query, 1)
    group = steps.add("Div", wanted, steps.size(x, 1))
    return steps.add("Gather", x, steps.add("Div", steps.count_to(wanted), group), axis=1)
