"""GridSample and RoiAlign in NumPy. Positions are float32, as on the other devices, and sums are float64."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from halfstep.backends.interpolation import (
    Arithmetic,
    Bin,
    Tap,
    grid_position,
    grid_taps,
    pooling_result,
    pooling_start,
)
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import GridSample, RoiAlign

_NUMPY = Arithmetic(np.float32, np.floor, np.rint, np.divide, np.where)


def _weighted_pixels(x: np.ndarray, images: np.ndarray | int, axes: Sequence[list[Tap]]) -> Iterator[np.ndarray]:
    """For each way to take one tap from every axis. Channels are last."""
    for taps in itertools.product(*axes):
        is_inside = reduce(np.logical_and, (tap.is_inside for tap in taps))
        pixels = np.moveaxis(x, 1, -1)[images, *(np.where(is_inside, tap.index, 0).astype(int) for tap in taps)]
        weights = np.asarray(math.prod(tap.weight for tap in taps), np.float64)
        yield np.where(is_inside[..., None], pixels.astype(np.float64), 0) * weights[..., None]


@np.errstate(all="ignore")
def grid_sample(core: GridSample, inputs: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
    x, grid = inputs
    pairs = zip(np.moveaxis(grid.astype(np.float32), -1, 0)[::-1], map(np.float32, x.shape[2:]), strict=True)
    axes = [grid_taps(_NUMPY, core, grid_position(core, units, size), size) for units, size in pairs]
    images = np.arange(len(x)).reshape(-1, *[1] * len(axes))
    return np.moveaxis(reduce(np.add, _weighted_pixels(x, images, axes)), -1, 1)


@np.errstate(all="ignore")
def roi_align(core: RoiAlign, inputs: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
    x, boxes, images = inputs
    if ((images < 0) | (images >= len(x))).any():
        raise IndexError
    combine = np.add if core.mode == "avg" else np.maximum
    height, width = map(np.float32, x.shape[2:])
    result = np.empty(shape)
    for box, (left, top, right, bottom) in enumerate(boxes.astype(np.float32)):
        for row, column in np.ndindex(shape[2:]):
            rows = Bin.of(_NUMPY, core, (top, bottom), np.float32(row), shape[2], height)
            columns = Bin.of(_NUMPY, core, (left, right), np.float32(column), shape[3], width)
            down, across = (np.arange(int(each.visits), dtype=np.float32) for each in (rows, columns))
            axes = rows.taps(_NUMPY, down[:, None]), columns.taps(_NUMPY, across)
            samples = reduce(combine, _weighted_pixels(x, images[box], axes))
            total = combine.reduce(samples, (0, 1), initial=float(pooling_start(_NUMPY, core, rows, columns)))
            result[box, :, row, column] = pooling_result(_NUMPY, core, rows, columns, total)
    return result
