"""What a linear layer reads once the layers before it are rounded, and how far that has drifted from FP32."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from halfstep.quantize.compensation import Feedback

_ROWS_AT_ONCE = 2048
_LARGEST_ROW = 16.0
"""A row counts for at most this many times the median's power. A language model's first token has far more."""
_UNRELATED = 0.5
"""A row whose drift has this share of its power is another row, as after a TopK that chose differently."""
_DAMPING, _DAMPING_FOR_FEW_ROWS = 0.01, 0.1


class Rows(NamedTuple):
    """Of one feed, as [row, channel]."""

    read: np.ndarray
    exact: np.ndarray
    """What FP32 reads in their place."""
    residual: np.ndarray | None = None
    """FP32's less ours, of a tensor that is added to the layer's result."""


class InputDrift:
    """Sums over the rows. Those of the drift are kept for two halves, so that each can test what the other suggests."""

    def __init__(self, feeds: Sequence[Rows]) -> None:
        inputs = feeds[0].read.shape[1]
        self._drifts: list[Any] = [0, 0]
        self._residuals: list[Any] = [0, 0]
        with np.errstate(all="ignore"):
            powers = np.concatenate([_powers(each.read) for each in feeds])
            usable = powers[np.isfinite(powers) & (powers > 0)]
            self.rows = len(usable)
            moments = np.zeros((inputs, inputs), np.float32)
            for number, rows in enumerate(_joined(feeds, len(powers)) if self.rows else ()):
                read, drift, residual = _weighted(rows, float(np.median(usable)))
                moments += read.T @ read
                if drift.any():
                    self._drifts[number % 2] += read.T @ drift
                if residual is not None:
                    self._residuals[number % 2] += read.T @ residual
        self._unit = float(np.mean(np.diag(moments))) or 1.0
        self.feedback = Feedback.of(moments[None], _DAMPING + _DAMPING_FOR_FEW_ROWS * inputs / max(self.rows, 1))

    def corrected(self, weights: np.ndarray) -> np.ndarray:
        """The weights whose results come nearest to FP32's, by least squares, as far as both halves agree on them."""
        halves = [
            residual + (drift @ weights if np.ndim(drift) else 0)
            for drift, residual in zip(self._drifts, self._residuals, strict=True)
        ]
        if not all(map(np.ndim, halves)):
            return weights
        first, second = (self.feedback.solved(each[None] / self._unit)[0] for each in halves)
        shared = np.vdot(first, halves[1])
        whole = np.vdot(first, halves[0]) + 2 * shared + np.vdot(second, halves[1])
        return weights + min(4 * shared / whole, 1) * (first + second) if 0 < shared < np.inf else weights


def _powers(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("rc,rc->r", rows, rows))


def _joined(feeds: Sequence[Rows], rows: int) -> Iterator[Rows]:
    """In an even number of parts, each large enough for a quick product."""
    count = 2 * -(-rows // (2 * _ROWS_AT_ONCE))
    for part in filter(None, (feeds[start::count] for start in range(count))):
        read, exact, residuals = zip(*part, strict=True)
        has_residual = all(each is not None for each in residuals)
        yield Rows(np.concatenate(read), np.concatenate(exact), np.concatenate(residuals) if has_residual else None)


def _weighted(rows: Rows, median: float) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The rows, their drift and their residual's, in units of the median row. The arrays are changed in place."""
    read, drift, residual = rows
    drift -= read
    powers = _powers(read)
    weights = np.minimum(_LARGEST_ROW / powers, 1 / median) ** 0.5
    is_related = _powers(drift) <= _UNRELATED * powers
    if residual is not None:
        is_related &= np.isfinite(_powers(residual))
    for values, is_kept in ((read, True), (drift, is_related), (residual, is_related)):
        if values is not None:
            values *= weights[:, None]
            values[~(is_kept & np.isfinite(powers))] = 0
    return read, drift, residual
