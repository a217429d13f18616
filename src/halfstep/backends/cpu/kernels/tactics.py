"""The ways that the GEMM kernel can run a convolution or a linear layer, the likeliest to be fastest first."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.isa import Isa, level2_bytes
from halfstep.backends.cpu.kernels.amx import TileProduct
from halfstep.backends.cpu.kernels.folded import FoldedProduct, folded_for
from halfstep.backends.cpu.kernels.instruction_choice import products_for
from halfstep.backends.cpu.kernels.microkernel import Product, Tile
from halfstep.backends.cpu.launch import round_up
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Convolution, Layer
from halfstep.layers.tensor import BYTES, F32

_TILES_TRIED = 4
_LONGEST_UNEVEN_RUN = 20  # A run of K this short is unrolled whole.
_DEEPEST_WIDE_TILE = 640  # Past this K, 64 columns of weights crowd AMX's rows out of the first-level cache.
_SLICES = range(768, 255, -64)
_SHORTEST_SLICED = 1024


class Tactic(NamedTuple):
    """`level` is the cache that a block of rows should stay in while the panels pass. K may pass in slices."""

    product: Product
    tile: Tile
    level: int
    slice_length: int = 0


def tactics_of(layer: Layer, isa: Isa) -> dict[str, Tactic]:
    x, w = layer.inputs
    if isinstance(layer.core, Convolution):
        return _offered("conv", x.dtype, w.dtype, (w.shape[0] // layer.core.groups, *w.shape[1:]), isa)
    return _offered("matmul", x.dtype, w.dtype, w.shape[:-3:-1], isa)


@lru_cache(maxsize=1024)
def _offered(kind: str, left: np.dtype, right: np.dtype, shape: Shape, isa: Isa) -> dict[str, Tactic]:
    """`shape` is the weights': the columns, the channels, and any sides of the window."""
    columns, channels, k = shape[0], shape[1], math.prod(shape[1:])
    slice_length = next((length for length in _SLICES if k == channels >= _SHORTEST_SLICED and k % length == 0), 0)
    offered = {}
    for rank, product in enumerate(_products(left, right, shape, isa)):
        has_tiles = isinstance(product, TileProduct)
        weight_bytes = k * columns * product.right.itemsize
        levels = (1, 2) if weight_bytes <= level2_bytes() / 4 else (2, 1) if weight_bytes <= level2_bytes() else (2,)
        can_slice = rank == 0 and not (product.needs_staging(left, k) or isinstance(product, FoldedProduct))
        way = "_direct" if isinstance(product, TileProduct) and product.is_direct else ""
        for place, tile in enumerate(_tiles(product, columns, k, isa)[: _TILES_TRIED if rank == 0 else 2 + has_tiles]):
            name = f"{kind}_{product.name}_{tile.rows}x{tile.columns}"
            # With one panel, each row is read once, whatever the size of a block.
            for level in levels[-1:] if columns <= tile.columns and not has_tiles else levels:
                offered[f"{name}_l{level}{way}_{isa.name}"] = Tactic(product, tile, level)
            if can_slice and slice_length and place < 2 and columns > tile.columns:
                offered[f"{name}_k{slice_length}{way}_{isa.name}"] = Tactic(product, tile, 2, slice_length)
    return offered


def _products(left: np.dtype, right: np.dtype, shape: Shape, isa: Isa) -> list[Product]:
    columns, channels = shape[:2]
    longest_run = channels * shape[-1] if len(shape) > 2 else channels
    first, *others = products = products_for(left, right, isa)
    if left == right == F32:
        folded = folded_for(columns, isa)
        return [
            p for p in folded if channels % p.depth == 0 or p.depth <= longest_run <= _LONGEST_UNEVEN_RUN
        ] + products
    if isinstance(first, TileProduct) and channels % first.k_multiple == 0:
        return [replace(first, is_direct=True), *products]
    if isinstance(first, TileProduct) and left in BYTES:  # Zero weights cancel the bytes past the end of a run.
        return [first, replace(first, is_direct=True), *others]
    return products


def _tiles(product: Product, columns: int, k: int, isa: Isa) -> list[Tile]:
    def cost(tile: Tile) -> float:
        """Narrow tiles load more for each product, and a narrow last panel is such a tile."""
        widths = [tile.columns] * (columns // tile.columns) + [round_up(columns % tile.columns, isa.lanes)]
        return sum(width * (1 + 0.5 / tile.rows) + 0.4 * isa.lanes for width in widths if width) + tile.columns / 1e3

    tiles = [tile for tile in product.tiles(isa) if tile.columns <= round_up(columns, isa.lanes)]
    if isinstance(product, TileProduct):
        return [tile for tile in tiles if tile.columns < 64 or (product.is_direct and k <= _DEEPEST_WIDE_TILE)]
    return sorted(tiles, key=cost)
