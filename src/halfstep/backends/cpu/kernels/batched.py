"""The GEMM of two activations. Each task packs the panels that it needs."""

import math
from dataclasses import dataclass

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.kernels.blocking import Problem, cut, my_block
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue, bind
from halfstep.backends.cpu.kernels.microkernel import Left, Microkernel, Right, Sums, Tile
from halfstep.backends.cpu.kernels.staging import clear_padding, padded_length, stage_panel, stage_run, staged_pitch
from halfstep.backends.cpu.kernels.tactics import microkernels_for
from halfstep.backends.cpu.launch import (
    Argument,
    KernelCode,
    KernelGenerator,
    Launch,
    Machine,
    offsets_along,
    only_tactic,
)
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import round_up

_BLOCK_BYTES = 256 << 10


@dataclass(frozen=True)
class Multiplier:
    """GEMMs whose sizes are all arguments, between rows and panels in scratch memory."""

    ukernel: Microkernel
    tile: Tile
    in_stretches: bool

    @staticmethod
    def of(left: Strided, right: Strided, isa: Isa) -> "Multiplier":
        ukernel = microkernels_for(left.dtype, right.dtype, isa)[0]
        return Multiplier(ukernel, ukernel.tiles(isa)[0], ukernel.sums_in_stretches(left.dtype, left.shape[-1]))

    def stage_rows(
        self, source: Access, outer: Value, first: Value, count: Value, k: Value, target: Pointer, pitch: Value
    ) -> None:
        code = target.code
        assert isinstance(code, KernelCode)
        for row in code.range(count):
            stage_run(source.at(code, outer, first + row), target + row * pitch, k)
            clear_padding(target + row * pitch + k, self.ukernel)

    def stage_panel(
        self, source: Access, outer: Value, column: Value, columns: Value, k: Value, target: Pointer
    ) -> None:
        code = target.code
        assert isinstance(code, KernelCode)
        corner, stride = source.start(code, outer) + column, code.number(f"{source.name}.stride")
        stage_panel(corner, stride, k, columns - column, target, self.tile.columns, self.ukernel)

    def multiply(
        self,
        rows: Pointer,
        pitch: Value,
        count: Value,
        k: Value,
        panel: Pointer,
        columns: Value,
        sums: Pointer,
        sums_pitch: Value | int,
    ) -> None:
        """One tile: the first `count` rows against the first `columns` columns."""
        code, tile = rows.code, self.tile
        a = Left(lambda i: rows + (count - 1).at_most(i) * pitch, padded_length(k, self.ukernel), pitch)
        target = Sums(sums, sums_pitch, in_stretches=self.in_stretches)
        for width in code.cases(columns, range(code.isa.lanes, tile.columns + 1, code.isa.lanes)):
            for height in code.cases(count, self.ukernel.heights(tile)[-2:]):
                self.ukernel.multiply(Tile(height, width), a, Right(panel, tile.columns), target)

    def finish(
        self, epilogue: Epilogue, outer: Value, row: Value, count: Value, column: Value, columns: Value, sums: Pointer
    ) -> None:
        code, width = sums.code, self.tile.columns
        assert isinstance(code, KernelCode)
        for is_whole in (True, False):
            with code.when(columns >= width if is_whole else columns < width):
                span = Span(width) if is_whole else code.first_lanes(columns, width)
                epilogue.along(code, outer, column, span).rows(row, 0, count, sums, width, self.tile.rows)


def bind_right(name: str, place: Strided, arguments: dict[str, Argument]) -> Access:
    arguments |= {name: place, f"{name}.outers": offsets_along(place, 0, -2), f"{name}.stride": place.strides[-2]}
    return Access(name, place.dtype, True, False, True)


def with_batch(place: Strided | None, shape: tuple[int, ...]) -> Strided:
    assert place is not None
    return place.broadcast((*shape[:-2], *place.shape[-2:]))


@dataclass(frozen=True)
class Batched:
    multiplier: Multiplier
    a: Access
    b: Access
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        multiplier, (ukernel, tile) = self.multiplier, (self.multiplier.ukernel, self.multiplier.tile)
        k, pitch, columns = code.number("k"), code.number("pitch"), code.number("columns")
        outer, (first, end), (first_panel, end_panel) = my_block(code, tile.rows)
        panel = code.scratch.of(ukernel.right)
        rows = (panel + padded_length(k, ukernel) * tile.columns).of(ukernel.left)
        sums = code.stack(ukernel.sums, tile.rows * tile.columns)
        ukernel.begin(code)
        multiplier.stage_rows(self.a, outer, first, end - first, k, rows, pitch)
        for column in code.range(first_panel * tile.columns, end_panel * tile.columns, tile.columns):
            multiplier.stage_panel(self.b, outer, column, columns, k, panel)
            for row in code.range(first, end, tile.rows):
                count = (end - row).at_most(tile.rows)
                multiplier.multiply(
                    rows + (row - first) * pitch, pitch, count, k, panel, columns - column, sums, tile.columns
                )
                multiplier.finish(self.epilogue, outer, row, count, column, columns - column, sums)
        ukernel.end(code)


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    shape = placed.layer.shape
    a, b = (with_batch(place, shape) for place in placed.inputs)
    multiplier, k, outer_axes = Multiplier.of(a, b, machine.isa), a.shape[-1], len(shape) - 2
    ukernel, tile = multiplier.ukernel, multiplier.tile
    pitch, size = staged_pitch(k, ukernel), ukernel.left.itemsize
    arguments: dict[str, Argument] = {"k": k, "pitch": pitch}
    epilogue = Epilogue.bound(placed, lambda place: place, outer_axes, arguments)
    kernel = Batched(multiplier, bind("a", a, outer_axes, arguments), bind_right("b", b, arguments), epilogue)
    cycles = (k / ukernel.macs_per_lane_cycle + epilogue.cycles) / machine.isa.lanes
    problem = Problem(math.prod(shape[:-2]), shape[-2], shape[-1], cycles, k * size, k * size)
    blocks = cut(problem, tile, _BLOCK_BYTES // (pitch * size), machine.workers_for(problem.cycles))
    scratch = (round_up(k, ukernel.k_multiple) * tile.columns + blocks.most_rows * pitch) * size
    return [Launch(kernel, arguments | blocks.arguments, blocks.tasks, problem.cycles, scratch)]


GENERATOR = KernelGenerator(lambda layer: Needs(-1, (Need(-1), Need(-1))), only_tactic("batched"), _launches)
