"""Formulas with row operations: norms, softmax and per-row quantisation.

A row that fits in registers is read once. A longer one is read again for each row operation.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from halfstep.backends.cuda.formulas import COMBINERS, Rendering, identity_for, outputs_of
from halfstep.backends.cuda.kernels.planner import Planner, only_tactic
from halfstep.backends.cuda.launch import Launch, Machine, divide_up, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, block_walk
from halfstep.backends.layout import Needs, PlacedLayer
from halfstep.layers.expression import ROW_OPS

LONGEST_IN_REGISTERS = 8192
_PER_WARP = 1024  # When there are rows enough, a warp takes whole rows and needs no shared memory.
_PER_WARP_IF_FEW = 256


class _Rows:
    def __init__(self, placed: PlacedLayer, machine: Machine) -> None:
        self._placed, self._shape = placed, placed.layer.shape
        self._source = source = Source("normalization", machine, placed.places)
        count, self._length = math.prod(self._shape[:-1]), self._shape[-1]
        self._columns = min(power_of_two(self._length), LONGEST_IN_REGISTERS)
        are_many = count * self._columns >= 8 * _PER_WARP * machine.hardware.processors
        per_warp = _PER_WARP if are_many else _PER_WARP_IF_FEW
        self._warps = min(max(self._columns // per_warp, 4), 16)
        self._rows = max(self._warps * per_warp // self._columns, 1)
        self._programs = divide_up(count, self._rows)
        start, axes = f"{source.program} * {self._rows}", range(len(self._shape) - 1)
        self._walk = block_walk(source, start, self._rows, axes, source.count(count), "[:, None]")
        self._statistics: dict[int, str] = {}
        self._only_piece = self._piece("0") if self._length <= self._columns else None

    def launch(self) -> Launch:
        formula = self._placed.layer.epilogue
        for position, step in enumerate(formula.steps):
            if step.op in ROW_OPS:
                self._statistics[position] = self._reduce(step.op.removeprefix("row_"), step.args[0])
        with self._pieces() as (tile, rendering):
            for place, result in zip(outputs_of(self._placed), formula.results, strict=True):
                walks = tile.walks if place.shape == self._shape else (self._walk,)
                Tile(self._source, self._shape, walks).store(place, rendering[result])
        return self._source.launch(self._programs, self._warps)

    def _piece(self, start: str) -> tuple[Tile, Rendering]:
        columns = block_walk(self._source, start, self._columns, [len(self._shape) - 1], self._length, "[None, :]")
        tile = Tile(self._source, self._shape, (self._walk, columns))
        return tile, Rendering(self._source, self._placed.layer.epilogue, self._placed.operands, tile.load)

    @contextmanager
    def _pieces(self) -> Iterator[tuple[Tile, Rendering]]:
        with self._source.repeat(divide_up(self._length, self._columns)) as piece:
            tile, rendering = self._only_piece or self._piece(f"{piece} * {self._columns}")
            rendering.values |= self._statistics
            yield tile, rendering

    def _reduce(self, op: str, position: int) -> str:
        source, dtype = self._source, self._placed.layer.epilogue.steps[position].dtype
        identity = source.full(identity_for(op, dtype), dtype, (self._rows, self._columns))
        total = source.let(identity)
        with self._pieces() as (tile, rendering):
            terms = f"tl.where({tile.walks[1].mask or True}, {rendering[position]}, {identity})"
            source.line(f"{total} = {terms if self._only_piece else COMBINERS[op].format(total, terms)}")
        return source.let(f"hs.row_{op}({total})")


PLANNER = Planner(
    lambda layer: Needs(None, ()), only_tactic("rows"), lambda placed, _, machine: [_Rows(placed, machine).launch()]
)
