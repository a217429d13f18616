"""One plain function for each kind of core. Sums are float64, which is exact for bytes."""

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce, singledispatch

import numpy as np

from halfstep.backends.reference import sampling, selection
from halfstep.backends.reference.formulas import evaluate
from halfstep.backends.reference.recurrence import recurrence
from halfstep.ir.blocks import rounded_blocks
from halfstep.ir.graph import Shape
from halfstep.layers import kinds

_DECODED_ROWS = 1024  # A whole table would take 16 times its size.
_Inputs = Sequence[np.ndarray]
_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


@singledispatch
def compute_core(core: kinds.Core, inputs: _Inputs, shape: Shape) -> np.ndarray | None:
    """None for the kinds that are all epilogue."""
    assert isinstance(core, kinds.Elementwise | kinds.Normalization)
    return None


compute_core.register(recurrence)
compute_core.register(selection.compaction)
compute_core.register(selection.suppression)


def _wide(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64)


def _exact(x: np.ndarray) -> np.ndarray:
    """Integers stay as they are, as float64 cannot hold every int64."""
    return x if x.dtype.kind in "iu" else _wide(x)


def _taps(x: np.ndarray, window: kinds.Window, shape: Shape, fill: float) -> Iterator[tuple[tuple, np.ndarray]]:
    """For each position in the kernel, the input that every output sees there."""
    padded = np.pad(x, ((0, 0), (0, 0), *window.pads), constant_values=fill)
    for tap in itertools.product(*map(range, window.kernel)):
        axes = zip(tap, window.dilations, window.strides, shape[2:], strict=True)
        spots = (slice(t * dilation, t * dilation + (n - 1) * stride + 1, stride) for t, dilation, stride, n in axes)
        yield (..., *tap), padded[(slice(None), slice(None), *spots)]


@compute_core.register
def convolution(core: kinds.Convolution, inputs: _Inputs, shape: Shape) -> np.ndarray:
    x, w = _wide(inputs[0]) - core.zero_point, _wide(inputs[1])
    w = w.reshape(core.groups, -1, *w.shape[1:])
    grouped = (shape[0], core.groups, w.shape[2], -1)
    products = (np.ascontiguousarray(w[tap]) @ seen.reshape(grouped) for tap, seen in _taps(x, core.window, shape, 0))
    return reduce(np.add, products).reshape(shape)


@compute_core.register
def depthwise(core: kinds.Depthwise, inputs: _Inputs, shape: Shape) -> np.ndarray:
    x, w = _wide(inputs[0]) - core.zero_point, _wide(inputs[1])
    per_channel = (-1, *[1] * (len(shape) - 2))
    return reduce(np.add, (w[tap].reshape(per_channel) * seen for tap, seen in _taps(x, core.window, shape, 0)))


@compute_core.register
def matmul(core: kinds.MatMul, inputs: _Inputs, shape: Shape) -> np.ndarray:
    return (_wide(inputs[0]) - core.zero_point) @ _wide(inputs[1])


def _decoded(block: int, levels: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None = None) -> np.ndarray:
    def spread(each: np.ndarray) -> np.ndarray:
        return _wide(each)[:, np.arange(levels.shape[1]) // block]

    return (_wide(levels) - (0 if zero_points is None else spread(zero_points))) * spread(scales)


@compute_core.register
def blocked_matmul(core: kinds.BlockedMatMul, inputs: _Inputs, shape: Shape) -> np.ndarray:
    x = _wide(rounded_blocks(inputs[0], core.block) if core.rounds_input else inputs[0])
    weights = [np.asarray(each) for each in inputs[1:]]
    pieces = ([each[first : first + _DECODED_ROWS] for each in weights] for first in range(0, shape[-1], _DECODED_ROWS))
    return np.concatenate([x @ _decoded(core.block, *piece).T for piece in pieces], -1)


@compute_core.register
def blocked_gather(core: kinds.BlockedGather, inputs: _Inputs, shape: Shape) -> np.ndarray:
    return _decoded(core.block, *(each[inputs[0][:, 0]] for each in inputs[1:]))


@compute_core.register
def attention(core: kinds.Attention, inputs: _Inputs, shape: Shape) -> np.ndarray:
    q, k, v = map(_wide, inputs[:3])
    scores = _wide(evaluate(core.scores, inputs[3:], q @ k)[0])
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights = powers / powers.sum(axis=-1, keepdims=True)
    return (np.nan_to_num(weights) if core.zero_nan else weights) @ v


@compute_core.register
def pool(core: kinds.Pool, inputs: _Inputs, shape: Shape) -> np.ndarray:
    seen = (each for _, each in _taps(_wide(inputs[0]), core.window, shape, core.fill))
    return reduce(np.maximum if core.op == "max" else np.add, seen)


@compute_core.register
def reduction(core: kinds.Reduction, inputs: _Inputs, shape: Shape) -> np.ndarray:
    terms = np.broadcast_to(_exact(evaluate(core.terms, inputs)[0]), core.extent)
    return getattr(terms, core.op)(axis=core.axes, keepdims=True)


@compute_core.register
def append(core: kinds.Append, inputs: _Inputs, shape: Shape) -> np.ndarray:
    cache = inputs[0][core.index][tuple(map(slice, shape))]
    for rows in inputs[1:]:
        np.moveaxis(cache, core.axis, 0)[-rows.shape[core.axis] :] = np.moveaxis(rows, core.axis, 0)
    return cache


@compute_core.register
def concat(core: kinds.Concat, inputs: _Inputs, shape: Shape) -> np.ndarray:
    return np.concatenate(inputs, core.axis)


@compute_core.register
def gather(core: kinds.Gather, inputs: _Inputs, shape: Shape) -> np.ndarray:
    return np.take_along_axis(inputs[0], inputs[1], core.axis)


@compute_core.register
def scatter(core: kinds.Scatter, inputs: _Inputs, shape: Shape) -> np.ndarray:
    result, positions, updates = np.array(inputs[0]), inputs[1], inputs[2]
    index: list[np.ndarray] = list(np.indices(updates.shape))
    index[core.axis] = np.broadcast_to(positions, updates.shape)
    flat = tuple(each.ravel() for each in index)
    if core.op:
        _UFUNCS[core.op].at(result, flat, updates.ravel())
    else:
        result[flat] = updates.ravel()
    return result


@compute_core.register
def cumulative_sum(core: kinds.CumulativeSum, inputs: _Inputs, shape: Shape) -> np.ndarray:
    direction = -1 if core.reverse else 1
    sums = np.cumsum(_exact(inputs[0])[:, ::direction], axis=1)
    return (np.pad(sums, ((0, 0), (1, 0), (0, 0)))[:, :-1] if core.exclusive else sums)[:, ::direction]


@compute_core.register
def top_k(core: kinds.TopK, inputs: _Inputs, shape: Shape) -> np.ndarray:
    if inputs[0].dtype.kind in "iu":
        return np.argsort(~inputs[0] if core.largest else inputs[0], kind="stable")[..., : shape[-1]]
    x, sign = _wide(inputs[0]), -1 if core.largest else 1
    return np.lexsort((sign * np.where(np.isnan(x), 0, x), sign * np.isnan(x)))[..., : shape[-1]]


@compute_core.register
def resample(core: kinds.Resample, inputs: _Inputs, shape: Shape) -> np.ndarray:
    x = inputs[0]
    for axis, indices, weights in zip(core.axes, inputs[1::2], inputs[2::2], strict=True):
        taps = np.moveaxis(x, axis, -1)[..., indices]
        x = np.moveaxis(taps[..., 0] if core.nearest else (_wide(taps) * weights).sum(axis=-1), -1, axis)
    return x


def _pixels(maps: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """maps [N, H, W, C] at whole positions [N, ...], and zero outside."""
    count, height, width, _ = maps.shape
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    batch = np.arange(count).reshape(-1, *[1] * (x.ndim - 1))
    picked = maps[batch, np.where(inside, y, 0).astype(int), np.where(inside, x, 0).astype(int)]
    return np.where(inside[..., None], picked, 0)


def _bilinear(maps: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    corners = itertools.product((np.floor(x), np.floor(x) + 1), (np.floor(y), np.floor(y) + 1))
    return reduce(np.add, (((1 - abs(x - i)) * (1 - abs(y - j)))[..., None] * _pixels(maps, i, j) for i, j in corners))


compute_core.register(kinds.GridSample, sampling.grid_sample)
compute_core.register(kinds.RoiAlign, sampling.roi_align)


@compute_core.register
def deformable_attention(core: kinds.DeformableAttention, inputs: _Inputs, shape: Shape) -> np.ndarray:
    count, queries, heads, depth = shape
    value, locations, weights = (
        np.moveaxis(_wide(x), 2, 1).reshape(count * heads, *x.shape[1:2], *x.shape[3:]) for x in inputs
    )
    locations = locations * 0.5 + 0.5 if core.is_centred else locations
    total = np.zeros((count * heads, queries, depth))
    for level, (height, width, start) in enumerate(core.levels):
        maps = value[:, start : start + height * width].reshape(-1, height, width, depth)
        x, y = locations[:, :, level, :, 0] * width - 0.5, locations[:, :, level, :, 1] * height - 0.5
        total += (_bilinear(maps, x, y) * weights[:, :, level, :, None]).sum(axis=2)
    return np.moveaxis(total.reshape(count, heads, queries, depth), 1, 2)
