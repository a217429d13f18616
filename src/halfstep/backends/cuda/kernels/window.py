"""Depthwise convolution and pooling: each channel slides its own window."""

import math
from typing import Any

import numpy as np

from halfstep.backends.cuda.formulas import COMBINERS, finish, outputs_of
from halfstep.backends.cuda.kernels.generator import KernelGenerator, channel_axis
from halfstep.backends.cuda.kernels.strips import Strip, strips_for, strips_launch
from halfstep.backends.cuda.kernels.taps import Taps
from halfstep.backends.cuda.launch import Launch, Machine, packed
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import flat_tile
from halfstep.backends.cuda.values import fma, where
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.terms import hint_of
from halfstep.layers.kinds import Depthwise, Layer, Pool, identity_for
from halfstep.layers.tensor import BYTES, F32, I32

_MOST_UNROLLED = 25


def _tactics(layer: Layer, machine: Machine) -> dict[str, Strip | None]:
    """The largest strip that keeps the GPU busy comes first. With no strip, a thread makes one output of 16 bytes."""
    strips, shape = strips_for(layer), tuple(map(hint_of, layer.shape))
    rule = [each for each in strips if each.keeps_busy(shape, machine)][:1] or strips[-1:]
    return {**{each.name: each for each in rule + strips}, layer.core.kind: None}


def _ranges(layer: Layer, tuned: Strip | None, machine: Machine) -> list[tuple[Any, Strip]]:
    if is_fixed(*layer.shape) or not (strips := strips_for(layer)):
        return []
    large = tuned or strips[len(strips) > 2]
    return [(large.keeps_busy(layer.shape, machine), large), (True, strips[-1])]


def _launches(placed: PlacedLayer, strip: Strip | None, machine: Machine) -> list[Launch]:
    if strip:
        return [strips_launch(placed, strip, machine)]
    layer, core, x = placed.layer, placed.layer.core, placed.inputs[0]
    assert isinstance(core, Depthwise | Pool) and x
    op, fill = (core.op, core.fill) if isinstance(core, Pool) else ("sum", core.zero_point)
    dtype = I32 if x.dtype in BYTES else F32
    taps, count = Taps(x, core.window, layer.shape[2:]), math.prod(core.window.kernel)
    source = Source(core.kind, machine, [*placed.places, taps.corner])
    tile, block, programs = flat_tile(source, layer.shape, outputs_of(placed)[0].order, max(16 // x.dtype.itemsize, 4))
    firsts = taps.firsts(tile, 2)
    zero = source.scalar(np.asarray(fill, I32)) if isinstance(core, Depthwise) and fill else None

    total = source.full(identity_for(op, dtype), dtype, (block,))
    with source.repeat(count, unrolled=count <= _MOST_UNROLLED) as tap:
        inside = taps.inside(source, firsts, tap)
        term = tile.load_whole(taps.corner, taps.shift(source, tap), inside, 0 if zero else fill).converted(dtype)
        if zero:
            term = source.let(where(inside, term - zero, 0))
        if isinstance(core, Depthwise):
            weight = tile.load_whole(_weights(layer), tap * layer.shape[1]).converted(dtype)
            source.assign(total, fma(term, weight, total) if dtype == F32 else total + term * weight)
        else:
            source.assign(total, COMBINERS[op](total, term))
    finish(tile, placed, total)
    return [source.launch(programs)]


def _weights(layer: Layer) -> Strided:
    """Packed as [taps, channels]. The place is that of the first tap."""
    array, channels = layer.inputs[1].array, layer.shape[1]
    whole = packed(array, "taps", (array.size,), array.dtype, lambda: array.reshape(channels, -1).T)
    spatial = len(layer.shape) - 2
    return whole.with_axes((channels, *[1] * spatial), (1, *[0] * spatial))


def _needs(layer: Layer) -> Needs:
    return Needs(channel_axis(layer), (Need(channel_axis(layer)), None)[: len(layer.inputs)])


GENERATOR = KernelGenerator(_needs, _tactics, _launches, _ranges)
