"""Which INT8 weights go to their second nearest level, so that a layer's errors cancel. A plan keeps a bit for each."""

from functools import partial

import numpy as np

from halfstep.quantize.calibration.input_moments import InputMoments
from halfstep.quantize.compensation import Feedback, compensated
from halfstep.quantize.weighted import Weighted

_MOST_WEIGHTS = 2**20 - 1
"""A large layer errs no more than a small one, and would take far more time and room in the plan."""
_DAMPING, _DAMPING_FOR_FEW_ROWS = 0.005, 0.1
_ON_A_LEVEL = 1e-3
"""Weights this near one stay there. So zeros stay zeros, and a channel's largest weight still tells its scale."""


def can_compensate(layer: Weighted) -> bool:
    is_plain = layer.is_linear or layer.node.op == "Conv"
    return is_plain and layer.blocks[0, 0].size > 1 and layer.weight.size <= _MOST_WEIGHTS


def choose_flips(layer: Weighted, moments: InputMoments, gains: np.ndarray | None) -> bytes | None:
    """`layer` expects its input's `gains`, and `moments` are without them. None if those rest on too few rows."""
    if moments.rows < moments.width:
        return None
    nearest, scales = layer.quantize()
    groups, outputs, channels, taps = nearest.shape
    steps = _in_steps(layer, scales).reshape(groups, outputs, -1)
    factors = np.repeat(np.ones((groups, channels)) if gains is None else gains.reshape(groups, -1), taps, axis=1)
    damping = _DAMPING + _DAMPING_FOR_FEW_ROWS * moments.width / moments.rows
    levels = [
        compensated(
            steps[:, :, run],
            Feedback.of(sums * factors[:, run, None].astype(np.float64) * factors[:, None, run], damping),
            partial(_to_a_neighbour, *_neighbours(np.ascontiguousarray(steps[:, :, run].swapaxes(1, 2)))),
        )
        for run, sums in zip(moments.runs, moments.sums, strict=True)
    ]
    return np.packbits(np.concatenate(levels, axis=2).ravel() != nearest.ravel()).tobytes()


def flipped(layer: Weighted, nearest: np.ndarray, scales: np.ndarray, flips: bytes | None) -> np.ndarray:
    """From what `Weighted.quantize` gave."""
    if flips is None:
        return nearest
    low, high = _neighbours(_in_steps(layer, scales))
    is_flipped = np.unpackbits(np.frombuffer(flips, np.uint8), count=nearest.size).reshape(nearest.shape)
    return np.where(is_flipped, low + high - nearest, nearest).astype(np.int8)


def _in_steps(layer: Weighted, scales: np.ndarray) -> np.ndarray:
    return np.asarray(layer.blocks / scales.reshape(layer.groups, -1, 1, 1))


def _neighbours(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.floor(steps + _ON_A_LEVEL), np.ceil(steps - _ON_A_LEVEL)


def _to_a_neighbour(low: np.ndarray, high: np.ndarray, places: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    groups = np.arange(len(places))
    return np.asarray(np.minimum(np.maximum(np.rint(wanted), low[groups, places]), high[groups, places]))
