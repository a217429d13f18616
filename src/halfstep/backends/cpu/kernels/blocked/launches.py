"""Layers on weights in blocks as launches: their tactics, tiles and tasks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.isa import Isa, level2_bytes
from halfstep.backends.cpu.kernels.blocked.arithmetic import Arithmetic, arithmetic_for
from halfstep.backends.cpu.kernels.blocked.gather import BlockedTake
from halfstep.backends.cpu.kernels.blocked.packing import Packing, packed_weights
from halfstep.backends.cpu.kernels.blocked.product import BlockedGemm
from halfstep.backends.cpu.kernels.blocked.rows import StagedRows
from halfstep.backends.cpu.kernels.blocking import Problem, cut
from halfstep.backends.cpu.kernels.epilogue import Epilogue, bind
from halfstep.backends.cpu.kernels.microkernel import Tile
from halfstep.backends.cpu.launch import Argument, KernelGenerator, Launch, Machine, launches_by_case, only_tactic
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import allocate
from halfstep.ir.blocks import bits_of
from halfstep.ir.sizes.arithmetic import clamped, divide_up, round_up, smallest, typical, upper_bound
from halfstep.ir.sizes.terms import same
from halfstep.layers.kinds import BlockedMatMul, Layer
from halfstep.layers.tensor import I32, I64

_PREFETCH_ROWS = 16
_STAGED_SHARE = 0.4  # Of the second-level cache.
_STREAMED_COARSENESS = 0.25
_CYCLES_PER_STRETCH = 200_000  # Each starts by waiting for memory, so only a long layer has more than one a thread.
_MOST_STRETCHES = 8
_FEW_TILES = {4: 5, 2: 2, 1: 2}
"""For so many it does not pay to unpack a panel, by how many products one instruction adds into a lane."""


def arithmetic_of(layer: Layer, isa: Isa) -> Arithmetic:
    assert isinstance(layer.core, BlockedMatMul)
    return arithmetic_for(layer.core.rounds_input, bits_of(layer.inputs[1].dtype), isa)


def _tile(layer: Layer, isa: Isa) -> Tile:
    columns, sums = Packing.of(layer, isa).columns, 10 if arithmetic_of(layer, isa).rounds else 12
    return Tile(divide_up(sums * isa.lanes, columns), columns)


def _tactics(layer: Layer, isa: Isa) -> dict[str, bool]:
    """Whether many rows share an unpacked copy of each panel. Only an instruction on four bytes can do without."""
    arithmetic, (rows, columns) = arithmetic_of(layer, isa), _tile(layer, isa)
    is_packed = arithmetic.parts(bits_of(layer.inputs[1].dtype)) > 1
    ways = [True] * is_packed + [False] * (arithmetic.depth == 4)
    return {f"blocks_{arithmetic.name}_{rows}x{columns}{'_unpacked' * way}_{isa.name}": way for way in ways}


def can_follow(earlier: Sequence[PlacedLayer], placed: PlacedLayer) -> bool:
    """Whether a product can share a launch with others: it has their input, and needs only its own task's results."""
    first = earlier[0]
    if not isinstance(first.layer.core, BlockedMatMul) or placed.layer.core != first.layer.core:
        return False
    written = [place for each in earlier for place in each.outputs if place]
    needed = (place for place in placed.operands if any(place.buffer is each.buffer for each in written))
    return same(placed.inputs[0], first.inputs[0]) and all(
        same(place.shape, placed.layer.shape) and any(same(place, each) for each in written) for place in needed
    )


class _Product(NamedTuple):
    kernel: BlockedGemm
    arguments: dict[str, Argument]
    weights: np.ndarray
    columns: int
    is_result_large: bool

    @staticmethod
    def of(placed: PlacedLayer, tactic: str, machine: Machine) -> "_Product":
        layer, x, result, isa = placed.layer, placed.inputs[0], placed.outputs[0], machine.isa
        assert x is not None and result is not None
        packing, (columns, depth) = Packing.of(layer, isa), layer.inputs[1].shape
        zero = None if packing.has_zero_points else packing.stored_zero(layer.inputs[1].dtype)
        weights = packed_weights(layer, packing, machine.weights)
        arguments: dict[str, Argument] = {"weights": weights, "columns": columns, "panels": len(weights)}
        kernel = BlockedGemm(
            StagedRows(packing, arithmetic_of(layer, isa), depth, zero),
            _tile(layer, isa).rows,
            False,
            _tactics(layer, isa)[tactic],
            columns % packing.columns,
            bind("x", x, 0, arguments),
            Epilogue.bound(placed, lambda place: place, 0, arguments),
        )
        return _Product(kernel, arguments, weights, columns, typical(result.buffer.nbytes) > level2_bytes())

    def streamed(self, rows: int) -> "_Product":
        tile_rows = min(self.kernel.tile_rows, upper_bound(rows))
        return self._replace(kernel=replace(self.kernel, tile_rows=tile_rows, has_few_rows=True, unpacks=False))

    def tiled(self) -> "_Product":
        """Unpacked 4-bit levels have room to share one zero point, unless their sums have only 16 bits."""
        kernel, rows, arguments = self.kernel, self.kernel.rows, dict(self.arguments)
        if kernel.unpacks and rows.zero is None and rows.packing.bits == 4 and rows.arithmetic.sums == I32:
            kernel = replace(kernel, rows=replace(rows, zero=15))
        if self.is_result_large:
            kernel = replace(kernel, epilogue=kernel.epilogue.prefetching(_PREFETCH_ROWS, arguments))
        return self._replace(kernel=kernel, arguments=arguments)


def _staging_once(products: Sequence[_Product]) -> list[_Product]:
    """The rows that one product of a task has staged serve the next, if that would stage them alike."""
    befores = [None, *(each.kernel.rows for each in products)]
    return [
        each._replace(arguments=each.arguments | {"is_staged": int(each.kernel.rows == before)})
        for each, before in zip(products, befores, strict=False)
    ]


def product_launches(family: Sequence[PlacedLayer], tactics: Sequence[str], machine: Machine) -> list[list[Launch]]:
    """Each layer's launches, cut into tasks as if the layers were one. Each must be able to follow those before it."""
    products = [_Product.of(placed, tactic, machine) for placed, tactic in zip(family, tactics, strict=True)]
    first, rows = products[0].kernel, math.prod(family[0].layer.shape[:-1])
    columns, depth = sum(each.columns for each in products), first.rows.depth
    cycles = (depth / first.rows.arithmetic.ukernel.macs_per_lane_cycle + first.epilogue.cycles) / machine.isa.lanes
    problem = Problem(1, rows, columns, cycles, 4 * depth, sum(each.weights.nbytes for each in products) / columns)

    few = first.tile_rows * _FEW_TILES[first.rows.arithmetic.depth]

    def launches(streamed: _Product, tiled: _Product) -> list[Launch]:
        return launches_by_case(
            (rows <= few, lambda: _in_stretches(streamed, problem, few, machine)),
            (True, lambda: _in_blocks(tiled, problem, first.rows.pitch, machine)),
        )

    ways = [each.streamed(rows) for each in products], [each.tiled() for each in products]
    return list(map(launches, *map(_staging_once, ways)))


def _in_stretches(product: _Product, problem: Problem, few: int, machine: Machine) -> Launch:
    """Each thread reads one stretch of the weights. Little passes between threads, so they share even small layers."""
    kernel, arguments = product.kernel, product.arguments | {"rows": problem.rows}
    threads = replace(machine, coarseness=machine.coarseness * _STREAMED_COARSENESS).workers_for(problem.cycles)
    stretches = clamped(math.floor(problem.cycles / threads / _CYCLES_PER_STRETCH), 1, _MOST_STRETCHES)
    tasks = smallest(divide_up(problem.columns, kernel.rows.packing.columns), threads * stretches)
    scratch = kernel.scratch_bytes(round_up(smallest(problem.rows, few), kernel.tile_rows))
    return Launch(kernel, arguments, tasks, problem.cycles, scratch, threads=threads, streams=product.weights)


def _in_blocks(product: _Product, problem: Problem, row_bytes: int, machine: Machine) -> Launch:
    kernel, most_rows = product.kernel, int(_STAGED_SHARE * level2_bytes() / row_bytes)
    tile = Tile(kernel.tile_rows, kernel.rows.packing.columns)
    blocks = cut(problem, tile, most_rows, machine.workers_for(problem.cycles))
    scratch = kernel.scratch_bytes(blocks.most_rows)
    return Launch(kernel, blocks.arguments | product.arguments, blocks.tasks, problem.cycles, scratch)


def _launch_gather(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    layer, indices, packing = placed.layer, placed.inputs[0], Packing.of(placed.layer, machine.isa)
    assert indices is not None
    (rows, length), table = layer.shape, layer.inputs[1]
    arguments: dict[str, Argument] = {"rows": rows, "length": length, "size": table.shape[0]}
    arguments |= {"weights": packed_weights(layer, packing, machine.weights), "status": allocate((), I64, ())}
    kernel = BlockedTake(
        packing,
        packing.stored_zero(table.dtype),
        bind("indices", indices, 0, arguments),
        Epilogue.bound(placed, lambda place: place, 0, arguments),
    )
    cycles = rows * 2.0 * length
    return [Launch(kernel, arguments, machine.tasks_for(rows, cycles), cycles, 4 * packing.blocks * packing.block)]


def _needs(first: Need, layer: Layer) -> Needs:
    return Needs(-1, (first, *[None] * (len(layer.inputs) - 1)))


PRODUCT_GENERATOR = KernelGenerator(
    lambda layer: _needs(Need(-1), layer),
    lambda layer, isa: list(_tactics(layer, isa)),
    lambda placed, tactic, machine: product_launches([placed], [tactic], machine)[0],
)
GATHER_GENERATOR = KernelGenerator(lambda layer: _needs(Need(), layer), only_tactic("blocks_gather"), _launch_gather)
