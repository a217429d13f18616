"""Attention for many queries. A task packs one head's keys and values, then takes its queries a block at a time, so
that the scores never leave the cache."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Pointer, Span, Value, Variable
from halfstep.backends.cpu.kernels.amx import AmxMicrokernel
from halfstep.backends.cpu.kernels.attention import hidden_keys
from halfstep.backends.cpu.kernels.attention.heads import Heads, Operands, row_at
from halfstep.backends.cpu.kernels.attention.softmax import exponentiate, folded, normalised
from halfstep.backends.cpu.kernels.blocking import Problem, cut, my_block
from halfstep.backends.cpu.kernels.microkernel import FLOAT, Left, Microkernel, Right, Sums, Tile
from halfstep.backends.cpu.kernels.staging import (
    clear_padding,
    padded_length,
    stage_panel,
    stage_run,
    stage_transposed,
    staged_pitch,
)
from halfstep.backends.cpu.kernels.tactics import microkernels_for
from halfstep.backends.cpu.launch import Argument, KernelCode, Launch, Machine, fixed_or_none
from halfstep.ir.sizes.arithmetic import round_up, upper_bound
from halfstep.layers.tensor import F32, I64

_BLOCK_ROWS = 24  # They share each panel of keys while it is in the first-level cache.
_SIDE_BY_SIDE = 4  # Rows whose softmaxes overlap their chains of arithmetic, and fold their lanes together.
_TILE_ROWS = (12, 8, 6, 4)  # Each divides a block.


class _Block(NamedTuple):
    """Some rows of a head, and how many keys they see."""

    outer: Value
    first: Value
    height: Value
    seen: Value


@dataclass(frozen=True)
class PackedAttention:
    ukernel: Microkernel
    tile: Tile
    """Its columns are those of a panel of keys."""
    value_width: int
    """The columns of a panel of values, as a head may be narrower than a tile."""
    depth: int
    columns: int | None
    stretches: tuple[bool, bool]
    """Whether each of the two products sums in stretches."""
    operands: Operands
    skips_hidden_keys: bool

    def emit(self, code: KernelCode) -> None:
        outer, (first, end), _ = my_block(code, self.tile.rows)
        height, length = _block_rows(self.tile), code.number("length")
        self.ukernel.begin(code)
        self._pack(code, outer)
        bound = self._product_bound(code, outer, first, end) if self.skips_hidden_keys else None
        for row in code.range(first, end, height):
            count = (end - row).at_most(height)
            block = _Block(outer, row, count, self._visible_keys(code, outer, row, count, bound) if bound else length)
            self._multiply_keys(code, block)
            self._weigh_values(code, block, self._softmax(code, block))
        self.ukernel.end(code)

    def _scratch(self, code: KernelCode, name: str) -> Pointer:
        return (code.scratch + code.number(name)).of(F32 if name == "scores" else self.ukernel.left)

    def _key_panel(self, code: KernelCode, key: Value) -> Pointer:
        return self._scratch(code, "keys") + key * round_up(self.depth, self.ukernel.k_multiple)

    def _value_panel(self, code: KernelCode, column: Value) -> Pointer:
        return self._scratch(code, "values") + column * padded_length(code.number("length"), self.ukernel)

    def _pack(self, code: KernelCode, outer: Value) -> None:
        ukernel, width, length = self.ukernel, self.tile.columns, code.number("length")
        for first in code.range(0, length, width):
            key = partial(self._key, code, outer, first)
            stage_transposed(key, length - first, self.depth, self._key_panel(code, first), width, ukernel)
        start, stride = self.operands.v.start(code, outer), code.number("v.stride")
        for column, span in self._value_spans(code):
            left = code.number("value_depth") - column if span.mask else code.value(span.width, I64)
            stage_panel(
                start + column, stride, length, left, self._value_panel(code, column), self.value_width, ukernel
            )

    def _key(self, code: KernelCode, outer: Value, first: Value, index: Value) -> Pointer:
        return row_at(code, self.operands.k, outer, (first + index).at_most(code.number("length") - 1))

    def _value_spans(self, code: KernelCode) -> Iterator[tuple[Value, Span]]:
        return code.spans(code.size("value_depth", self.columns), self.value_width)

    def _queries(self, code: KernelCode, block: _Block) -> Left:
        """They are copied only if the product cannot read them where they lie."""
        ukernel, q, depth = self.ukernel, self.operands.q, round_up(self.depth, self.ukernel.k_multiple)
        if not ukernel.needs_staging(q.dtype, self.depth):
            start = q.start(code, block.outer)
            return Left(lambda i: q.row_of(start, block.first + i), code.value(depth, I64))
        staged, pitch = self._scratch(code, "queries"), code.value(staged_pitch(self.depth, ukernel), I64)
        for i in code.range(block.height):
            stage_run(q.at(code, block.outer, block.first + i), staged + pitch * i, code.value(self.depth, I64))
            clear_padding(staged + pitch * i + self.depth, ukernel)
        return Left(lambda i: staged + pitch * i, code.value(depth, I64), pitch)

    def _multiply_keys(self, code: KernelCode, block: _Block) -> None:
        lanes, queries = code.isa.lanes, self._queries(code, block)
        for key in code.range(0, block.seen, self.tile.columns):
            panel = Right(self._key_panel(code, key), self.tile.columns)
            sums = Sums(self._scratch(code, "scores") + key, code.number("score_pitch"), in_stretches=self.stretches[0])
            for width in code.cases(block.seen - key, range(lanes, self.tile.columns + 1, lanes)):
                self._multiply(queries, block.height, panel, width, sums)

    def _softmax(self, code: KernelCode, block: _Block) -> Pointer:
        """Leaves the numerators, and gives the reciprocals of their sums."""
        (outer, first, count, seen), width = block, max(code.isa.lanes, self.ukernel.k_multiple)
        peaks, factors, unfolded = (code.stack(F32, _block_rows(self.tile) * each) for each in (1, 1, width))

        def fold_rows(combine: Callable[[Value, Value], Value]) -> Iterator[tuple[Value, Value]]:
            """In a loop of its own, whose turns overlap. After a short row's loop it would be waited for."""
            for top in code.range(0, count, _SIDE_BY_SIDE):
                yield top, folded((unfolded + top * width).load(Span(_SIDE_BY_SIDE * width)), width, combine)

        def groups() -> Iterator[tuple[Value, list[Value], list[Pointer]]]:
            for top in code.range(0, count, _SIDE_BY_SIDE):
                rows = [(top + i).at_most(count - 1) for i in range(_SIDE_BY_SIDE)]
                yield top, rows, [self._scratch(code, "scores") + i * code.number("score_pitch") for i in rows]

        for top, rows, products in groups():
            highs = self.operands.scores.apply(
                outer, [first + i for i in rows], code.value(0, I64), seen, products, width
            )
            (unfolded + top * width).store(highs)
        for top, highest in fold_rows(Value.at_least):
            (peaks + top).store(highest)
        for top, rows, scores in groups():
            self._prefetch(code, outer, first + top)
            weights = [self._scratch(code, "weights") + i * code.number("weight_pitch") for i in rows]
            (unfolded + top * width).store(exponentiate(scores, seen, [peaks[i] for i in rows], weights, width))
        for top, totals in fold_rows(Value.__add__):
            (factors + top).store(code.value(1, F32) / totals)
        return factors

    def _weigh_values(self, code: KernelCode, block: _Block, factors: Pointer) -> None:
        width, weights, pitch = self.value_width, self._scratch(code, "weights"), code.number("weight_pitch")
        rows = Left(lambda i: weights + pitch * i, padded_length(block.seen, self.ukernel), pitch)
        sums = Sums(code.stack(F32, _block_rows(self.tile) * width), width, in_stretches=self.stretches[1])
        for column, span in self._value_spans(code):
            panel = Right(self._value_panel(code, column), width)
            self._multiply(rows, block.height, panel, round_up(span.width, code.isa.lanes), sums)
            finisher = self.operands.epilogue.along(code, block.outer, column, span)
            for i in code.range(block.height):
                weighed = (sums.target + i * width).load(Span(span.width))
                finisher.row(block.first + i, normalised(weighed, factors[i], self.operands.zero_nan))

    def _multiply(self, rows: Left, count: Value, panel: Right, width: int, sums: Sums) -> None:
        """A block's rows against the first columns of a panel. The last row stands in for any past it."""
        code, heights = count.code, _heights(self.ukernel, self.tile, width)
        for top in code.range(0, count, heights[-1]):
            a = rows._replace(row=lambda i: rows.row((top + i).at_most(count - 1)))  # noqa: B023
            target = sums._replace(target=sums.target + top * sums.pitch)
            for height in code.cases(count - top, heights):
                self.ukernel.multiply(Tile(height, width), a, panel, target)

    def _product_bound(self, code: KernelCode, outer: Value, first: Value, end: Value) -> Value:
        """It is found only if the first row seems to hide something, and is otherwise infinite."""
        q, k, v, masked, _, _ = self.operands
        length, bound = code.number("length"), Variable(code.value(math.inf, F32))
        with code.when((length > code.isa.lanes) & hidden_keys.may_hide_last_key(code, masked, outer, first)):
            queries, keys, values = (hidden_keys.Magnitude(code) for _ in range(3))
            for row in code.range(first, end):
                queries.see(q.at(code, outer, row), self.depth)
            for key in code.range(length):
                keys.see(row_at(code, k, outer, key), self.depth)
                values.see(row_at(code, v, outer, key), code.number("value_depth"))
            bound.set(hidden_keys.product_bound(self.depth, queries, keys, values))
        return bound.get()

    def _visible_keys(self, code: KernelCode, outer: Value, first: Value, count: Value, bound: Value) -> Value:
        seen = Variable(code.number("length"))
        with code.when(bound < math.inf):
            seen.set(code.value(0, I64))
            alike = code.number("rows_masked_alike")
            for row in code.range(first - first % alike, first + count, alike):
                seen.set(seen.get().at_least(hidden_keys.visible_keys(code, self.operands.scores, outer, row, bound)))
        return seen.get()

    def _prefetch(self, code: KernelCode, outer: Value, first: Value) -> None:
        """Where some rows' results go, and as many of the next block's queries and the next head's keys and values.

        A head's rows are short and far apart, so the processor does not fetch them ahead by itself.
        """
        q, k, v, _, _, epilogue = self.operands
        rows, following = code.number("rows"), (outer + 1).at_most(code.number("outers") - 1)

        def fetch(start: Pointer, count: int) -> None:
            for offset in range(0, count, CACHE_LINE // start.dtype.itemsize):
                (start + offset).prefetch()

        for row in code.range(first, (first + _SIDE_BY_SIDE).at_most(rows)):
            ahead = row + _block_rows(self.tile)
            head, query = (ahead < rows).choose(outer, following), (ahead < rows).choose(ahead, ahead - rows)
            fetch(q.at(code, head, query.at_most(rows - 1)), self.depth)
            for output in epilogue.outputs:
                fetch(output.at(code, outer, row), self.columns or 0)
        for key in code.range(first, (first + _SIDE_BY_SIDE).at_most(code.number("length"))):
            fetch(row_at(code, k, following, key), self.depth)
            fetch(row_at(code, v, following, key), self.columns or 0)


def _block_rows(tile: Tile) -> int:
    return max(_BLOCK_ROWS, tile.rows)


def _heights(ukernel: Microkernel, tile: Tile, width: int) -> list[int]:
    """Those of a narrow tile are greater, so that it has enough sums under way."""
    if isinstance(ukernel, AmxMicrokernel):
        return ukernel.heights(tile)
    tallest = next(rows for rows in _TILE_ROWS if rows * width <= tile.rows * tile.columns)
    return [tallest // 4, tallest // 2, tallest]


def launch(heads: Heads, machine: Machine) -> Launch:
    q, k, v, depth, length, columns = heads.q, heads.k, heads.v, heads.depth, heads.length, heads.columns
    isa = machine.isa
    ukernel = microkernels_for(q.dtype, k.dtype if k.dtype != q.dtype else v.dtype, isa)[0]
    tile, size = ukernel.tiles(isa)[0], ukernel.left.itemsize
    score_pitch = staged_pitch(round_up(length, ukernel.k_multiple), FLOAT)
    weight_pitch, is_in_place = staged_pitch(length, ukernel), ukernel.left == F32
    arguments: dict[str, Argument] = {"score_pitch": score_pitch, "weight_pitch": weight_pitch}
    arguments["rows_masked_alike"] = heads.rows_masked_alike
    operands = heads.bound(arguments)
    value_width = round_up(min(upper_bound(columns), tile.columns), isa.lanes)
    stretches = ukernel.sums_in_stretches(q.dtype, depth), ukernel.sums_in_stretches(v.dtype, length)
    skips = hidden_keys.can_hide(operands.scores)
    kernel = PackedAttention(ukernel, tile, value_width, depth, fixed_or_none(columns), stretches, operands, skips)

    scratch = 0
    for name, nbytes in {
        "keys": round_up(depth, ukernel.k_multiple) * round_up(length, tile.columns) * size,
        "values": round_up(length, ukernel.k_multiple) * round_up(columns, value_width) * size,
        "queries": _block_rows(tile) * staged_pitch(depth, ukernel) * size,
        "scores": _block_rows(tile) * score_pitch * 4,
        "weights": 0 if is_in_place else _block_rows(tile) * weight_pitch * size,
    }.items():
        arguments[name], scratch = scratch, scratch + round_up(nbytes, 64) + 128
    if is_in_place:
        arguments["weights"] = arguments["scores"]
    cycles = length * ((depth + columns) / ukernel.macs_per_lane_cycle + 10) / isa.lanes + 100
    problem = Problem(heads.outers, heads.rows, 1, cycles, depth * size, length * (depth + columns) * size)
    blocks = cut(problem, tile, 1024, machine.workers_for(problem.cycles))
    return Launch(kernel, arguments | blocks.arguments, blocks.tasks, problem.cycles, scratch)
