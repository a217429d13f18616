"""The innermost loop of every GEMM, and the small part of it that differs between instruction sets.

A tile is MR rows of A against a panel of NR columns of B. A panel is packed [K / depth][NR][depth], where depth is
how many products one instruction adds into a lane.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from halfstep.backends.cpu.codegen.code import Code, Pointer, Span, Value, Variable, joined
from halfstep.backends.cpu.codegen.convert import bfloat_type, convert
from halfstep.backends.cpu.isa import Isa
from halfstep.ir.sizes.arithmetic import round_up, upper_bound
from halfstep.layers.tensor import BF16, BYTES, F16, F32, I8, I16, I32, I64, U8

_MOST_UNROLLED = 128  # A run of K with no more multiplies than this is unrolled whole.
STRETCH = 96  # Values of K that a long sum adds up from zero. It is a multiple of every turn of the loop.
_LONGEST_PLAIN_SUM = 128
# Rows and vectors, by the number of vector registers.
_TILE_SHAPES = {
    32: ((6, 4), (8, 3), (10, 2), (7, 2), (14, 2), (5, 4), (14, 1), (12, 1), (10, 1)),
    16: ((6, 2), (4, 3), (10, 1)),
}


class Tile(NamedTuple):
    rows: int
    columns: int


class Left(NamedTuple):
    """The rows of A. Each is `taps` runs of `run` values, which start at `tap_offsets` from the row's pointer.

    AMX takes them 16 at a time, `pitch` apart: from row 0, and from row `split`. Any between are dropped.
    """

    row: Callable[[Value | int], Pointer]
    run: Value
    pitch: Value | None = None
    taps: Value | int = 1
    tap_offsets: Pointer | None = None
    split: Value | int = 16


class Ahead(NamedTuple):
    """Bytes to bring in from memory during a tile: from `start`, `per_value` of them for each value of K."""

    start: Pointer
    per_value: Value
    lines: int
    """How many cache lines each turn of the loop asks for."""

    @staticmethod
    def shared(panel: Pointer, k: Value, columns: int, tiles: Value, lines: int = 1) -> Callable[[Value], "Ahead"]:
        """Each of the tiles that use one panel fetches its share of another."""
        per_value = (tiles + (columns * panel.dtype.itemsize - 1)) // tiles
        return lambda tile: Ahead(panel.of(U8) + tile * k * per_value, per_value, lines)


class Right(NamedTuple):
    panel: Pointer
    columns: int
    ahead: Ahead | None = None


class Sums(NamedTuple):
    """target[MR][pitch] = start + A @ B. Where the multiplier is a unit of its own, each step also runs `meanwhile`."""

    target: Pointer
    pitch: Value | int
    start: Pointer | None = None
    start_pitch: Value | int = 0
    meanwhile: Callable[[], None] | None = None
    in_stretches: bool = False
    adjusted: Callable[[int, int, Value], Value] | None = None
    """What to store for the sums of a row, from a column on."""


class Step(NamedTuple):
    """One step along K: where it starts in each row of A and in the panel, and which it is of the steps in a turn."""

    rows: list[Pointer]
    b: Right
    number: int
    in_turn: int


class _Subtotals:
    """Takes the sums out of their registers after each stretch of K, as short chains of additions round less.

    Until the first stretch ends, every total is one shared vector of zeros. To clear them all would stall a tile
    behind the stores of the last one's epilogue.
    """

    def __init__(self, code: Code, sums: list[Variable], have_starts: bool, stretch: int) -> None:
        self._code, self._sums, self._span, self._stretch = code, sums, Span(code.isa.lanes), stretch
        self._zeros = code.stack(F32, (1 + len(sums)) * code.isa.lanes)
        self._zeros.store(code.value(0, F32), self._span)
        self._pitch, self._added = (Variable(code.value(0, I64)) for _ in range(2))
        if have_starts:
            self._set_aside()

    def turns(self, run: Value, step: int) -> Iterator[Value]:
        """The loop over a run. Short runs add up to a stretch."""
        for first in self._code.range(0, run, self._stretch):
            with self._code.when(self._added.get() >= self._stretch):
                self._set_aside()
            end = (first + self._stretch).at_most(run)
            yield from self._code.range(first, end, step)
            self._added.set(self._added.get() + (end - first))

    def give_back(self) -> None:
        for each, total in zip(self._sums, self._totals(), strict=True):
            each.set(total)

    def _totals(self) -> Iterator[Value]:
        place = self._zeros
        for each in self._sums:
            place += self._pitch.get()
            yield place.load(self._span) + each.get()

    def _set_aside(self) -> None:
        code = self._code
        for index, (each, total) in enumerate(zip(self._sums, self._totals(), strict=True), 1):
            (self._zeros + index * total.width).store(total)
            each.set(code.value(0, F32))
        self._pitch.set(code.value(code.isa.lanes, I64))
        self._added.set(code.value(0, I64))


@dataclass(frozen=True)
class Microkernel:
    """Multiplies in vector registers, with one multiply-add instruction. `left` and `right` are A's and B's types."""

    name: str
    left: np.dtype
    right: np.dtype
    sums: np.dtype
    depth: int
    macs_per_lane_cycle: float

    @property
    def k_multiple(self) -> int:
        """The values of K in a step."""
        return self.depth

    @property
    def stretch(self) -> int:
        return STRETCH

    def needs_staging(self, dtype: np.dtype, run: int) -> bool:
        """A run is read in whole groups. Zero weights cancel the bytes past its end, but not a float that is NaN."""
        return dtype != self.left or (dtype not in BYTES and run % self.depth > 0)

    def sums_in_stretches(self, dtype: np.dtype, k: int) -> bool:
        """Values of a narrower type have been rounded by far more than their sum will be."""
        return dtype == F32 and upper_bound(k) > _LONGEST_PLAIN_SUM * self.depth

    def adds_apart(self, isa: Isa) -> bool:
        """Whether products pass through a register of their own on the way to the sums."""
        return self.left == I16 and not (isa.has("avx512vnni") or isa.has("avxvnni"))

    def columns_in_vector(self, isa: Isa) -> int:
        return isa.lanes

    def padded_run(self, run: int) -> int:
        """The length of a run that is read where it lies, and so of its packed weights."""
        return round_up(run, self.k_multiple)

    def padded_weights(self, weights: np.ndarray, run: int) -> np.ndarray:
        """With the last axis made that long."""
        missing = run - weights.shape[-1]
        return np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, missing)]) if missing else weights

    def tiles(self, isa: Isa) -> list[Tile]:
        """The best first. A tile's sums, one row of B and a broadcast of A must all fit the registers."""
        shapes = _TILE_SHAPES[isa.registers]
        spare = isa.registers - (2 if self.adds_apart(isa) else 1)
        return [Tile(rows - ((rows + 1) * vectors > spare), vectors * isa.lanes) for rows, vectors in shapes]

    def heights(self, tile: Tile) -> list[int]:
        """Shorter tiles for the last rows."""
        return [1, tile.rows // 2, tile.rows]

    def unroll_for(self, steps: int, tile: Tile, isa: Isa) -> int:
        """Enough steps in each turn of the loop to hide its overhead. Unrolled integer adds are regrouped and spill."""
        vectors = tile.rows * tile.columns // self.columns_in_vector(isa)
        if not self.adds_apart(isa) and steps * vectors <= _MOST_UNROLLED:
            return steps
        most = 1 if vectors >= 20 or self.adds_apart(isa) else 2 if vectors > 12 else 4
        return next(each for each in range(most, 0, -1) if steps % each == 0)

    def multiply_add(self, c: Value, a: Value, b: Value) -> Value:
        return _MULTIPLY_ADD[self.name](c, a, b)

    def unloaded_step(self, c: Value, a: Value, b: Value) -> Value:
        """A step's arithmetic for one vector of sums, on one register of each side, to find the processor's peak."""
        return self.multiply_add(c, a, b)

    def begin(self, code: Code) -> None:
        """Called at the start of a task."""

    def end(self, code: Code) -> None:
        """Called at the end of a task."""

    def multiply(self, tile: Tile, a: Left, b: Right, sums: Sums, unroll: int = 1) -> None:
        """`unroll` divides the number of steps in a run."""
        code, lanes = b.panel.code, b.panel.code.isa.lanes
        columns, step_size = range(0, tile.columns, self.columns_in_vector(code.isa)), self.k_multiple * b.columns
        zeros = code.value(0, self.sums).spread(lanes)
        starts = [sums.start and sums.start + sums.start_pitch * i for i in range(tile.rows)]
        c = [[Variable(self._start(start + j) if start else zeros) for j in columns] for start in starts]
        rows = [a.row(i) for i in range(tile.rows)]
        read, fetched = Variable(code.value(0, I64)), Variable(code.value(0, I64))
        every_sum = [each for c_row in c for each in c_row]
        subtotals = _Subtotals(code, every_sum, sums.start is not None, self.stretch) if sums.in_stretches else None
        turns = subtotals.turns if subtotals else partial(code.range, 0)
        turn_length = unroll * self.k_multiple
        is_whole = getattr(a.run.raw, "constant", None) == turn_length
        if b.ahead:
            share = b.ahead.per_value * turn_length
            lines = [b.ahead.start + (share * line // b.ahead.lines if line else 0) for line in range(b.ahead.lines)]

        for tap in code.range(a.taps):
            offset = a.tap_offsets[tap] if a.tap_offsets else code.value(0, I64)
            for turn in turns(a.run, turn_length) if subtotals or not is_whole else [code.value(0, I64)]:
                k = offset + turn
                if b.ahead:
                    for line in lines:
                        (line + fetched.get()).prefetch()
                    fetched.set(fetched.get() + share)
                for index in range(unroll):
                    packed = Right(b.panel + read.get() + index * step_size, b.columns)
                    self._step(c, Step([row + k for row in rows], packed, index, unroll))
                read.set(read.get() + unroll * step_size)
        if subtotals:
            subtotals.give_back()
        self._store([[each.get() for each in c_row] for c_row in c], sums)

    def _start(self, start: Pointer) -> Value:
        return start.load(Span(start.code.isa.lanes))

    def _step(self, c: list[list[Variable]], step: Step, group: int = 0) -> None:
        """A step may have several groups of `depth` values. This adds the products of one."""
        b_row = self._row_of_b(step.b, group, len(c[0]))
        for row, c_row in zip(step.rows, c, strict=True):
            a_value = self._broadcast(row + group * self.depth, step.number, step.in_turn)
            for c_value, b_value in zip(c_row, b_row, strict=True):
                c_value.set(self.multiply_add(c_value.get(), a_value, b_value))
            row.code.keep_order()

    def _row_of_b(self, b: Right, group: int, vectors: int) -> list[Value]:
        width = self.columns_in_vector(b.panel.code.isa) * self.depth
        return [(b.panel + group * b.columns * self.depth + j * width).load(Span(width)) for j in range(vectors)]

    def _broadcast(self, a: Pointer, step: int, steps: int) -> Value:
        group = (a + step * self.k_multiple).of(self.sums if self.depth == 1 else I32).load()
        return group.spread(a.code.isa.lanes).bits_as(self.left)

    def _store(self, c: list[list[Value]], sums: Sums) -> None:
        for i, c_row in enumerate(c):
            for j, c_value in enumerate(c_row):
                column = j * c_value.width
                result = sums.adjusted(i, column, c_value) if sums.adjusted else c_value
                (sums.target + sums.pitch * i + column).store(result)


@dataclass(frozen=True)
class FoldedMicrokernel(Microkernel):
    """For few columns: each takes `fold` lanes, which share out K and are added up at the end.

    That fills a vector that they would not, or spreads them over two, so that each load of A serves two multiplies.

    A run's last `singles` floats make no whole group. Each meets its weight in `depth` equal parts, in an unrolled run.
    """

    vectors: int = 1
    singles: int = 0

    @staticmethod
    def ways(plain: Microkernel, columns: int, isa: Isa) -> list["FoldedMicrokernel"]:
        """Those in which so many columns take one vector or two."""
        counts = {fold: math.ceil(columns * fold / isa.lanes) for fold in (4, 2)}
        types, rate = (plain.left, plain.right, plain.sums), plain.macs_per_lane_cycle
        return [
            FoldedMicrokernel(f"{plain.name}x{fold}", *types, plain.depth * fold, rate * fold / count, count)
            for fold, count in sorted(counts.items(), key=lambda each: each[1])
            if count <= 2
        ]

    @property
    def fold(self) -> int:
        return self.depth * self.left.itemsize // self.sums.itemsize

    def needs_staging(self, dtype: np.dtype, run: int) -> bool:
        return dtype != self.left

    def columns_in_vector(self, isa: Isa) -> int:
        return isa.lanes // self.fold

    def padded_run(self, run: int) -> int:
        return round_up(run + self.singles * (self.depth - 1), self.depth)

    def padded_weights(self, weights: np.ndarray, run: int) -> np.ndarray:
        if not self.singles:
            return super().padded_weights(weights, run)
        groups, singles = np.split(weights, [weights.shape[-1] - self.singles], axis=-1)
        return np.concatenate([groups, np.repeat(singles / self.depth, self.depth, axis=-1)], axis=-1)

    def tiles(self, isa: Isa) -> list[Tile]:
        heights = (14, 12, 8) if isa.registers == 32 else (12, 7) if self.vectors == 1 else (6, 4)
        return [Tile(rows, self.vectors * self.columns_in_vector(isa)) for rows in heights]

    def unroll_for(self, steps: int, tile: Tile, isa: Isa) -> int:
        return steps if self.singles else super().unroll_for(steps, tile, isa)

    def multiply_add(self, c: Value, a: Value, b: Value) -> Value:
        return _MULTIPLY_ADD[self.name.partition("x")[0]](c, a, b)

    def _start(self, start: Pointer) -> Value:
        """In the first of each column's lanes."""
        lanes, columns = start.code.isa.lanes, self.columns_in_vector(start.code.isa)
        return start.load(Span(columns)).lanes(
            [columns if lane % self.fold else lane // self.fold for lane in range(lanes)]
        )

    def _broadcast(self, a: Pointer, step: int, steps: int) -> Value:
        lanes, groups = a.code.isa.lanes, steps - self.singles
        if step >= groups:
            return a[groups * self.depth + step - groups].spread(lanes)
        pairs = (a + step * self.depth).of(I64).load(Span(self.fold // 2))
        return pairs.lanes([lane % pairs.width for lane in range(lanes // 2)]).bits_as(self.left)

    def _store(self, c: list[list[Value]], sums: Sums) -> None:
        """Whole rows lie end to end, so every `fold` vectors make one."""
        width = len(c[0]) * c[0][0].width // self.fold
        stretches = [[each for row in c for each in row]] if width == sums.pitch else c
        for i, c_row in enumerate(stretches):
            for first in range(0, len(c_row), self.fold):
                totals = joined(c_row[first : first + self.fold])
                for _ in range(self.fold.bit_length() - 1):
                    totals = totals.lanes(range(0, totals.width, 2)) + totals.lanes(range(1, totals.width, 2))
                (sums.target + sums.pitch * i + first * c_row[0].width // self.fold).store(totals)


def _dot_bytes(c: Value, a: Value, b: Value) -> Value:
    return c.like(c.code.call(f"llvm.x86.avx512.vpdpbusd.{32 * c.width}", c.raw.type, c, a, b))


def _dot_signed_bytes(c: Value, a: Value, b: Value) -> Value:
    return c.like(c.code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", c.raw.type, c, a, b))


def _dot_pairs(c: Value, a: Value, b: Value) -> Value:
    """Bytes are widened to 16 bits first, as vpmaddubsw would saturate."""
    isa = c.code.isa
    if isa.has("neon"):
        (first, second), b = _pair_of(a), convert(_unzipped(b), I16)
        for value, half in ((first, b.lanes(range(4))), (second, b.lanes(range(4, 8)))):
            c += c.like(c.code.call("llvm.aarch64.neon.smull.v4i32", c.raw.type, half, value.lanes(range(4))))
        return c
    b = convert(b, I16)
    if isa.has("avx2"):
        name = "llvm.x86.avx512.pmaddw.d.512" if c.width == 16 and isa.has("avx512bw") else "llvm.x86.avx2.pmadd.wd"
        return c + c.like(c.code.call(name, c.raw.type, a, b))
    products = convert(a, I32) * convert(b, I32)
    return c + (products.lanes(range(0, a.width, 2)) + products.lanes(range(1, a.width, 2)))


def _dot_words(c: Value, a: Value, b: Value) -> Value:
    if WORDS.adds_apart(c.code.isa):
        return _dot_pairs(c, a, b)
    return c.like(c.code.call(f"llvm.x86.avx512.vpdpwssd.{32 * c.width}", c.raw.type, c, a, b))


def _dot_halves(c: Value, a: Value, b: Value) -> Value:
    """FMLAL multiplies FP16 values exactly, and sums in FP32."""
    a, b = (each.like(c.code.builder.bitcast(each.raw, ir.VectorType(ir.HalfType(), 8))) for each in (a, b))
    for name, value in zip(("fmlal", "fmlal2"), _pair_of(a), strict=True):
        c = c.like(c.code.call(f"llvm.aarch64.neon.{name}.v4f32.v8f16", c.raw.type, c, _unzipped(b), value))
    return c


def _pair_of(a: Value) -> tuple[Value, Value]:
    """Each value of a broadcast pair in all lanes, which NEON's multiplies take from one lane at no cost."""
    return a.lanes([0] * 8), a.lanes([1] * 8)


def _unzipped(b: Value) -> Value:
    """The first of each column's pair, and then the second. All of a tile's rows share the shuffle."""
    return b.lanes([0, 2, 4, 6, 1, 3, 5, 7])


def _dot_bfloats(c: Value, a: Value, b: Value) -> Value:
    pairs = (c.code.builder.bitcast(each.raw, bfloat_type(each.width)) for each in (a, b))
    return c.like(c.code.call("llvm.x86.avx512bf16.dpbf16ps.512", c.raw.type, c, *pairs))


_MULTIPLY_ADD: dict[str, Callable[[Value, Value, Value], Value]] = {
    "f32": lambda c, a, b: a.times_plus(b, c),
    "u8s8": _dot_bytes,
    "s8s8": _dot_signed_bytes,
    "s16s8": _dot_pairs,
    "s16s16": _dot_words,
    "bf16": _dot_bfloats,
    "f16": _dot_halves,
}


FLOAT = Microkernel("f32", F32, F32, F32, 1, 2)
PAIRS = Microkernel("s16s8", I16, I8, I32, 2, 3)
WORDS = Microkernel("s16s16", I16, I16, I32, 2, 4)
VNNI = Microkernel("u8s8", U8, I8, I32, 4, 8)
NEON_DOT = Microkernel("s8s8", I8, I8, I32, 4, 8)
HALF = Microkernel("f16", F16, F16, F32, 2, 2)
BFLOAT = Microkernel("bf16", BF16, BF16, F32, 2, 4)
