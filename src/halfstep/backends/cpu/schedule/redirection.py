"""Saves the copy after a layer that works row by row, by having it store each row where the copy would put it.

Such a copy partitions tokens into windows, or lays them out as an image with a halo. The layer's kernel reaches rows
through tables, so it only needs its leading axes split as the copy's target splits them.
"""

from collections import Counter
from dataclasses import replace

from halfstep.backends.layout import Copy, PlacedLayer, PlacedNetwork
from halfstep.backends.split_axes import Split
from halfstep.backends.strided import Buffer, Strided
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.kinds import Elementwise, MatMul, Normalization


def without_row_copies(network: PlacedNetwork) -> PlacedNetwork:
    uses = Counter(place.buffer for place in (*network.ends, *(at for each in network.layers for at in each.places)))
    layers: list[PlacedLayer] = []
    writers: dict[Buffer, int] = {}
    for placed in network.layers:
        if isinstance(placed.layer.core, Copy) and (target := placed.outputs[0]) and placed.operands:
            (source,), may_write = placed.operands, target.buffer not in network.caches
            index = writers.get(source.buffer) if may_write and uses[source.buffer] == 2 else None
            if index is not None and (redirected := _redirected(layers[index], source, target)):
                layers[index] = redirected
                continue
        if _works_by_row(placed):
            writers |= {place.buffer: len(layers) for place in placed.outputs if place}
        layers.append(placed)
    return replace(network, layers=layers)


def _works_by_row(placed: PlacedLayer) -> bool:
    layer = placed.layer
    if isinstance(layer.core, MatMul):
        return layer.inputs[1].value is not None and len(layer.inputs[1].shape) == 2
    return type(layer.core) in (Elementwise, Normalization) and len(layer.shape) > 1


def _redirected(writer: PlacedLayer, source: Strided, target: Strided) -> PlacedLayer | None:
    """None unless the copy reads each of one output's elements once, and keeps its rows whole."""
    position, result = next(
        (at, each) for at, each in enumerate(writer.outputs) if each and each.buffer is source.buffer
    )
    source, target = source.transposed(source.order), target.transposed(source.order)
    is_all = same((source.offset, source.nbytes), (result.offset, result.nbytes))
    if not (is_all and source.is_dense and result.is_dense and same(result.shape[:-1], writer.layer.shape[:-1])):
        return None
    split = Split.of(target).reshaped(result.shape)
    if split is None or len(split.axes[-1]) > 1 or not (is_one(result.shape[-1]) or is_one(split.axes[-1][0][1])):
        return None
    rows, leading = split.place.shape[:-1], writer.layer.shape[:-1]

    def by_rows(place: Strided) -> Strided:
        last = place.shape[-1:]
        return place.broadcast(leading + last).split_to(rows + last) if len(place.shape) > 1 else place

    inputs = tuple(place and by_rows(place) for place in writer.inputs)
    outputs = [place and by_rows(place) for place in writer.outputs]
    outputs[position] = split.place
    layer = replace(writer.layer, shape=(*rows, writer.layer.shape[-1]))
    return PlacedLayer(layer, inputs, tuple(map(by_rows, writer.operands)), tuple(outputs))
