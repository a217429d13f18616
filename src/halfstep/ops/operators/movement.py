"""Operators that move elements and compute nothing. Narrow values stay narrow."""

import math

import numpy as np

from halfstep.layers.kinds import Gather
from halfstep.layers.tensor import I32, I64, Tensor, constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require, require_type
from halfstep.ops.operators.registry import operator
from halfstep.ops.operators.resize import Taps, resampled


@operator("Concat")
def concat(b: Builder) -> Value:
    pieces = [b.uniform(value) for value in map(b.value, b.node.inputs) if value.tensor.size]
    if len({piece.encoding for piece in pieces}) > 1:
        pieces = [plain(b.stored(piece)) for piece in pieces]
    return pieces[0].over(b.concat([piece.tensor for piece in pieces], b.attribute("axis") % len(b.shape)))


@operator("Pad")
def pad(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    amounts, fill, axes = (b.constant_input(position) for position in (1, 2, 3))
    assert amounts is not None
    listed = range(len(x.shape)) if axes is None else [axis % len(x.shape) for axis in axes.tolist()]
    pads = {
        axis: (before, after) for axis, (before, after) in zip(listed, amounts.reshape(2, -1).T.tolist(), strict=True)
    }
    for axis, (before, after) in pads.items():
        kept = range(max(-before, 0), x.shape[axis] - max(-after, 0))
        require(kept, "it crops a whole axis")
        x = x.over(x.tensor.slice(axis, kept))
    pads = {axis: (max(before, 0), max(after, 0)) for axis, (before, after) in pads.items() if max(before, after) > 0}

    mode = b.attribute("mode", "constant")
    if mode != "constant":
        require(mode in ("reflect", "edge", "wrap"), f"its mode is {mode}")
        indices = {axis: np.pad(np.arange(x.shape[axis]), both, mode) for axis, both in pads.items()}
        return resampled(b, x, {axis: Taps.nearest(picked) for axis, picked in indices.items()})
    if fill is not None and fill.size and fill.any():
        return plain(_bordered(b, b.stored(x), pads, fill.reshape(())))
    return x.over(_bordered(b, x.tensor, pads, np.array(x.zero)))


def _bordered(b: Builder, tensor: Tensor, pads: dict[int, tuple[int, int]], fill: np.ndarray) -> Tensor:
    border = constant(fill.astype(tensor.dtype))
    for axis, (before, after) in pads.items():
        low, high = (border.expand((*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])) for size in (before, after))
        tensor = b.concat([piece for piece in (low, tensor, high) if piece.size], axis)
    return tensor


def _indices(b: Builder) -> Tensor:
    require_type(b.input(1).dtype, (I32, I64))
    return b.stored(b.input(1))


@operator("Gather")
def gather(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    return _gathered(b, x, _indices(b), b.attribute("axis", 0) % len(x.shape))


@operator("GatherND")
def gather_nd(b: Builder) -> Value:
    """The axes that it indexes, and those of the batch, merge into one."""
    x, indices, batch = b.uniform(b.input(0)), _indices(b), b.attribute("batch_dims", 0)
    *leading, count = indices.shape
    sizes = x.shape[: batch + count]
    require(tuple(leading[:batch]) == sizes[:batch], "its indices do not fit its data")
    if len(sizes) > 1:
        require(indices.value is not None, "its indices are not constant")
        positions = [*np.indices(leading, sparse=True)[:batch], *np.moveaxis(indices.array, -1, 0)]
        inside = (-size <= each.min() and each.max() < size for each, size in zip(positions, sizes, strict=True))
        require(all(inside), "an index is outside its data")
        indices = constant(np.asarray(np.ravel_multi_index(positions, sizes, mode="wrap"), I64))
    return _gathered(b, x.over(x.tensor.reshape((math.prod(sizes), *x.shape[len(sizes) :]))), indices, 0)


def _gathered(b: Builder, x: Value, indices: Tensor, axis: int) -> Value:
    size = x.shape[axis]
    if indices.value is not None and (run := _as_range(indices.value, size)):
        return x.over(x.tensor.slice(axis, run).reshape(b.shape))
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    inputs = x.tensor.reshape((before, size, after)), indices.reshape((1, indices.size, 1))
    return x.over(b.layer(Gather(1), inputs, (before, indices.size, after), x.tensor.dtype).reshape(b.shape))


def _as_range(indices: np.ndarray, size: int) -> range | None:
    """The indices as a slice, if they are evenly spaced and inside the axis."""
    flat = np.where(indices < 0, indices + size, indices).ravel()
    step = int(flat[1] - flat[0]) if len(flat) > 1 else 1
    if not step or flat.min() < 0 or flat.max() >= size or (np.diff(flat) != step).any():
        return None
    return range(int(flat[0]), int(flat[-1]) + step, step)


@operator("GatherElements")
def gather_elements(b: Builder) -> Value:
    x, indices = b.uniform(b.input(0)), _indices(b)
    axis = b.attribute("axis", 0) % len(x.shape)
    data = x.tensor
    require(len(indices.shape) == len(x.shape), "its indices do not fit its data")
    for each, size in enumerate(indices.shape):
        require(each == axis or size <= x.shape[each], "its indices do not fit its data")
        data = data if each == axis else data.slice(each, range(size))
    inputs = data.reshape((*data.shape, 1)), indices.reshape((*indices.shape, 1))
    return x.over(b.layer(Gather(axis), inputs, (*b.shape, 1), data.dtype).reshape(b.shape))
