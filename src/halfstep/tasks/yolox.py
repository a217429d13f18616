"""YOLOX, whose rows are grid cells and need non-maximum suppression."""

from collections.abc import Sequence

import numpy as np

from halfstep.data.preprocessing import Placement, Recipe
from halfstep.ir.graph import Feed
from halfstep.tasks.detection import Detector, category_ids, corners_of, finite, selected
from halfstep.tasks.task import Detections, unfit_outputs

MIN_SCORE = 0.01
NMS_IOU = 0.65
MAX_CANDIDATES = 3000
"""Boxes that enter suppression. A broken engine can score every box highly."""

_STRIDES = ((8, 16, 32), (8, 16, 32, 64))


class Yolox(Detector):
    decoder = "yolox"

    def detect(self, outputs: Feed, placement: Placement, categories: Sequence[int]) -> Detections:
        """Rows are grid cells: offset, log size, objectness and class probabilities."""
        tables = [value for value in outputs.values() if value.ndim == 2 and value.shape[1] > 5]
        grids = (_grid(placement.tensor_size, strides) for strides in _STRIDES)
        grid = next((grid for grid in grids if tables and len(grid) == len(tables[0])), None)
        if grid is None:
            raise unfit_outputs(outputs, "YOLOX's one row for each grid cell")
        rows = tables[0].astype(np.float32)
        with np.errstate(all="ignore"):
            scores = rows[:, 4:5] * rows[:, 5:]
            cells, classes = np.nonzero(scores > MIN_SCORE)
            centres = (rows[cells, :2] + grid[cells, :2]) * grid[cells, 2:]
            boxes = placement.to_image(corners_of(centres, np.exp(rows[cells, 2:4]) * grid[cells, 2:]))
            found = finite(
                Detections(boxes, scores[cells, classes], category_ids(scores.shape[1], categories)[classes])
            )
            return selected(found, _unsuppressed(found))


YOLOX = Yolox("yolox", Recipe(640, "letterbox", fill=114, interpolation="linear", channel_order="bgr", divisor=1))


def _grid(size: tuple[int, int], strides: Sequence[int]) -> np.ndarray:
    """Column, row and stride of every cell."""
    levels = []
    for stride in strides:
        rows, columns = np.indices((-(-size[1] // stride), -(-size[0] // stride))).reshape(2, -1)
        levels.append(np.stack([columns, rows, np.full_like(rows, stride)], axis=1))
    return np.concatenate(levels)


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
