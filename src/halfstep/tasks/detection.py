"""What every detector's task shares: boxes, categories, and where the image lies in the tensor."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from halfstep.data.coco import Annotations, other_size
from halfstep.data.dataset import Sample
from halfstep.data.preprocessing import Placement
from halfstep.errors import DataError
from halfstep.ir.graph import Feed
from halfstep.tasks.task import Detections, Task

COCO_CATEGORIES = tuple(sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}))


class Detector(Task):
    @abstractmethod
    def detect(self, outputs: Feed, placement: Placement, categories: Sequence[int]) -> Detections:
        """`categories` are the labels' ids, if the labels are boxes."""

    def decode_sample(self, outputs: Feed, sample: Sample) -> Detections:
        placement = sample.context if isinstance(sample.context, Placement) else _unmoved(sample)
        categories: tuple[int, ...] = ()
        if isinstance(sample.label, Annotations):
            categories = sample.label.all_categories
            self._check_size(sample, sample.label.size, placement)
        return self.detect(outputs, placement, categories)

    def _check_size(self, sample: Sample, listed: tuple[int, int] | None, placement: Placement) -> None:
        """An array may hold an image that its letterbox only filled out."""
        if listed is None or listed == placement.image_size:
            return
        is_filled = self.recipe.fit == "letterbox" and min(np.divide(placement.image_size, listed)) == 1
        if not is_filled:
            raise other_size(listed, f"sample {sample.name}", placement.image_size)


def corners_of(centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)


def category_ids(class_count: int, annotated: Sequence[int]) -> np.ndarray:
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


def selected(found: Detections, which: Sequence[int] | np.ndarray) -> Detections:
    return Detections(found.boxes[which], found.scores[which], found.categories[which])


def finite(found: Detections) -> Detections:
    return selected(found, np.isfinite(found.boxes).all(axis=1) & np.isfinite(found.scores))


def _unmoved(sample: Sample) -> Placement:
    """For a sample that came as an array, boxes stay in the tensor's pixels."""
    shape = max((value.shape for value in sample.values.values()), key=len)
    if len(shape) < 3:
        raise DataError("A detection task needs a model that takes images. Choose another --task.")
    height, width = shape[-3:-1] if shape[-1] < shape[-3] else shape[-2:]
    return Placement((width, height), (width, height))
