"""Operators that move elements and compute nothing. Narrow values stay narrow."""

import math

import numpy as np

from halfstep.layers.builder import Builder, require
from halfstep.layers.kinds import Gather
from halfstep.layers.operators.registry import operator
from halfstep.layers.operators.resize import Taps, resampled
from halfstep.layers.tensor import I32, I64, Tensor, constant
from halfstep.layers.value import Value, plain


@operator("Concat")
def concat(b: Builder) -> Value:
    pieces = [b.uniform(value) for value in map(b.value, b.node.inputs) if value.tensor.size]
    if not all(piece.encoded_like(pieces[0]) for piece in pieces):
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
    require(b.input(1).dtype in (I32, I64), f"its indices are {b.input(1).dtype}")
    return b.stored(b.input(1))


@operator("Gather")
def gather(b: Builder) -> Value:
    x, indices = b.uniform(b.input(0)), _indices(b)
    axis = b.attribute("axis", 0) % len(x.shape)
    size = x.shape[axis]
    if indices.value is not None and (run := _as_range(indices.value, size)):
        return x.over(x.tensor.slice(axis, run).reshape(b.shape))
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    inputs = x.tensor.reshape((before, size, after)), indices.reshape((1, indices.size, 1))
    return x.over(b.layer(Gather(1), inputs, (before, indices.size, after), x.tensor.dtype).reshape(b.shape))


def _as_range(indices: np.ndarray, size: int) -> range | None:
    """The indices as a slice, if they are evenly spaced and inside the axis."""
    flat = np.where(indices < 0, indices + size, indices).ravel().tolist()
    step = flat[1] - flat[0] if len(flat) > 1 else 1
    if not step or min(flat) < 0 or max(flat) >= size:
        return None
    run = range(flat[0], flat[-1] + step, step)
    return run if list(run) == flat else None


@operator("GatherElements")
def gather_elements(b: Builder) -> Value:
    x, indices = b.uniform(b.input(0)), _indices(b)
    axis = b.attribute("axis", 0) % len(x.shape)
    data = x.tensor
    for each, size in enumerate(indices.shape):
        require(each == axis or size <= x.shape[each], "its indices do not fit its data")
        data = data if each == axis else data.slice(each, range(size))
    inputs = data.reshape((*data.shape, 1)), indices.reshape((*indices.shape, 1))
    return x.over(b.layer(Gather(axis), inputs, (*b.shape, 1), data.dtype).reshape(b.shape))
