"""Which multiply-add instructions suit two types on an instruction set, and how far to unroll their loop."""

import numpy as np

from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.kernels.amx import AMX_BFLOAT, AMX_BYTES, TileProduct
from halfstep.backends.cpu.kernels.folded import FoldedProduct
from halfstep.backends.cpu.kernels.microkernel import BFLOAT, FLOAT, HALF, NEON_DOT, PAIRS, VNNI, Product, Tile
from halfstep.layers.tensor import BF16, BYTES, F16, I8

_MOST_UNROLLED = 128  # A run of K with no more multiplies than this is unrolled whole.


def products_for(left: np.dtype, right: np.dtype, isa: Isa) -> list[Product]:
    """The ways to multiply two types, the likeliest to be fastest first."""
    if left == I8 and isa.has("dotprod"):
        return [NEON_DOT]
    if left in BYTES:
        in_registers = VNNI if isa.has("avx512vnni") or isa.has("avxvnni") else PAIRS
        return [AMX_BYTES, in_registers] if isa.has("amx-int8") else [in_registers]
    if left == right == BF16 and isa.has("avx512bf16"):
        return [AMX_BFLOAT if isa.has("amx-bf16") else BFLOAT]
    return [HALF, FLOAT] if left == right == F16 and isa.has("fp16fml") else [FLOAT]


def unroll_for(steps: int, product: Product, tile: Tile, isa: Isa) -> int:
    """Enough steps in each turn of the loop to hide its overhead. Unrolled integer adds get regrouped, and spill."""
    vectors = tile.rows * tile.columns // product.columns_in_vector(isa)
    if isinstance(product, FoldedProduct) and product.singles:
        return steps
    if not product.adds_apart(isa) and steps * vectors <= _MOST_UNROLLED and not isinstance(product, TileProduct):
        return steps
    most = 1 if vectors >= 20 or product.adds_apart(isa) else 2 if vectors > 12 else 4
    return next(each for each in range(most, 0, -1) if steps % each == 0)
