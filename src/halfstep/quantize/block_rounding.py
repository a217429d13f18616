"""Rounds a matrix to whole levels, with a scale for each block of its inputs. Matrices are [input, output]."""

from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from halfstep.quantize.compensation import Feedback, compensated

_FP16 = np.finfo(np.float16)
_OUTPUTS_AT_ONCE = 4096
"""A block of so many stays in the cache while its scales are searched."""
_STRETCHES = (0.0, -0.6, -0.3, 0.3, 0.6, 0.9, 1.2, 1.6, 2.0, 2.5, 3.0)
"""How many more steps than 4 bits have a block's range is tried with. What lies beyond the levels is clipped."""


class Grid(NamedTuple):
    """The values that a block can hold: (level - zero point) * scale. Only unsigned levels have zero points."""

    dtype: np.dtype
    block: int

    @property
    def levels(self) -> tuple[int, int]:
        limits = ml_dtypes.iinfo(self.dtype)
        return int(limits.min), int(limits.max)

    @property
    def bits(self) -> int:
        return int(ml_dtypes.iinfo(self.dtype).bits)

    @property
    def has_zero_points(self) -> bool:
        return self.levels[0] == 0


class Rounded(NamedTuple):
    """As an engine stores it, which is how kernels read it."""

    levels: np.ndarray
    """[output, input]."""
    scales: np.ndarray
    """[output, block]. They are FP16 where that holds them in full."""
    zero_points: np.ndarray | None

    @property
    def grid(self) -> Grid:
        return Grid(self.levels.dtype, self.levels.shape[1] // self.scales.shape[1])

    def values(self) -> np.ndarray:
        """[input, output]."""
        blocks = np.asarray(self.levels).astype(np.float32).reshape(*self.scales.shape, -1)
        if self.zero_points is not None:
            blocks -= np.asarray(self.zero_points).astype(np.float32)[..., None]
        blocks *= self.scales.astype(np.float32)[..., None]
        return blocks.reshape(self.levels.shape).T


def round_in_blocks(weights: np.ndarray, grid: Grid, feedback: Feedback | None = None) -> Rounded:
    """To the nearest levels of scales from each block's extremes, unless `feedback` tells what errors cost."""
    scale_type = _scale_type(weights, grid)
    parts = [
        _round_outputs(np.ascontiguousarray(weights[:, start : start + _OUTPUTS_AT_ONCE]), grid, scale_type, feedback)
        for start in range(0, weights.shape[1], _OUTPUTS_AT_ONCE)
    ]
    levels, scales, zero_points = map(np.concatenate, zip(*parts, strict=True))
    return Rounded(levels, scales, zero_points if grid.has_zero_points else None)


def _scale_type(weights: np.ndarray, grid: Grid) -> type[np.floating]:
    """FP16, unless some output or block of inputs is so small that the rounding of its scale would cost a level."""
    by_output, by_input = (np.maximum(weights.max(axis), -weights.min(axis)) for axis in (0, 1))
    sizes = np.concatenate([by_output, by_input.reshape(-1, grid.block).max(axis=1)])
    sizes = sizes[sizes > 0]
    is_held = (sizes > 4**grid.bits * float(_FP16.smallest_subnormal)) & (sizes < _FP16.max)
    return np.float16 if is_held.all() else np.float32


def _round_outputs(
    weights: np.ndarray, grid: Grid, scale_type: type[np.floating], feedback: Feedback | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    blocks, (lowest, highest) = weights.reshape(-1, grid.block, weights.shape[1]), grid.levels
    if feedback is None or grid.bits > 4:
        found = [next(_candidates(block, grid)) for block in blocks]
    else:
        costs = feedback.costs.reshape(-1, grid.block)
        found = [_best_scales(block, cost, grid) for block, cost in zip(blocks, costs, strict=True)]
    scales, zeros = map(np.stack, zip(*found, strict=True))
    stored = np.where(scales.astype(scale_type) == 0, np.finfo(scale_type).smallest_subnormal, scales).astype(
        scale_type
    )
    scales, low, high = stored.astype(np.float32), lowest - zeros, highest - zeros

    def round_input(places: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        at = places[0] // grid.block
        return np.asarray(np.minimum(np.maximum(np.rint(wanted / scales[at]), low[at]), high[at]) * scales[at])

    if feedback is not None:
        blocks = compensated(weights.T[None], feedback, round_input)[0].T.reshape(blocks.shape)
    levels = np.rint(blocks / scales[:, None])
    levels += zeros[:, None]
    levels = levels.clip(lowest, highest, out=levels).reshape(weights.shape)
    return _by_output(levels, grid.dtype), np.ascontiguousarray(stored.T), _by_output(zeros, grid.dtype)


def _by_output(levels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A 4-bit value is the low half of its byte, and a view is far quicker than a conversion."""
    held = np.ascontiguousarray(levels.astype(np.int8).T).view(np.uint8)
    return (held & np.uint8(2 ** ml_dtypes.iinfo(dtype).bits - 1)).view(dtype)


def _candidates(block: np.ndarray, grid: Grid) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Scales and zero points for each output. The first go by the extremes alone."""
    low, high, (lowest, highest) = np.minimum(block.min(axis=0), 0), np.maximum(block.max(axis=0), 0), grid.levels
    for stretch in _STRETCHES:
        if grid.has_zero_points:
            scales = np.maximum((high - low) / (highest + stretch), np.finfo(np.float32).tiny)
            centred = (highest - (high + low) / scales) / 2
            nearest = np.rint(centred)
            for zeros in (nearest, nearest + np.where(centred > nearest, np.float32(1), np.float32(-1))):
                yield scales, zeros.clip(0, highest)
        else:
            both = np.maximum(high / (highest + stretch / 2), low / (lowest - stretch / 2))
            yield np.where(both == 0, np.finfo(np.float32).tiny, both), np.zeros_like(both)


def _best_scales(block: np.ndarray, costs: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Each candidate gives levels, and least squares gives the scale that suits those best."""
    (lowest, highest), steps = grid.levels, np.empty_like(block)
    weighted = block * costs[:, None]
    best_scales, best_zeros = next(_candidates(block, grid))
    most = np.zeros_like(best_scales)
    for scales, zeros in _candidates(block, grid):
        np.rint(np.divide(block, scales, out=steps), out=steps)
        np.minimum(np.maximum(steps, lowest - zeros, out=steps), highest - zeros, out=steps)
        shared = np.einsum("io,io->o", steps, weighted)
        fitted = shared / np.maximum(costs @ np.square(steps, out=steps), np.finfo(np.float32).tiny)
        is_better = (explained := fitted * shared) > most
        most = np.maximum(most, explained)
        best_scales, best_zeros = np.where(is_better, fitted, best_scales), np.where(is_better, zeros, best_zeros)
    return best_scales, best_zeros
