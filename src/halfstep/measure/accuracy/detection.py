"""COCO mAP. pycocotools matches the boxes and gives the score; its matches are reweighted for a paired bootstrap."""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from halfstep.data.coco import Annotations
from halfstep.errors import DataError, UsageError, how_to_install
from halfstep.ir.lazy import cached_property
from halfstep.measure.statistics import Change, change_from_bootstrap, resampling_weights
from halfstep.tasks.detection import Detections

if TYPE_CHECKING:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

_REPLICATES = 400
_MAX_DETECTIONS = 100
_NEAR_ZERO = 2.0
_LOW, _MOSTLY = 10.0, 0.75
"""A wrong class map can still get a few categories right, so a low mAP is as bad if most of them are near zero."""


def can_score_boxes() -> bool:
    return bool(find_spec("pycocotools"))


class Detection:
    name = "map"
    lower_is_better = False

    def __init__(self) -> None:
        if not can_score_boxes():
            raise UsageError(f"Scoring detections needs pycocotools. {how_to_install('detection')}")
        self._found: list[Detections] = []
        self._truth: list[Annotations] = []

    def add(self, answer: Detections, label: Annotations) -> None:
        self._found.append(answer)
        self._truth.append(label)

    def values(self) -> dict[str, float]:
        if all(truth.crowd.all() for truth in self._truth):
            raise DataError("The labels hold no objects in these images, so there is no mAP. Check --labels.")
        precision = self._evaluator.eval["precision"]
        return {"map": 100 * float(precision[precision > -1].mean())}

    def change_from(self, baseline: "Detection", seed: int) -> Change:
        weights = resampling_weights(len(self._truth), _REPLICATES, seed)
        replicates = self.weighted_map(weights) - baseline.weighted_map(weights)
        return change_from_bootstrap(self.values()["map"] - baseline.values()["map"], replicates, len(self._truth))

    def no_change(self) -> Change:
        return change_from_bootstrap(0, np.zeros(_REPLICATES), len(self._truth))

    def guessing(self) -> str:
        score = self.values()["map"]
        by_category = 100 * self._evaluator.eval["precision"].mean(axis=(0, 1)).ravel()
        present = by_category[by_category >= 0]
        unfound = int(np.count_nonzero(present < _NEAR_ZERO))
        if score >= _LOW or (score >= _NEAR_ZERO and unfound <= _MOSTLY * len(present)):
            return ""
        return (
            f"scores only {score:.2f}% mAP on {len(self._truth):,} images, "
            f"and next to nothing in {unfound} of {len(present)} categories"
        )

    def weighted_map(self, weights: np.ndarray) -> np.ndarray:
        """The mAP if each image counted as often as each row of `weights` says."""
        totals, categories = np.zeros(len(weights)), np.zeros(len(weights))
        matches = filter(None, self._evaluator.evalImgs)
        for _, images in groupby(matches, lambda match: match["category_id"]):
            precision, present = _average_precision(list(images), weights, self._evaluator.params.recThrs)
            totals += precision
            categories += present
        return 100 * totals / np.maximum(categories, 1)

    @cached_property
    def _evaluator(self) -> "COCOeval":
        from pycocotools.cocoeval import COCOeval

        with redirect_stdout(io.StringIO()):
            evaluator = COCOeval(self._as_coco(self._true_boxes()), self._as_coco(self._found_boxes()), "bbox")
            evaluator.params.areaRng, evaluator.params.areaRngLbl = evaluator.params.areaRng[:1], ["all"]
            evaluator.params.maxDets = [_MAX_DETECTIONS]
            evaluator.evaluate()
            evaluator.accumulate()
        return evaluator

    def _as_coco(self, boxes: Iterator[dict[str, object]]) -> "COCO":
        from pycocotools.coco import COCO

        coco, labelled = COCO(), {category for truth in self._truth for category in truth.categories.tolist()}
        coco.dataset = {
            "images": [{"id": image} for image in range(len(self._truth))],
            "categories": [{"id": category} for category in self._truth[0].all_categories or sorted(labelled)],
            "annotations": [box | {"id": number} for number, box in enumerate(boxes, start=1)],
        }
        coco.createIndex()
        return coco

    def _true_boxes(self) -> Iterator[dict[str, object]]:
        for image, truth in enumerate(self._truth):
            for box, category, area, crowd in zip(truth.boxes, truth.categories, truth.areas, truth.crowd, strict=True):
                yield _entry(image, category, box.tolist()) | {"area": float(area), "iscrowd": int(crowd)}

    def _found_boxes(self) -> Iterator[dict[str, object]]:
        for image, found in enumerate(self._found):
            for box, category, score in zip(found.boxes.tolist(), found.categories, found.scores, strict=True):
                if np.isfinite([*box, score]).all():
                    width, height = max(box[2] - box[0], 0), max(box[3] - box[1], 0)
                    entry = _entry(image, category, [*box[:2], width, height])
                    yield entry | {"area": width * height, "score": float(score)}


def _entry(image: int, category: int, box: list[float]) -> dict[str, object]:
    return {"image_id": image, "category_id": int(category), "bbox": box}


def _average_precision(
    matches: Sequence[Any], weights: np.ndarray, recall_levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One category's AP for each row of `weights`, and whether that row draws any of its objects."""
    images = [match["image_id"] for match in matches]
    objects = weights[:, images] @ [np.count_nonzero(np.equal(match["gtIgnore"], 0)) for match in matches]
    order = np.argsort(-np.concatenate([match["dtScores"] for match in matches]), kind="stable")
    owners = np.repeat(images, [len(match["dtScores"]) for match in matches])[order]
    matched, ignored = (
        np.concatenate([match[key] for match in matches], axis=1)[:, order] != 0 for key in ("dtMatches", "dtIgnore")
    )
    drawn = weights.astype(np.int32)[:, owners]
    total = np.zeros(len(weights))
    for is_match, is_ignored in zip(matched, ignored, strict=True):  # One pair for each IoU threshold.
        is_hit = is_match & ~is_ignored
        hits = drawn[:, is_hit].cumsum(axis=1)
        claims = (drawn * ~is_ignored).cumsum(axis=1, dtype=np.int32)[:, is_hit]
        envelope = np.maximum.accumulate((hits / np.maximum(claims, 1))[:, ::-1], axis=1)[:, ::-1]
        levels_reached = np.searchsorted(recall_levels, hits / np.maximum(objects, 1)[:, None], side="right")
        total += (envelope * np.diff(levels_reached, axis=1, prepend=0)).sum(axis=1)
    return total / len(matched) / len(recall_levels), objects > 0
