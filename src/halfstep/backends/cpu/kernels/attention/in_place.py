"""Attention for a few queries, as in decoding. Keys and values are read once, where they lie, for a whole group.

Where there are too few heads for the threads, each takes a part of the keys, and a second launch merges the parts.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.codegen.maths import exp_of_negative
from halfstep.backends.cpu.kernels.attention.heads import Heads, Operands, row_at
from halfstep.backends.cpu.kernels.attention.softmax import exponentiate, normalised
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue
from halfstep.backends.cpu.kernels.microkernel import STRETCH
from halfstep.backends.cpu.launch import Argument, KernelCode, Launch, Machine, fixed_or_none
from halfstep.backends.strided import Strided, allocate
from halfstep.ir.sizes.arithmetic import choose, clamped, divide_up, round_up
from halfstep.ir.sizes.terms import is_one
from halfstep.layers.tensor import F32

_MOST_QUERIES, _MOST_ROWS = 8, 16  # More of either repay packing.
_DEEPEST = 512  # A key's products are unrolled.
_TALLEST_TILE = 4
_SHORTEST_PART = 64
_EVEN_ENOUGH = 4  # With so many heads for each thread, one more or less matters little.
_BYTES_PER_CYCLE = 8
_LOWEST = float(np.finfo(F32).min)
_BYTES_AHEAD = 8192


class Parts(NamedTuple):
    """How many tasks share a head's keys, and where each leaves its rows of sums."""

    each_head: int
    sums: Strided | None


class _Sums(NamedTuple):
    """A row of weighted values, which ends with the highest score and the sum of the weights."""

    values: Pointer
    peak: Pointer
    total: Pointer

    @staticmethod
    def at(code: KernelCode, start: Pointer, row: Value) -> "_Sums":
        values = start + row * code.number("sum_pitch")
        return _Sums(values, values + (code.number("sum_pitch") - 2), values + (code.number("sum_pitch") - 1))


class _Stream(NamedTuple):
    """A task's keys or values."""

    start: Pointer
    stride: Value
    rows: Value
    lead: int
    """How many rows ahead to fetch."""

    @staticmethod
    def of(code: KernelCode, tensor: Access, outer: Value, first: Value, end: Value, depth: int) -> "_Stream":
        lead = divide_up(_BYTES_AHEAD, depth * tensor.dtype.itemsize)
        return _Stream(row_at(code, tensor, outer, first), code.number(f"{tensor.name}.stride"), end - first, lead)

    def row(self, index: Value) -> Pointer:
        return self.start + index * self.stride

    def ahead_of(self, index: Value, following: "_Stream") -> Pointer:
        """The row to fetch meanwhile. Near the end it is one of what is read next, so that memory never idles."""
        ahead = index + self.lead
        return self.row(ahead).unless(ahead >= self.rows, following.row(ahead - self.rows))


def _keys_of(code: KernelCode, task: Value) -> tuple[Value, Value, Value]:
    """A task's head, and its first key and their end. Parts are whole vectors."""
    lanes, length, parts = code.isa.lanes, code.number("length"), code.number("parts")
    first, end = code.share((length + (lanes - 1)) // lanes, task % parts, parts)
    return task // parts, first * lanes, (end * lanes).at_most(length)


@dataclass(frozen=True)
class _Result:
    epilogue: Epilogue
    zero_nan: bool
    columns: int | None
    width: int

    def spans(self, code: KernelCode) -> Iterator[tuple[Value, Span]]:
        return code.spans(code.size("value_depth", self.columns), self.width)

    def store(
        self, code: KernelCode, outer: Value, row: Value, total: Value, sums: Callable[[Value, Span], Value]
    ) -> None:
        factor = (total > 0).choose(code.value(1, F32) / total, math.nan)
        for column, span in self.spans(code):
            values = normalised(sums(column, Span(span.width)), factor, self.zero_nan)
            self.epilogue.along(code, outer, column, span).row(row, values)


@dataclass(frozen=True)
class InPlaceAttention:
    operands: Operands
    result: _Result
    depth: int
    height: int
    """How many rows share each load of a key or a value."""
    has_parts: bool

    def emit(self, code: KernelCode) -> None:
        number, lanes, (_, k, v, *_) = code.number, code.isa.lanes, self.operands
        outer, first, end = _keys_of(code, code.task)
        next_outer, next_first, _ = _keys_of(code, (code.task + 1).at_most(number("tasks") - 1))
        keys, values = (_Stream.of(code, each, outer, first, end, self.depth) for each in (k, v))
        next_keys = _Stream.of(code, k, next_outer, next_first, end, self.depth)
        scores, sums = code.scratch.of(F32), code.scratch.of(F32) + number("own_sums")
        if self.has_parts:
            shared = code.pointer("sums", F32) + code.task * number("padded_rows") * number("sum_pitch")
            sums = sums.unless(number("parts") > 1, shared)

        self._multiply_keys(code, outer, keys, values, scores)
        for row in code.range(number("rows")):
            products = scores + row * number("score_pitch")
            highs = self.operands.scores.apply(outer, [row], first, end - first, [products], 2 * lanes)
            peak = highs.fold(Value.at_least)
            _Sums.at(code, sums, row).peak.store(peak.at_least(_LOWEST))  # A whole part may be masked with -inf.
        for row in code.range(number("rows")):
            weights, mine = scores + row * number("score_pitch"), _Sums.at(code, sums, row)
            totals = exponentiate([weights], end - first, [mine.peak.load()], [weights], lanes)
            mine.total.store(totals.fold(Value.__add__))
        self._weigh_values(code, values, next_keys, scores, sums)
        for row in code.range((number("parts") > 1).choose(0, number("rows"))):
            mine = _Sums.at(code, sums, row)
            self.result.store(code, outer, row, mine.total.load(), lambda at, span: (mine.values + at).load(span))  # noqa: B023

    def _tiles(self, code: KernelCode) -> Iterator[tuple[Value, list[Value]]]:
        """Each tile's first row, and its rows. The last row stands in for any past it."""
        for row in code.range(0, code.number("rows"), self.height):
            yield row, [(row + i).at_most(code.number("rows") - 1) for i in range(self.height)]

    def _vectors(self, row: Pointer) -> list[Value]:
        lanes = row.code.isa.lanes
        loaded = ((row + at).load(Span(min(lanes, self.depth - at))) for at in range(0, self.depth, lanes))
        return [convert(each, F32).padded(lanes) for each in loaded]

    def _multiply_keys(self, code: KernelCode, outer: Value, keys: _Stream, values: _Stream, scores: Pointer) -> None:
        """A vector of keys at a time. Each product is spread over a vector's lanes, and all are folded together."""
        lanes = code.isa.lanes
        spread = code.stack(F32, self.height * lanes * lanes)
        for block in code.range(0, keys.rows, lanes):
            for _, rows in self._tiles(code):
                queries = [self._vectors(self.operands.q.at(code, outer, row)) for row in rows]
                for index in code.range((keys.rows - block).at_most(lanes)):
                    _prefetch(keys.ahead_of(block + index, values), self.depth)
                    key = self._vectors(keys.row(block + index))
                    for i, query in enumerate(queries):
                        (spread + (index + i * lanes) * lanes).store(_dot(query, key))
                for i, row in enumerate(rows):
                    products = [(spread + (i * lanes + index) * lanes).load(Span(lanes)) for index in range(lanes)]
                    (scores + row * code.number("score_pitch") + block).store(_totals(products))

    def _weigh_values(
        self, code: KernelCode, values: _Stream, next_keys: _Stream, weights: Pointer, sums: Pointer
    ) -> None:
        for stretch in code.range(0, values.rows, STRETCH):
            for top, rows in self._tiles(code):
                starts = [weights + row * code.number("score_pitch") for row in rows]
                for column, span in self.result.spans(code):
                    totals = [Variable(code.value(0, F32).spread(span.width)) for _ in rows]
                    for key in code.range(stretch, (stretch + STRETCH).at_most(values.rows)):
                        _prefetch(values.ahead_of(key, next_keys) + column, span.width)
                        value = convert((values.row(key) + column).load(span), F32)
                        for start, total in zip(starts, totals, strict=True):
                            total.set(value.times_plus(start[key], total.get()))
                    for i, total in enumerate(totals):
                        target = _Sums.at(code, sums, top + i).values + column
                        target.store((stretch > 0).choose(target.load(Span(span.width)) + total.get(), total.get()))


@dataclass(frozen=True)
class MergeParts:
    result: _Result

    def emit(self, code: KernelCode) -> None:
        parts, rows = code.number("parts"), code.number("rows")
        factors = code.scratch.of(F32)
        for index in code.my_range("results"):
            outer, row = index // rows, index % rows

            def each_part(outer: Value = outer, row: Value = row) -> Iterator[tuple[Pointer, _Sums]]:
                for part in code.range(parts):
                    place = (outer * parts + part) * code.number("padded_rows") + row
                    yield factors + part, _Sums.at(code, code.pointer("sums", F32), place)

            def merged(column: Value, span: Span) -> Value:
                values = Variable(code.value(0, F32).spread(span.width))
                for factor, sums in each_part():
                    values.set((sums.values + column).load(span).times_plus(factor.load(), values.get()))
                return values.get()

            peak, total = Variable(code.value(_LOWEST, F32)), Variable(code.value(0, F32))
            for _, sums in each_part():
                peak.set(peak.get().at_least(sums.peak.load()))
            for factor, sums in each_part():
                factor.store(exp_of_negative(sums.peak.load() - peak.get(), 5))
                total.set(sums.total.load().times_plus(factor.load(), total.get()))
            self.result.store(code, outer, row, total.get(), merged)


def _prefetch(row: Pointer, count: int) -> None:
    for offset in range(0, count, CACHE_LINE // row.dtype.itemsize):
        (row + offset).prefetch(level=1)


def _dot(a: list[Value], b: list[Value]) -> Value:
    total = a[0] * b[0]
    for x, y in zip(a[1:], b[1:], strict=True):
        total = x.times_plus(y, total)
    return total


def _totals(vectors: list[Value]) -> Value:
    """The sum of each vector's lanes, for as many vectors as one has lanes."""
    while len(vectors) > 1:
        evens, odds = (range(start, 2 * vectors[0].width, 2) for start in (0, 1))
        vectors = [a.lanes(evens, b) + a.lanes(odds, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def suits(heads: Heads) -> Any:
    """It counts the queries of the whole layer, so that leaving out unread rows changes no bit of the others."""
    queries = (heads.placed.cut_from or heads.placed.layer.shape)[-2]
    return queries <= clamped(_MOST_ROWS // heads.group, 1, _MOST_QUERIES) if heads.depth <= _DEEPEST else 0


def parts_for(heads: Heads, machine: Machine) -> Parts:
    """Parts change how the sums round, so they do not follow the schedule's coarseness."""
    workers = replace(machine, coarseness=1).workers_for(_cycles(heads, machine))
    if is_one(workers):
        return Parts(1, None)
    is_uneven = (heads.outers % workers > 0) & (heads.outers < _EVEN_ENOUGH * workers)
    count = choose(suits(heads) * is_uneven, clamped(heads.length // _SHORTEST_PART, 1, workers), 1)
    if is_one(count):
        return Parts(1, None)
    size = choose(count > 1, heads.outers * count * _padded_rows(heads) * _sum_pitch(heads, machine), 1)
    return Parts(count, allocate((size,), F32, (0,)))


def launch(heads: Heads, parts: Parts, machine: Machine) -> Launch:
    arguments = _shared_arguments(heads, parts, machine)
    score_pitch = round_up(heads.length, 2 * machine.isa.lanes) + CACHE_LINE // 4
    arguments |= {"score_pitch": score_pitch, "own_sums": heads.rows * score_pitch}
    operands = heads.bound(arguments)
    result = _result(heads, operands.epilogue, machine)
    kernel = InPlaceAttention(operands, result, heads.depth, _height(heads), parts.sums is not None)
    floats = heads.rows * score_pitch + _padded_rows(heads) * _sum_pitch(heads, machine)
    # A prompt, which another kernel takes, would need its length squared.
    scratch = choose(suits(heads), 4 * floats, 0)
    return Launch(kernel, arguments, heads.outers * parts.each_head, _cycles(heads, machine), scratch)


def merging_launch(heads: Heads, parts: Parts, machine: Machine) -> Launch:
    assert parts.sums
    results = heads.outers * heads.rows
    arguments = _shared_arguments(heads, parts, machine) | {"results": results, "value_depth": heads.columns}
    kernel = MergeParts(_result(heads, heads.epilogue(arguments), machine))
    cycles = results * parts.each_head * (heads.columns // machine.isa.lanes + 40)
    tasks = machine.tasks_for(results, cycles)
    return Launch(kernel, arguments, tasks, cycles, 4 * parts.each_head, (parts.sums.buffer,))


def _shared_arguments(heads: Heads, parts: Parts, machine: Machine) -> dict[str, Argument]:
    arguments: dict[str, Argument] = {"rows": heads.rows, "padded_rows": _padded_rows(heads), "parts": parts.each_head}
    return arguments | {"sum_pitch": _sum_pitch(heads, machine)} | ({"sums": parts.sums} if parts.sums else {})


def _height(heads: Heads) -> int:
    return divide_up(heads.group, divide_up(heads.group, _TALLEST_TILE))


def _padded_rows(heads: Heads) -> int:
    return round_up(heads.rows, _height(heads))


def _width(heads: Heads, machine: Machine) -> int:
    """A tile's sums and one row of values must fit the registers."""
    return machine.isa.lanes * (4 if 4 * (_height(heads) + 1) < machine.isa.registers else 2)


def _sum_pitch(heads: Heads, machine: Machine) -> int:
    return round_up(heads.columns, _width(heads, machine)) + CACHE_LINE // 4


def _result(heads: Heads, epilogue: Epilogue, machine: Machine) -> _Result:
    return _Result(epilogue, heads.core.zero_nan, fixed_or_none(heads.columns), _width(heads, machine))


def _cycles(heads: Heads, machine: Machine) -> float:
    values = heads.depth + heads.columns
    for_a_key = heads.rows * (values // machine.isa.lanes + 2) + values * heads.v.dtype.itemsize // _BYTES_PER_CYCLE
    return heads.outers * (heads.length * for_a_key + 300)
