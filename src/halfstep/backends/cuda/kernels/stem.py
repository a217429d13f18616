"""Convolutions with few channels, as on an image. A pixel is too short a run to load, so a kernel row is one run.

For that the input is first copied with its padding, and with its channels made up to a multiple of four. Bytes
under a stride of 2 have their rows interleaved in pairs, so that every run starts on a multiple of 16 bytes.
"""

import math
import operator
from functools import reduce
from typing import NamedTuple

import numpy as np

from halfstep.backends.cuda.formulas import Rendering
from halfstep.backends.cuda.kernels.taps import Taps
from halfstep.backends.cuda.launch import Launch, Machine
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, flat_tile
from halfstep.backends.cuda.values import ACROSS, DOWN, Value, arange, call, where
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided, allocate
from halfstep.ir.sizes.arithmetic import divide_up, largest, round_up
from halfstep.layers.expression import Formula, Step
from halfstep.layers.kinds import Convolution, Layer, Window
from halfstep.layers.tensor import BYTES

_MOST_CHANNELS = 12
_QUAD = 4


def is_stem(layer: Layer) -> bool:
    core = layer.core
    if not isinstance(core, Convolution) or core.groups > 1 or layer.inputs[0].shape[1] > _MOST_CHANNELS:
        return False
    return core.window.kernel[-1] > 1 and core.window.dilations[-1] == 1


def _rows_together(layer: Layer) -> int:
    assert isinstance(layer.core, Convolution)
    x, window = layer.inputs[0], layer.core.window
    is_paired = x.dtype in BYTES and x.shape[1] <= _QUAD and window.strides == (2, 2) and window.dilations == (1, 1)
    return 2 if is_paired and window.kernel[0] > 1 else 1


def pixel_length(layer: Layer) -> int:
    """The elements from one column of the copy to the next."""
    return round_up(layer.inputs[0].shape[1], _QUAD) * _rows_together(layer)


def kernel_rows(layer: Layer) -> int:
    return divide_up(math.prod(layer.inputs[1].shape[2:-1]), _rows_together(layer))


def run_length(layer: Layer) -> int:
    """Bytes are read on into the next pixels, against weights of zero. Floats are not: those could be NaN."""
    x, weights = layer.inputs
    return round_up(pixel_length(layer) * weights.shape[-1], 16 if x.dtype in BYTES else 1)


def packed_rows(layer: Layer) -> np.ndarray:
    """The weights as [outputs, kernel rows, run]."""
    weights, together, count = np.moveaxis(layer.inputs[1].array, 1, -1), _rows_together(layer), kernel_rows(layer)
    pixels = _zero_padded(weights, round_up(weights.shape[-1], _QUAD))
    rows = pixels.reshape(len(pixels), -1, *pixels.shape[-2:])
    rows = np.pad(rows, ((0, 0), (0, count * together - rows.shape[1]), (0, 0), (0, 0)))
    rows = rows.reshape(len(rows), count, together, *rows.shape[2:]).swapaxes(2, 3)
    return _zero_padded(rows.reshape(len(rows), count, -1), run_length(layer))


def _zero_padded(array: np.ndarray, length: int) -> np.ndarray:
    padded = np.zeros((*array.shape[:-1], length), array.dtype)
    padded[..., : array.shape[-1]] = array
    return padded


class Staged(NamedTuple):
    launch: Launch
    taps: Taps
    """Over the copy, with runs in the place of channels."""


def stage(placed: PlacedLayer, machine: Machine, maker: PlacedLayer | None) -> Staged:
    """`maker` is an elementwise layer whose result, the input, is to be computed on the way and never stored."""
    layer, core, x = placed.layer, placed.layer.core, placed.inputs[0]
    assert isinstance(core, Convolution) and x
    window, pixel, run, together = core.window, pixel_length(layer), run_length(layer), _rows_together(layer)
    sizes = [size + before + after for size, (before, after) in zip(x.shape[2:], window.pads, strict=True)]
    sizes[-1] = round_up(largest(sizes[-1], (layer.shape[-1] - 1) * window.strides[-1] + -(-run // pixel)), _QUAD)
    kernel, strides = (*window.kernel[:-1], 1), window.strides
    if together > 1:
        kernel, strides = (kernel_rows(layer), 1), (1, strides[1])
        sizes[0] = layer.shape[2] - 1 + kernel[0]
    copy = allocate((x.shape[0], pixel, *sizes), x.dtype, (0, *range(2, len(x.shape)), 1))

    formula = maker.layer.epilogue if maker else Formula((Step("load", (), x.dtype),), (0,))
    operands = [place.broadcast(x.shape) for place in (maker.operands if maker else (x,))]
    source = Source("stem_input", machine, [copy, *operands])
    launch = _copy(source, formula, operands, x.shape, copy, core, together)
    rows = Window(kernel, strides, window.dilations, ((0, 0),) * len(sizes))
    return Staged(launch, Taps(copy._replace(shape=(x.shape[0], run, *sizes)), rows, layer.shape[2:]))


def _copy(
    source: Source,
    formula: Formula,
    operands: list[Strided],
    shape: tuple[int, ...],
    copy: Strided,
    core: Convolution,
    together: int,
) -> Launch:
    pixels, befores = (copy.shape[0], 1, *copy.shape[2:]), [before for before, _ in core.window.pads]
    tile, block, programs = flat_tile(source, pixels, range(len(pixels)), 4 // together)
    fill = source.let(call("tl.broadcast_to", source.scalar(np.asarray(core.zero_point, copy.dtype)), [block]))

    def values_of(row: int) -> list[Value]:
        """Each channel of one of the rows that lie together."""
        firsts = [row - befores[0], *(-each for each in befores[1:])]
        steps = [together, *[1] * (len(firsts) - 1)]
        spots = [
            source.let(tile.coordinate(2 + at) * steps[at] + source.size(first)) for at, first in enumerate(firsts)
        ]
        within = [(spot >= 0) & (spot < source.size(size)) for spot, size in zip(spots, shape[2:], strict=True)]
        inside = source.let(reduce(operator.and_, within))

        def value_of(channel: int) -> Value:
            def load(place: Strided) -> Value:
                sample, step, down, *others = place.strides
                corner = sum(first * stride for first, stride in zip(firsts, place.strides[2:], strict=True))
                shifted = place.with_axes(pixels, (sample, step, down * together, *others))
                return tile.load_whole(shifted, channel * step + corner, inside)

            (value,) = Rendering(source, formula, operands, load, [*tile.masks, inside]).results()
            return source.let(where(inside, value, fill))

        return [value_of(channel) if channel < shape[1] else fill for channel in range(copy.shape[1] // together)]

    (walk,), values = tile.walks, [value for row in range(together) for value in values_of(row)]
    rows, width = (
        Walk(walk.position[DOWN], (0, *range(2, len(pixels))), walk.mask and walk.mask[DOWN]),
        _QUAD * together,
    )
    for first in range(0, len(values), width):
        channels = Walk(source.let(first + arange(width)[ACROSS]), (1,))
        joined = call("tl.reshape", _interleaved(values[first : first + width]), [block, width])
        Tile(source, copy.shape, (rows, channels)).store(copy, joined)
    return source.launch(programs)


def _interleaved(values: list[Value]) -> Value:
    return call("tl.join", _interleaved(values[::2]), _interleaved(values[1::2])) if len(values) > 1 else values[0]
