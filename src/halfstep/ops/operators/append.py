"""The operator with which a context's graph adds to a cache in place. No file holds one.

Its inputs are a block of caches, the shape that each has before the call, the new rows, and the lengths of the masks
that must cover the result. The result is the cache at `index`, with the new rows after the old along `axis`.
"""

from collections.abc import Sequence
from typing import Any

from halfstep.ir.graph import Node
from halfstep.ir.onnx import bounded
from halfstep.ir.sizes.terms import same
from halfstep.layers.kinds import Append
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder
from halfstep.ops.op import Op
from halfstep.ops.types import MisfitError, OnnxRule, PartialType, Sizing, Types, Values, require_equal

APPEND = "Append"


def append(b: Builder) -> Value:
    block, rows = b.input(0).tensor, b.stored(b.input(2))
    inputs = (block,) if same(rows.size, 0) else (block, rows)
    return plain(b.layer(Append(b.attribute("axis"), b.attribute("index")), inputs, b.shape, block.dtype))


def _result(axis: int, block: Sequence[Any], old: Sequence[Any], rows: Sequence[Any], masks: Sequence[Any]) -> tuple:
    """Whoever owns the block sees to it that the result has room."""
    if len(rows) != len(old):
        raise MisfitError("the new rows do not have the cache's axes")
    for each, sizes in enumerate(zip(block[1:], old, rows, strict=True)):
        if each != axis:
            require_equal(*sizes)
    length = None if old[axis] is None or rows[axis] is None else old[axis] + rows[axis]
    require_equal(length, *masks)  # type: ignore[arg-type]
    return *block[1 : axis + 1], length, *block[axis + 2 :]


def _sizes(s: Sizing) -> tuple:
    masks = [s.numbers(position)[0] for position in range(3, len(s.node.inputs))]
    return _result(s.attribute("axis"), s.shapes[0], s.numbers(1), s.shapes[2], masks)


def _types(node: Node, types: Types, values: Values, onnx_rule: OnnxRule) -> Types:
    block, _, rows, *_ = types
    assert block and block.shape and rows
    unknown = (None,) * (len(block.shape) - 1)
    old = unknown if values[1] is None else values[1].tolist()
    masks = [length.item() for length in values[3:] if length is not None]
    return [PartialType(block.dtype, _result(node.attributes["axis"], block.shape, old, rows.shape or unknown, masks))]


OPS = [Op(f"{bounded.DOMAIN}::{APPEND}", append, on_empty=append, type_rule=_types, size_rule=_sizes)]
