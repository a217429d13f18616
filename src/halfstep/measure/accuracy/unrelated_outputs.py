"""Tells rounding, which moves each output a little and flips near ties, from rows that are not their sample's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from halfstep.findings import Finding
from halfstep.ir.graph import Feed
from halfstep.runtime.fingerprint import is_numeric, sketch

_BUCKETS = 1021
_FAINTEST_PROBABILITY = 1e-4
"""Below this, FP16 keeps too little of a probability for its logarithm to mean anything."""
# Distances from a sample's right outputs, where 1 is how far two different samples' outputs lie apart.
_FAR, _NEARLY_FAR, _FAR_IF_TRACED, _RANDOM = 0.5, 0.3, 0.2, 0.8
_OUTLIER = 4
"""How many times the usual error a row must have, or how many times closer it must be to another sample's."""
_MOST_TRACED = 2048
_FEWEST_FOR_AN_OFFSET = 8
_BATCHES_TRIED = range(2, 257)
_CHANCE = 1e-3
_SHOWN = 12


@dataclass(frozen=True)
class RowCheck:
    """Of one file of saved outputs. Field names are JSON keys."""

    name: str
    samples: int
    unrelated: tuple[int, ...]
    """Positions in the data."""
    misplaced: int
    """How many of those hold what the baseline gives for another sample."""
    batch: int | None
    """As given, or else the period in which the unrelated rows recur, if there is one."""
    batch_positions: tuple[int, ...]
    near_ties: int
    """Other samples whose class changed, though their outputs moved no more than rounding moves them."""


class RowChecker:
    """Keeps a sketch of each sample's outputs. Probabilities are compared as logarithms, as softmax hides much."""

    def __init__(self, name: str, saved: Feed, batch: int | None) -> None:
        self._name, self._batch = name, batch
        self._floors = {output: floor for output, rows in saved.items() if (floor := _probability_floor(rows))}
        self._positions: list[int] = []
        self._sketches: list[tuple[np.ndarray, np.ndarray]] = []
        self._flipped: list[bool] = []

    def add(self, position: int, expected: Feed, got: Feed, flipped: bool) -> None:
        names = [name for name, value in got.items() if is_numeric(value) and value.shape == expected[name].shape]
        if names and all(np.isfinite(got[name]).all() for name in names):  # NaN has a finding of its own.
            self._positions.append(position)
            self._sketches.append((self._sketch(expected, names), self._sketch(got, names)))
            self._flipped.append(flipped)

    def _sketch(self, outputs: Feed, names: Sequence[str]) -> np.ndarray:
        parts = (
            np.log(np.maximum(outputs[name].astype(np.float32), self._floors[name]))
            if name in self._floors
            else outputs[name]
            for name in names
        )
        return np.concatenate([sketch(part, _BUCKETS) for part in parts]).astype(np.float32)

    def conclude(self) -> tuple[RowCheck, list[Finding]]:
        positions = np.array(self._positions, int)
        unrelated, sources = _judge(self._sketches)
        wrong = positions[unrelated]
        batch = self._batch or _period(wrong, positions)
        check = RowCheck(
            name=self._name,
            samples=len(positions),
            unrelated=tuple(wrong.tolist()),
            misplaced=len(sources),
            batch=batch,
            batch_positions=tuple(np.unique(wrong % batch).tolist()) if batch else (),
            near_ties=int((np.array(self._flipped, bool) & ~unrelated).sum()),
        )
        offsets = [positions[candidates] - positions[row] for row, candidates in sources.items()]
        return check, list(_findings(check, offsets, positions))


def _probability_floor(rows: np.ndarray) -> float | None:
    if rows.dtype.kind != "f" or rows.ndim < 2 or rows.shape[-1] < 2:
        return None
    with np.errstate(invalid="ignore"):
        if (rows < 0).any() or np.mean(np.abs(rows.sum(axis=-1) - 1) < 0.05) < 0.5:
            return None
    return max(_FAINTEST_PROBABILITY, float(rows[rows > 0].min()))


def _judge(sketches: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Which rows are unrelated, and for those that can be traced, the samples whose outputs they could be."""
    if len(sketches) < 2:
        return np.zeros(len(sketches), bool), {}
    expected, got = map(np.stack, zip(*sketches, strict=True))
    centre = expected.mean(axis=0, dtype=np.float64)
    expected, got = expected - centre, got - centre
    sizes, errors = np.linalg.norm(expected, axis=1), np.linalg.norm(got - expected, axis=1)
    apart = math.sqrt(2) * np.maximum(sizes, np.median(sizes))
    if not apart.all():  # The samples' outputs are all alike, so none can be told from another.
        return np.zeros(len(errors), bool), {}
    distances = errors / apart
    usual = np.quantile(distances, 0.25)
    unrelated = distances > (_FAR if usual > _RANDOM else max(_FAR, _OUTLIER * usual))
    if unrelated.sum() <= 2 * np.count_nonzero(~unrelated & (distances > _NEARLY_FAR)):
        unrelated[:] = False  # They are only the end of a long tail, as a badly rounded model has.
    sources = {}
    for row in np.flatnonzero(distances > _FAR_IF_TRACED)[:_MOST_TRACED].tolist():
        squares = sizes**2 - 2 * (expected @ got[row]) + got[row] @ got[row]
        if len(candidates := np.flatnonzero(squares < (errors[row] / _OUTLIER) ** 2)):
            sources[row] = candidates
    traced = np.isin(np.arange(len(errors)), list(sources))
    if traced.mean() > 0.5 * np.mean(distances > _FAR_IF_TRACED) and traced.sum() > 1:
        unrelated |= traced  # Among many samples an honest row can land beside another's, but most of them cannot.
    return unrelated, {row: source for row, source in sources.items() if unrelated[row]}


def _period(wrong: np.ndarray, positions: np.ndarray) -> int | None:
    """The batch size at which the wrong rows keep to so few positions that chance cannot explain it."""

    def log_chance(batch: int) -> float:
        hit = len(np.unique(wrong % batch))
        return math.log(math.comb(batch, hit)) + len(wrong) * math.log(hit / batch)

    sizes = [batch for batch in _BATCHES_TRIED if len(wrong) and 2 * batch <= np.ptp(wrong) <= positions.max()]
    best = min(sizes, key=log_chance, default=None)
    return best if best and log_chance(best) < math.log(_CHANCE / len(_BATCHES_TRIED)) else None


def _findings(check: RowCheck, offsets: Sequence[np.ndarray], positions: np.ndarray) -> Iterator[Finding]:
    if count := len(check.unrelated):
        yield Finding(
            "unrelated-outputs",
            f"{count:,} of {check.samples:,} rows of {check.name} ({count / check.samples:.1%}) are unrelated to their "
            f"inputs, which rounding cannot cause.{_origin(offsets)} {_whereabouts(check, positions)}",
            "Look for stale or misplaced data on that device: a buffer read before the run has ended, a batch above "
            "its limit, or samples in another order.",
        )
    if check.near_ties:
        yield Finding(
            "rounding",
            f"{check.name} picks another class for {check.near_ties:,} of {check.samples:,} samples whose outputs "
            "stay close to the baseline's. These are near ties that rounding flipped.",
            "With labels, the change in top-1 says whether they cost accuracy.",
        )


def _origin(offsets: Sequence[np.ndarray]) -> str:
    """Confident samples of one class look alike, so an offset counts only if nearly all rows share it."""
    if not offsets:
        return ""
    values, counts = np.unique(np.concatenate(offsets), return_counts=True)
    usual = int(min(values[counts == counts.max()], key=abs))
    is_steady = counts.max() >= max(0.8 * len(offsets), _FEWEST_FOR_AN_OFFSET)
    which = f", that of the sample {abs(usual)} {'later' if usual > 0 else 'earlier'}" if is_steady else ""
    return f" {len(offsets):,} of them hold another sample's output{which}."


def _whereabouts(check: RowCheck, positions: np.ndarray) -> str:
    if not check.batch:
        return f"They are samples {_listed(check.unrelated)}. Give the device's --batch to see their batch positions."
    touched = np.unique(np.array(check.unrelated) // check.batch)
    if len(check.unrelated) > 0.75 * np.isin(positions // check.batch, touched).sum():
        return f"They fill whole batches of {check.batch}: numbers {_listed(touched.tolist())}."
    if len(check.batch_positions) == check.batch:
        return f"They lie at every position in batches of {check.batch}."
    return f"They lie at positions {_listed(check.batch_positions)} in batches of {check.batch}, counting from 0."


def _listed(numbers: Sequence[int]) -> str:
    more = len(numbers) - _SHOWN
    return ", ".join(map(str, numbers[:_SHOWN])) + (f" and {more:,} more" if more > 0 else "")
