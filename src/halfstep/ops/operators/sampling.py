"""Operators that read a map at computed positions."""

import itertools

from halfstep.ir.graph import Node, Shape
from halfstep.ir.onnx import deformable
from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import cast, load, walk
from halfstep.layers.fusion import Draft
from halfstep.layers.kinds import DeformableAttention, GridSample, RoiAlign
from halfstep.layers.tensor import F32, FLOATS, Tensor
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require
from halfstep.ops.op import BatchRule, Op, Role
from halfstep.ops.types import InvalidNodeError, MisfitError, OnnxRule, PartialType, Sizing, Types, Values, differ

_PLAIN_SAMPLING = GridSample(mode="linear", padding="zeros", align_corners=False)
_MOST_SAMPLES = 1 << 24  # Kernels count them in float32.


def grid_sample(b: Builder) -> Value:
    mode, padding = b.attribute("mode", "linear").removeprefix("bi"), b.attribute("padding_mode", "zeros")
    require(len(b.shape) in (4, 5), "it has neither two dimensions nor three")
    require(mode in ("nearest", "linear", "cubic"), f"its mode is {mode}")
    require(padding in ("zeros", "border", "reflection"), f"its padding is {padding}")
    x, grid = b.floats(b.input(0)), b.floats(b.input(1))
    require(grid.shape[0] == x.shape[0] and grid.shape[-1] == len(x.shape) - 2, "its grid does not fit its input")
    core = GridSample(mode, padding, bool(b.attribute("align_corners")))
    return b.result(load(b.layer(core, (x, grid), b.shape)))


def roi_align(b: Builder) -> Value:
    mode, coordinates = b.attribute("mode", "avg"), b.attribute("coordinate_transformation_mode", "half_pixel")
    require(mode in ("avg", "max"), f"its mode is {mode}")
    require(coordinates in ("half_pixel", "output_half_pixel"), f"its coordinates are {coordinates}")
    require(0 <= (ratio := b.attribute("sampling_ratio", 0)) <= _MOST_SAMPLES, f"its sampling ratio is {ratio}")
    x, boxes, images = b.floats(b.input(0)), b.floats(b.input(1)), b.stored(b.input(2))
    require(len(x.shape) == 4 and boxes.shape == (*images.shape, 4), "its boxes do not fit its batch indices")
    core = RoiAlign(mode, b.attribute("spatial_scale", 1.0), ratio, coordinates == "half_pixel")
    return b.result(load(b.layer(core, (x, boxes, images), b.shape)))


def roi_align_of_no_pixels(b: Builder) -> Value:
    require(b.input(0).shape[0] > 0, "it has boxes and no image")
    return b.filled(0)


def _roi_align_sizes(s: Sizing) -> Shape:
    return s.shapes[1][0], s.shapes[0][1], s.attribute("output_height", 1), s.attribute("output_width", 1)


def deformable_attention(b: Builder) -> Value:
    value, locations, weights = (b.floats(b.input(position)) for position in (0, 3, 4))
    sizes, starts = b.sizes_input(1), b.sizes_input(2)
    levels = tuple(zip(sizes[::2], sizes[1::2], starts, strict=True))
    fit = all(
        height > 0 and width > 0 and 0 <= start <= value.shape[1] - height * width for height, width, start in levels
    )
    require(fit and weights.shape[3] == len(levels), "its levels do not fit its values")
    require(locations.shape == (*weights.shape, 2) and value.shape[::2] == weights.shape[:3:2], "its shapes disagree")
    return b.result(load(b.layer(DeformableAttention(levels), (value, locations, weights), b.shape)))


def weighted_samples(b: Builder) -> Value | None:
    """This sum over the last axis as one layer, if it is deformable attention spelled out.

    That is: samples [N, C, Q, P] of each level, joined to [N, C, Q, L * P], times weights [N, 1, Q, L * P].
    """
    product = b.graph.producers.get(b.node.inputs[0])
    if product is None or product.op != "Mul" or product.domain or len(shape := b.input(0).shape) != 4:
        return None
    count, channels, queries, length = shape
    for samples, weights in itertools.permutations(map(b.values.get, product.inputs)):
        fit = samples and weights and same((samples.shape, weights.shape), (shape, (count, 1, queries, length)))
        levels = _sampled_levels(b, samples.tensor) if samples and fit else []
        if weights and len({level.inputs[0].dtype for level in levels}) == 1:
            maps, grids = ([level.inputs[side] for level in levels] for side in (0, 1))
            sums = b.result(load(_deformable(b, maps, grids, b.floats(weights))), (count, queries, 1, channels)).tensor
            return plain(sums.reshape((count, queries, channels)).transpose((0, 2, 1)).reshape(b.shape))
    return None


def _sampled_levels(b: Builder, joined: Tensor) -> list[Draft]:
    """The bilinear grid samples, of one shape, that are joined along the last axis. Empty for anything else."""
    whole = joined.before_reshape
    axis, pieces = b.pieces_of(whole) or (3, (whole,))
    if axis != 3 or whole.shape[:3] != joined.shape[:3]:
        return []
    levels = []
    shape = (*joined.shape[:3], joined.shape[3] // len(pieces))
    for piece in (each.before_reshape for each in pieces):
        draft = b.fuser.producers.get(piece)
        if draft is None or draft.core != _PLAIN_SAMPLING or draft.shape != shape:
            return []
        if not all(part.op in ("core", "cast") and part.dtype in FLOATS for part in walk([draft.outputs[piece]])):
            return []
        levels.append(draft)
    return levels


def _deformable(b: Builder, maps: list[Tensor], grids: list[Tensor], weights: Tensor) -> Tensor:
    """Each sample counts as a head of its own."""
    (count, queries, points, _), channels = grids[0].shape, maps[0].shape[1]
    rows = [each.transpose((0, 2, 3, 1)).reshape((count, each.shape[2] * each.shape[3], 1, channels)) for each in maps]
    starts = itertools.accumulate((each.shape[1] for each in rows), initial=0)
    levels = tuple((each.shape[2], each.shape[3], start) for each, start in zip(maps, starts, strict=False))
    if len({grid.dtype for grid in grids}) > 1:
        grids = [b.compute(cast(load(grid), F32), grid.shape) for grid in grids]
    locations = b.concat([each.reshape((count, queries, 1, 1, points, 2)) for each in grids], 3)
    inputs = b.concat(rows, 1), locations, weights.reshape(locations.shape[:-1])
    return b.layer(DeformableAttention(levels, is_centred=True), inputs, (count, queries, 1, channels))


def _deformable_types(node: Node, types: Types, values: Values, onnx_rule: OnnxRule) -> Types:
    if len(types) != 5 or len(node.outputs) != 1 or types[0] is None or None in types:
        raise InvalidNodeError("it takes five inputs and gives one output")
    if any(known and known.dtype.kind != "i" for known in types[1:3]):
        raise InvalidNodeError("its levels' sizes and starts must be integers")
    ranks = (4, 2, 1, 6, 5)
    shapes = [
        known.shape if known and known.shape is not None else (None,) * n for known, n in zip(types, ranks, strict=True)
    ]
    if tuple(map(len, shapes)) != ranks:
        raise MisfitError(f"its inputs must have the ranks {ranks}")
    (batch, _, heads, channels), sizes, starts, locations, weights = shapes
    wanted = (batch, None, heads, sizes[0], None, 2)
    if any(map(differ, wanted, locations, (*weights, sizes[1]))) or differ(sizes[0], starts[0]):
        raise MisfitError("its inputs disagree on the batch, queries, heads, levels or points")
    return [PartialType(types[0].dtype, (batch, locations[1], heads, channels))]


OPS = [
    Op("GridSample", grid_sample, role=Role.SAMPLING, batch_rule=BatchRule.FIRST_AXIS_OF_ALL),
    Op("RoiAlign", roi_align, on_empty=roi_align_of_no_pixels, size_rule=_roi_align_sizes, sized_by="shapes"),
    Op(
        deformable.OP,
        deformable_attention,
        type_rule=_deformable_types,
        role=Role.SAMPLING,
        batch_rule=BatchRule.FIRST_AXIS_OF_ALL,
    ),
]
