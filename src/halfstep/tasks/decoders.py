"""Turns one sample's outputs into class scores or detections."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfstep.data.columns import is_float
from halfstep.data.images import Placement
from halfstep.errors import DataError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Feed

COCO_CATEGORIES = tuple(sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}))
MIN_SCORE = 0.01
NMS_IOU = 0.65
MAX_CANDIDATES = 3000
"""Boxes that enter suppression. A broken engine can score every box highly."""
DINO_KEPT = 100

_FEWEST_QUERIES = 10
_YOLOX_STRIDES = ((8, 16, 32), (8, 16, 32, 64))


@dataclass(frozen=True, eq=False)
class Detections:
    boxes: np.ndarray
    """Left, top, right and bottom, in the pixels of the original image."""
    scores: np.ndarray
    categories: np.ndarray
    """The ids that the labels use."""


def class_scores(outputs: Feed) -> np.ndarray:
    """The first float output that is one row of numbers. Plain rows come before a single token's states, and both
    before a single number."""
    for value in sorted(outputs.values(), key=lambda value: (value.size == 1, value.ndim != 1)):
        if is_float(value.dtype) and value.squeeze().ndim <= 1:
            return value.reshape(-1)
    raise _unfit(outputs, "a classifier's row of scores")


def decode_yolox(outputs: Feed, placement: Placement, categories: Sequence[int]) -> Detections:
    """Rows are grid cells: offset, log size, objectness and class probabilities."""
    tables = [value for value in outputs.values() if value.ndim == 2 and value.shape[1] > 5]
    grids = (_grid(placement.tensor_size, strides) for strides in _YOLOX_STRIDES)
    grid = next((grid for grid in grids if tables and len(grid) == len(tables[0])), None)
    if grid is None:
        raise _unfit(outputs, "YOLOX's one row for each grid cell")
    rows = tables[0].astype(np.float32)
    with np.errstate(all="ignore"):
        scores = rows[:, 4:5] * rows[:, 5:]
        cells, classes = np.nonzero(scores > MIN_SCORE)
        centres = (rows[cells, :2] + grid[cells, :2]) * grid[cells, 2:]
        boxes = placement.to_image(_corners(centres, np.exp(rows[cells, 2:4]) * grid[cells, 2:]))
        found = _finite(Detections(boxes, scores[cells, classes], _category_ids(scores.shape[1], categories)[classes]))
        return _select(found, _unsuppressed(found))


def decode_detr(outputs: Feed, placement: Placement, categories: Sequence[int]) -> Detections:
    """Each query has logits, the last for no object, and a box in fractions of the tensor. Classes are the ids."""
    logits, corners = _queries(outputs)
    last = logits.shape[1] - 1
    advice = "For sigmoid scores, as DINO and Deformable DETR have, use --task dino."
    if max(categories, default=-1) >= last:
        raise DataError(
            f"The labels have category {max(categories)}, but as DETR's the model's {last + 1} scores are for "
            f"categories 0 to {last - 1} and 'no object'. {advice} Otherwise list just the model's categories."
        )
    if _most_queries((logits.max(axis=1) < 0) & (logits.argmax(axis=1) != last)):
        raise DataError(f"Most queries score every class low, and the last is no 'no object' as DETR's is. {advice}")
    with np.errstate(all="ignore"):
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores = (weights / weights.sum(axis=1, keepdims=True))[:, :-1]
        boxes = placement.to_image(corners * np.tile(placement.tensor_size, 2))
        return _finite(Detections(boxes, scores.max(axis=1), scores.argmax(axis=1)))


def decode_dino(outputs: Feed, placement: Placement, categories: Sequence[int]) -> Detections:
    """As DETR, but each class has a sigmoid of its own, none means no object, and a query may count several times."""
    logits, corners = _queries(outputs)
    count = logits.shape[1]
    if max(categories, default=count) < count - 1 and _most_queries(
        (logits[:, -1] > 0) & (logits.argmax(axis=1) == count - 1)
    ):
        raise DataError("Most queries choose the last class, which is no category but 'no object'. Use --task detr.")
    ids = np.arange(count) if max(categories, default=0) < count else _category_ids(count, categories)
    queries, classes = np.divmod(np.argsort(-logits, axis=None, kind="stable")[:DINO_KEPT], count)
    with np.errstate(all="ignore"):
        scores = 1 / (1 + np.exp(-logits[queries, classes].astype(np.float64)))
        found = _finite(
            Detections(placement.to_image(corners[queries] * np.tile(placement.tensor_size, 2)), scores, ids[classes])
        )
    return replace(found, boxes=found.boxes.clip(0, np.tile(placement.image_size, 2)))


DETECTORS: dict[str, Callable[[Feed, Placement, Sequence[int]], Detections]] = {
    "yolox": decode_yolox,
    "detr": decode_detr,
    "dino": decode_dino,
}


def _queries(outputs: Feed) -> tuple[np.ndarray, np.ndarray]:
    """Each query's logits, and its box's corners in fractions of the tensor."""
    tables = {name: value.astype(np.float32) for name, value in outputs.items() if value.ndim == 2 and value.size}
    box_names = [name for name, value in tables.items() if value.shape[1] == 4]
    box_name = max(box_names, key=lambda name: ("box" in name.lower(), not (tables[name] < 0).any()), default="")
    logits = next((value for name, value in tables.items() if name != box_name), None)
    if not box_names or logits is None or len(logits) != len(tables[box_name]):
        raise _unfit(outputs, "DETR's logits and boxes for each query")
    with np.errstate(all="ignore"):
        return logits, _corners(*np.split(tables[box_name], 2, axis=1))


def _most_queries(holds: np.ndarray) -> bool:
    """A detector has many more queries than an image has objects, so most show how it says that there is none."""
    return len(holds) >= _FEWEST_QUERIES and bool(holds.mean() > 0.5)


def _grid(size: tuple[int, int], strides: Sequence[int]) -> np.ndarray:
    """Column, row and stride of every cell."""
    levels = []
    for stride in strides:
        rows, columns = np.indices((-(-size[1] // stride), -(-size[0] // stride))).reshape(2, -1)
        levels.append(np.stack([columns, rows, np.full_like(rows, stride)], axis=1))
    return np.concatenate(levels)


def _corners(centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)


def _category_ids(class_count: int, annotated: Sequence[int]) -> np.ndarray:
    """Class k is the k-th category id, of the labels or else of COCO."""
    for ids in (annotated, COCO_CATEGORIES):
        if len(ids) == class_count:
            return np.array(ids)
    if annotated:
        raise DataError(
            f"The model has {class_count} classes but the labels have {len(annotated)} categories. "
            "List just the model's categories in the annotation file."
        )
    return np.arange(class_count)


def _unsuppressed(found: Detections) -> list[int]:
    """Greedy non-maximum suppression within each class, best first."""
    areas = np.prod(found.boxes[:, 2:] - found.boxes[:, :2], axis=1)
    waiting = np.argsort(-found.scores, kind="stable")[:MAX_CANDIDATES]
    kept = []
    while waiting.size:
        best, rest = waiting[0], waiting[1:]
        kept.append(best)
        box, others = found.boxes[best], found.boxes[rest]
        overlap = np.prod((np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0), axis=1)
        covered = overlap > NMS_IOU * (areas[best] + areas[rest] - overlap)
        waiting = rest[~covered | (found.categories[rest] != found.categories[best])]
    return kept


def _select(found: Detections, which: Sequence[int] | np.ndarray) -> Detections:
    return Detections(found.boxes[which], found.scores[which], found.categories[which])


def _finite(found: Detections) -> Detections:
    return _select(found, np.isfinite(found.boxes).all(axis=1) & np.isfinite(found.scores))


def _unfit(outputs: Feed, expected: str) -> DataError:
    shapes = ", ".join(f"'{name}' {format_shape(value.shape)}" for name, value in outputs.items())
    return DataError(
        f"A sample's outputs ({shapes}) are not {expected}. Choose another --task, or decode them with FILE.py:NAME."
    )
