"""Which model of the arithmetic gives the outputs that were saved on a real device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from halfstep.diagnose.diff.error_sums import absolute_sums
from halfstep.ir.graph import Feed

# Errors are sums of |error| over the sum of |result|, in per cent.
_EXACT = 1e-3
"""What printing six digits leaves."""
_LOOSEST_FIT = 0.1
_CLOSER_THAN_RIVALS = 4
"""A wrong arithmetic is about as far from the device as the models are from one another. A fit is much closer."""
_MOST_LEVELS, _FEWEST_VALUES = 256, 1024
_PRINTED = 1e-5


@dataclass(frozen=True)
class ArithmeticFit:
    arithmetic: str
    standing: str
    error: float
    fits: bool


@dataclass(frozen=True)
class Fit:
    arithmetics: tuple[ArithmeticFit, ...]
    """The closest first."""
    best: str | None
    """None if none fits."""
    samples: int
    saved_from_fp32: float | None
    a_from_fp32: float | None


def fit_arithmetics(
    saved: Feed, simulated: Mapping[str, Feed], standings: Mapping[str, str], a: Feed, fp32: Feed | None
) -> Fit:
    """All feeds hold the same samples. Each simulation is first rounded to whatever format the saved values are in."""
    stored = {name: {key: _stored_like(rows[key], saved[key]) for key in saved} for name, rows in simulated.items()}
    fits = []
    for name, rows in stored.items():
        gaps = [gap for other in stored.values() if (gap := _error(rows, other)) > _EXACT]
        limit = max(_EXACT, min([_LOOSEST_FIT, *(gap / _CLOSER_THAN_RIVALS for gap in gaps)]))
        error = _error(rows, saved)
        fits.append(ArithmeticFit(name, standings[name], error, error <= limit))
    fits.sort(key=lambda each: each.error)
    best = next((each.arithmetic for each in fits if each.fits), None)
    distances = [None if fp32 is None else _error(fp32, rows) for rows in (saved, a)]
    return Fit(tuple(fits), best, len(next(iter(saved.values()))), *distances)


def _error(expected: Feed, got: Feed) -> float:
    """Of the output that has most."""
    errors = [0.0]
    for name, value in got.items():
        right = np.asarray(expected[name], np.float64)
        with np.errstate(invalid="ignore"):
            error, size = absolute_sums(right, np.asarray(value, np.float64) - right).tolist()
        errors.append(math.inf if math.isnan(error) else 100 * (error / (size or 1)))
    return max(errors)


def _stored_like(values: np.ndarray, saved: np.ndarray) -> np.ndarray:
    """A device may hand back INT8 steps or FP16, even as FP32 numbers."""
    levels = np.unique(saved[np.isfinite(saved)]).astype(np.float64)
    if saved.dtype.kind != "f" or len(levels) < 3:
        return values
    if len(levels) <= _MOST_LEVELS and saved.size >= _FEWEST_VALUES:
        widest = np.abs(levels).max()
        step = widest / np.rint(widest / np.diff(levels).min())
        if widest / step < _MOST_LEVELS and np.allclose(levels / step, np.rint(levels / step), rtol=0, atol=0.01):
            return np.clip(np.rint(values / step) * step, levels[0], levels[-1])
    with np.errstate(over="ignore"):
        is_half = np.allclose(levels.astype(np.float16).astype(np.float64), levels, rtol=_PRINTED, atol=0)
        return values.astype(np.float16) if is_half else values
