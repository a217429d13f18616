"""Top-1 and top-5 accuracy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from halfstep.data.labels import check_class_labels
from halfstep.measure.paired import Change, change_in_hits

NO_CLASS = -1
_TOP = 5


def predicted_class(scores: np.ndarray) -> int:
    """`argmax` would pick the first NaN, and so be right by luck."""
    return int(scores.argmax()) if scores.max() < np.inf else NO_CLASS


class Classification:
    name = "top1"

    def __init__(self, class_names: Sequence[str] | None = None) -> None:
        self._class_names = class_names
        self._class_count = 0
        self._labels: list[int] = []
        self._predictions: list[int] = []
        self._top5_hits = 0

    def add(self, decoded: Any, label: Any) -> None:
        scores, label = np.asarray(decoded, np.float64), int(label)
        self._class_count = len(scores)
        self._labels.append(label)
        self._predictions.append(predicted_class(scores))
        if self._predictions[-1] != NO_CLASS and 0 <= label < len(scores):
            # Ties go to the lower index, as in `argmax`, so equal scores are not five hits.
            ahead = np.count_nonzero(scores[:label] >= scores[label]) + np.count_nonzero(scores[label:] > scores[label])
            self._top5_hits += bool(ahead < _TOP)

    def values(self) -> dict[str, float]:
        check_class_labels(np.array(self._labels), np.array(self._predictions), self._class_count, self._class_names)
        values = {"top1": 100 * int(self._hits().sum()) / len(self._labels)}
        if self._class_count > _TOP:
            values["top5"] = 100 * self._top5_hits / len(self._labels)
        return values

    def change_from(self, baseline: "Classification", seed: int) -> Change:
        hits, baseline_hits = self._hits(), baseline._hits()
        return change_in_hits(int((hits > baseline_hits).sum()), int((hits < baseline_hits).sum()), len(hits))

    def _hits(self) -> np.ndarray:
        return np.equal(self._predictions, self._labels)
