"""Non-maximum suppression (NMS): ONNX's operator, and TensorRT's plugins."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from halfstep.errors import ModelError
from halfstep.ir.graph import Node, Shape
from halfstep.ir.onnx import bounded, nms_plugins
from halfstep.ir.onnx.nodes import describe
from halfstep.ir.sizes.arithmetic import smallest
from halfstep.ir.sizes.terms import is_one
from halfstep.ir.writer import GraphWriter
from halfstep.layers.expression import Expr, apply, cast, flatten, literal, load, parameter
from halfstep.layers.kinds import Gather, Reduction, Suppression
from halfstep.layers.tensor import F32, FLOATS, I32, I64, Tensor, constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require
from halfstep.ops.op import BatchRule, Op
from halfstep.ops.operators.compaction import MOST_POSITIONS
from halfstep.ops.types import (
    InvalidNodeError,
    MisfitError,
    OnnxRule,
    PartialType,
    Shapes,
    Types,
    Values,
    differ,
    require_equal,
)

_SIGNS = np.array([[-1], [1]], F32)
_MOST_UNCOUNTED = 1024  # With more room for each class, clearing and searching it costs more than counting the scores.


class _Limits(NamedTuple):
    """The inputs of a `Suppression` after its boxes and scores."""

    score: Tensor
    overlap: Tensor
    most: Tensor


def _suppressed(b: Builder, core: Suppression, boxes: Tensor, scores: Tensor, limits: _Limits, shape: Shape) -> Tensor:
    require(math.prod(scores.shape[2:]) <= MOST_POSITIONS, f"it has more than {MOST_POSITIONS:,} scores")
    return b.layer(core, (boxes, scores, *limits), shape, I32)


def _halves(boxes: Tensor) -> tuple[Expr, Expr]:
    """Boxes [..., 4] as two pairs of coordinates [..., 1, 2]."""
    pairs = boxes.reshape((*boxes.shape[:-1], 2, 2))
    first, second = (cast(load(pairs.slice(len(pairs.shape) - 2, range(at, at + 1))), F32) for at in range(2))
    return first, second


def _stored_boxes(b: Builder, pairs: Expr, shape: Shape) -> Tensor:
    return b.compute(pairs, (*shape[:-1], 2, 2)).reshape(shape)


def _around(centres: Expr, sizes: Expr) -> Expr:
    return centres + sizes * parameter(_SIGNS / 2)


def _ordered(first: Expr, second: Expr) -> Expr:
    return apply(
        "where", parameter(_SIGNS < 0, np.dtype(bool)), apply("min", first, second), apply("max", first, second)
    )


def _bound_nms(writer: GraphWriter, node: Node) -> None:
    """Each class's picks have room for its limit, or for all boxes if the data decides that. NonZero lists them.

    Under a limit that is huge, they have room for as many scores as pass in any class.
    """
    name, (boxes, scores, limit, overlap, score) = node.name, (*node.inputs, "", "", "")[:5]

    def numbers(*values: int, dtype: np.dtype = I64) -> str:
        return writer.new_constant(f"{name}/constant", values, dtype)

    limit, overlap = limit or numbers(0), overlap or numbers(0, dtype=F32)
    known_limit, known_overlap = writer.constants.get(limit), writer.constants.get(overlap)
    if known_overlap is not None and not np.all((known_overlap >= 0) & (known_overlap <= 1)):
        raise ModelError(f"Node {describe(node)} has the iou_threshold {known_overlap}. Give one from 0 to 1.")
    most = MOST_POSITIONS if known_limit is None else int(np.clip(known_limit.max(initial=0), 0, MOST_POSITIONS))
    room = numbers(most)
    if score and known_limit is not None and most > _MOST_UNCOUNTED:
        room = writer.insert("Min", f"{name}/room", _most_passing(writer, name, scores, score), room)
    attributes = {"center_point_box": node.attributes.get("center_point_box", 0)}
    inputs, picks = (boxes, scores, room, limit, overlap, *filter(None, [score])), writer.fresh(f"{name}/picks")
    writer.keep(
        replace(node, op=bounded.NMS, domain=bounded.DOMAIN, inputs=inputs, outputs=(picks,), attributes=attributes)
    )
    is_kept = writer.insert("GreaterOrEqual", f"{name}/is_kept", picks, numbers(0, dtype=I32))
    places = writer.insert("Transpose", f"{name}/places", writer.insert("NonZero", f"{name}/found", is_kept))
    kept = writer.insert("GatherND", f"{name}/kept", picks, places)
    wide = writer.insert("Cast", f"{name}/wide", kept, to=TensorProto.INT64)
    columns = (
        writer.insert("Slice", f"{name}/classes", places, numbers(0), numbers(2), numbers(1)),
        writer.insert("Unsqueeze", f"{name}/boxes", wide, numbers(1)),
    )
    writer.keep(replace(writer.part_of(node, "Concat", *columns, axis=1), outputs=node.outputs))


def _most_passing(writer: GraphWriter, name: str, scores: str, threshold: str) -> str:
    """At least 1, so that an image with no detections needs no program of its own for them."""
    one, last = (writer.new_constant(f"{name}/constant", [number], I64) for number in (1, -1))
    passes = writer.insert("Greater", f"{name}/passes", scores, threshold)
    flags = writer.insert("Cast", f"{name}/flags", passes, to=TensorProto.INT32)
    counts = writer.insert("ReduceSum", f"{name}/counts", flags, last)
    most = writer.insert("ReduceMax", f"{name}/most", counts, keepdims=0)
    return writer.insert("Max", f"{name}/some", writer.insert("Cast", f"{name}/size", most, to=TensorProto.INT64), one)


def bounded_nms(b: Builder) -> Value:
    boxes, scores = b.floats(b.input(0)), b.floats(b.input(1))
    is_centred, has_threshold = bool(b.attribute("center_point_box")), b.has_input(5)
    if is_centred:
        boxes = _stored_boxes(b, _around(*_halves(boxes)), boxes.shape)
    limits = _Limits(
        b.stored(b.input(5), F32).reshape(()) if has_threshold else constant(np.array(-np.inf, F32)),
        b.stored(b.input(4), F32).reshape(()),
        b.stored(b.input(3), I64).reshape(()),
    )
    core = Suppression(orders_corners=not is_centred, takes_equal_score=not has_threshold)
    batch, count, _ = boxes.shape
    inputs = boxes.reshape((batch, 1, count, 1, 4)), scores.reshape((*scores.shape, 1))
    return plain(_suppressed(b, core, *inputs, limits, (*b.shape, 1)).reshape(b.shape))


def _picks_shape(shapes: Shapes, room: int | None) -> Any:
    boxes, scores = (shape or (None,) * 3 for shape in shapes[:2])
    if len(boxes) != 3 or len(scores) != 3 or any(map(differ, boxes, (scores[0], scores[2], 4))):
        raise MisfitError("its boxes must be [batch, boxes, 4], and its scores [batch, classes, boxes]")
    return *scores[:2], None if scores[2] is None or room is None else smallest(scores[2], room)


def _picks_types(node: Node, types: Types, values: Values, onnx_rule: OnnxRule) -> Types:
    if node.attributes["center_point_box"] not in (0, 1):
        raise InvalidNodeError("its center_point_box must be 0 or 1")
    room = None if values[2] is None else values[2].item()
    return [PartialType(I32, _picks_shape([known and known.shape for known in types], room))]


def _fixed_limits(score: float, overlap: float, count: int, classes: int = 0, background: int = -1) -> _Limits:
    """No score passes the background's threshold, which is NaN."""
    scores = np.array(score, F32)
    if 0 <= background < classes:
        scores = np.where(np.arange(int(classes)) == background, F32.type(np.nan), scores)
    return _Limits(constant(scores), constant(np.array(overlap, F32)), constant(np.array(count, I64)))


def _plugin_inputs(b: Builder) -> tuple[Tensor, Tensor]:
    """Boxes [batch, boxes, 1 or classes, 4] and scores [batch, boxes, classes]."""
    boxes, scores = b.floats(b.input(0)), b.floats(b.input(1))
    return boxes.reshape((*boxes.shape[:2], math.prod(boxes.shape[2:-1]), 4)), scores.reshape(scores.shape[:3])


def _decoded(b: Builder, boxes: Tensor) -> Tensor:
    """EfficientNMS's boxes as corners. With anchors, the boxes are offsets from them."""
    is_centred, (first, second) = b.attribute("box_coding"), _halves(boxes)
    if not b.has_input(2):
        return _stored_boxes(b, _around(first, second), boxes.shape) if is_centred else boxes
    anchors = b.floats(b.input(2))
    anchor_first, anchor_second = _halves(anchors.reshape((*anchors.shape[:2], 1, 4)))
    if is_centred:
        pairs = _around(first * anchor_second + anchor_first, anchor_second * apply("exp", second))
    else:
        pairs = _ordered(first, second) + _ordered(anchor_first, anchor_second)
    return _stored_boxes(b, pairs, boxes.shape)


def _taken(b: Builder, data: Tensor, positions: Tensor, axis: int) -> Tensor:
    """`positions` have the data's axes up to `axis`. Those of -1, which stand for nothing, read the last."""
    positions = positions.reshape((*positions.shape, *[1] * (len(data.shape) - len(positions.shape))))
    shape = (*positions.shape[: axis + 1], *data.shape[axis + 1 :])
    return b.layer(Gather(axis), (data, positions), shape, data.dtype)


def _is_found(picks: Tensor) -> Expr:
    return apply("less_equal", 0, load(picks))


class _Detections(NamedTuple):
    """`rows` and `columns`, of [batch, most], say where each lies among the scores, or are -1."""

    rows: Tensor
    columns: Tensor
    boxes: Expr
    scores: Expr


def _detect(b: Builder, core: Suppression, boxes: Tensor, scores: Tensor, limits: _Limits) -> _Detections:
    """One NMS for each image, over all its scores [batch, rows, columns]."""
    shape = batch, most = scores.shape[0], int(limits.most.array)
    whole = boxes.reshape((batch, 1, *boxes.shape[1:])), scores.reshape((batch, 1, *scores.shape[1:]))
    picks = _suppressed(b, core, *whole, limits, (batch, 1, most, 2))
    rows, columns = (picks.slice(3, range(at, at + 1)).reshape(shape) for at in range(2))

    def picked(data: Tensor, *element: int) -> Expr:
        found = _taken(b, data, rows, 1)
        if not is_one(found.shape[2]):
            found = _taken(b, found.reshape((*found.shape[:3], math.prod(element))), columns.reshape((*shape, 1)), 2)
        return cast(load(found.reshape((*shape, *element))), F32)

    return _Detections(rows, columns, picked(boxes, 4), picked(scores))


def _plugin_results(b: Builder, rows: Tensor, boxes: Expr, scores: Expr, classes: Expr) -> list[Value]:
    is_found = _is_found(rows)
    terms, inputs = flatten([cast(is_found, F32)])
    count = b.layer(Reduction("sum", (1,), rows.shape, terms), inputs, (rows.shape[0], 1))
    boxes = apply("where", _is_found(rows.reshape((*rows.shape, 1))), boxes, literal(0))
    results = load(count), boxes, apply("where", is_found, scores, literal(0)), classes
    types = (b.inferred.types[name] for name in b.node.outputs)
    pairs = zip(results, types, strict=True)
    values = [plain(b.compute(cast(result, dtype)).reshape(shape)) for result, (dtype, shape) in pairs]
    b.fuser.last = b.fuser.producers[rows.root]  # Of its layers, this one stands for the node in reports.
    return values


def efficient_nms(b: Builder) -> list[Value]:
    (boxes, scores), settings = _plugin_inputs(b), b.node.attributes
    limits = _fixed_limits(
        nms_plugins.least_raw_score(settings),
        settings["iou_threshold"],
        settings["max_output_boxes"],
        scores.shape[2],
        settings["background_class"],
    )
    core = Suppression(
        takes_equal_score=True,
        drops_equal_overlap=True,
        across_classes=bool(settings["class_agnostic"]),
        most_candidates=nms_plugins.EFFICIENT_CANDIDATES,
    )
    found = _detect(b, core, _decoded(b, boxes), scores, limits)
    activated = apply("sigmoid", found.scores) if settings["score_activation"] else found.scores
    return _plugin_results(b, found.rows, found.boxes, activated, apply("max", load(found.columns), 0))


def batched_nms(b: Builder) -> list[Value]:
    """NMS in each class, and then one that suppresses nothing, to rank what the classes kept."""
    (boxes, scores), settings = _plugin_inputs(b), b.node.attributes
    (batch, count, classes), most = scores.shape, settings["keepTopK"]
    boxes, scores = boxes.transpose((0, 2, 1, 3)), scores.transpose((0, 2, 1)).reshape((batch, classes, count, 1))
    limits = _fixed_limits(
        settings["scoreThreshold"], settings["iouThreshold"], most, classes, settings["backgroundLabelId"]
    )
    limits = limits._replace(score=limits.score.reshape((limits.score.size, 1, 1)))
    area_margin, overlap_margin = nms_plugins.pixel_margins(settings)
    core = Suppression(most_candidates=settings["topK"], area_margin=area_margin, overlap_margin=overlap_margin)
    picks = _suppressed(b, core, boxes.reshape((*boxes.shape[:3], 1, 4)), scores, limits, (batch, classes, most, 1))
    kept_scores = apply("where", _is_found(picks), cast(load(_taken(b, scores, picks, 2)), F32), literal(np.nan))
    kept = (
        _taken(b, boxes.expand((batch, classes, count, 4)), picks, 2),
        b.compute(kept_scores).reshape(picks.shape[:3]),
    )
    found = _detect(b, Suppression(), *kept, _fixed_limits(-np.inf, np.inf, most))
    corners = apply("at_most", apply("at_least", found.boxes, 0), 1) if settings["clipBoxes"] else found.boxes
    return _plugin_results(b, found.rows, corners, found.scores, cast(load(found.rows), F32))


def _no_detections(b: Builder) -> list[Value]:
    fills = 0, 0, 0, 0 if b.node.op == nms_plugins.EFFICIENT else -1
    types = (b.inferred.types[name] for name in b.node.outputs)
    return [plain(constant(np.array(n, dtype)).expand(shape)) for n, (dtype, shape) in zip(fills, types, strict=True)]


def _plugin_shapes(node: Node, shapes: Shapes) -> list[Any]:
    boxes: Any = shapes[0] or (None,) * 4
    scores: Any = shapes[1] or (None,) * 3
    layout = "its boxes must be [batch, boxes, 4] or [batch, boxes, classes, 4], and its scores [batch, boxes, classes]"
    if len(boxes) not in (3, 4) or len(scores) not in (3, 4) or differ(boxes[-1], 4) or differ(1, *scores[3:]):
        raise MisfitError(layout)
    if any(map(differ, boxes[:2], scores)) or not _is_one_or(boxes[2:-1], scores[2]):
        raise MisfitError(layout)
    for anchors in filter(None, shapes[2:]):
        if len(anchors) != 3 or any(map(differ, anchors[1:], (boxes[1], 4))) or not _is_one_or(anchors[:1], boxes[0]):
            raise MisfitError("its anchors must be [1 or batch, boxes, 4]")
    if node.op != nms_plugins.EFFICIENT:
        require_equal(scores[2], node.attributes["numClasses"])
        require_equal(1 if len(boxes) == 3 else boxes[2], 1 if node.attributes["shareLocation"] else scores[2])
    batch, most = scores[0], nms_plugins.most_detections(node.attributes)
    return [(batch,) if node.op == nms_plugins.BATCHED else (batch, 1), (batch, most, 4), (batch, most), (batch, most)]


def _is_one_or(sizes: Sequence[int | None], whole: int | None) -> bool:
    return all(size is None or is_one(size) or not differ(size, whole) or size == 1 for size in sizes)


def _plugin_types(node: Node, types: Types, values: Values, onnx_rule: OnnxRule) -> Types:
    is_efficient, boxes = node.op == nms_plugins.EFFICIENT, types[0] if types else None
    if not 2 <= len(types) <= 2 + is_efficient or len(node.outputs) != 4 or not all(node.outputs) or boxes is None:
        raise InvalidNodeError(
            f"it takes boxes and scores{', and perhaps anchors,' * is_efficient} and gives 4 outputs"
        )
    if not all(known and known.dtype in FLOATS for known in types):
        raise InvalidNodeError("its inputs must be float32, float16 or bfloat16")
    dtypes = I32, boxes.dtype, boxes.dtype, I32 if is_efficient else boxes.dtype
    return list(map(PartialType, dtypes, _plugin_shapes(node, [known and known.shape for known in types])))


OPS = [
    Op("NonMaxSuppression", is_sized_by_running=True, bounded=_bound_nms, is_discontinuous=True),
    Op(
        f"{bounded.DOMAIN}::{bounded.NMS}",
        bounded_nms,
        type_rule=_picks_types,
        size_rule=lambda s: _picks_shape(s.shapes, *s.numbers(2)),
        size_inputs=(2,),
        is_discontinuous=True,
    ),
    *(
        Op(
            name,
            efficient_nms if name == nms_plugins.EFFICIENT else batched_nms,
            on_empty=_no_detections,
            type_rule=_plugin_types,
            size_rule=lambda s: _plugin_shapes(s.node, s.shapes),
            sized_by="shapes",
            is_discontinuous=True,
            batch_rule=BatchRule.FIRST_AXIS_OF_ALL,
        )
        for name in (nms_plugins.EFFICIENT, nms_plugins.BATCHED, nms_plugins.BATCHED_DYNAMIC)
    ),
]
