"""Slices of a placed layer: one sample, or some pixels or rows. A slice is a smaller layer on the same memory."""

from collections.abc import Sequence
from dataclasses import replace

from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Buffer, Strided
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import count_of, indices, is_fixed, is_stretched, largest, smallest
from halfstep.ir.sizes.terms import same
from halfstep.layers.kinds import (
    Attention,
    BlockedMatMul,
    Convolution,
    Depthwise,
    Elementwise,
    MatMul,
    Normalization,
    Pool,
    Reduction,
    Resample,
)
from halfstep.layers.tensor import Tensor, constant

ROWS = 2
"""The first spatial axis."""
WINDOWED = Convolution | Depthwise | Pool


def has_samples(placed: PlacedLayer) -> bool:
    """Whether `sample_of` can take it, and give a layer with no terms."""
    core = placed.layer.core
    mixes_samples = isinstance(core, Reduction | Resample) and 0 in core.axes
    is_known = isinstance(core, WINDOWED | Elementwise | Reduction | Resample)
    if not is_known or mixes_samples or len(placed.layer.shape) < 2 or not all(placed.outputs):
        return False
    sample = sample_of(placed)
    numbers = (each for at in sample.places for each in (at.offset, at.buffer.data, *at.shape, *at.strides))
    tables = (tensor.table for tensor in placed.layer.inputs)
    return is_fixed(*sample.layer.shape, *numbers, *tables, *(step for _, step in sample_strides(placed)))


def has_rows(placed: PlacedLayer) -> bool:
    """Whether `slice_of` can take it too."""
    core = placed.layer.core
    return len(placed.layer.shape) > ROWS and not (isinstance(core, Reduction) and ROWS in core.axes)


def sample_of(placed: PlacedLayer) -> PlacedLayer:
    """The first sample's."""
    core, inputs = placed.layer.core, placed.inputs
    if isinstance(core, Reduction):
        inputs = tuple(place and place.broadcast(core.extent) for place in inputs)
        core = replace(core, extent=(1, *core.extent[1:]))
    sliced = _results_within(placed, 0, range(1))
    firsts = tuple(place and within(place, 0, range(1)) for place in inputs)
    return replace(sliced, layer=replace(sliced.layer, core=core), inputs=firsts)


def sample_strides(placed: PlacedLayer) -> list[tuple[Buffer, int]]:
    """How far each tensor moves in its buffer from one sample to the next."""
    core, shape = placed.layer.core, placed.layer.shape
    inputs = [
        place.broadcast(core.extent) if isinstance(core, Reduction) else place for place in placed.inputs if place
    ]
    places = inputs + [place.broadcast(shape) for place in placed.operands + placed.outputs if place]
    return [(place.buffer, place.strides[0]) for place in places]


def slice_of(placed: PlacedLayer, axis: int, span: range) -> PlacedLayer:
    """The results in a range of a spatial axis. Its input is cut to what they read."""
    if len(span) == placed.layer.shape[axis] and not isinstance(placed.layer.core, WINDOWED):
        return placed
    sliced = _results_within(placed, axis, span)
    layer, core = sliced.layer, sliced.layer.core
    if isinstance(core, Elementwise):
        return sliced
    if isinstance(core, Reduction):
        terms = tuple(place and within(place.broadcast(core.extent), axis, span) for place in placed.inputs)
        core = replace(core, extent=_resized(core.extent, axis, len(span)))
        return replace(sliced, layer=replace(layer, core=core), inputs=terms)
    x = placed.inputs[0]
    assert x is not None
    if isinstance(core, WINDOWED):
        window, side = core.window, axis - ROWS
        first = span.start * window.strides[side] - window.pads[side][0]
        end = first + (len(span) - 1) * window.strides[side] + (window.kernel[side] - 1) * window.dilations[side] + 1
        start = min(max(first, 0), x.shape[axis] - 1)
        read = range(start, max(min(end, x.shape[axis]), start + 1))
        pads = (*window.pads[:side], (read.start - first, end - read.stop), *window.pads[side + 1 :])
        layer = replace(layer, core=replace(core, window=replace(window, pads=pads)))
    elif isinstance(core, Resample) and axis in core.axes:
        at = 1 + 2 * core.axes.index(axis)
        indices, weights = (table.array[span.start : span.stop] for table in layer.inputs[at : at + 2])
        read = range(int(indices.min()), int(indices.max()) + 1)
        tables = constant(indices - read.start), constant(weights)
        layer = replace(layer, inputs=(*layer.inputs[:at], *tables, *layer.inputs[at + 2 :]))
    else:
        read = span
    return replace(sliced, layer=layer, inputs=(within(x, axis, read), *placed.inputs[1:]))


def has_independent_rows(placed: PlacedLayer, axis: int) -> bool:
    """Whether `rows_of` can take it: results along that axis come from the same positions of what it reads."""
    core, rank = placed.layer.core, len(placed.layer.shape)
    if isinstance(core, BlockedMatMul):
        return axis < rank - 1
    if isinstance(core, MatMul):
        return axis == rank - 2 or (axis < rank - 2 and len(placed.layer.inputs[1].shape) == 2)
    if isinstance(core, Attention):
        return axis == rank - 2
    return isinstance(core, Elementwise | Normalization) and axis < rank - 1


def rows_of(placed: PlacedLayer, axis: int, span: range) -> PlacedLayer:
    """The results in a range of an axis, such as some tokens. Weights, keys and values stay whole."""
    whole = (1, 2) if isinstance(placed.layer.core, Attention) else (1,)
    return _cut(placed, axis, span, whole)


def channels_of(placed: PlacedLayer, span: range) -> PlacedLayer:
    """Some output channels of a convolution that has one group."""
    part = _cut(placed, 1, span, whole=(0, 1))
    x, weights = part.layer.inputs
    return replace(part, layer=replace(part.layer, inputs=(x, weights.slice(0, span))))


def _cut(placed: PlacedLayer, axis: int, span: range, whole: tuple[int, ...]) -> PlacedLayer:
    """`whole` are the positions of the inputs that stay as they are."""
    back = axis - len(placed.layer.shape)

    def cut(place: Strided) -> Strided:
        if -back > len(place.shape) or is_stretched(place.shape[back], placed.layer.shape[axis]):
            return place
        sliced = within(place, len(place.shape) + back, span)
        return sliced.with_axes(sliced.shape, sliced.strides)

    inputs = tuple(place if index in whole else place and cut(place) for index, place in enumerate(placed.inputs))
    operands, outputs = tuple(map(cut, placed.operands)), tuple(place and cut(place) for place in placed.outputs)
    layer = replace(
        placed.layer,
        inputs=_shaped_as(placed.layer.inputs, inputs),
        shape=_resized(placed.layer.shape, axis, count_of(span)),
        operands=_shaped_as(placed.layer.operands, operands),
        outputs=_shaped_as(placed.layer.outputs, outputs),
    )
    return PlacedLayer(layer, inputs, operands, outputs, placed.cut_from or placed.layer.shape)


def _shaped_as(tensors: Sequence[Tensor], places: Sequence[Strided | None]) -> tuple[Tensor, ...]:
    """A tensor that was cut keeps only its name and type, as its place says all else."""
    return tuple(
        tensor if place is None or same(place.shape, tensor.shape) else Tensor(tensor.name, place.shape, tensor.dtype)
        for tensor, place in zip(tensors, places, strict=True)
    )


def hull(*spans: range) -> range:
    some = [span for span in spans if not same(count_of(span), 0)]
    if not some:
        return range(0)
    start = smallest(*(span.start for span in some))
    return indices(start, largest(*(span.stop for span in some)) - start)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def within(place: Strided, axis: int, span: range) -> Strided:
    """The strides stay, as a window follows them into the halo."""
    offset = place.offset + span.start * place.strides[axis]
    return place._replace(offset=offset, shape=_resized(place.shape, axis, count_of(span)))


def _results_within(placed: PlacedLayer, axis: int, span: range) -> PlacedLayer:
    layer = placed.layer

    def cut(place: Strided) -> Strided:
        sliced = within(place.broadcast(layer.shape), axis, span)
        return sliced.with_axes(sliced.shape, sliced.strides)

    operands, outputs = tuple(map(cut, placed.operands)), tuple(place and cut(place) for place in placed.outputs)
    return PlacedLayer(
        replace(layer, shape=_resized(layer.shape, axis, count_of(span))), placed.inputs, operands, outputs
    )
