"""A metric that is a function of sums over samples, with a paired bootstrap: mIoU, perplexity, or the user's own."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from halfstep.errors import DataError
from halfstep.measure.statistics import Change, change_from_bootstrap, resampling_weights, widening_for_changed
from halfstep.tasks.task import Scored

_REPLICATES, _REPLICATES_AT_ONCE = 2000, 200
_MOST_SHUFFLED, _MOST_SHUFFLED_BYTES, _FEWEST_SHUFFLED = 256, 64 << 20, 30


class Scores:
    def __init__(self, task: Scored, stand_in_labels: bool = False) -> None:
        self._stand_in_labels = stand_in_labels
        self.name, self.lower_is_better, self._task = task.metric, task.lower_is_better, task
        self._shape: tuple[int, ...] | None = None
        self._keys: dict[object, int] = {}
        """For counts that come as a mapping, each key's column."""
        self._mapping: type[dict[object, Any]] = dict
        self._rows: list[np.ndarray] = []
        self._kept: list[tuple[Any, Any]] = []
        """A fair share of the answers with their labels, to be scored again with the labels shuffled."""
        self._random = np.random.default_rng(0)

    def add(self, answer: Any, label: Any) -> None:
        self._rows.append(self._as_row(self._task.score(answer, label)))
        if not self._stand_in_labels:
            self._keep((answer, label))

    def values(self) -> dict[str, float]:
        return {self.name: self._value()}

    def change_from(self, baseline: "Scores", seed: int) -> Change:
        sign, samples = -1 if self.lower_is_better else 1, len(self._rows)
        estimate = sign * (self._value() - baseline._value()) + 0.0
        changed = sum(ours != theirs for ours, theirs in zip(self._contents(), baseline._contents(), strict=True))
        if not changed:
            return self.no_change()
        with np.errstate(all="ignore"):
            replicates = sign * (self._resampled(seed) - baseline._resampled(seed))
            widened = estimate + (replicates - estimate) * widening_for_changed(changed, samples)
        # A resample may lack what a ratio needs, such as any positive.
        widened = widened[np.isfinite(widened)] if np.isfinite(widened).any() else np.array([estimate])
        if self._stand_in_labels and not (replicates > 0).any():  # The baseline is then perfect.
            widened = np.minimum(widened, 0.0)
        return change_from_bootstrap(estimate, widened, samples, math.inf)

    def no_change(self) -> Change:
        return change_from_bootstrap(0.0, np.zeros(_REPLICATES), len(self._rows), math.inf)

    def guessing(self) -> str:
        if self._stand_in_labels:
            return ""
        if (words := self._task.guessing(self._as_counts(self._table().sum(axis=0)))) is not None:
            return words
        score = f"scores {self._value():.4g} in {self.name} on {len(self._rows):,} samples"
        if not (self.lower_is_better or self._value()) and (self._table() >= 0).all():
            return score
        return f"{score}, which cannot be told from its score on shuffled labels" if self._is_luck(self._kept) else ""

    def _is_luck(self, pairs: list[tuple[Any, Any]]) -> bool:
        """Only where the shuffle changes many scores, as a score need not read its label at all."""
        matched, shuffled = Scores(self._task), Scores(self._task)
        order = self._random.permutation(len(pairs))
        for one, other in zip(order, np.roll(order, 1), strict=True):
            with suppress(DataError):  # Another sample's label may not even fit the answer.
                shuffled.add(pairs[one][0], pairs[other][1])
                matched.add(*pairs[one])
        changed = sum(ours != theirs for ours, theirs in zip(matched._contents(), shuffled._contents(), strict=False))
        with suppress(DataError):
            return changed >= _FEWEST_SHUFFLED and matched.change_from(shuffled, 0).interval[0] <= 0
        return False

    def _keep(self, pair: tuple[Any, Any]) -> None:
        """Reservoir sampling, as data may be sorted by its labels."""
        kept = self._kept
        if len(kept) < min(_MOST_SHUFFLED, _MOST_SHUFFLED_BYTES // max(_bytes_in(pair), 1)):
            kept.append(pair)
        elif (place := self._random.integers(len(self._rows))) < len(kept):
            kept[place] = pair

    def _as_row(self, counts: Any) -> np.ndarray:
        is_mapping = isinstance(counts, Mapping)
        try:
            given = np.asarray([*counts.values()] if is_mapping else counts)
            numbers = given.astype(np.float64, casting="same_kind")
        except (TypeError, ValueError) as error:
            raise DataError(f"Its score is {counts!r:.80}, which is not a number or counts. Return numbers.") from error
        if not np.isfinite(numbers).all():
            what = "NaN" if np.isnan(numbers).any() else "infinite"
            raise DataError(f"Its score in {self.name} is {what}. Make score(answer, label) return finite numbers.")
        shape = None if is_mapping else numbers.shape
        if (self._rows and shape != self._shape) or (is_mapping and numbers.ndim != 1):
            raise DataError("Its counts are of another form than the others'. Return as many numbers for each sample.")
        self._shape = shape
        if not is_mapping:
            return numbers.reshape(-1)
        self._mapping = Counter if isinstance(counts, Counter) else dict
        columns = [self._keys.setdefault(key, len(self._keys)) for key in counts]
        return np.bincount(columns, numbers, len(self._keys))

    def _as_counts(self, sums: np.ndarray) -> Any:
        """In the form that `score` gave them."""
        if self._shape is None:
            return self._mapping(dict(zip(self._keys, sums, strict=True)))
        return sums.reshape(self._shape)[()]

    def _contents(self) -> Iterator[object]:
        for row in self._rows:
            is_mapping = self._shape is None
            yield {key: n for key, n in zip(self._keys, row, strict=False) if n} if is_mapping else row.tobytes()

    def _table(self) -> np.ndarray:
        width = len(self._rows[-1])
        return np.array([row if len(row) == width else np.pad(row, (0, width - len(row))) for row in self._rows])

    def _value(self) -> float:
        with np.errstate(all="ignore"):
            value = self._task.total(self._as_counts(self._table().sum(axis=0)), len(self._rows))
        if not math.isfinite(value):
            raise DataError(
                f"The total of {self.name} is {'NaN' if math.isnan(value) else 'infinite'}. Check the outputs, and "
                "that any total(counts) of your own gives a finite number, also for perfect answers."
            )
        return float(value)

    def _resampled(self, seed: int) -> np.ndarray:
        """The same seed draws the same samples for every engine."""
        table, samples, random = self._table(), len(self._rows), np.random.default_rng(seed)
        used, sums = table.any(axis=0), np.zeros((_REPLICATES_AT_ONCE, table.shape[1]))
        totals = np.full((_REPLICATES // _REPLICATES_AT_ONCE, _REPLICATES_AT_ONCE), math.nan)
        for part in totals:
            sums[:, used] = resampling_weights(samples, len(part), random) @ table[:, used]
            for place, row in enumerate(sums):
                with suppress(DataError):
                    part[place] = self._task.total(self._as_counts(row.copy()), samples)
        return totals.reshape(-1)


def _bytes_in(value: object) -> int:
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_bytes_in, value.values() if isinstance(value, Mapping) else value))
    return _bytes_in(vars(value)) if hasattr(value, "__dataclass_fields__") else getattr(value, "nbytes", 0)
