"""Shape tensors: inputs that hold sizes. For these, trtexec's shape flags give the values and not the shape."""

import math
from collections.abc import Mapping
from dataclasses import replace

from halfstep.errors import UsageError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Graph, Shape, ValueRange
from halfstep.ops.operators import op_of

_FIRST_SIZE_OPERAND = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(
    ("AffineGrid", "CenterCropPad", "Col2Im", "OneHot", "Pad", "Split", "TopK"), 1
)


def split_values(flag: str, given: Mapping[str, Shape], graph: Graph) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """What a flag gives, as inputs' shapes and as shape tensors' values. A shape tensor's own shape says nothing."""
    tensors = _shape_tensors(graph) if given else {}
    values = {}
    for name, shape in tensors.items():
        if name in given and len(given[name]) == math.prod(shape):
            values[name] = given[name]
        elif given.get(name, shape) != shape:
            raise UsageError(
                f"--{flag} gives {name!r} {format_shape(given[name])}, but it is a shape tensor, so the flag gives "
                f"its values. Give {math.prod(shape)} of them, with an x between each two."
            )
    return {name: shape for name, shape in given.items() if name not in tensors}, values


def with_value_ranges(graph: Graph, ranges: Mapping[str, ValueRange]) -> Graph:
    return replace(graph, inputs=tuple(replace(spec, value_range=ranges.get(spec.name)) for spec in graph.inputs))


def _shape_tensors(graph: Graph) -> dict[str, Shape]:
    """Integer scalars and vectors of a fixed length, from whose values some node's output gets its size."""
    sizing: set[str] = set()
    for node in reversed(graph.nodes):
        op = op_of(node)
        if not op.reads_only_shapes and not sizing.isdisjoint(node.outputs):
            sizing.update(node.reads)
        first = 1 if op.takes_sizes else _FIRST_SIZE_OPERAND.get(node.op, len(node.inputs))
        sizing.update(filter(None, node.inputs[first:]))
    return {
        spec.name: fixed
        for spec in graph.inputs
        if spec.name in sizing and spec.dtype.kind == "i" and spec.shape is not None and len(spec.shape) <= 1
        if (fixed := tuple(size for size in spec.shape if isinstance(size, int))) == spec.shape
    }
