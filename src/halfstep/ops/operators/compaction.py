"""NonZero and Compress, whose results are as long as a mask has true elements."""

import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from halfstep.ir.graph import Node, Shape
from halfstep.ir.onnx import bounded
from halfstep.ir.sizes.arithmetic import indices
from halfstep.ir.writer import GraphWriter
from halfstep.layers.kinds import Compaction
from halfstep.layers.tensor import I32, I64, constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require
from halfstep.ops.op import Op
from halfstep.ops.types import OnnxRule, PartialType, Types, Values, is_static

MOST_POSITIONS = 2**31 - 1


def _bound_non_zero(writer: GraphWriter, node: Node) -> None:
    name = node.name
    mask = writer.insert("Cast", f"{name}/mask", node.inputs[0], to=TensorProto.BOOL)
    coordinates, count = writer.fresh(f"{name}/coordinates"), writer.fresh(f"{name}/count")
    writer.keep(replace(node, op=bounded.NON_ZERO, domain=bounded.DOMAIN, inputs=(mask,), outputs=(coordinates, count)))
    start, axis = (writer.new_constant(f"{name}/bound", [number], I32) for number in (0, 1))
    found = writer.insert("Slice", f"{name}/found", coordinates, start, count, axis)
    writer.keep(replace(writer.part_of(node, "Cast", found, to=TensorProto.INT64), outputs=node.outputs))


def _bound_compress(writer: GraphWriter, node: Node) -> None:
    """A Gather at the condition's NonZero. As in ONNX Runtime, a condition that is too long is cut."""
    (x, condition), name, axis = node.inputs, node.name, node.attributes.get("axis")
    flat, start = (writer.new_constant(f"{name}/bound", [number], I64) for number in (-1, 0))
    if axis is None:
        x, axis = writer.insert("Reshape", f"{name}/flat", x, flat), 0
    size = writer.insert("Shape", f"{name}/size", x, start=axis, **({} if axis == -1 else {"end": axis + 1}))
    condition = writer.insert("Reshape", f"{name}/condition", condition, flat)
    found = writer.insert("NonZero", f"{name}/found", writer.insert("Slice", f"{name}/mask", condition, start, size))
    positions = writer.insert("Squeeze", f"{name}/positions", found, start)
    writer.keep(replace(node, op="Gather", inputs=(x, positions), attributes={"axis": axis}))


def bounded_non_zero(b: Builder) -> list[Value]:
    mask = b.stored(b.input(0))
    require(mask.size <= MOST_POSITIONS, f"it has more than {MOST_POSITIONS:,} elements")
    result = b.layer(Compaction(), (mask.reshape(mask.shape or (1,)),), b.shape, I32)
    return [plain(result), plain(result.slice(0, range(1)).slice(1, indices(mask.size, 1)).reshape((1,)))]


def _nothing_found(b: Builder) -> list[Value]:
    return [b.filled(0), plain(constant(np.zeros(1, I32)))]


def _bounded_shapes(mask: Shape) -> list[Shape]:
    return [(max(len(mask), 1), math.prod(mask) + 1), (1,)]


def _bounded_types(node: Node, types: Types, values: Values, onnx_rule: OnnxRule) -> Types:
    mask = types[0].shape if types[0] else None
    if is_static(mask):
        return [PartialType(I32, shape) for shape in _bounded_shapes(mask)]
    return [PartialType(I32, (None if mask is None else len(mask), None)), PartialType(I32, (1,))]


OPS = [
    Op("Compress", folds_unsized=True, is_sized_by_running=True, bounded=_bound_compress),
    Op(
        "NonZero",
        compute=lambda x: np.array(np.nonzero(x), np.int64),
        folds_unsized=True,
        is_sized_by_running=True,
        bounded=_bound_non_zero,
        is_discontinuous=True,
    ),
    Op(
        f"{bounded.DOMAIN}::{bounded.NON_ZERO}",
        bounded_non_zero,
        on_empty=_nothing_found,
        type_rule=_bounded_types,
        size_rule=lambda s: _bounded_shapes(s.shapes[0]),
        sized_by="shapes",
        is_discontinuous=True,
    ),
]
