"""How far a rival's outputs are from the baseline's. Needs no labels, and keeps only sums.

A channel's error is RMS(rival - baseline) / max(RMS(baseline), 1e-6). One ruined channel hides in a tensor's mean, so
the divergence is that of the worst channel of the worst output. The error of strings is the share that differ.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from halfstep.ir.graph import Feed, Shape, TensorSpec
from halfstep.measure.statistics import Change, resampling_weights, shrinking, small_sample_widening

RMS_FLOOR = 1e-6
_GROUPS = 64
"""Samples are summed into this many groups, which the bootstrap then resamples."""
_REPLICATES = 400
_MAX_CHANNELS = 65536

_Map = dict[int | str, float]


class _Sums:
    """Per group and channel: the squared error, the baseline's square, and the number of values."""

    def __init__(self, channels: int, power: float = 0.5) -> None:
        self._power = power
        self.error = np.zeros((_GROUPS, channels))
        self.signal = np.zeros((_GROUPS, channels))
        self.count = np.zeros((_GROUPS, 1))

    def channel_errors(self, weights: np.ndarray) -> np.ndarray:
        floor = np.maximum(weights @ self.count, 1) * RMS_FLOOR**2
        return 100 * (weights @ self.error / np.maximum(weights @ self.signal, floor)) ** self._power


class _OutputError:
    """One output's sums along each axis that may hold its channels, and (under None) over the whole tensor."""

    def __init__(self, spec: TensorSpec, shape: Shape, is_text: bool) -> None:
        self._rank = len(shape)
        axes = [] if is_text else channel_axes(spec, shape)
        self._sums: dict[int | None, _Sums] = {axis: _Sums(shape[axis]) for axis in axes}
        self._sums[None] = _Sums(1, power=1) if is_text else _Sums(1)

    def add(self, group: int, error: np.ndarray, signal: np.ndarray) -> None:
        for axis, sums in list(self._sums.items()):
            channels = sums.error.shape[1]
            if axis is not None and (error.ndim != self._rank or error.shape[axis] != channels):
                del self._sums[axis]  # A size that changes with the data is a length.
                continue
            others = tuple(other for other in range(error.ndim) if other != axis)
            sums.error[group] += np.square(error).sum(others)
            sums.signal[group] += np.square(signal).sum(others)
            sums.count[group] += error.size / channels

    @property
    def views(self) -> list[_Sums]:
        return [sums for axis, sums in self._sums.items() if axis is not None] or [self._sums[None]]


class Divergence:
    """In per cent. It is infinite once the rival gives another shape, or NaN or infinity in place of a number."""

    def __init__(self, outputs: Sequence[TensorSpec]) -> None:
        self._specs = outputs
        self._outputs: dict[str, _OutputError] = {}
        self._samples = 0
        self.non_finite: Counter[str] = Counter()
        self.misshapen: Counter[str] = Counter()
        self.has_failed = False
        """Whether the rival refused a call."""

    def add(self, baseline: Feed, rival: Feed) -> None:
        """Count one sample, whose outputs keep their batch axis."""
        for spec in self._specs:
            self._add_output(spec, baseline[spec.name], rival[spec.name])
        self._samples += 1

    @property
    def worst(self) -> float:
        return float(self._worst(np.ones((1, _GROUPS)))[0])

    def worst_in(self, output: str) -> float:
        if output in self.non_finite or output in self.misshapen:
            return math.inf
        views = self._outputs[output].views if output in self._outputs else []
        return max((float(sums.channel_errors(np.ones(_GROUPS)).max()) for sums in views), default=0.0)

    @property
    def mean(self) -> float:
        """The quadratic mean over channels, which ranks plans more steadily than the worst channel does."""
        errors = [sums.channel_errors(np.ones(_GROUPS)) for sums in self._views()]
        return math.inf if self._broken else max((math.sqrt(np.mean(each**2)) for each in errors), default=0.0)

    def as_change(self, seed: int) -> Change:
        """The divergence as a loss, so that it is judged as any metric is and can never be `better`."""
        worst, groups = self.worst, min(self._samples, _GROUPS)
        low, high = (0.0, math.inf) if worst else (0.0, 0.0)
        if self._broken:
            low = math.inf
        elif groups > 1:
            weights = np.pad(resampling_weights(groups, _REPLICATES, seed), ((0, 0), (0, _GROUPS - groups)))
            low, high = (float(bound) for bound in np.percentile(self._worst(weights), [2.5, 97.5]))
            widening = small_sample_widening(groups)
            low, high = max(worst - (worst - low) * widening, 0), worst + (high - worst) * widening
        interval = (0.0 - max(high, worst), 0.0 - min(low, worst))
        interval_at = shrinking(-worst, interval, self._samples) if math.isfinite(high) else lambda _: interval
        return Change(0.0 - worst, None, self._samples, interval_at)

    def _add_output(self, spec: TensorSpec, baseline: np.ndarray, rival: np.ndarray) -> None:
        if baseline.shape != rival.shape or is_text(baseline) != is_text(rival):
            self.misshapen[spec.name] += 1
            if _is_finite(baseline) and not _is_finite(rival):
                self.non_finite[spec.name] += 1
            return
        if not baseline.size:
            return
        signal, values = _as_numbers(baseline, rival)
        if not (defined := np.isfinite(signal)).all():
            signal, values = np.where(defined, signal, 0), np.where(defined, values, 0)
        if not np.isfinite(values).all():
            self.non_finite[spec.name] += 1
            return
        if spec.name not in self._outputs:
            self._outputs[spec.name] = _OutputError(spec, baseline.shape, is_text(baseline))
        self._outputs[spec.name].add(self._samples % _GROUPS, values - signal, signal)

    @property
    def _broken(self) -> bool:
        return bool(self.non_finite or self.misshapen or self.has_failed)

    def _views(self) -> list[_Sums]:
        return [sums for output in self._outputs.values() for sums in output.views]

    def _worst(self, weights: np.ndarray) -> np.ndarray:
        worst = np.full(len(weights), math.inf if self._broken else 0.0)
        for sums in self._views():
            worst = np.maximum(worst, sums.channel_errors(weights).max(axis=1))
        return worst


def sample_divergence(baseline: Feed, rival: Feed) -> float:
    """One sample's error in its worst output, in per cent of the baseline's RMS."""
    worst = 0.0
    for name, values in rival.items():
        if name not in baseline:
            continue
        if baseline[name].shape != values.shape or is_text(baseline[name]) != is_text(values):
            return math.inf
        if values.size:
            signal, values = _as_numbers(baseline[name], values)
            defined = np.isfinite(signal)
            signal, errors = signal[defined], values[defined] - signal[defined]
            error = math.sqrt(np.square(errors).sum() / max(np.square(signal).sum(), values.size * RMS_FLOOR**2))
            worst = max(worst, 100 * error if math.isfinite(error) else math.inf)
    return worst


def as_tensor(output: np.ndarray | list[np.ndarray] | list[_Map] | _Map | None) -> np.ndarray:
    """A sequence of maps, as ZipMap gives, has a row for each. Any other sequence is one long row."""
    if isinstance(output, np.ndarray):
        return output
    items: list[Any] = [] if output is None else [output] if isinstance(output, dict) else output
    if items and isinstance(items[0], dict):
        return np.array([[each[key] for key in sorted(each)] for each in items])
    return np.concatenate([np.ravel(each) for each in items] or [np.zeros(0)])[np.newaxis]


def is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "OSU"


def _is_finite(values: np.ndarray) -> bool:
    return is_text(values) or bool(np.isfinite(values).all())


def _as_numbers(baseline: np.ndarray, rival: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A string is 1 where it is the baseline's, and else 0."""
    if is_text(baseline):
        return np.ones(baseline.shape), np.asarray(baseline == rival, np.float64)
    return baseline.astype(np.float64), rival.astype(np.float64)


def channel_axes(spec: TensorSpec, shape: Shape) -> list[int]:
    """ONNX does not say where the channels are. At rank 3 both [N, C, L] and [N, T, C] are common, so both count."""
    last = len(shape) - 1
    if last == 2:
        declared = spec.shape if spec.shape and len(spec.shape) == 3 else shape
        axes = [axis for axis in (1, 2) if isinstance(declared[axis], int)] or [1, 2]
    elif last > 2:
        channels_last = 4 * shape[-1] <= min(shape[1:-1])
        axes = [last if channels_last else 1]
    else:
        axes = [1] if last == 1 else []
    return [axis for axis in axes if shape[axis] <= _MAX_CHANNELS]
