"""A float GEMM microkernel for layers with few columns."""

import math
from dataclasses import dataclass

import numpy as np

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value, joined
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.kernels.microkernel import Product, Sums, Tile
from halfstep.layers.tensor import F32, I64


@dataclass(frozen=True)
class FoldedProduct(Product):
    """For few columns: each takes `depth` lanes, which share out K and are added up at the end.

    That fills a vector that they would not, or spreads them over two, so that each load of A serves two multiplies.

    A run's last `singles` values make no whole group. Each meets its weight in `depth` equal parts, in an unrolled run.
    """

    vectors: int = 1
    singles: int = 0

    def needs_staging(self, dtype: np.dtype, run: int) -> bool:
        return False

    def columns_in_vector(self, isa: Isa) -> int:
        return isa.lanes // self.depth

    def padded_run(self, run: int) -> int:
        return run + self.singles * (self.depth - 1)

    def padded_weights(self, weights: np.ndarray, run: int) -> np.ndarray:
        groups, singles = np.split(weights, [weights.shape[-1] - self.singles], axis=-1)
        return np.concatenate([groups, np.repeat(singles / self.depth, self.depth, axis=-1)], axis=-1)

    def tiles(self, isa: Isa) -> list[Tile]:
        heights = (14, 12, 8) if isa.registers == 32 else (12, 7) if self.vectors == 1 else (6, 4)
        return [Tile(rows, self.vectors * self.columns_in_vector(isa)) for rows in heights]

    def multiply_add(self, c: Value, a: Value, b: Value) -> Value:
        return a.times_plus(b, c)

    def _broadcast(self, a: Pointer, step: int, steps: int) -> Value:
        lanes, groups = a.code.isa.lanes, steps - self.singles
        if step >= groups:
            return a[groups * self.depth + step - groups].spread(lanes)
        pairs = (a + step * self.depth).of(I64).load(Span(self.depth // 2))
        return pairs.lanes([lane % pairs.width for lane in range(lanes // 2)]).bits_as(F32)

    def _store(self, c: list[list[Value]], sums: Sums) -> None:
        """Whole rows lie end to end, so every `depth` vectors make one."""
        width = len(c[0]) * c[0][0].width // self.depth
        stretches = [[each for row in c for each in row]] if width == sums.pitch else c
        for i, c_row in enumerate(stretches):
            for first in range(0, len(c_row), self.depth):
                totals = joined(c_row[first : first + self.depth])
                for _ in range(self.depth.bit_length() - 1):
                    totals = totals.lanes(range(0, totals.width, 2)) + totals.lanes(range(1, totals.width, 2))
                (sums.target + sums.pitch * i + first * c_row[0].width // self.depth).store(totals)


def folded_for(columns: int, isa: Isa) -> list[Product]:
    """The ways in which so many columns of floats take one vector or two."""
    counts = {depth: math.ceil(columns * depth / isa.lanes) for depth in (4, 2)}
    depths = sorted((depth for depth in counts if counts[depth] <= 2), key=lambda depth: counts[depth])
    return [
        FoldedProduct(f"f32x{depth}", F32, F32, F32, depth, 2 * depth / counts[depth], counts[depth])
        for depth in depths
    ]
