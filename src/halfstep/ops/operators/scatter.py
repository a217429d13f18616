"""Operators that write updates into a copy of a tensor."""

import math
from typing import Literal

import numpy as np

from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import cast, load
from halfstep.layers.kinds import Scatter
from halfstep.layers.tensor import F32, FLOATS, I32, I64, Tensor
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require
from halfstep.ops.op import Op
from halfstep.ops.operators.gather import flat_positions, given_positions

_REDUCTIONS: dict[str, Literal["sum", "prod", "max", "min"] | None]
_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _data_and_updates(b: Builder) -> tuple[Tensor, Tensor]:
    """Updates that are combined with the data are first widened to a type that has arithmetic."""
    reduction = b.attribute("reduction", "none")
    require(reduction in _REDUCTIONS, f"its reduction is {reduction}")
    dtype = b.dtype if reduction == "none" else F32 if b.dtype in FLOATS else I64 if b.dtype == I64 else I32
    return b.stored(b.input(0), dtype), b.stored(b.input(2), dtype)


def _scattered(b: Builder, data: Tensor, positions: Tensor, updates: Tensor, axis: int) -> Value:
    core = Scatter(axis, _REDUCTIONS[b.attribute("reduction", "none")])
    result = b.layer(core, (data, positions, updates), data.shape, data.dtype).reshape(b.shape)
    return plain(result if result.dtype == b.dtype else b.compute(cast(load(result), b.dtype, watch=b.watch), b.shape))


def scatter_nd(b: Builder) -> Value:
    """The axes that it indexes merge into one."""
    (data, updates), given = _data_and_updates(b), given_positions(b)
    *leading, depth = given.shape
    indexed, rest = data.shape[:depth], data.shape[depth:]
    require(depth <= len(data.shape) and updates.shape == (*leading, *rest), "its updates do not fit its indices")
    count, length = math.prod(leading), math.prod(rest)
    positions = flat_positions(b, given, indexed, 0).reshape((count, 1))
    return _scattered(b, data.reshape((math.prod(indexed), length)), positions, updates.reshape((count, length)), 0)


def scatter_elements(b: Builder) -> Value:
    (data, updates), positions = _data_and_updates(b), given_positions(b)
    rank, axis = len(data.shape), b.attribute("axis", 0)
    require(-rank <= axis < rank == len(positions.shape), "its indices do not fit its data")
    require(updates.shape == positions.shape, "its updates do not fit its indices")
    for each, size in enumerate(positions.shape):
        require(each == axis % rank or size <= data.shape[each], "its indices do not fit its data")
    data, positions, updates = (each.reshape((*each.shape, 1)) for each in (data, positions, updates))
    return _scattered(b, data, positions, updates, axis % rank)


def _without_updates(b: Builder) -> Value:
    require(any(same(size, 0) for size in b.input(2).shape), "its indices are empty, and its updates are not")
    return b.input(0)


def _compute_scatter_nd(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, reduction: str = "none") -> np.ndarray:
    if reduction != "none":
        raise NotImplementedError
    result = x.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


OPS = [
    Op("ScatterElements", scatter_elements, on_empty=_without_updates, default_axis=0),
    Op("ScatterND", scatter_nd, _compute_scatter_nd, on_empty=_without_updates),
]
