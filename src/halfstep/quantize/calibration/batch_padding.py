"""Keep the rows that only fill a fixed batch out of calibration."""

import math

import numpy as np

from halfstep.ir.graph import Feed
from halfstep.quantize.calibration.statistics import finite_magnitude

_ROUNDING = 1e-5


class PaddedFeed(dict[str, np.ndarray]):
    """Of this batch's `size` rows, only the first `count` are samples; the others repeat them in turn."""

    def __init__(self, feed: Feed, count: int, size: int) -> None:
        super().__init__(feed)
        self.count, self.size = count, size

    def without_padding(self, values: np.ndarray, channel_axis: int | None) -> np.ndarray:
        """A model may move its batch axis or merge it with another, so it is found by where the values repeat."""
        repeated = np.arange(self.count, self.size) % self.count
        noise = _ROUNDING * finite_magnitude(values)
        for axis, length in enumerate(values.shape):
            if not values.size or length % self.size or axis - values.ndim == channel_axis:
                continue
            before, after = values.shape[:axis], values.shape[axis + 1 :]
            for merged in dict.fromkeys([1, length // self.size]):
                rows = values.reshape(math.prod(before) * merged, self.size, -1)
                if np.allclose(rows[:, self.count :], rows[:, repeated], rtol=0, atol=noise, equal_nan=True):
                    return rows[:, : self.count].reshape(*before, -1, *after)
        return values
