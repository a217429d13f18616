"""Ultralytics' YOLOs and their kin, from YOLOv5 on: a table of candidates, or the boxes that NMS kept."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from halfstep.data.arrays import is_float
from halfstep.data.preprocessing import Placement, Recipe
from halfstep.errors import DataError, ModelError, UsageError
from halfstep.ir.graph import Feed
from halfstep.tasks.detection import (
    COCO_CATEGORIES,
    MIN_SCORE,
    Categories,
    Detections,
    Detector,
    cell_count,
    corners_of,
)
from halfstep.tasks.task import unfit_outputs

NMS_IOU = 0.6
MOST_KEPT = 300

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_ANCHORS = 3
_MASK_COEFFICIENTS = 32
_LARGEST_FRACTION = 2
"""Boxes that are all under this are in fractions of the tensor, as models converted from TFLite give them."""
_LARGEST_SCORE = 2
"""Rounding takes no probability this far, so such a column holds something else: keypoints, or logits."""
_LONGEST_PROPERTY = 1 << 20


@dataclass(frozen=True)
class Yolo(Detector):
    names: tuple[str, ...] = ()
    kind: str = "detect"
    """Ultralytics' word for what the model does. Those for masks and poses have more columns after the classes."""
    has_nms: bool = False

    decoder = "yolo"

    def for_model(self, properties: Mapping[str, str]) -> Self:
        names, options, recipe = _literal(properties, "names"), _literal(properties, "args"), self.recipe
        if isinstance(names, Mapping):
            names = _in_class_order(names)
        with suppress(UsageError):
            recipe = recipe.overridden({"size": _literal(properties, "imgsz")})
        return replace(
            self,
            recipe=recipe,
            names=tuple(map(str, names)) if isinstance(names, list | tuple) else (),
            kind=properties.get("task", self.kind),
            has_nms=_literal(properties, "end2end") is True or (isinstance(options, dict) and bool(options.get("nms"))),
        )

    def detect(self, outputs: Feed, placement: Placement, categories: Categories) -> Detections:
        if self.kind in ("obb", "classify"):
            does = "finds rotated boxes" if self.kind == "obb" else "classifies whole images"
            raise DataError(
                f"The model's metadata says that it {does}, which --task yolo does not decode. Choose another --task."
            )
        grids = _grids(placement)
        outputs = {name: each[0] if each.ndim == 3 and len(each) == 1 else each for name, each in outputs.items()}
        with np.errstate(all="ignore"):
            if found := _from_lists(outputs, grids) or self._table_from_nms(outputs):
                count = len(self.names) or len(categories.listed)
            else:
                boxes, scores = self._candidates(outputs, grids)
                rows, classes = np.nonzero(scores > MIN_SCORE)
                found = Detections(corners_of(boxes[rows, :2], boxes[rows, 2:]), scores[rows, classes], classes)
                found, count = _best_of(found), scores.shape[1]
        units = np.tile(placement.tensor_size, 2) if (found.boxes < _LARGEST_FRACTION).all() else 1
        found = replace(found, boxes=placement.to_image(found.boxes * units)).clipped(placement)
        return self._with_categories(found, count, categories) if count else found

    def _with_categories(self, found: Detections, count: int, categories: Categories) -> Detections:
        ids = categories.of_classes(count, may_be_coco=self.names[:1] in ((), ("person",)))
        if (highest := found.categories.max(initial=0)) >= count:
            source = "its metadata names" if self.names else "the labels have"
            raise DataError(f"The model found class {highest}, but {source} only {count}. Make the two agree.")
        return replace(found, categories=ids[found.categories], names=dict(zip(ids.tolist(), self.names, strict=False)))

    def _table_from_nms(self, outputs: Feed) -> Detections | None:
        """Rows of corners, score and class; or, from YOLOv7, of the image's number, corners, class and score.

        Their number says nothing, as it may change with the image. Read as corners, most candidates are inside out.
        """
        table = _largest_table(outputs)
        if table is None or table.shape[1] < 6 or not _are_whole(table[:, 5]):
            return None
        if table.shape[1] == 7 and not self.has_nms and not table[:, 0].any():
            return _kept(table[:, 1:5], table[:, 6], table[:, 5])
        are_corners = 2 * (table[:, 2:4] < table[:, :2]).any(axis=1).sum() <= len(table)
        if self.has_nms or (table.shape[1] == 6 and are_corners):
            return _kept(table[:, :4], table[:, 4], table[:, 5])
        return None

    def _candidates(self, outputs: Feed, grids: set[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each one's centre and size, and its score for each class.

        YOLOv5 has a row for each, with an objectness. YOLOv8 has a column for each, with none. Exporters turn both.
        """
        table = _largest_table(outputs)
        if table is None or _has_boxes_apart(table, outputs):
            raise unfit_outputs(outputs, "a YOLO's table of boxes and scores")
        extras = _MASK_COEFFICIENTS * any(_are_prototypes(value) for value in outputs.values())
        known = (4 + extras + len(self.names), 5 + extras + len(self.names)) if self.names else ()
        by_rows, by_columns = (
            (_is_dense(count, grids), width in known, count > width)
            for count, width in (table.shape, table.shape[::-1])
        )
        in_rows = by_rows > by_columns or (by_rows == by_columns and not by_rows[0])
        table = table if in_rows else table.T
        width = table.shape[1] - extras
        if self.kind == "pose":
            has_objectness, width = False, 4 + len(self.names)
        elif self.names:
            has_objectness = width == 5 + len(self.names)
            if table.shape[1] not in known:
                raise unfit_outputs(
                    outputs, f"a YOLO's boxes and scores for the {len(self.names)} classes that it names"
                )
        elif len(table) / (_ANCHORS if in_rows else 1) in grids:  # Just as YOLOv5 or YOLOv8 gives it.
            has_objectness = in_rows
        elif width - len(COCO_CATEGORIES) in (4, 5):
            has_objectness = width - len(COCO_CATEGORIES) == 5
        elif len(table) / _ANCHORS in grids and _scores_background(table[:, 5:width]):
            raise DataError(
                f"The output has YOLOv5's {len(table):,} candidates in YOLOv8's layout, so it may hold {width - 5} "
                f"classes and an objectness, or {width - 4} classes. List them under 'names' in the model's metadata."
            )
        else:  # A model without anchors has a row for each cell, and if it has an objectness, that is always 1.
            has_objectness = in_rows and (len(table) not in grids or bool((table[:, 4:5] == 1).all()))
        scores = table[:, 4:width]
        if width <= 4 + has_objectness or (scores[np.isfinite(scores)] > _LARGEST_SCORE).any():
            raise unfit_outputs(outputs, "a YOLO's table of boxes and scores")
        return table[:, :4], scores[:, :1] * scores[:, 1:] if has_objectness else scores


YOLO = Yolo("yolo", Recipe(640, "letterbox", centred=True, interpolation="linear"))


def is_yolo(outputs: Feed, placement: Placement) -> bool:
    """Whether the outputs have a shape that hardly another model has."""
    table, grids = _largest_table(outputs), _grids(placement)
    if table is None:
        return False
    is_dense = min(table.shape) > 4 and _is_dense(max(table.shape), grids)
    return is_dense or table.shape == (MOST_KEPT, 6) or _from_lists(outputs, grids) is not None


def _scores_background(scores: np.ndarray) -> bool:
    """Most candidates are background, and only a class score that leaves that to an objectness is not near 0 there."""
    return bool(np.median(scores.max(axis=1, initial=0)) > MIN_SCORE)


def _grids(placement: Placement) -> set[int]:
    return {cell_count(placement.tensor_size, strides) for strides in _STRIDES}


def _from_lists(outputs: Feed, grids: set[int]) -> Detections | None:
    """Boxes, scores and classes apart: with a count as TensorRT's NMS plugins give them, or for every candidate."""
    tables = [value for value in outputs.values() if value.ndim == 2 and value.shape[1] in (4, 5)]
    if len(tables) != 1:
        return None
    (boxes,) = tables
    columns = {
        name: value.reshape(-1) for name, value in outputs.items() if value is not boxes and value.squeeze().ndim < 2
    }
    counts = [name for name, value in columns.items() if value.size == 1 and value.dtype.kind in "iu"]
    counts = [name for name in counts if len(boxes) != 1 or re.search("num|count", name, re.IGNORECASE)]
    lists = {name: value for name, value in columns.items() if len(value) == len(boxes) and name not in counts}

    def is_class(name: str) -> tuple[bool, ...]:
        return (
            not is_float(lists[name].dtype),
            bool(re.search("class|label", name, re.IGNORECASE)),
            _are_whole(lists[name]),
        )

    ordered = [*boxes.T[4:], *(lists[name] for name in sorted(lists, key=is_class))]
    if len(ordered) != 2:
        return None
    count = max(int(columns[counts[0]][0]), 0) if counts else len(boxes)
    found = _kept(boxes[:count, :4], ordered[0][:count], ordered[1][:count])
    return _best_of(found.selected(found.scores > MIN_SCORE)) if _is_dense(len(boxes), grids) and not counts else found


def _best_of(candidates: Detections) -> Detections:
    return candidates.finite().unsuppressed(NMS_IOU, MOST_KEPT)


def _kept(boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray) -> Detections:
    """Without the rows that only fill a table of fixed length."""
    real = (scores > 0) & (classes >= 0)
    found = Detections(boxes.astype(np.float32), scores.astype(np.float32), classes.astype(np.int64))
    return found.selected(real).finite()


def _largest_table(outputs: Feed) -> np.ndarray | None:
    tables = [value for value in outputs.values() if value.ndim == 2 and is_float(value.dtype)]
    return max(tables, key=np.size).astype(np.float32) if tables else None


def _has_boxes_apart(table: np.ndarray, outputs: Feed) -> bool:
    """Then the table holds only scores, as YOLO-NAS's and DETR's do."""
    shapes = {(len(table), 4), (4, table.shape[1])} - {table.shape}
    return any(value.shape in shapes for value in outputs.values())


def _is_dense(count: int, grids: set[int]) -> bool:
    """Whether a YOLO has so many candidates for such an image. A table as long as NMS's may be either."""
    return count != MOST_KEPT and (count in grids or count / _ANCHORS in grids)


def _are_whole(values: np.ndarray) -> bool:
    return bool((np.isnan(values.astype(np.float32)) | (values == np.rint(values.astype(np.float32)))).all())


def _are_prototypes(value: np.ndarray) -> bool:
    return value.ndim == 3 and len(value) == _MASK_COEFFICIENTS


def _in_class_order(names: Mapping[object, object]) -> list[object]:
    by_number = {str(key): name for key, name in names.items()}
    if (missing := next((index for index in range(len(names)) if str(index) not in by_number), None)) is not None:
        raise ModelError(
            f"The 'names' in the model's metadata have {len(names)} entries, but none for class {missing}. "
            f"Number them from 0 to {len(names) - 1}, in the order of the model's scores."
        )
    return [by_number[str(index)] for index in range(len(names))]


def _literal(properties: Mapping[str, str], key: str) -> Any:
    """Ultralytics writes its metadata as Python would print it. What cannot be read counts as absent."""
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return ast.literal_eval(properties.get(key, "")[:_LONGEST_PROPERTY])
    return None
