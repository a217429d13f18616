"""The microkernels that suit two types, and the tactics of a convolution or a linear layer, the likeliest first."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.isa import Isa, level2_bytes
from halfstep.backends.cpu.kernels.amx import AMX_BFLOAT, AMX_BYTES, AmxMicrokernel
from halfstep.backends.cpu.kernels.clipped import CLIPPED, LONGEST_K
from halfstep.backends.cpu.kernels.inner_product import INNER_PRODUCT
from halfstep.backends.cpu.kernels.microkernel import (
    BFLOAT,
    FLOAT,
    HALF,
    NEON_DOT,
    PAIRS,
    VNNI,
    FoldedMicrokernel,
    Microkernel,
    Tile,
)
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.ir.sizes.caches import size_cache
from halfstep.layers.kinds import Convolution, Layer
from halfstep.layers.tensor import BF16, BYTES, F16, F32, I8

_TILES_TRIED = 4
_LONGEST_UNEVEN_RUN = 20  # A run of K this short is unrolled whole.
_MOST_PADDED = 1.4  # A run of bytes may grow so many times to make whole groups.
_DEEPEST_WIDE_TILE = 640  # Past this K, 64 columns of weights crowd AMX's rows out of the first-level cache.
_SLICES = range(768, 255, -64)
_SHORTEST_SLICED = 1024
# With fewer columns or a shorter K, preparing the rows and the sums costs more than these kernels save.
_SMALLEST_INNER_PRODUCT = 96
_SMALLEST_CLIPPED = 24
_SMALLEST_CLIPPED_BY_RULE = 64


class Tactic(NamedTuple):
    """`level` is the cache that a block of rows should stay in while the panels pass. K may pass in slices."""

    ukernel: Microkernel
    tile: Tile
    level: int
    slice_length: int = 0


def microkernels_for(left: np.dtype, right: np.dtype, isa: Isa) -> list[Microkernel]:
    """The ways to multiply two types, the likeliest to be fastest first."""
    if left == I8 and isa.has("dotprod"):
        return [NEON_DOT]
    if left in BYTES:
        in_registers = VNNI if isa.has("avx512vnni") or isa.has("avxvnni") else PAIRS
        return [AMX_BYTES, in_registers] if isa.has("amx-int8") else [in_registers]
    if left == right == BF16 and isa.has("avx512bf16"):
        return [AMX_BFLOAT if isa.has("amx-bf16") else BFLOAT]
    return [HALF, FLOAT] if left == right == F16 and isa.has("fp16fml") else [FLOAT]


def tactics_of(layer: Layer, isa: Isa) -> dict[str, Tactic]:
    x, w = layer.inputs
    if isinstance(layer.core, Convolution):
        return _offered("conv", x.dtype, w.dtype, (w.shape[0] // layer.core.groups, *w.shape[1:]), isa)
    return _offered("matmul", x.dtype, w.dtype, w.shape[:-3:-1], isa)


def plain_tactic(layer: Layer, isa: Isa) -> Tactic:
    """The likeliest of those that suit any weights."""
    return next(each for each in tactics_of(layer, isa).values() if each.ukernel not in (CLIPPED, INNER_PRODUCT))


@size_cache(maxsize=1024)
def _offered(kind: str, left: np.dtype, right: np.dtype, shape: Shape, isa: Isa) -> dict[str, Tactic]:
    """`shape` is the weights': the columns, the channels, and any sides of the window."""
    columns, channels, k = shape[0], shape[1], math.prod(shape[1:])
    slice_length = next((length for length in _SLICES if k == channels >= _SHORTEST_SLICED and k % length == 0), 0)
    offered = {}
    for rank, ukernel in enumerate(_microkernels(left, right, shape, isa)):
        has_tiles = isinstance(ukernel, AmxMicrokernel)
        weight_bytes = k * columns * ukernel.right.itemsize
        levels = (1, 2) if weight_bytes <= level2_bytes() / 4 else (2, 1) if weight_bytes <= level2_bytes() else (2,)
        can_slice = rank == 0 and not (ukernel.needs_staging(left, k) or isinstance(ukernel, FoldedMicrokernel))
        way = "_direct" if isinstance(ukernel, AmxMicrokernel) and ukernel.is_direct else ""
        is_main = rank == 0 or (ukernel is VNNI and not isa.has("amx-int8"))
        for place, tile in enumerate(_tiles(ukernel, columns, k, isa)[: _TILES_TRIED if is_main else 2 + has_tiles]):
            name = f"{kind}_{ukernel.name}_{tile.rows}x{tile.columns}"
            # With one panel, each row is read once, whatever the size of a block.
            for level in levels[-1:] if columns <= tile.columns and not has_tiles else levels:
                offered[f"{name}_l{level}{way}_{isa.name}"] = Tactic(ukernel, tile, level)
            if can_slice and slice_length and place < 2 and columns > tile.columns:
                offered[f"{name}_k{slice_length}{way}_{isa.name}"] = Tactic(ukernel, tile, 2, slice_length)
    if not (frugal := _with_fewer_multiplies(left, right, columns, k, isa)):
        return offered
    others = {
        f"{kind}_{frugal.name}_{tile.rows}x{tile.columns}_l2_{isa.name}": Tactic(frugal, tile, 2)
        for tile in _tiles(frugal, columns, k, isa)[:2]
    }
    # A linear layer may have only a row or two, which do not repay the work on the excess.
    is_likelier = frugal is CLIPPED and kind == "conv" and min(columns, k) >= _SMALLEST_CLIPPED_BY_RULE
    return others | offered if is_likelier else offered | others


def _with_fewer_multiplies(left: np.dtype, right: np.dtype, columns: int, k: int, isa: Isa) -> Microkernel | None:
    """These need their weights ahead of time."""
    if not isa.has("avx2"):
        return None
    usual = microkernels_for(left, right, isa)[0]
    if usual is PAIRS and left == CLIPPED.left and min(columns, k) >= _SMALLEST_CLIPPED and k <= LONGEST_K:
        return CLIPPED
    return INNER_PRODUCT if usual is FLOAT and min(columns, k) >= _SMALLEST_INNER_PRODUCT else None


def _microkernels(left: np.dtype, right: np.dtype, shape: Shape, isa: Isa) -> list[Microkernel]:
    columns, channels = shape[:2]
    longest_run = channels * shape[-1] if len(shape) > 2 else channels
    first, *others = ukernels = microkernels_for(left, right, isa)
    if left == right == F32:
        folded = FoldedMicrokernel.ways(FLOAT, columns, isa)
        return [
            p for p in folded if channels % p.depth == 0 or p.depth <= longest_run <= _LONGEST_UNEVEN_RUN
        ] + ukernels
    if first is VNNI:
        folded = FoldedMicrokernel.ways(VNNI, columns, isa)
        return [each for each in folded if round_up(longest_run, each.depth) <= _MOST_PADDED * longest_run] + ukernels
    if isinstance(first, AmxMicrokernel) and channels % first.k_multiple == 0:
        return [replace(first, is_direct=True), *ukernels]
    if isinstance(first, AmxMicrokernel) and left in BYTES:  # Zero weights cancel the bytes past the end of a run.
        return [first, replace(first, is_direct=True), *others]
    return ukernels


def _tiles(ukernel: Microkernel, columns: int, k: int, isa: Isa) -> list[Tile]:
    def cost(tile: Tile) -> float:
        """Narrow tiles load more for each multiply, and a narrow last panel is such a tile."""
        widths = [tile.columns] * (columns // tile.columns) + [round_up(columns % tile.columns, isa.lanes)]
        return sum(width * (1 + 0.5 / tile.rows) + 0.4 * isa.lanes for width in widths if width) + tile.columns / 1e3

    tiles = [tile for tile in ukernel.tiles(isa) if tile.columns <= round_up(columns, isa.lanes)]
    if isinstance(ukernel, AmxMicrokernel):
        return [tile for tile in tiles if tile.columns < 64 or (ukernel.is_direct and k <= _DEEPEST_WIDE_TILE)]
    return sorted(tiles, key=cost)
