"""Running sums along an axis."""

import math

import numpy as np

from halfstep.layers.expression import load
from halfstep.layers.kinds import CumulativeSum
from halfstep.layers.tensor import F32, FLOATS, I32, I64
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require, require_type
from halfstep.ops.op import Op, in_fp32


def cumulative_sum(b: Builder) -> Value:
    require_type(b.dtype, (*FLOATS, I32, I64))
    x, given = b.floats(b.input(0)) if b.dtype in FLOATS else b.stored(b.input(0)), b.sizes_input(1)
    require(len(given) == 1 and -len(x.shape) <= given[0] < len(x.shape), "its axis is not one of its input's")
    axis = int(given[0]) % len(x.shape)
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    core = CumulativeSum(bool(b.attribute("exclusive")), bool(b.attribute("reverse")))
    sums = b.layer(core, (x.reshape(shape),), shape, F32 if b.dtype in FLOATS else b.dtype)
    return plain(b.result(load(sums), shape).tensor.reshape(b.shape))


def _compute(x: np.ndarray, axis: np.ndarray, exclusive: int = 0, reverse: int = 0) -> np.ndarray:
    if exclusive or reverse:
        raise NotImplementedError
    return np.cumsum(x, axis.item(), x.dtype)


OPS = [Op("CumSum", cumulative_sum, in_fp32(_compute), size_inputs=(1,))]
