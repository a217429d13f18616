"""The Winograd kernel for bytes. Its matrices are whole numbers, so its sums are the very sums of the definition.

Patches and filters fit 16 bits once transformed. Their sums wrap around in 32, which does no harm: the result is a
known multiple of the true sum, modulo 2**32. An odd factor of that multiple has an inverse, and its factors of two
cost as many of the high bits.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.winograd.kernel import Held, Winograd
from halfstep.backends.cpu.kernels.winograd.matrices import Matrix, toom_cook
from halfstep.backends.cpu.kernels.winograd.outliers import Patch
from halfstep.backends.cpu.launch import round_up
from halfstep.layers.tensor import I16, I32, I64

POINTS = {4: (0, 1, -1), 6: (0, 1, -1, 2, -2)}
_MOST_IN_A_ROW_OF_G = 15  # A byte times its square fits 16 bits.


class WholeTransforms(NamedTuple):
    """Bt, G and At, which give the true sums times `odd` * 2**`twos`."""

    b: Matrix
    g: np.ndarray
    a: Matrix
    odd: int
    twos: int


@lru_cache
def whole_transforms(size: int) -> WholeTransforms:
    """The divisors become factors. G takes as much of each as fits, where it costs nothing, and At the rest."""
    b, g, a, divisors = (each.round().astype(I64) for each in toom_cook(POINTS[size], size - 2))
    multiple = math.lcm(*divisors)
    factors = multiple // divisors
    most = _MOST_IN_A_ROW_OF_G // np.abs(g).sum(axis=1)
    taken = np.array([max(n for n in range(1, m + 1) if f % n == 0) for f, m in zip(factors, most, strict=True)])
    taken *= np.sign(factors)
    twos = (multiple & -multiple).bit_length() - 1
    odd = multiple >> twos
    return WholeTransforms(b.tolist(), g * taken[:, None], (a * (factors // taken)).tolist(), odd**2, 2 * twos)


def signed_totals(w: np.ndarray) -> np.ndarray:
    """For each filter, the sum of its positive weights and that of its negative ones."""
    flat = w.reshape(len(w), -1)
    return np.stack([part(flat, 0).sum(axis=1, dtype=I64) for part in (np.maximum, np.minimum)])


def holds_every_sum(totals: np.ndarray, dtype: np.dtype, zero_point: int, size: int) -> bool:
    """Whether the bits that are left hold the sums of any input at all."""
    low, high = np.iinfo(dtype).min - zero_point, np.iinfo(dtype).max - zero_point
    extremes = np.array([[high, low], [low, high]]) @ totals
    return bool(np.abs(extremes).max() < 1 << 31 - whole_transforms(size).twos)


@dataclass(frozen=True)
class ExactWinograd(Winograd):
    has_starts: bool

    def _matrices(self) -> tuple[Matrix, Matrix]:
        whole = whole_transforms(self.size)
        return whole.b, whole.a

    def _transform_input(self, patch: Patch, target: Pointer, is_direct: Pointer) -> None:
        """No patch is computed directly, as nothing is rounded. The bytes past the last channel meet zero weights."""
        width = 2 * patch.code.isa.lanes
        for lane in patch.code.range(0, round_up(self.channels, width), width):
            pixels = (patch.x + lane + patch.reads[spot] for spot in range(self.size**2))
            self._store_transformed([convert(each.load(Span(width)), I16) for each in pixels], target + lane)

    def _cores(self, patch: Patch, column: Value, held: Held, results: Pointer) -> None:
        code, whole = patch.code, whole_transforms(self.size)
        inverse = (pow(whole.odd, -1, 2**32) + 2**31) % 2**32 - 2**31
        cores = [each * inverse for each in self._transformed_back(held.sums)]
        if self.has_starts:
            start = (code.pointer("starts", I32) + column).load(Span(code.isa.lanes)) << whole.twos
            cores = [each + start for each in cores]
        for index, each in enumerate(cores):
            (results + index * code.isa.lanes).store(each.shifted_right(whole.twos))
