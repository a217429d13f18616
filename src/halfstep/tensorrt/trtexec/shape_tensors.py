"""Shape tensors: inputs that hold sizes. For these, trtexec's shape flags give the values and not the shape."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from halfstep.errors import ModelError, UsageError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Graph, Shape
from halfstep.ops.operators import op_of
from halfstep.runtime.file import stored_shape

SHAPE_VALUES = "shape_values"
"""The key of their ranges in an engine's evidence."""

_FIRST_SIZE_OPERAND = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(
    ("AffineGrid", "CenterCropPad", "Col2Im", "OneHot", "Pad", "Split", "TopK"), 1
)


class ValueRange(NamedTuple):
    least: Shape
    usual: Shape
    most: Shape

    def check(self, name: str, values: Shape) -> None:
        if not all(low <= each <= high for low, each, high in zip(self.least, values, self.most, strict=False)):
            raise UsageError(
                f"Shape tensor {name!r} is given {format_shape(values)}, outside its profile of "
                f"{format_shape(self.least)} to {format_shape(self.most)}. Keep it from --minShapes to --maxShapes."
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


def values_to_run(given: Mapping[str, Shape], evidence: Mapping[str, Any]) -> dict[str, Shape]:
    """Those of --shapes, or else those that the engine was built for."""
    try:
        ranges = {name: ValueRange(*map(stored_shape, each)) for name, each in evidence.get(SHAPE_VALUES, {}).items()}
    except (TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"The engine's shape values cannot be read ({error!r}). Build it again.") from error
    for name in given.keys() & ranges.keys():
        ranges[name].check(name, given[name])
    return {name: each.usual for name, each in ranges.items()} | dict(given)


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
