"""Convolutions with few channels, as on an image. A pixel is too short a run to load, so a kernel row is one run.

For that the input is first copied with its padding, and with its channels made up to a multiple of four.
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
from halfstep.ir.sizes.arithmetic import largest, round_up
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


def run_length(layer: Layer) -> int:
    """Bytes are read on into the next pixels, against weights of zero. Floats are not: those could be NaN."""
    x, weights = layer.inputs
    return round_up(round_up(x.shape[1], _QUAD) * weights.shape[-1], 16 if x.dtype in BYTES else 1)


def packed_rows(layer: Layer) -> np.ndarray:
    """The weights as [outputs, kernel rows, run]."""
    weights = np.moveaxis(layer.inputs[1].array, 1, -1)
    rows = _zero_padded(weights, round_up(weights.shape[-1], _QUAD))
    return _zero_padded(rows.reshape(len(rows), -1, math.prod(rows.shape[-2:])), run_length(layer))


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
    window, channels, run = core.window, round_up(x.shape[1], _QUAD), run_length(layer)
    sizes = [size + before + after for size, (before, after) in zip(x.shape[2:], window.pads, strict=True)]
    sizes[-1] = round_up(largest(sizes[-1], (layer.shape[-1] - 1) * window.strides[-1] + -(-run // channels)), _QUAD)
    copy = allocate((x.shape[0], channels, *sizes), x.dtype, (0, *range(2, len(x.shape)), 1))

    formula = maker.layer.epilogue if maker else Formula((Step("load", (), x.dtype),), (0,))
    operands = [place.broadcast(x.shape) for place in (maker.operands if maker else (x,))]
    launch = _copy(Source("stem_input", machine, [copy, *operands]), formula, operands, x.shape, copy, core)
    rows = Window((*window.kernel[:-1], 1), window.strides, window.dilations, ((0, 0),) * len(sizes))
    return Staged(launch, Taps(copy._replace(shape=(x.shape[0], run, *sizes)), rows, layer.shape[2:]))


def _copy(
    source: Source, formula: Formula, operands: list[Strided], shape: tuple[int, ...], copy: Strided, core: Convolution
) -> Launch:
    pixels = (copy.shape[0], 1, *copy.shape[2:])
    tile, block, programs = flat_tile(source, pixels, range(len(pixels)), 4)
    befores = [before for before, _ in core.window.pads]
    spots = [source.let(tile.coordinate(2 + axis) - source.size(before)) for axis, before in enumerate(befores)]
    within = [(spot >= 0) & (spot < source.size(size)) for spot, size in zip(spots, shape[2:], strict=True)]
    inside = source.let(reduce(operator.and_, within))
    fill = source.let(call("tl.broadcast_to", source.scalar(np.asarray(core.zero_point, copy.dtype)), [block]))

    def value_of(channel: int) -> Value:
        def load(place: Strided) -> Value:
            corner = sum(before * stride for before, stride in zip(befores, place.strides[2:], strict=True))
            shifted = place.with_axes(pixels, place.strides)
            return tile.load_whole(shifted, channel * place.strides[1] - corner, inside)

        if channel >= shape[1]:
            return fill
        (value,) = Rendering(source, formula, operands, load, [*tile.masks, inside]).results()
        return source.let(where(inside, value, fill))

    (walk,) = tile.walks
    rows = Walk(walk.position[DOWN], (0, *range(2, len(pixels))), walk.mask and walk.mask[DOWN])
    for first in range(0, copy.shape[1], _QUAD):
        a, b, c, d = map(value_of, range(first, first + _QUAD))
        quad = call("tl.reshape", call("tl.join", call("tl.join", a, c), call("tl.join", b, d)), [block, _QUAD])
        channels = Walk(source.let(first + arange(_QUAD)[ACROSS]), (1,))
        Tile(source, copy.shape, (rows, channels)).store(copy, quad)
    return source.launch(programs)
