"""Whether a narrow engine has ruined an output. It needs no labels and no task.

Each test gives an error and the limit for it. The limits were set by `benchmarks.self_check`. On its models, FP16
errs by at most 1.2%, BF16 by 5.2% and FP8 by 13% where the answers hold. Sound INT8 engines reach 0.58 of their limit.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Feed, TensorSpec
from halfstep.measure.accuracy.divergence import as_tensor, channel_axes
from halfstep.quantize.formats.table import FORMATS, format_named

_CHANNEL_FACTOR = 5
"""The worst of many channels may err this many times more than the whole output."""
_DETECTION_FACTOR, _MOST_IN_DETECTIONS = 2.5, 25.0
"""Neighbouring boxes trade their scores, which suppression then hides."""
_MOST_OF_SPREAD = 50.0
_MOST_OF_TYPICAL_SPREAD = 100.0
"""Beyond it, a constant would be a better answer than the output."""
_MOST_OF_POOLED_SPREAD = 200.0
"""A global pool gives nearly the same class scores for samples that are alike, so sound ones can reach 100%."""
_MOST_CHANGED_ANSWERS = 10.0
_MOST_CHANGED_VALUES = 25.0
_MOST_CHANGED_INDEXES = 1.0
_FEW_CHANNELS = 16
_FEWEST_VALUES, _VALUES_FOR_A_CHANNEL = 8, 32
"""Between the two, a channel's limits grow as its values get fewer, since chance can then make it look faint."""
_LEAST_ALIVE = 0.25
_FAINT_PROBABILITY = 0.05
_CONFIDENT = 0.25
_FEWEST_CANDIDATES = 256
_MASK_CONSTANT, _SURELY_A_MASK = -1e4, -1e9
_MASK_FACTOR = 10


@dataclass(frozen=True)
class Harm:
    output: str = ""
    description: str = ""
    """It completes a sentence whose subject is the output."""
    ratio: float = 0.0
    """The error over its limit."""
    doubt: float = 0.0
    """The standard error of `ratio`, where samples can tell it."""
    is_counted: bool = False
    """Whether it goes by how many answers changed, which jumps with a single near tie."""

    @property
    def ruined(self) -> bool:
        return self.ratio > 1


class Ruin:
    """Holds a rival's `outputs` against FP32's. A rival in no narrow format gets INT8's limits."""

    def __init__(
        self, outputs: Sequence[TensorSpec], precision: str, indexes: Collection[str] = (), pooled: Collection[str] = ()
    ) -> None:
        """`indexes` are floats that the model casts to integers. `pooled` outputs follow a global pool."""
        limit = format_named(precision).ruin_limit or FORMATS["int8"].ruin_limit
        self._outputs = {spec.name: _Output(spec, limit, spec.name in indexes, spec.name in pooled) for spec in outputs}

    def add(self, baseline: Feed, rival: Feed) -> None:
        """Count one sample, whose outputs keep their batch axis. Outputs that differ in shape are left out."""
        for name, output in self._outputs.items():
            expected, got = as_tensor(baseline[name]), as_tensor(rival[name])
            if expected.size and expected.shape == got.shape:
                output.add(expected, got)

    @property
    def harms(self) -> list[Harm]:
        """The worst of each output, worst first."""
        worst = (max(output.harms(), key=lambda harm: harm.ratio, default=None) for output in self._outputs.values())
        return sorted(filter(None, worst), key=lambda harm: -harm.ratio)

    @property
    def worst(self) -> Harm:
        return next(iter(self.harms), Harm())

    @property
    def steady_ratio(self) -> float:
        """The worst ratio that is not counted, by which two engines can be compared on few samples."""
        harms = (harm for output in self._outputs.values() for harm in output.harms())
        return max((harm.ratio for harm in harms if not harm.is_counted), default=0.0)


class _Output:
    def __init__(self, spec: TensorSpec, limit: float, is_index: bool, is_pooled: bool) -> None:
        self._spec, self._limit, self._is_pooled = spec, limit, is_pooled
        self._is_whole = is_index
        """While FP32 gives only whole numbers, they are ids or positions, and the next one is another thing."""
        self._whole = self._moved = 0
        self._parts: dict[str, _RelativeError] = {}
        self._channels: dict[int | None, _Channels] = {}
        self._answers = _Answers()
        self._levels = _RelativeError()
        """Of small integers, which may be pixels or audio, where one level more or less is no harm."""
        self._table: _Candidates | None = None
        self._samples = self._non_finite = self._discrete = self._changed = 0

    def add(self, expected: np.ndarray, got: np.ndarray) -> None:
        self._samples += 1
        if expected.dtype.kind in "biuOSU":
            self._discrete += expected.size
            self._changed += int(np.count_nonzero(expected != got))
            if expected.dtype.kind in "iu" and expected.itemsize <= 2:
                self._levels.add(expected.astype(np.float64), got.astype(np.float64))
            return
        expected, got = _comparable(expected, got)
        if not np.isfinite(got).all():
            self._non_finite += 1
            return
        self._is_whole = self._is_whole and bool(np.all(expected == np.trunc(expected)))
        if self._is_whole:
            self._whole += expected.size
            self._moved += int(np.count_nonzero(expected != np.trunc(got)))
        if self._samples == 1:
            self._table = _Candidates.find(expected)
        if self._table and self._table.fits(expected):
            for part, pair in self._table.confident(expected, got).items():
                self._parts.setdefault(part, _RelativeError()).add(*pair)
            return
        self._parts.setdefault("", _RelativeError()).add_batch(expected, got)
        axes = channel_axes(self._spec, expected.shape)
        for axis in axes or (None,):
            self._channels.setdefault(axis, _Channels()).add(_in_rows(expected, axis), _in_rows(got, axis))
        if axes:
            self._answers.add(_in_rows(expected, axes[-1]), _in_rows(got, axes[-1]))

    def harms(self) -> Iterator[Harm]:
        name, limit = self._spec.name, self._limit
        if self._non_finite:
            yield Harm(name, f"holds NaN or infinity in {self._non_finite} of {self._samples} samples", math.inf)
        if self._discrete:
            share, is_one_answer = 100 * self._changed / self._discrete, self._discrete == self._samples
            beyond_chance = 100 * max(self._changed - 1, 0) / self._discrete
            ratio = beyond_chance / (_MOST_CHANGED_ANSWERS if is_one_answer else _MOST_CHANGED_VALUES)
            ratio = min(ratio, self._levels.result()[0] / limit or ratio)
            yield Harm(name, f"differs in {share:.0f}% of its values", ratio, is_counted=True)
        if self._is_whole and self._moved:
            share = 100 * self._moved / self._whole
            yield Harm(name, f"has {_percent(share)} of its whole numbers changed", share / _MOST_CHANGED_INDEXES)
        for part, measured in self._parts.items():
            error, doubt = measured.result()
            allowed = min(_DETECTION_FACTOR * limit, _MOST_IN_DETECTIONS) if part else limit
            where = part and f" in the {part} of its detections"
            yield Harm(name, f"is {_percent(error)} wrong{where}", error / allowed, doubt / allowed)
        floor = _FAINT_PROBABILITY if "" in self._parts and self._parts[""].holds_probabilities else 0
        for channels in self._channels.values():
            if error := channels.worst_error(floor, self._is_pooled):
                allowed = _CHANNEL_FACTOR * limit * channels.leeway(_VALUES_FOR_A_CHANNEL)
                yield Harm(name, f"is {_percent(error)} wrong in one channel", error / allowed)
            if (shares := channels.shares_of_spread(floor)).size:
                # Among many channels, some vary little by chance.
                is_few = channels.count <= (1 if self._is_pooled else _FEW_CHANNELS)
                error = float(shares.max() if is_few else np.median(shares))
                typical = _MOST_OF_POOLED_SPREAD if self._is_pooled else _MOST_OF_TYPICAL_SPREAD
                allowed = min(_CHANNEL_FACTOR * limit, _MOST_OF_SPREAD) if is_few else typical
                allowed *= channels.leeway(_VALUES_FOR_A_CHANNEL // 2)
                yield Harm(name, f"errs by {_percent(error)} of what its values vary by", error / allowed)
        if self._answers.changed:
            share, error = self._answers.result()
            ratio = min(share / _MOST_CHANGED_ANSWERS, error / limit)
            yield Harm(name, f"has another highest score in {share:.0f}% of its rows", ratio, is_counted=True)


class _RelativeError:
    """Each sample counts alike, so that a huge one cannot hide the others. A faint one is held to the median's size."""

    def __init__(self) -> None:
        self._errors: list[float] = []
        self._powers: list[float] = []
        self._counts: list[int] = []
        self._low, self._high = math.inf, -math.inf

    def add(self, expected: np.ndarray, got: np.ndarray) -> None:
        self.add_batch(expected[None], got[None])

    def add_batch(self, expected: np.ndarray, got: np.ndarray) -> None:
        """A model with a fixed batch gets several samples in one feed."""
        if expected.size:
            expected, got = (each.reshape(len(each) if each.ndim else 1, -1) for each in (expected, got))
            self._errors += np.mean(np.square(got - expected), axis=1).tolist()
            self._powers += np.mean(np.square(expected), axis=1).tolist()
            self._counts += [expected.shape[1]] * len(expected)
            self._low, self._high = min(self._low, expected.min()), max(self._high, expected.max())

    @property
    def holds_probabilities(self) -> bool:
        return self._low >= 0 and 0.5 < self._high <= 1

    def result(self) -> tuple[float, float]:
        """In per cent, with its standard error."""
        errors, powers, counts = map(np.array, (self._errors, self._powers, self._counts))
        if not errors.any():
            return 0.0, 0.0
        if not powers.any():
            return 100.0, 0.0
        if self.holds_probabilities:  # None can be huge, and many masks are rightly empty.
            ratios = errors * counts / np.mean(powers * counts)
        else:
            ratios = errors / np.maximum(powers, np.quantile(powers[powers > 0], 0.5, method="lower"))
        error = math.sqrt(ratios.mean())
        return 100 * error, 100 * float(ratios.std()) / math.sqrt(len(ratios)) / (2 * error)


class _Channels:
    """Sums for each channel along one axis. An axis whose size changes is a length, and gives no figures."""

    def __init__(self) -> None:
        self._origin: np.ndarray | None = None
        self._sums = np.zeros((4, 0))
        self._rows = 0
        self._is_length = False

    def add(self, expected: np.ndarray, got: np.ndarray) -> None:
        if self._origin is None:
            self._origin, self._sums = expected.mean(axis=0), np.zeros((4, expected.shape[1]))
        self._is_length |= expected.shape[1] != len(self._origin)
        if not self._is_length:
            moved = expected - self._origin  # A variance from raw squares would be lost under a large offset.
            self._sums += [each.sum(axis=0) for each in (np.square(got - expected), moved, moved**2, expected == 0)]
            self._rows += len(expected)

    @property
    def count(self) -> int:
        return self._sums.shape[1]

    def leeway(self, enough: int) -> float:
        return max(enough / self._rows, 1)

    def worst_error(self, floor: float, is_pooled: bool) -> float:
        """Against each channel's RMS. A pooled score that sits near zero by chance gets the others' usual offset."""
        if self._is_length or self._rows < _FEWEST_VALUES:
            return 0.0
        error, mean, variance = self._moments()
        steady = self._alive()
        power = mean**2 + variance
        if is_pooled and (varies := variance > 1e-8 * power).any():
            power = np.maximum(power, variance * np.quantile(power[varies] / variance[varies], 0.5, method="lower"))
        return _largest_ratio(error[steady], np.maximum(power, floor**2)[steady])

    def shares_of_spread(self, floor: float) -> np.ndarray:
        """Each channel's error in per cent of its deviation, as offsets can make a useless regression look close."""
        if self._is_length or self._rows < _FEWEST_VALUES:
            return np.empty(0)
        error, mean, variance = self._moments()
        varies = (variance > 1e-8 * mean**2) & self._alive()
        return 100 * np.sqrt(error[varies] / np.maximum(variance, floor**2)[varies])

    def _alive(self) -> np.ndarray:
        """A channel that is mostly zero may be all but dead, and is left out."""
        needed = min(self._rows, max(_LEAST_ALIVE * self._rows, _VALUES_FOR_A_CHANNEL / 2))
        return np.asarray(self._rows - self._sums[3] >= needed)

    def _moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        error, shift, square, _ = self._sums / self._rows
        return error, self._origin + shift, np.maximum(square - shift**2, 0)


class _Answers:
    """Rows of scores. Near ties change their highest without harm, so the differences within rows must err too."""

    def __init__(self) -> None:
        self.changed = self._rows = 0
        self._error = self._signal = 0.0

    def add(self, expected: np.ndarray, got: np.ndarray) -> None:
        self.changed += int(np.count_nonzero(expected.argmax(axis=1) != got.argmax(axis=1)))
        self._rows += len(expected)
        self._error += float((got - expected).var(axis=1).sum())
        self._signal += float(expected.var(axis=1).sum())

    def result(self) -> tuple[float, float]:
        """The share of rows that changed, less one that may be chance, and the error, both in per cent."""
        return 100 * (self.changed - 1) / self._rows, 100 * math.sqrt(self._error / (self._signal or math.inf))


class _Candidates(NamedTuple):
    """A dense detector's table: a box and scores for each of thousands of places, nearly all of them background.

    Training leaves the background's boxes and classes free, so their errors are large and mean nothing.
    """

    axis: int
    is_score: np.ndarray
    has_objectness: bool

    @classmethod
    def find(cls, values: np.ndarray) -> "_Candidates | None":
        if values.ndim != 3 or max(values.shape[1:]) < _FEWEST_CANDIDATES or min(values.shape[1:]) < 5:
            return None
        axis = 1 if values.shape[1] < values.shape[2] else 2
        rows = _in_rows(values, axis)
        is_score = (rows.min(axis=0) >= 0) & (rows.max(axis=0) <= 1) & (np.arange(rows.shape[1]) >= 4)
        has_boxes = np.median(np.abs(rows[:, :4])) > _FAINT_PROBABILITY and rows[:, :4].max() > 1
        if not (has_boxes and is_score[4] and np.median(rows[:, 4]) < _FAINT_PROBABILITY):
            return None
        return cls(axis, is_score, bool(np.median(rows[:, is_score].max(axis=1)) > _FAINT_PROBABILITY))

    def fits(self, values: np.ndarray) -> bool:
        return values.ndim == 3 and values.shape[self.axis] == len(self.is_score)

    def confident(self, expected: np.ndarray, got: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The boxes and the scores of the rows in which either side sees an object."""
        expected, got = _in_rows(expected, self.axis), _in_rows(got, self.axis)
        seen = np.maximum(self._confidence(expected), self._confidence(got)) > _CONFIDENT
        columns = {"boxes": ~self.is_score, "scores": self.is_score}
        return {part: (expected[seen][:, kept], got[seen][:, kept]) for part, kept in columns.items()}

    def _confidence(self, rows: np.ndarray) -> np.ndarray:
        scores = rows[:, self.is_score]
        return scores[:, 0] * scores[:, 1:].max(axis=1) if self.has_objectness else scores.max(axis=1)


def _comparable(expected: np.ndarray, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With zeros where FP32 has no number, and where both hold a mask's constant, which would dwarf every error."""
    expected, got = expected.astype(np.float64), got.astype(np.float64)
    ignored = ~np.isfinite(expected)
    if (least := expected.min(where=~ignored, initial=0)) <= _MASK_CONSTANT:
        masked = np.isclose(expected, least, rtol=1e-2)
        rest = np.abs(expected[~masked & ~ignored])
        if least <= _SURELY_A_MASK or (rest.size and _MASK_FACTOR * rest.max() < -least):
            ignored |= masked & (got <= least / 2)
    return (np.where(ignored, 0, expected), np.where(ignored, 0, got)) if ignored.any() else (expected, got)


def _in_rows(values: np.ndarray, axis: int | None) -> np.ndarray:
    return values.reshape(-1, 1) if axis is None else np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])


def _largest_ratio(errors: np.ndarray, powers: np.ndarray) -> float:
    return 100 * math.sqrt((errors / np.maximum(powers, np.finfo(np.float64).tiny)).max(initial=0))


def _percent(error: float) -> str:
    return f"{error:.1f}%" if error < 10 else f"{error:.0f}%" if error < 1e4 else "over 10,000%"
