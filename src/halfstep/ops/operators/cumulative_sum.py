"""Running sums along an axis."""

import math

import numpy as np

from halfstep.ir.graph import Node
from halfstep.layers.expression import load
from halfstep.layers.kinds import CumulativeSum
from halfstep.layers.tensor import F32, FLOATS, I32, I64
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require_type
from halfstep.ops.op import Op, in_fp32
from halfstep.ops.types import MaybeShape, MisfitError, Shapes, Values


def cumulative_sum(b: Builder) -> Value:
    require_type(b.dtype, (*FLOATS, I32, I64))
    x, given = b.floats(b.input(0)) if b.dtype in FLOATS else b.stored(b.input(0)), b.sizes_input(1)
    axis = int(given[0]) % len(x.shape)
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    core = CumulativeSum(bool(b.attribute("exclusive")), bool(b.attribute("reverse")))
    sums = b.layer(core, (x.reshape(shape),), shape, F32 if b.dtype in FLOATS else b.dtype)
    return plain(b.result(load(sums), shape).tensor.reshape(b.shape))


def _shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    rank, axis = len(shapes[0]), values[1]
    if axis is not None and (axis.size != 1 or not -rank <= axis.item() < rank):
        raise MisfitError(f"its axis, {axis.tolist()}, is not one of the {rank} that its input has")
    return result


def _compute(x: np.ndarray, axis: np.ndarray, exclusive: int = 0, reverse: int = 0) -> np.ndarray:
    if exclusive or reverse:
        raise NotImplementedError
    return np.cumsum(x, axis.item(), x.dtype)


OPS = [Op("CumSum", cumulative_sum, in_fp32(_compute), shape_rule=_shape, size_inputs=(1,))]
