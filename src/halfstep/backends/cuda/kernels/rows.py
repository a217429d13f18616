"""Formulas with row operations: norms, softmax and per-row quantisation.

A row that fits in registers is read once. A longer one is read again for each row operation.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from halfstep.backends.cuda.formulas import COMBINERS, ROW_REDUCERS, Rendering, outputs_of
from halfstep.backends.cuda.kernels.generator import KernelGenerator, is_near_hint
from halfstep.backends.cuda.launch import Launch, Machine, power_of_two
from halfstep.backends.cuda.routing import Routed
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk, in_runs
from halfstep.backends.cuda.values import ACROSS, DOWN, Value, call, literal, where
from halfstep.backends.layout import Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import divide_up, is_fixed, round_up
from halfstep.ir.sizes.terms import hint_of, is_one, same
from halfstep.layers.expression import ROW_OPS
from halfstep.layers.kinds import Layer, identity_for

LONGEST_IN_REGISTERS = 8192
_MOST_PIECES, _SHORTEST_PIECE = 7, 32
_NARROW_ROW, _SHORT_ROW = 128, 1024
_PIECE_PER_WARP = 256  # Each thread then moves 16 bytes of FP16 at a time.
_MOST_WARPS = 16
# The elements of a row that each warp holds, and the fewest warps in a program.
_IF_MANY = ((1024, 4), (2048, 1))
_IF_FEW = ((512, 1), (256, 2))
_FREE_LENGTHS = (64, 256, 1024, 4096)
"""A row whose length is a term has a kernel for each of these, and one that loops over pieces of the last."""


class _Blocks(NamedTuple):
    rows: int
    columns: int
    warps: int
    room: int = 0
    """For a length that is a term, the longest row that it holds. With none, it loops."""

    @property
    def name(self) -> str:
        return f"rows_{self.rows}x{self.columns}_w{self.warps}" + f"_upto{self.room}" * bool(self.room)


def _piece_length(length: int) -> int:
    """A power of two. A row of 768 is held as three of 256, where one of 1024 would leave lanes idle."""
    even = length & -length
    is_worth_it = even >= _SHORTEST_PIECE and length <= min(even * _MOST_PIECES, LONGEST_IN_REGISTERS)
    return even if is_worth_it else min(power_of_two(length), LONGEST_IN_REGISTERS)


def _blocks(length: int, per_warp: int, fewest_warps: int) -> _Blocks:
    held = min(power_of_two(length), LONGEST_IN_REGISTERS)
    warps = min(max(held // per_warp, fewest_warps), _MOST_WARPS)
    rows, piece = max(warps * per_warp // held, 1), _piece_length(length)
    return _Blocks(max(rows, warps * _PIECE_PER_WARP // piece) if piece < _NARROW_ROW else rows, piece, warps)


def _are_many(count: int, length: int, machine: Machine) -> Any:
    return count * min(power_of_two(length), LONGEST_IN_REGISTERS) >= 8192 * machine.hardware.sm_count


def _choices(layer: Layer, machine: Machine) -> dict[str, _Blocks]:
    length = hint_of(layer.shape[-1])
    are_many, piece = _are_many(hint_of(math.prod(layer.shape[:-1])), length, machine), _piece_length(length)
    choices = [_blocks(length, *each) for each in (_IF_MANY if are_many else _IF_FEW)]
    # Fewer threads then repeat each row's own steps.
    if are_many and _NARROW_ROW < piece == power_of_two(length) <= _SHORT_ROW:
        choices += [choices[0]._replace(columns=piece // 2), choices[0]._replace(rows=choices[0].rows // 2)]
    if piece < min(length, _NARROW_ROW):  # Idle lanes may cost less than short accesses.
        choices.append(_blocks(power_of_two(length), *(_IF_MANY if are_many else _IF_FEW)[0]))
    return {each.name: each for each in choices}


def _ranges(layer: Layer, tuned: _Blocks | None, machine: Machine) -> list[tuple[Any, _Blocks]]:
    count, length = math.prod(layer.shape[:-1]), layer.shape[-1]
    if is_fixed(count, length):
        return []
    if is_fixed(length):
        are_many = _are_many(count, length, machine)
        ranges = [(are_many, _blocks(length, *_IF_MANY[0])), (True, _blocks(length, *_IF_FEW[0]))]
        return [(are_many if hint_of(are_many) else 1 - are_many, tuned), *ranges] if tuned else ranges
    ranges = [(length <= room, _blocks(room, *_IF_FEW[1])._replace(room=room)) for room in _FREE_LENGTHS]
    if tuned and (room := round_up(hint_of(length), tuned.columns)) <= LONGEST_IN_REGISTERS:
        ranges.insert(0, ((length <= room) & is_near_hint(length, 1), tuned._replace(room=room)))
    return [*ranges, (True, _blocks(_FREE_LENGTHS[-1], *_IF_FEW[1]))]


class _Rows:
    def __init__(self, source: Source, placed: PlacedLayer, blocks: _Blocks, walk: Walk, run: int = 0) -> None:
        """Unless it is 0, a thread holds neighbours in a `run` of no more than so many."""
        sizes = {each.dtype.itemsize for each in outputs_of(placed) if same(each.shape, placed.layer.shape)}
        # Or Triton would move the values between threads, to store 16 bytes of each type.
        self._run = run or (16 // max(sizes) if len(sizes) > 1 else 0)
        self._source, self._placed, self._blocks, self._walk = source, placed, blocks, walk
        self._shape, self._length, self._columns = placed.layer.shape, placed.layer.shape[-1], blocks.columns
        rows, places = Tile(source, self._shape, (walk,)), [*placed.operands, *outputs_of(placed)]
        found = {at.buffer: rows.row_start(at) for at in places if isinstance(at.buffer, Routed)}
        self._rows = replace(rows, row_starts=found)
        if any(len(route.column_loops) > 1 for route in found):  # Columns that are divided take no hint: see `in_runs`.
            self._run = 0
        self._statistics: dict[int, Value] = {}
        held = self._length if is_fixed(self._length) else blocks.room
        starts = range(0, held, self._columns) if held <= LONGEST_IN_REGISTERS else ()
        self._held = [self._piece(start) for start in starts]

    def store(self) -> None:
        self._find_statistics()
        for number, (tile, rendering) in enumerate(self._pieces()):
            for place, result in zip(outputs_of(self._placed), self._placed.layer.epilogue.results, strict=True):
                if same(place.shape, self._shape) or not all(map(is_one, place.shape[-1:])):
                    tile.store(place, rendering[result])
                elif number == 0:
                    self._rows.store(place, rendering[result])

    def held_result(self) -> list[Value]:
        """Each piece of the only result, with zeros past the row's end."""
        for _, rendering in self._held:
            rendering.load_all()
        self._find_statistics()
        pieces = ((tile, rendering.results()[0]) for tile, rendering in self._pieces())
        shape = self._blocks.rows, self._columns
        return [self._source.let(call("tl.broadcast_to", where(at.walks[1].mask, x, 0.0), shape)) for at, x in pieces]

    def _find_statistics(self) -> None:
        for position, step in enumerate(self._placed.layer.epilogue.steps):
            if step.op in ROW_OPS:
                self._statistics[position] = self._reduce(step.op.removeprefix("row_"), step.args[0])

    def _piece(self, start: Value | int) -> tuple[Tile, Rendering]:
        end = self._source.size(self._length)  # A piece that is held may start past the end of a short row.
        columns = block_walk(self._source, start, self._columns, [len(self._shape) - 1], end, ACROSS)
        columns = in_runs(self._source, columns, self._run) if self._run else columns
        tile = replace(self._rows, walks=(self._walk, columns))

        def load(place: Strided) -> Value:
            """A vector is loaded again for every row, or Triton would move the rows between threads to meet it."""
            *down, across = tile.arranged(place).strides
            if same(across, 0):
                return tile.load(place)
            if all(same(step, 0) for step in down):  # With no mask of the rows, a thread's loads are one.
                return self._source.load(tile.address(place, whole=True), columns.mask, 0)
            return tile.load_whole(place)

        return tile, Rendering(self._source, self._placed.layer.epilogue, self._placed.operands, load, tile.masks)

    def _pieces(self) -> Iterator[tuple[Tile, Rendering]]:
        """Each piece that is held, or else one piece inside a loop."""
        with self._source.repeat(1 if self._held else divide_up(self._length, self._columns)) as piece:
            for tile, rendering in self._held or [self._piece(piece * self._columns)]:
                rendering.values |= self._statistics
                yield tile, rendering

    def _reduce(self, op: str, position: int) -> Value:
        source, dtype = self._source, self._placed.layer.epilogue.steps[position].dtype
        identity = source.full(identity_for(op, dtype), dtype, (self._blocks.rows, self._columns))
        terms = (source.let(where(tile.walks[1].mask, values[position], identity)) for tile, values in self._pieces())
        if self._held:
            total = reduce(lambda a, b: source.let(COMBINERS[op](a, b)), terms)
        else:
            total = source.let(identity)
            for term in terms:
                source.assign(total, COMBINERS[op](total, term))
        return source.let(ROW_REDUCERS[op](total))


def _launch(placed: PlacedLayer, blocks: _Blocks, machine: Machine) -> Launch:
    source, (*leading, _) = Source("normalization", machine, placed.places), placed.layer.shape
    start, count = source.program * blocks.rows, math.prod(leading)
    walk = block_walk(source, start, blocks.rows, range(len(leading)), source.count(count), DOWN)
    _Rows(source, placed, blocks, walk).store()
    return source.launch(divide_up(count, blocks.rows), blocks.warps)


def launch_by_rows(placed: PlacedLayer, machine: Machine) -> Launch:
    """With the blocks that the rule gives."""
    return _launch(placed, next(iter(_choices(placed.layer, machine).values())), machine)


def only_row(source: Source, placed: PlacedLayer, piece: int, run: int) -> list[Value]:
    """The result of a layer that has one row, as [1, piece] each, for another kernel to go on with."""
    return _Rows(source, placed, _Blocks(1, piece, 0), Walk(literal(0), ()), run).held_result()


GENERATOR = KernelGenerator(lambda layer: Needs(None, ()), _choices, lambda *given: [_launch(*given)], _ranges)
