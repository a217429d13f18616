"""What every detector's task shares: boxes, categories, suppression, and where the image lies in the tensor."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from halfstep.data.coco import Annotations, other_size
from halfstep.data.dataset import Sample
from halfstep.data.preprocessing import Placement
from halfstep.errors import DataError
from halfstep.ir.graph import Feed
from halfstep.tasks.task import Record, Share, Task, placement_of

COCO_CATEGORIES = tuple(sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}))
MIN_SCORE = 0.01
CONFIDENT = 0.25
"""The score from which a box is drawn, or stands in for a label."""
_MAX_CANDIDATES = 3000
"""Boxes that enter suppression. A broken engine can score every box highly."""


@dataclass(frozen=True, eq=False)
class Detections:
    boxes: np.ndarray
    """Left, top, right and bottom, in the pixels of the original image."""
    scores: np.ndarray
    categories: np.ndarray
    """The ids that the labels use."""
    names: Mapping[int, str] = field(default_factory=dict)
    """By category, where the model has them."""

    def selected(self, which: Sequence[int] | np.ndarray) -> "Detections":
        return replace(self, boxes=self.boxes[which], scores=self.scores[which], categories=self.categories[which])

    def finite(self) -> "Detections":
        return self.selected(np.isfinite(self.boxes).all(axis=1) & np.isfinite(self.scores))

    def confident(self) -> "Detections":
        return self.selected(self.scores >= CONFIDENT).finite()

    def clipped(self, placement: Placement) -> "Detections":
        return replace(self, boxes=self.boxes.clip(0, np.tile(placement.image_size, 2)))

    def unsuppressed(self, iou: float, most: int = _MAX_CANDIDATES) -> "Detections":
        """Greedy non-maximum suppression within each category, best first."""
        waiting = np.argsort(-self.scores, kind="stable")[:_MAX_CANDIDATES]
        kept: list[int] = []
        while waiting.size and len(kept) < most:
            best, waiting = waiting[0], waiting[1:]
            kept.append(best)
            rivals = np.flatnonzero(self.categories[waiting] == self.categories[best])
            covered = _overlaps(self.boxes[[best]], self.boxes[waiting[rivals]])[0] > iou
            waiting = np.delete(waiting, rivals[covered])
        return self.selected(kept)

    def as_label(self) -> Annotations:
        sure = self.confident()
        boxes = _with_sizes(sure.boxes)
        return Annotations(0, boxes, sure.categories, boxes[:, 2:].prod(axis=1), np.zeros(len(boxes), bool), ())

    def distance_from(self, expected: "Detections") -> Share:
        """Each side's confident boxes are held against the other's closest, by their scores and their overlap."""
        error = whole = 0.0
        for ours, theirs in ((expected.confident(), self.finite()), (self.confident(), expected.finite())):
            overlaps = _overlaps(ours.boxes, theirs.boxes) * (ours.categories[:, None] == theirs.categories)
            kept = overlaps * (ours.scores[:, None] - np.abs(ours.scores[:, None] - theirs.scores))
            error += float((ours.scores - kept.max(axis=1, initial=0)).sum())
            whole += float(ours.scores.sum())
        return error, whole

    def records(self, sample: Sample) -> Iterator[Record]:
        """In COCO's results format."""
        found = self.finite()
        for box, score, category in zip(_with_sizes(found.boxes), found.scores, found.categories.tolist(), strict=True):
            record = {
                "image_id": image_id(sample),
                "category_id": category,
                "bbox": box.tolist(),
                "score": float(score),
            }
            yield record | ({"category_name": self.names[category]} if category in self.names else {})


NOTHING_FOUND = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, np.int64))


class Categories(NamedTuple):
    """What a sample's labels say of the ids that boxes should have."""

    listed: tuple[int, ...] = ()
    """The labels' ids, ascending. YOLO's label files list none, as theirs are the classes themselves."""
    in_sample: np.ndarray | None = None
    """None without labels."""
    sample: str = ""

    def of_classes(self, count: int, may_be_coco: bool = True) -> np.ndarray:
        """Class k is the k-th category id, of the labels or else of COCO."""
        if self.listed and len(self.listed) != count:
            raise DataError(
                f"The model has {count} classes but the labels have {len(self.listed)} categories. "
                "List just the model's categories in the annotation file."
            )
        if self.listed:
            return np.array(self.listed)
        if self.in_sample is not None and self.in_sample.max(initial=0) >= count:
            raise DataError(
                f"The labels of {self.sample} have class {self.in_sample.max()}, but the model's classes are 0 to "
                f"{count - 1}. Check that they belong to this model."
            )
        is_coco = may_be_coco and self.in_sample is None and count == len(COCO_CATEGORIES)
        return np.array(COCO_CATEGORIES) if is_coco else np.arange(count)


class Detector(Task):
    @abstractmethod
    def detect(self, outputs: Feed, placement: Placement, categories: Categories) -> Detections: ...

    def decode_sample(self, outputs: Feed, sample: Sample) -> Detections:
        if (placement := placement_of(sample)) is None:
            raise DataError("A detection task needs a model that takes images. Choose another --task.")
        if not isinstance(label := sample.label, Annotations):
            return self.detect(outputs, placement, Categories())
        self._check_size(sample, label.size, placement)
        return self.detect(outputs, placement, Categories(label.all_categories, label.categories, sample.name))

    def records(self, outputs: Feed, sample: Sample) -> Iterator[Record]:
        return self.decode_sample(outputs, sample).records(sample)

    def distance(self, expected: Detections, answer: Detections) -> Share:
        return answer.distance_from(expected)

    def _check_size(self, sample: Sample, listed: tuple[int, int] | None, placement: Placement) -> None:
        """An array may hold an image that a letterbox only filled out, on its right or below it."""
        if listed is None or listed == placement.image_size:
            return
        fills_out = self.recipe.fit == "letterbox" and not self.recipe.centred
        if not (fills_out and min(np.divide(placement.image_size, listed)) == 1):
            raise other_size(listed, f"sample {sample.name}", placement.image_size)


def image_id(sample: Sample) -> int | str:
    """The file's name without its suffix, which for COCO's own images is their number."""
    stem = sample.name.removesuffix(PurePosixPath(sample.name).suffix)
    return int(stem) if stem.isascii() and stem.isdigit() else stem


def corners_of(centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)


def cell_count(size: tuple[int, int], strides: Sequence[int]) -> int:
    return sum(-(-size[0] // stride) * -(-size[1] // stride) for stride in strides)


def _with_sizes(corners: np.ndarray) -> np.ndarray:
    corners = corners.astype(np.float64)
    return np.concatenate([corners[:, :2], (corners[:, 2:] - corners[:, :2]).clip(0)], axis=1)


def _overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The intersection over the union of each pair."""
    sides = np.minimum(boxes[:, None, 2:], others[:, 2:]) - np.maximum(boxes[:, None, :2], others[:, :2])
    shared = sides.clip(0).prod(axis=2)
    areas, other_areas = ((each[:, 2:] - each[:, :2]).prod(axis=1) for each in (boxes, others))
    return shared / np.maximum(areas[:, None] + other_areas - shared, np.finfo(np.float32).tiny)
