"""Lets a convolution write straight into the concatenation that a detector's head builds from slices of its result.

YOLOv5 splits the channels into anchors, decodes a few of each anchor's values, and joins them to the rest. No strides
give the convolution that order, so it runs once for each anchor. The decoding then works in place.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from halfstep.backends.layer_slices import channels_of
from halfstep.backends.layout import Copy, PlacedLayer, PlacedNetwork
from halfstep.backends.strided import Buffer, Strided
from halfstep.ir.sizes.arithmetic import all_indices, is_fixed, typical
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.kinds import Convolution, Elementwise, Layer
from halfstep.layers.tensor import Tensor

_LEAST_BYTES = 8 << 20  # A smaller copy stays in the cache, and is quicker than more launches.
_MOST_PARTS = 4
_DEEPEST = 512  # Each part reads the input again, which must cost less than the copy did.
_OF_CHANNELS = " (channels "


def with_direct_stores(network: PlacedNetwork) -> PlacedNetwork:
    users: dict[Buffer, list[PlacedLayer]] = defaultdict(list)
    for each in network.layers:
        for place in each.places:
            users[place.buffer].append(each)
    ends = {place.buffer for place in network.ends}
    heirs: dict[int, list[PlacedLayer]] = {}
    for each in network.layers:
        if _is_worth_parting(each) and (result := each.outputs[0]) and result.buffer not in ends:
            heirs |= _direct(each, [user for user in users[result.buffer] if user is not each])
    return replace(network, layers=[heir for each in network.layers for heir in heirs.get(id(each), [each])])


def _is_worth_parting(placed: PlacedLayer) -> bool:
    layer = placed.layer
    if not isinstance(layer.core, Convolution) or layer.core.groups > 1 or len(layer.outputs) > 1:
        return False
    return typical(layer.outputs[0].nbytes) >= _LEAST_BYTES and math.prod(layer.inputs[1].shape[1:]) <= _DEEPEST


def _direct(writer: PlacedLayer, readers: Sequence[PlacedLayer]) -> dict[int, list[PlacedLayer]]:
    """What replaces each of the layers, by its id. Empty unless the readers put each slice back in its place."""
    result = writer.layer.outputs[0]
    if not all(isinstance(each.layer.core, Elementwise) and len(each.outputs) == 1 for each in readers):
        return {}
    slices = [next((tensor for tensor in each.layer.operands if tensor.root is result), result) for each in readers]
    if not any(isinstance(each.layer.core, Copy) for each in readers) or not (whole := slices[0].source):
        return {}
    joined = _joined(whole, slices, [each.outputs[0] for each in readers])
    if joined is None or joined.dtype != result.dtype or not (parts := _parts(whole, joined)):
        return {}
    width = parts[0].shape[1]
    spans = (range(at * width, (at + 1) * width) for at in range(len(parts)))
    heirs = {id(writer): [_part(writer, span, place) for span, place in zip(spans, parts, strict=True)]}
    for reader, piece in zip(readers, slices, strict=True):
        (slot,) = reader.outputs
        assert slot
        pairs = zip(reader.layer.operands, reader.operands, strict=True)
        in_place = replace(reader, operands=tuple(slot if tensor is piece else place for tensor, place in pairs))
        heirs[id(reader)] = [] if isinstance(reader.layer.core, Copy) else [in_place]
    return heirs


def _joined(whole: Tensor, slices: Sequence[Tensor], slots: Sequence[Strided | None]) -> Strided | None:
    """The place of which each slot is that slice, if the slices share out the last axis of `whole`."""
    rows, spans = tuple(map(all_indices, whole.shape[:-1])), []
    for piece in slices:
        if piece.source is not whole or piece.view is None or piece.view.op != "slice":
            return None
        if not same(piece.view.detail[:-1], rows) or not isinstance(span := piece.view.detail[-1], range):
            return None
        spans.append(span)
    columns, first = sorted(column for span in spans for column in span), slots[0]
    if first is None or not is_fixed(whole.shape[-1]) or columns != list(range(whole.shape[-1])):
        return None
    if not same(first.shape, slices[0].shape):
        return None
    joined = first.with_axes(whole.shape, (*first.strides[:-1], 1), -spans[0].start)
    fits = all(same(joined.sliced((*rows, span)), slot) for span, slot in zip(spans, slots, strict=True))
    return joined if fits else None


def _parts(view: Tensor, place: Strided) -> list[Strided]:
    """Where each group of the root's channels must lie for the view to lie at `place`."""
    shape = view.root.shape
    if [each.op for each in view.views] != ["reshape", "transpose"]:
        return []
    split, transpose = view.views
    grouped = place.unviewed(transpose, split.shape)
    if grouped is None or not same(split.shape[:1] + split.shape[3:], shape[:1] + shape[2:]):
        return []
    if not is_fixed(count := split.shape[1]) or count > _MOST_PARTS or not is_one(grouped.strides[2]):
        return []
    sizes, strides = (each[:1] + each[2:] for each in (grouped.shape, grouped.strides))
    return [grouped.with_axes(sizes, strides, at * grouped.strides[1]) for at in range(count)]


def _part(writer: PlacedLayer, channels: range, place: Strided) -> PlacedLayer:
    """Under a name of its own, as the tactic that was tuned for all the channels may not suit."""
    part = channels_of(writer, channels)
    name = f"{writer.layer.name}{_OF_CHANNELS}{channels.start} to {channels.stop - 1})"
    return replace(part, layer=replace(part.layer, name=name), outputs=(place,))


def name_of_whole(part: Layer) -> str:
    """Empty if the layer is no part of another."""
    return part.name.rpartition(_OF_CHANNELS)[0]
