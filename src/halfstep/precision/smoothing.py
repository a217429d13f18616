"""Moving the unevenness of a tensor's channels into the weights that read it, where that pays."""

from collections.abc import Sequence

import numpy as np

from halfstep.precision.statistics import ChannelStatistics, TensorStatistics
from halfstep.precision.weighted import SMALLEST_SCALE, WEIGHT_LEVELS, Weighted

_STRENGTHS = (0.5, 0.75)
ROW_GAIN = 4.0
"""How many times smoothing must shrink a linear layer's squared error on sampled rows."""
STATIC_GAIN = 4.0
"""How many times scales per channel must shrink a layer's predicted squared error."""
_MEASURED_OUTPUTS = 256


def smooth_rows(statistics: TensorStatistics, readers: Sequence[Weighted]) -> np.ndarray | None:
    """A divisor for each channel of a per-row input, or None if the readers do as well without."""
    channels, rows = statistics.channels, statistics.rows
    if channels is None or channels.axis != -1 or rows is None:
        return None
    magnitudes = np.maximum(-channels.low, channels.high)
    weights = [reader.blocks[0, :, :, 0] for reader in readers]
    measured = np.concatenate([weight[:: -(-len(weight) // _MEASURED_OUTPUTS)] for weight in weights])
    demand = _weight_magnitudes(readers)
    candidates = [_balance(magnitudes, demand, strength) for strength in _STRENGTHS]
    errors = [_row_error(rows / divisors, measured * divisors) for divisors in candidates]
    best = int(np.argmin(errors))
    return candidates[best] if errors[best] * ROW_GAIN < _row_error(rows, measured) else None


def equalise(needed: np.ndarray, readers: Sequence[Weighted]) -> np.ndarray:
    """Static scales, each at least what its channel needs, that share the error between inputs and weights."""
    scales = _balance(needed, _weight_magnitudes(readers), 0.5)
    return scales * (needed / scales).max()


def channel_scales_pay(channels: ChannelStatistics, reader: Weighted, scales: np.ndarray, one_scale: float) -> bool:
    return _static_error(channels, reader, scales) * STATIC_GAIN < _static_error(
        channels, reader, np.full_like(scales, one_scale)
    )


def _weight_magnitudes(readers: Sequence[Weighted]) -> np.ndarray:
    """For each input channel, the largest share of an output channel's range that one of its weights takes."""
    shares = []
    for reader in readers:
        magnitudes = np.abs(reader.blocks).max(axis=3)
        shares.append((magnitudes / np.maximum(magnitudes.max(axis=2, keepdims=True), SMALLEST_SCALE)).max(axis=1))
    return np.maximum(np.max([share.ravel() for share in shares], axis=0), 2.0**-24).astype(np.float64)


def _balance(inputs: np.ndarray, weights: np.ndarray, strength: float) -> np.ndarray:
    """SmoothQuant's factors, with a median of 1. A channel that was silent is taken to matter as a typical one."""
    live = inputs > 0
    inputs = np.where(live, inputs, np.minimum(np.median((inputs * weights)[live]) / weights, inputs.max()))
    factors = inputs**strength / weights ** (1 - strength)
    return np.clip(factors / np.median(factors), 2.0**-24, 2.0**24).astype(np.float32)


def _row_error(rows: np.ndarray, weight: np.ndarray) -> float:
    """The squared error that per-row INT8 makes in `rows @ weight.T`."""
    widths = np.maximum(rows.max(axis=1), 0) - np.minimum(rows.min(axis=1), 0)
    rounded = _round(rows, widths / 255) @ _round(weight, np.abs(weight).max(axis=1) / WEIGHT_LEVELS).T
    return float(np.square(rounded - rows @ weight.T, dtype=np.float64).sum())


def _round(rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    steps = np.maximum(steps, SMALLEST_SCALE)[:, None]
    return np.rint(rows / steps) * steps


def _static_error(channels: ChannelStatistics, reader: Weighted, scales: np.ndarray) -> float:
    """Noise over signal in a typical output channel, if channels and rounding errors were all independent."""
    blocks = reader.blocks
    steps, power, variance = (
        vector.astype(np.float64).reshape(reader.groups, 1, -1)
        for vector in (scales, channels.mean_square, channels.variance)
    )
    energy = np.einsum("goit,goit->goi", blocks, blocks)
    weight_steps = (np.abs(blocks).max(axis=3) * steps).max(axis=2, keepdims=True) / WEIGHT_LEVELS / steps
    input_noise = energy * np.minimum(steps**2 / 12, power)
    weight_noise = np.minimum(blocks.shape[3] * weight_steps**2 / 12, energy) * power
    noise, signal = (input_noise + weight_noise).sum(axis=2), (energy * variance).sum(axis=2)
    return float(np.mean(noise / np.maximum(signal + noise, np.finfo(np.float64).tiny)))
