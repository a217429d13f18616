"""Matrices of 4-bit values that stay two to a byte, as ONNX stores them. NumPy would give each a byte of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import ml_dtypes
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

INT4, UINT4 = NIBBLE_TYPES = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)


@dataclass(frozen=True, eq=False)
class Nibbles(NDArrayOperatorsMixin):
    """Stands in for the array. Its shape and its transpose cost nothing, and any other use unpacks a copy."""

    base: np.ndarray
    """A matrix of bytes. Each has two neighbours in a row, the first in its low half."""
    dtype: np.dtype
    is_transposed: bool = False
    flipped_bits: int = 0
    """Those of each byte that are to be inverted, which turns unsigned values around 8 into signed ones."""

    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.base.shape[0], 2 * self.base.shape[1]
        return (columns, rows) if self.is_transposed else (rows, columns)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.base.nbytes

    @property
    def T(self) -> "Nibbles":
        return replace(self, is_transposed=not self.is_transposed)

    def transpose(self, axes: Sequence[int] = (1, 0)) -> "Nibbles":
        return self.T if axes[0] else self

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        pairs = (self.base ^ np.uint8(self.flipped_bits)).astype("<u2")
        values = ((pairs | pairs << 4) & 0x0F0F).view(self.dtype)
        return np.asarray(values.T if self.is_transposed else values, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, Nibbles) else x for x in inputs), **options)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("ctypes", "data"):  # They would point into a copy that is already freed.
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


def nibbles_in(pairs: np.ndarray, dtype: np.dtype, flipped_bits: int = 0) -> np.ndarray:
    """The values in a matrix of bytes, which is not copied."""
    return cast(np.ndarray, Nibbles(pairs, dtype, flipped_bits=flipped_bits))


def compact(values: np.ndarray) -> np.ndarray:
    """A 4-bit matrix with rows of even length, packed. Any other array is returned as it is."""
    if isinstance(values, Nibbles) or values.dtype not in NIBBLE_TYPES or values.ndim != 2 or values.shape[1] % 2:
        return values
    return nibbles_in(np.ascontiguousarray(_paired(values.view(np.uint8))), values.dtype)


def paired_rows(values: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Some rows of a 4-bit matrix, two values to a byte. A row of odd length ends with a zero."""
    if not isinstance(values, Nibbles):
        return _paired(values[start:stop].view(np.uint8))
    if not values.is_transposed:
        return values.base[start:stop] ^ np.uint8(values.flipped_bits)
    stored = values.base[:, start // 2 : (stop + 1) // 2] ^ np.uint8(values.flipped_bits)
    stored = np.pad(stored, ((0, len(stored) % 2), (0, 0)))
    first, second = stored[::2], stored[1::2]
    rows = np.empty((2 * stored.shape[1], len(first)), np.uint8)
    rows[::2], rows[1::2] = (first & 0x0F | second << 4).T, (first >> 4 | second & 0xF0).T
    return rows[start % 2 :][: stop - start]


def _paired(values: np.ndarray) -> np.ndarray:
    values = np.pad(values, ((0, 0), (0, 1))) if values.shape[1] % 2 else values
    return values[:, ::2] & 0x0F | values[:, 1::2] << 4
