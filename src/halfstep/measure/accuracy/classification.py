"""Top-1 and top-5 accuracy."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from halfstep.data.labels import check_class_labels
from halfstep.data.tables import as_index
from halfstep.errors import DataError
from halfstep.measure.statistics import Change, change_in_hits
from halfstep.tasks.classification import NO_CLASS, ClassAnswer, predicted_class

_TOP = 5
_LEAST_SKILL, _PLAIN_SKILL = 0.05, 0.5
"""Cohen's kappa: the share of guessing's errors that a model avoids. Between these, it must also be significant."""
_SIGNIFICANT = 2.5
"""Standard deviations of the hits that shuffled labels would give."""


class ClassNames:
    """Numbers the classes that a model may answer with as the labels number them."""

    def __init__(self, listed: Sequence[str] | None = None) -> None:
        """`listed` are the labels' names, in the order of their indices, if they are names."""
        self.listed = listed
        self._indices = {name.casefold(): index for index, name in enumerate(listed or ())}

    def class_of(self, answer: ClassAnswer) -> int:
        """A name that no label has gets a class of its own, below `NO_CLASS`."""
        if not isinstance(answer, str):
            return predicted_class(answer) if isinstance(answer, np.ndarray) else answer
        if not self.listed and (index := as_index(answer)) is not None:
            return index
        return self._indices.setdefault(answer.strip().casefold(), NO_CLASS - 1 - len(self._indices))


def guessing_rate(predictions: Sequence[int], labels: Sequence[int], class_count: int) -> float | None:
    """The share of hits that the same answers would score on shuffled labels, or None if they clearly beat that.

    So always naming the commonest class is guessing, however common it is. Labels of one class cannot be shuffled, and
    are held against an even guess.
    """
    count, hits = len(labels), int(np.equal(predictions, labels).sum())
    said, true = Counter(predictions), Counter(labels)
    if len(true) == 1:
        chance = 1 / class_count
        variance = chance * (1 - chance)
    else:
        shares = [(said[label] / count, times / count) for label, times in true.items()]
        chance = sum(p * q for p, q in shares)
        variance = chance + chance**2 - sum(p * q * (p + q) for p, q in shares)
    lead = hits - chance * count
    skill = lead / (count * (1 - chance))
    is_significant = lead - 0.5 > _SIGNIFICANT * math.sqrt(max(variance, 0) * count)
    return None if skill >= (_LEAST_SKILL if is_significant else _PLAIN_SKILL) else chance


class Classification:
    name = "top1"
    lower_is_better = False

    def __init__(self, names: ClassNames | None = None) -> None:
        self._names = names or ClassNames()
        self._class_count = 0
        """0 for a model that names its class."""
        self._labels: list[int] = []
        self._predictions: list[int] = []
        self._top5_hits = 0
        self._text: str | None = None
        """An answer, if they are text."""

    def add(self, answer: ClassAnswer, label: int) -> None:
        self._labels.append(label := int(label))
        if isinstance(answer, int | str):
            self._predictions.append(self._names.class_of(answer))
            self._text = answer if isinstance(answer, str) else None
            return
        scores = np.asarray(answer, np.float64)
        self._class_count = len(scores)
        self._predictions.append(predicted_class(scores))
        if self._predictions[-1] != NO_CLASS and 0 <= label < len(scores):
            # Ties go to the lower index, as in `argmax`, so equal scores are not five hits.
            ahead = np.count_nonzero(scores[:label] >= scores[label]) + np.count_nonzero(scores[label:] > scores[label])
            self._top5_hits += bool(ahead < _TOP)

    def values(self) -> dict[str, float]:
        self._check_labels()
        values = {"top1": 100 * int(self._hits().sum()) / len(self._labels)}
        if self._class_count > _TOP:
            values["top5"] = 100 * self._top5_hits / len(self._labels)
        return values

    def change_from(self, baseline: "Classification", seed: int) -> Change:
        hits, baseline_hits = self._hits(), baseline._hits()
        return change_in_hits(int((hits > baseline_hits).sum()), int((hits < baseline_hits).sum()), len(hits))

    def no_change(self) -> Change:
        return change_in_hits(0, 0, len(self._labels))

    def guessing(self) -> str:
        if (chance := guessing_rate(self._predictions, self._labels, self._classes_seen())) is None:
            return ""
        answers = set(self._predictions)
        habit = f"answers class {min(answers)} every time, and " if len(answers) == 1 and min(answers) >= 0 else ""
        return (
            f"{habit}scores {self.values()['top1']:.2f}% top-1 on {len(self._labels):,} samples, "
            f"which cannot be told from guessing ({100 * chance:.2f}%)"
        )

    def _hits(self) -> np.ndarray:
        return np.equal(self._predictions, self._labels)

    def _classes_seen(self) -> int:
        """For a model that does not tell how many it has, one more than any label or answer needs."""
        return self._class_count or max(*self._labels, *self._predictions, 0) + 2

    def _check_labels(self) -> None:
        labels, predictions, listed = np.array(self._labels), np.array(self._predictions), self._names.listed
        if self._text is None:
            count = self._class_count or (max(len(listed), predictions.max() + 1) if listed else self._classes_seen())
            check_class_labels(labels, predictions, count, listed)
        elif predictions.max() < 0:
            example = repr(listed[0]) if listed else labels[0]
            raise DataError(
                f"The model answers with names such as {self._text!r}, but no label is one of them: the first class "
                f"is {example}. Give the labels as the model's names."
            )
