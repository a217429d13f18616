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
from halfstep.ir.sizes.arithmetic import clamped, divide_up, smallest, typical, upper_bound
from halfstep.ir.sizes.terms import same
from halfstep.layers.kinds import BlockedMatMul, Layer
from halfstep.layers.tensor import I64

_PREFETCH_ROWS = 16
_STAGED_SHARE = 0.4  # Of the second-level cache.
_STREAMED_COARSENESS = 0.25
_CYCLES_PER_STRETCH = 200_000  # Each starts by waiting for memory, so only a long layer has more than one a thread.
_MOST_STRETCHES = 8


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
        weights = packed_weights(layer, packing, machine.weights)
        arguments: dict[str, Argument] = {"weights": weights, "columns": columns, "panels": len(weights)}
        kernel = BlockedGemm(
            StagedRows(packing, arithmetic_of(layer, isa), depth, packing.stored_zero(layer.inputs[1].dtype)),
            _tile(layer, isa).rows,
            False,
            _tactics(layer, isa)[tactic],
            columns % packing.columns,
            bind("x", x, 0, arguments),
            Epilogue.bound(placed, lambda place: place, 0, arguments),
        )
        return _Product(kernel, arguments, weights, columns, typical(result.buffer.nbytes) > level2_bytes())

    def arguments_after(self, before: "_Product") -> dict[str, Argument]:
        """The rows that one product of a task has staged serve the next, if that would stage them alike."""
        return self.arguments | {"is_staged": int(before is not self and before.kernel.rows == self.kernel.rows)}


def product_launches(family: Sequence[PlacedLayer], tactics: Sequence[str], machine: Machine) -> list[list[Launch]]:
    """Each layer's launches, cut into tasks as if the layers were one. Each must be able to follow those before it."""
    products = [_Product.of(placed, tactic, machine) for placed, tactic in zip(family, tactics, strict=True)]
    first, rows = products[0].kernel, math.prod(family[0].layer.shape[:-1])
    columns, depth = sum(each.columns for each in products), first.rows.depth
    cycles = (depth / first.rows.arithmetic.ukernel.macs_per_lane_cycle + first.epilogue.cycles) / machine.isa.lanes
    problem = Problem(1, rows, columns, cycles, 4 * depth, sum(each.weights.nbytes for each in products) / columns)

    def launches(product: _Product, before: _Product) -> list[Launch]:
        product = product._replace(arguments=product.arguments_after(before))
        return launches_by_case(
            (rows <= first.tile_rows, lambda: _streamed(product, problem, machine)),
            (True, lambda: _in_tiles(product, problem, first.rows.pitch, machine)),
        )

    return [launches(each, before) for each, before in zip(products, [products[0], *products], strict=False)]


def _streamed(product: _Product, problem: Problem, machine: Machine) -> Launch:
    """Each thread reads one stretch of the weights. Little passes between threads, so they share even small layers."""
    tile_rows = min(product.kernel.tile_rows, upper_bound(problem.rows))
    kernel = replace(product.kernel, tile_rows=tile_rows, is_one_tile=True, unpacks=False)
    threads = replace(machine, coarseness=machine.coarseness * _STREAMED_COARSENESS).workers_for(problem.cycles)
    stretches = clamped(math.floor(problem.cycles / threads / _CYCLES_PER_STRETCH), 1, _MOST_STRETCHES)
    tasks = smallest(divide_up(problem.columns, kernel.rows.packing.columns), threads * stretches)
    arguments, scratch = product.arguments | {"rows": problem.rows}, kernel.scratch_bytes(tile_rows)
    return Launch(kernel, arguments, tasks, problem.cycles, scratch, threads=threads, streams=product.weights)


def _in_tiles(product: _Product, problem: Problem, row_bytes: int, machine: Machine) -> Launch:
    kernel, arguments = product.kernel, dict(product.arguments)
    if product.is_result_large:
        kernel = replace(kernel, epilogue=kernel.epilogue.prefetching(_PREFETCH_ROWS, arguments))
    tile, most_rows = Tile(kernel.tile_rows, kernel.rows.packing.columns), _STAGED_SHARE * level2_bytes() / row_bytes
    blocks = cut(problem, tile, int(most_rows), machine.workers_for(problem.cycles))
    return Launch(
        kernel, blocks.arguments | arguments, blocks.tasks, problem.cycles, kernel.scratch_bytes(blocks.most_rows)
    )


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
