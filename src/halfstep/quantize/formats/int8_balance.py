"""Moves the unevenness of a tensor's channels into the weights that read it, and predicts what INT8 then loses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from halfstep.quantize.calibration.statistics import ChannelStatistics, TensorStatistics
from halfstep.quantize.weighted import SMALLEST_SCALE, WEIGHT_LEVELS, Weighted

_STRENGTHS = (0.5, 0.75)
_ROW_GAIN = 2.0
"""How many times smoothing must shrink a linear layer's squared error on sampled rows."""
_STATIC_GAIN = 3.0
"""How many times scales per channel must shrink a static layer's predicted squared error."""
_MEASURED_OUTPUTS = 256
_DEPTHWISE_SUPPORT, _BALANCE_SUPPORT = 2.0, 8.0
"""The support at which a channel's range is half trusted: lower where one scale for all is no alternative."""


def channel_scales(channels: ChannelStatistics) -> tuple[int, np.ndarray]:
    """The one zero point that wastes the fewest bits over all channels, and the scale that each then needs."""
    below, above = np.maximum(-channels.low, 0).astype(np.float64), np.maximum(channels.high, 0).astype(np.float64)
    zero_points = np.arange(int(below.any()), 256 - int(above.any()))[:, None]
    needed = np.maximum(below / np.maximum(zero_points, 1), above / np.maximum(255 - zero_points, 1))
    best = int(np.argmin(np.log(needed[:, below + above > 0]).sum(axis=1)))
    return int(zero_points[best, 0]), needed[best]


class Balance(NamedTuple):
    factors: np.ndarray
    pays: bool
    """Whether the readers are predicted to do much better with them than without."""


def smooth_rows(statistics: TensorStatistics, readers: Sequence[Weighted]) -> Balance | None:
    """A divisor for each channel of a per-row input, or None if calibration kept no rows of it."""
    channels, rows = statistics.channels, statistics.rows
    if channels is None or channels.axis != -1 or rows is None:
        return None
    measured = measured_weights(readers)
    candidates = _balanced(channels, channels.magnitude, readers)
    errors = [row_errors(rows / divisors, measured * divisors).sum() for divisors in candidates]
    return Balance(candidates[int(np.argmin(errors))], min(errors) * _ROW_GAIN < row_errors(rows, measured).sum())


def equalise(channels: ChannelStatistics, needed: np.ndarray, readers: Sequence[Weighted], one_scale: float) -> Balance:
    """Static scales, each at least what its channel needs, as rivals to `one_scale` for all."""
    candidates = covering_scales(channels, needed, readers)
    errors = [sum(static_error(channels, reader, scales) for reader in readers) for scales in candidates]
    plain = sum(static_error(channels, reader, one_scale) for reader in readers)
    return Balance(candidates[int(np.argmin(errors))], min(errors) * _STATIC_GAIN < plain)


def covering_scales(channels: ChannelStatistics, needed: np.ndarray, readers: Sequence[Weighted]) -> list[np.ndarray]:
    """Balanced static scales at each strength from the mildest up, each at least what its channel needs."""
    return [scales * (needed / scales).max() for scales in _balanced(channels, needed, readers)]


def measured_weights(readers: Sequence[Weighted]) -> np.ndarray:
    """Some of each linear layer's outputs, as [output, input]."""
    weights = [reader.blocks[0, :, :, 0] for reader in readers]
    return np.concatenate([weight[:: -(-len(weight) // _MEASURED_OUTPUTS)] for weight in weights])


def depthwise_scales(channels: ChannelStatistics, needed: np.ndarray) -> np.ndarray:
    return _with_headroom(channels, needed, needed.max(), _DEPTHWISE_SUPPORT)


def _with_headroom(channels: ChannelStatistics, sizes: np.ndarray, fallback: np.ndarray, enough: float) -> np.ndarray:
    """Raise the sizes of channels that seldom or never fired towards `fallback`: calibration has not seen their range.

    A channel's support is about how many samples came near its extreme. Late in a classifier that is one or two, and
    a new image can go far beyond it.
    """
    support = channels.samples * channels.peak_square / np.maximum(channels.magnitude, SMALLEST_SCALE) ** 2
    support = 2 ** np.rint(np.log2(np.maximum(support, 1)))  # So that its last bits do not reach the scales.
    doubt = min(enough, channels.samples / 8) / support
    trust = np.where(sizes > 0, 1 / (1 + doubt**2), 0)
    return np.maximum(sizes, sizes**trust * fallback ** (1 - trust))


def static_error(channels: ChannelStatistics, reader: Weighted, scales: np.ndarray | float) -> float:
    """The share of noise in a typical output channel, if channels and rounding errors were all independent."""
    blocks = reader.blocks[:, :: -(-reader.blocks.shape[1] // _MEASURED_OUTPUTS)]
    steps, power, variance = (
        vector.astype(np.float64).reshape(reader.groups, 1, -1)
        for vector in np.broadcast_arrays(scales, channels.mean_square, channels.variance)
    )
    energy = np.einsum("goit,goit->goi", blocks, blocks)
    weight_steps = (np.abs(blocks).max(axis=3) * steps).max(axis=2, keepdims=True) / WEIGHT_LEVELS / steps
    input_noise = energy * np.minimum(steps**2 / 12, power)
    weight_noise = np.minimum(blocks.shape[3] * weight_steps**2 / 12, energy) * power
    noise, signal = (input_noise + weight_noise).sum(axis=2), (energy * variance).sum(axis=2)
    return float(np.mean(noise / np.maximum(signal + noise, np.finfo(np.float64).tiny)))


def expected_sizes(channels: ChannelStatistics, sizes: np.ndarray, readers: Sequence[Weighted]) -> np.ndarray:
    """A channel that seldom fired may yet grow until it weighs as much in its readers as any other."""
    weights = _weight_magnitudes(readers)
    as_if_dominant = np.minimum((sizes * weights).max() / weights, sizes.max())
    return _with_headroom(channels, sizes, as_if_dominant, _BALANCE_SUPPORT)


def _balanced(channels: ChannelStatistics, sizes: np.ndarray, readers: Sequence[Weighted]) -> list[np.ndarray]:
    """SmoothQuant's factors at each strength, with a median of 1."""
    weights = _weight_magnitudes(readers)
    sizes = expected_sizes(channels, sizes, readers)
    candidates = [sizes**strength / weights ** (1 - strength) for strength in _STRENGTHS]
    return [np.clip(factors / np.median(factors), 2.0**-24, 2.0**24).astype(np.float32) for factors in candidates]


def _weight_magnitudes(readers: Sequence[Weighted]) -> np.ndarray:
    """For each input channel, the largest share of an output channel's range that one of its weights takes."""
    shares = []
    for reader in readers:
        magnitudes = np.abs(reader.blocks).max(axis=3)
        shares.append((magnitudes / np.maximum(magnitudes.max(axis=2, keepdims=True), SMALLEST_SCALE)).max(axis=1))
    return np.maximum(np.max([share.ravel() for share in shares], axis=0), 2.0**-24).astype(np.float64)


def row_errors(rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The squared error that per-row INT8 makes in each row of `rows @ weight.T`."""
    widths = np.maximum(rows.max(axis=1), 0) - np.minimum(rows.min(axis=1), 0)
    return _product_errors(rows, _round(rows, widths / 255), weight)


def fixed_errors(rows: np.ndarray, weight: np.ndarray, scales: np.ndarray | float, zero_point: int) -> np.ndarray:
    """The same for a static scale, or one for each channel."""
    steps = rows / scales
    return _product_errors(steps, np.clip(np.rint(steps), -zero_point, 255 - zero_point), weight * scales)


def _product_errors(rows: np.ndarray, rounded: np.ndarray, weight: np.ndarray) -> np.ndarray:
    product = rounded @ _round(weight, np.abs(weight).max(axis=1) / WEIGHT_LEVELS).T
    return np.square(product - rows @ weight.T, dtype=np.float64).sum(axis=1)


def _round(rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    steps = np.maximum(steps, SMALLEST_SCALE)[:, None]
    return np.rint(rows / steps) * steps
