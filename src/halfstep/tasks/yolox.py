"""YOLOX, whose rows are grid cells and need non-maximum suppression."""

from collections.abc import Sequence

import numpy as np

from halfstep.data.preprocessing import Placement, Recipe
from halfstep.ir.graph import Feed
from halfstep.tasks.detection import MIN_SCORE, Categories, Detections, Detector, corners_of
from halfstep.tasks.task import unfit_outputs

NMS_IOU = 0.65

_STRIDES = ((8, 16, 32), (8, 16, 32, 64))


class Yolox(Detector):
    decoder = "yolox"

    def detect(self, outputs: Feed, placement: Placement, categories: Categories) -> Detections:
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
            found = Detections(boxes, scores[cells, classes], categories.of_classes(scores.shape[1])[classes])
            return found.finite().unsuppressed(NMS_IOU)


YOLOX = Yolox("yolox", Recipe(640, "letterbox", fill=114, interpolation="linear", channel_order="bgr", divisor=1))


def _grid(size: tuple[int, int], strides: Sequence[int]) -> np.ndarray:
    """Column, row and stride of every cell."""
    levels = []
    for stride in strides:
        rows, columns = np.indices((-(-size[1] // stride), -(-size[0] // stride))).reshape(2, -1)
        levels.append(np.stack([columns, rows, np.full_like(rows, stride)], axis=1))
    return np.concatenate(levels)
