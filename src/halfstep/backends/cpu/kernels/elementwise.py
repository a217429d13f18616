"""Elementwise layers and copies, between any layouts.

The axes merge into an inner loop that the first output is contiguous along, a middle loop, and a table for the rest.
A tile of [rows, width] is one vector. Where an operand runs the other way, the tile has several rows, and loading it
is a transpose. Narrow rows that become bytes go several at a time too.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.byte_results import relaxed_for_bytes
from halfstep.backends.cpu.codegen.code import Pointer, Span, Value, joined
from halfstep.backends.cpu.codegen.formulas import Rendering
from halfstep.backends.cpu.kernels.epilogue import formula_cycles
from halfstep.backends.cpu.launch import (
    Argument,
    KernelCode,
    KernelGenerator,
    Launch,
    Machine,
    launches_by_case,
    offsets,
    only_tactic,
)
from halfstep.backends.layout import Needs, PlacedLayer
from halfstep.backends.strided import Strided, merged_axes
from halfstep.ir.sizes.arithmetic import divide_up, is_fixed, largest, lower_bound, smallest, typical, upper_bound
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.expression import Formula

_NEAR = 4  # Elements up to this far apart are loaded as one vector and picked out.
_CELL = 4096  # Elements in a unit of work. A transpose's cell is square, so that both sides stay in cache.
_SMALL_CELL = 128  # Finding a smaller one takes longer than its work.

_Loop = tuple[int, tuple[int, ...]]


class _Walk(NamedTuple):
    """A tensor's strides in the middle and inner loops. None stands for one that is an argument."""

    name: str
    dtype: np.dtype
    middle: int | None
    inner: int | None

    def corner(self, code: KernelCode, start: Pointer, row: Value | int, lane: Value | int) -> Pointer:
        middle = code.number(f"{self.name}.middle") if self.middle is None else self.middle
        inner = code.number(f"{self.name}.inner") if self.inner is None else self.inner
        return (
            start
            + (middle * row if isinstance(row, int) else row * middle)
            + (inner * lane if isinstance(lane, int) else lane * inner)
        )


@dataclass(frozen=True)
class Map:
    formula: Formula
    operands: tuple[_Walk, ...]
    outputs: tuple[_Walk, ...]
    rows: int
    width: int
    abreast: tuple[int, ...] = ()
    """If the outputs' tiles lie side by side and fill their rows between them, their order. They are stored as one."""

    def emit(self, code: KernelCode) -> None:
        number = code.number
        for cell in code.my_range("cells"):
            line, inner_cell = cell // number("inner.cells"), cell % number("inner.cells")
            outer, middle_cell = line // number("middle.cells"), line % number("middle.cells")
            starts = {
                each: code.pointer(each.name, each.dtype) + code.pointer(f"{each.name}.outers")[outer]
                for each in self.operands + self.outputs
            }
            fixed = {each: starts[each].load() for each in self.operands if each.middle == each.inner == 0}
            for row in _tiles(code, "middle", middle_cell, self.rows):
                for lane in _tiles(code, "inner", inner_cell, self.width):
                    at = {each: each.corner(code, start, row, lane) for each, start in starts.items()}
                    loaded = [fixed.get(each) or self._load(code, each, at[each]) for each in self.operands]
                    results = Rendering(code, self.formula, loaded.__getitem__).results()
                    tiles = [result.spread(self.rows * self.width) for result in results]
                    if self.abreast:
                        at[self.outputs[self.abreast[0]]].store(self._interleaved(tiles))
                        continue
                    for output, tile in zip(self.outputs, tiles, strict=True):
                        self._store(code, output, at[output], tile)

    def _interleaved(self, tiles: list[Value]) -> Value:
        rows, width = range(self.rows), range(self.width)
        picks = [
            (tile * self.rows + row) * self.width + lane for row in rows for tile in self.abreast for lane in width
        ]
        return joined(tiles).lanes(picks)

    def _load(self, code: KernelCode, walk: _Walk, corner: Pointer) -> Value:
        """One load for each stretch that has known strides, and one shuffle to put the tile together."""
        if self.rows == 1 and walk.inner == 0:
            return corner.load()
        middle, inner = walk.middle or 0, walk.inner or 0
        rows = range(self.rows if walk.middle is None else 1)
        lanes = range(self.width if walk.inner is None else 1)
        reach = (self.rows - 1) * middle + (self.width - 1) * inner + 1
        size = 1 << reach.bit_length() - 1  # A stretch of any other length is loaded as two that overlap.
        starts = sorted({0, reach - size})
        corners = [walk.corner(code, corner, row, lane) for row in rows for lane in lanes]
        parts = [(each + start).load(Span(size)) for each in corners for start in starts]
        spots = [offset if offset < size else offset + 2 * size - reach for offset in range(reach)]
        picks = [
            (row % len(rows) * len(lanes) + lane % len(lanes)) * size * len(starts) + spots[row * middle + lane * inner]
            for row in range(self.rows)
            for lane in range(self.width)
        ]
        return joined(parts).lanes(picks)

    def _store(self, code: KernelCode, walk: _Walk, corner: Pointer, tile: Value) -> None:
        run = (
            1
            if walk.inner != 1 and self.width > 1
            else self.width * self.rows
            if walk.middle == self.width
            else self.width
        )
        for start in range(0, tile.width, run):
            walk.corner(code, corner, *divmod(start, self.width)).store(tile.lanes(range(start, start + run)))


def _tiles(code: KernelCode, loop: str, cell: Value, size: int) -> Iterator[Value]:
    """The last tile of a loop overlaps the one before it, so none is partial."""
    count, step = code.number(loop), code.number(f"{loop}.step")
    for position in code.range(cell * step, (cell * step + step).at_most(count), size):
        yield position.at_most(count - size) if size > 1 else position


def _is_near(stride: int) -> bool:
    return is_fixed(stride) and 0 <= stride <= _NEAR


def _tile_size(count: int, most: int) -> int:
    return count if count <= _NEAR else min(most, 1 << count.bit_length() - 1)


def _split_loops(loops: list[_Loop], tensors: int) -> tuple[list[_Loop], _Loop, _Loop]:
    """The outer loops, the middle one and the inner one. The first output is the last tensor."""
    once = 1, (0,) * tensors
    inner = loops.pop() if loops and is_one(loops[-1][1][-1]) else once
    far = [index for index, stride in enumerate(inner[1]) if not _is_near(stride)]
    crosswise = [loop for index in far for loop in loops if _is_near(loop[1][index]) and loop[1][index]]
    middle = crosswise[0] if crosswise else loops[-1] if loops else once
    if not crosswise and len(loops) > 1 and typical(middle[0] * inner[0]) < _SMALL_CELL and typical(inner[0]) > _NEAR:
        middle = max(loops[:-3:-1], key=lambda loop: typical(loop[0]))
    return [loop for loop in loops if loop is not middle], middle, inner


def _side_by_side(outputs: list[Strided], width: int) -> tuple[int, ...]:
    order = tuple(sorted(range(len(outputs)), key=lambda index: typical(outputs[index].offset)))
    first = outputs[order[0]]
    neighbours = [first._replace(offset=first.offset + width * step) for step in range(len(outputs))]
    return order if len(outputs) > 1 and same(tuple(outputs[index] for index in order), tuple(neighbours)) else ()


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    """A tile is no larger than its loops, so those that a free dimension can make short get smaller tiles too."""
    layer, lanes = placed.layer, machine.isa.lanes
    outputs = [place for place in placed.outputs if place]
    places = [place.broadcast(layer.shape).transposed(outputs[0].order) for place in (*placed.operands, *outputs[::-1])]
    _, middle, inner = loops = _split_loops(
        merged_axes(places[0].shape, [place.strides for place in places]), len(places)
    )
    transposes = not all(map(_is_near, inner[1]))
    is_byte_copy = len(layer.epilogue.steps) == 1 and outputs[0].dtype.itemsize == 1
    packs_bytes = layer.epilogue.uses("quantize")  # Four registers of floats make one of bytes.
    widest = (4 if is_byte_copy or packs_bytes else 2) * lanes

    def tile_for(height: int, length: int) -> tuple[int, int]:
        width = _tile_size(max(length, 1), 8 if transposes else widest)
        if transposes or width <= _NEAR:
            return _tile_size(max(height, 1), 8 if width > _NEAR else lanes), width
        return (min(widest // width, _tile_size(max(height, 1), _NEAR)) if packs_bytes else 1), width

    def case(rows: int, width: int) -> tuple[object, Callable[[], Launch]]:
        fits = (middle[0] >= rows) & (inner[0] >= width)
        return fits, partial(_tiled, placed, places, loops, rows, width, machine)

    large, small = (tile_for(bound(middle[0]), bound(inner[0])) for bound in (upper_bound, lower_bound))
    return launches_by_case(*(case(*tile) for tile in dict.fromkeys((large, small))))


def _tiled(
    placed: PlacedLayer,
    places: list[Strided],
    loops: tuple[list[_Loop], _Loop, _Loop],
    rows: int,
    width: int,
    machine: Machine,
) -> Launch:
    layer, lanes, (outer, middle, inner) = placed.layer, machine.isa.lanes, loops
    outputs, transposes = [place for place in placed.outputs if place], not all(map(_is_near, inner[1]))
    arguments: dict[str, Argument] = {}
    walks = []
    for index, place in enumerate(places):
        name, middle_stride, inner_stride = f"tensor{index}", middle[1][index], inner[1][index]
        table = offsets(tuple(count for count, _ in outer), tuple(strides[index] for _, strides in outer))
        arguments |= {
            name: place,
            f"{name}.outers": table,
            f"{name}.middle": middle_stride,
            f"{name}.inner": inner_stride,
        }
        is_near = _is_near(middle_stride) and (rows > 1 or not middle_stride)
        walks.append(
            _Walk(
                name,
                place.dtype,
                middle_stride if is_near else None,
                inner_stride if _is_near(inner_stride) else None,
            )
        )

    inner_step = smallest(inner[0], 64 if transposes else _CELL)
    middle_step = largest(1, _CELL // inner_step // rows) * rows
    cells = {"inner": divide_up(inner[0], inner_step), "middle": divide_up(middle[0], middle_step)}
    total = math.prod(cells.values()) * math.prod(count for count, _ in outer)
    arguments |= {"inner": inner[0], "inner.step": inner_step, "inner.cells": cells["inner"], "cells": total}
    arguments |= {"middle": middle[0], "middle.step": middle_step, "middle.cells": cells["middle"]}
    count = len(placed.operands)
    is_short = same(width, inner[0]) and set(middle[1][count:]) == {width * len(outputs)}
    abreast = _side_by_side(outputs, width) if is_short and set(inner[1][count:]) <= {0, 1} else ()
    formula = relaxed_for_bytes(layer.epilogue, placed.operands)
    kernel = Map(formula, tuple(walks[:count]), tuple(walks[count:][::-1]), rows, width, abreast)
    cycles = math.prod(layer.shape) * (formula_cycles(layer.epilogue) / lanes + (0.6 if transposes else 0.2))
    return Launch(kernel, arguments, machine.tasks_for(total, cycles), cycles)


GENERATOR = KernelGenerator(lambda layer: Needs(None, ()), only_tactic("map"), _launches)
