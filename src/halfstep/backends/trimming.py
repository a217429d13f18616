"""Leaves out the results that nothing reads. A trimmed layer is a smaller one on the same memory."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from halfstep.backends.layer_slices import (
    ROWS,
    WINDOWED,
    has_independent_rows,
    hull,
    rows_of,
    slice_of,
    within,
)
from halfstep.backends.layout import PlacedLayer, PlacedNetwork
from halfstep.backends.strided import Buffer, Strided
from halfstep.ir.sizes.arithmetic import all_indices, always, count_of, indices, is_fixed, smallest, typical
from halfstep.ir.sizes.terms import is_one, same

_WORTH_TRIMMING = 0.97


def trimmed(network: PlacedNetwork) -> PlacedNetwork:
    ends = [place for place in network.outputs.values() if place]
    return without_unread_rows(replace(network, layers=_without_unread_edges(network.layers, ends)))


def _without_unread_edges(layers: Sequence[PlacedLayer], ends: list[Strided]) -> list[PlacedLayer]:
    """A window whose steps do not come out even leaves its input's last pixels unread."""
    uses = Counter(place.buffer for place in (*ends, *(place for each in layers for place in each.places)))
    readers = {each.inputs[0]: each for each in layers if isinstance(each.layer.core, WINDOWED)}

    def trim(placed: PlacedLayer) -> PlacedLayer:
        if not isinstance(placed.layer.core, WINDOWED) or len(placed.outputs) > 1:
            return placed
        (result,), sliced = placed.outputs, placed
        if result is None or result not in readers or uses[result.buffer] > 2:
            return placed
        if not is_fixed(*result.shape[1:], *placed.layer.inputs[0].shape[1:]):
            return placed
        for axis in range(ROWS, len(result.shape)):
            read = slice_of(readers[result], axis, range(readers[result].layer.shape[axis])).inputs[0]
            assert read is not None
            sliced = slice_of(sliced, axis, range(read.shape[axis]))
        return sliced if math.prod(sliced.layer.shape[1:]) < _WORTH_TRIMMING * math.prod(result.shape[1:]) else placed

    return [trim(placed) for placed in layers]


def without_unread_rows(network: PlacedNetwork) -> PlacedNetwork:
    """A head that reads one token needs only that row of each layer back to the last keys and values."""
    reads: dict[Buffer, list[Strided]] = defaultdict(list)
    for place in filter(None, network.outputs.values()):
        reads[place.buffer].append(place)
    slices = []
    for placed in reversed(network.layers):
        is_kept = any(place and place.buffer in network.caches for place in placed.outputs)
        for axis, size in () if is_kept else enumerate(placed.layer.shape):
            if not is_one(size) and all(placed.outputs) and has_independent_rows(placed, axis):
                results = (place.broadcast(placed.layer.shape) for place in placed.outputs if place)
                span = hull(*(_positions(place, axis, reads[place.buffer]) for place in results))
                if 0 < typical(count_of(span)) < _WORTH_TRIMMING * typical(size):
                    placed = rows_of(placed, axis, span)
        slices.append(placed)
        for place in filter(None, placed.inputs + placed.operands):
            reads[place.buffer].append(place)
    return replace(network, layers=slices[::-1])


def _positions(result: Strided, axis: int, reads: list[Strided]) -> range:
    """The positions along an axis of a result that the reads of its buffer may touch."""
    size, stride = result.shape[axis], result.strides[axis]
    period = size * stride
    if not always(period > 0):
        return all_indices(size)

    def reached(place: Strided) -> range:
        """A step by a multiple of the whole axis does not move along it."""
        axes = zip(place.shape, place.strides, strict=True)
        moves = [(count - 1) * step for count, step in axes if not same(step % period, 0)]
        low = (place.offset - result.offset + sum(smallest(move, 0) for move in moves)) % period
        high = low + sum(map(abs, moves))
        return (
            indices(low // stride, high // stride + 1 - low // stride) if always(high < period) else all_indices(size)
        )

    span = hull(*map(reached, reads))
    return span if same(reached(within(result, axis, range(1))), range(1)) else all_indices(size)
