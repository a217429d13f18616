"""What a linear layer reads once the layers before it are rounded, and how far that has drifted from FP32."""

from collections.abc import Sequence

import numpy as np

from halfstep.quantize.compensation import Feedback

_ROWS_AT_ONCE, _OUTPUTS_AT_ONCE = 2048, 8192
_LARGEST_ROW = 1000.0
"""A row counts for at most this many times the median's power. A language model's first token can have far more."""
_LEAST_POWER = np.finfo(np.float32).tiny
"""The reciprocal of a smaller one would overflow."""
_UNRELATED = 0.5
"""A row whose drift has this share of its power is another row, as after a TopK that chose differently."""
_DAMPING, _DAMPING_FOR_FEW_ROWS = 0.01, 0.1


class InputDrift:
    """Sums over the rows. Those of the drift are kept for two halves, so that each can test what the other suggests."""

    def __init__(self, read: Sequence[np.ndarray], exact: Sequence[np.ndarray] = ()) -> None:
        """Each feed's rows as [row, channel], and if they differ, those that FP32 reads in their place."""
        inputs = read[0].shape[1]
        moments = np.zeros((inputs, inputs), np.float32)
        self._halves = np.zeros((2, inputs, inputs), np.float32) if exact else None
        with np.errstate(all="ignore"):
            powers = np.concatenate([*map(_powers, read)])
            usable = powers[np.isfinite(powers) & (powers >= _LEAST_POWER)]
            parts = min(2 * -(-len(usable) // (2 * _ROWS_AT_ONCE)), len(read))
            for part in range(parts):
                rows = np.concatenate(read[part::parts])
                weights = np.sqrt(np.minimum(_LARGEST_ROW / _powers(rows), 1 / np.median(usable)))[:, None]
                rows = _without(rows * weights, ~(weights[:, 0] > 0))
                moments += rows.T @ rows
                if self._halves is not None:
                    drift = np.concatenate(exact[part::parts]) * weights - rows
                    self._halves[part % 2] += rows.T @ _without(drift, ~(_powers(drift) <= _UNRELATED * _powers(rows)))
        count, power = max(len(usable), 1), float(np.trace(moments)) or 1
        if self._halves is not None:
            self._halves *= inputs / power
        # It goes by the median row, so that a few large ones do not blur the others.
        damping = (_DAMPING + _DAMPING_FOR_FEW_ROWS * inputs / count) * min(count / power, 1)
        self.feedback = Feedback.of(moments[None], damping)

    def corrected(self, weights: np.ndarray) -> np.ndarray:
        """The weights whose results come nearest to FP32's, by least squares, as far as both halves agree on them."""
        if self._halves is None:
            return weights
        corrected = np.empty(weights.shape, np.float32)
        for start in range(0, weights.shape[1], _OUTPUTS_AT_ONCE):
            part = slice(start, start + _OUTPUTS_AT_ONCE)
            corrected[:, part] = weights[:, part] + self._change(self._halves @ weights[:, part])
        return corrected

    def _change(self, wanted: np.ndarray) -> np.ndarray | float:
        first, second = (self.feedback.solved(each[None])[0] for each in wanted)
        shared = np.vdot(first, wanted[1])
        whole = np.vdot(first, wanted[0]) + 2 * shared + np.vdot(second, wanted[1])
        return min(4 * shared / whole, 1) * (first + second) if 0 < shared < np.inf else 0.0


def _powers(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("rc,rc->r", rows, rows))


def _without(rows: np.ndarray, is_dropped: np.ndarray) -> np.ndarray:
    rows[is_dropped] = 0
    return rows
