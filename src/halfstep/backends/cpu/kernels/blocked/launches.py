"""Layers on weights in blocks as launches: their tactics, tiles and tasks."""

import math
from dataclasses import replace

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
from halfstep.layers.kinds import BlockedMatMul, Layer
from halfstep.layers.tensor import I64

_PREFETCH_ROWS = 16
_STREAMED_COARSENESS = 0.25
_CYCLES_PER_STRETCH = 200_000  # Each starts by waiting for memory, so only a long layer has more than one a thread.
_MOST_STRETCHES = 8


def arithmetic_of(layer: Layer, isa: Isa) -> Arithmetic:
    assert isinstance(layer.core, BlockedMatMul)
    return arithmetic_for(layer.core.rounds_input, bits_of(layer.inputs[1].dtype), isa)


def _tactics(layer: Layer, isa: Isa) -> dict[str, tuple[int, bool]]:
    """The rows of a tile, and whether many rows share an unpacked copy of each panel."""
    arithmetic, packing = arithmetic_of(layer, isa), Packing.of(layer, isa)
    sums = 10 if arithmetic.rounds else 12
    rows = divide_up(sums * isa.lanes, packing.columns)
    ways = (True, False) if arithmetic.depth == 4 else (True,)
    return {
        f"blocks_{arithmetic.name}_{rows}x{packing.columns}{'_unpacked' * unpacks}_{isa.name}": (rows, unpacks)
        for unpacks in (ways if arithmetic.parts(packing.bits) > 1 else (False,))
    }


def _launch_product(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    layer, x, result, isa = placed.layer, placed.inputs[0], placed.outputs[0], machine.isa
    assert x is not None and result is not None
    packing, arithmetic = Packing.of(layer, isa), arithmetic_of(layer, isa)
    tile_rows, unpacks = _tactics(layer, isa)[tactic]
    rows, (columns, depth) = math.prod(layer.shape[:-1]), layer.inputs[1].shape
    staged = StagedRows(packing, arithmetic, depth, packing.stored_zero(layer.inputs[1].dtype))
    arguments: dict[str, Argument] = {"weights": packed_weights(layer, packing, machine.weights)}
    left, epilogue = bind("x", x, 0, arguments), Epilogue.bound(placed, lambda place: place, 0, arguments)
    kernel = BlockedGemm(staged, tile_rows, False, unpacks, columns % packing.columns, left, epilogue)
    cycles = (depth / arithmetic.ukernel.macs_per_lane_cycle + epilogue.cycles) / isa.lanes
    problem = Problem(1, rows, columns, cycles, 4 * depth, packing.panel_bytes / packing.columns)
    is_result_large = typical(result.buffer.nbytes) > level2_bytes()
    return launches_by_case(
        (rows <= tile_rows, lambda: _streamed(kernel, arguments, problem, machine)),
        (True, lambda: _in_tiles(kernel, dict(arguments), problem, is_result_large, machine)),
    )


def _streamed(kernel: BlockedGemm, arguments: dict[str, Argument], problem: Problem, machine: Machine) -> Launch:
    """Each thread reads one stretch of the weights. Little passes between threads, so they share even small layers."""
    kernel = replace(
        kernel, tile_rows=min(kernel.tile_rows, upper_bound(problem.rows)), is_one_tile=True, unpacks=False
    )
    panels = divide_up(problem.columns, kernel.rows.packing.columns)
    threads = replace(machine, coarseness=machine.coarseness * _STREAMED_COARSENESS).workers_for(problem.cycles)
    stretches = clamped(math.floor(problem.cycles / threads / _CYCLES_PER_STRETCH), 1, _MOST_STRETCHES)
    sizes: dict[str, Argument] = {"rows": problem.rows, "columns": problem.columns, "panels": panels}
    tasks, scratch = smallest(panels, threads * stretches), kernel.scratch_bytes(kernel.tile_rows)
    return Launch(kernel, arguments | sizes, tasks, problem.cycles, scratch, threads=threads)


def _in_tiles(
    kernel: BlockedGemm, arguments: dict[str, Argument], problem: Problem, is_result_large: bool, machine: Machine
) -> Launch:
    if is_result_large:
        kernel = replace(kernel, epilogue=kernel.epilogue.prefetching(_PREFETCH_ROWS, arguments))
    tile, most_rows = (
        Tile(kernel.tile_rows, kernel.rows.packing.columns),
        int(0.4 * level2_bytes()) // kernel.rows.pitch,
    )
    blocks = cut(problem, tile, most_rows, machine.workers_for(problem.cycles))
    scratch = kernel.scratch_bytes(blocks.most_rows)
    return Launch(kernel, arguments | blocks.arguments, blocks.tasks, problem.cycles, scratch)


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
    lambda layer: _needs(Need(-1), layer), lambda layer, isa: list(_tactics(layer, isa)), _launch_product
)
GATHER_GENERATOR = KernelGenerator(lambda layer: _needs(Need(), layer), only_tactic("blocks_gather"), _launch_gather)
