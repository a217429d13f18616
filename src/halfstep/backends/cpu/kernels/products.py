"""The innermost loop of every matrix product, and the small part of it that differs between instruction sets.

A tile is MR rows of A against a panel of NR columns of B. A panel is packed [K / depth][NR][depth], where depth is
how many products one instruction adds into a lane.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from halfstep.backends.cpu.code import CACHE_LINE, Code, Pointer, Span, Value, Variable, joined, llvm_type
from halfstep.backends.cpu.convert import bfloat_type, convert
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.launch import round_up
from halfstep.layers.tensor import BF16, BYTES, F16, F32, I8, I16, I32, I64, U8

# Rows and vectors, by the number of vector registers.
_TILE_SHAPES = {
    32: ((6, 4), (8, 3), (10, 2), (7, 2), (14, 2), (5, 4), (14, 1), (12, 1), (10, 1)),
    16: ((6, 2), (4, 3), (10, 1)),
}
_MOST_UNROLLED = 128  # Multiplies. A run with no more needs no loop.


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

    @staticmethod
    def shared(panel: Pointer, k: Value, columns: int, tiles: Value) -> Callable[[Value], "Ahead"]:
        """Each of the tiles that use one panel fetches its share of another."""
        per_value = (tiles + (columns * panel.dtype.itemsize - 1)) // tiles
        return lambda tile: Ahead(panel.of(U8) + tile * k * per_value, per_value)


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


@dataclass(frozen=True)
class Product:
    """A way to multiply in vector registers."""

    name: str
    left: np.dtype
    right: np.dtype
    sums: np.dtype
    depth: int
    macs_per_lane_cycle: float

    @property
    def k_multiple(self) -> int:
        return self.depth

    def needs_staging(self, dtype: np.dtype, run: int) -> bool:
        """A run is read in whole groups. Zero weights cancel the bytes past its end, but not a float that is NaN."""
        return dtype != self.left or (dtype not in BYTES and run % self.depth > 0)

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
        spare = isa.registers - (2 if self.left == I16 else 1)
        return [Tile(rows - ((rows + 1) * vectors > spare), vectors * isa.lanes) for rows, vectors in shapes]

    def heights(self, tile: Tile) -> list[int]:
        """Shorter tiles for the last rows."""
        return [1, tile.rows // 2, tile.rows]

    def multiply_add(self, c: Value, a: Value, b: Value) -> Value:
        return _MULTIPLY_ADD[self.name](c, a, b)

    def begin(self, code: Code) -> None:
        """Called at the start of a task."""

    def end(self, code: Code) -> None:
        """Called at the end of a task."""

    def multiply(self, tile: Tile, a: Left, b: Right, sums: Sums, unroll: int = 1) -> None:
        """`unroll` divides the number of steps in a run."""
        code, lanes = b.panel.code, b.panel.code.isa.lanes
        width = self.columns_in_vector(code.isa)
        columns, step_size = range(0, tile.columns, width), self.depth * b.columns
        zeros = code.value(0, self.sums).spread(lanes)
        starts = [sums.start and sums.start + sums.start_pitch * i for i in range(tile.rows)]
        c = [[Variable((start + j).load(Span(lanes)) if start else zeros) for j in columns] for start in starts]
        rows = [a.row(i) for i in range(tile.rows)]
        read, fetched = Variable(code.value(0, I64)), Variable(code.value(0, I64))

        is_whole = getattr(a.run.raw, "constant", None) == unroll * self.depth

        for tap in code.range(a.taps):
            offset = a.tap_offsets[tap] if a.tap_offsets else code.value(0, I64)
            for turn in code.range(0, a.run, unroll * self.depth) if not is_whole else [code.value(0, I64)]:
                k = offset + turn
                if b.ahead:
                    (b.ahead.start + fetched.get()).prefetch(level=2)
                    fetched.set(fetched.get() + b.ahead.per_value * (unroll * self.depth))
                for step in range(unroll):
                    packed = b.panel + read.get() + step * step_size
                    b_row = [(packed + j * self.depth).load(Span(width * self.depth)) for j in columns]
                    for row, c_row in zip(rows, c, strict=True):
                        a_value = self._broadcast(row + k, step, unroll)
                        for c_value, b_value in zip(c_row, b_row, strict=True):
                            c_value.set(self.multiply_add(c_value.get(), a_value, b_value))
                        code.keep_order()
                read.set(read.get() + unroll * step_size)
        self._store([[each.get() for each in c_row] for c_row in c], sums)

    def _broadcast(self, a: Pointer, step: int, steps: int) -> Value:
        group = (a + step * self.depth).of(self.sums if self.depth == 1 else I32).load()
        return group.spread(a.code.isa.lanes).bits_as(self.left)

    def _store(self, c: list[list[Value]], sums: Sums) -> None:
        for i, c_row in enumerate(c):
            for j, c_value in enumerate(c_row):
                (sums.target + sums.pitch * i + j * c_value.width).store(c_value)


@dataclass(frozen=True)
class FoldedProduct(Product):
    """For few columns: each takes `depth` lanes, which share out K and are added up at the end.

    That fills a vector that they would not, or spreads them over two, so that each load of A serves two multiplies.

    A run's last `singles` values make no whole group. Each meets its weight in `depth` equal parts, in an unrolled run.
    """

    vectors: int = 1
    singles: int = 0

    def needs_staging(self, dtype: np.dtype, run: int) -> bool:
        return False

    def columns_in_vector(self, isa: Isa) -> int:
        return isa.lanes // self.depth

    def padded_run(self, run: int) -> int:
        return run + self.singles * (self.depth - 1)

    def padded_weights(self, weights: np.ndarray, run: int) -> np.ndarray:
        groups, singles = np.split(weights, [weights.shape[-1] - self.singles], axis=-1)
        return np.concatenate([groups, np.repeat(singles / self.depth, self.depth, axis=-1)], axis=-1)

    def tiles(self, isa: Isa) -> list[Tile]:
        heights = (14, 12, 8) if isa.registers == 32 else (12, 7) if self.vectors == 1 else (6, 4)
        return [Tile(rows, self.vectors * self.columns_in_vector(isa)) for rows in heights]

    def multiply_add(self, c: Value, a: Value, b: Value) -> Value:
        return a.times_plus(b, c)

    def _broadcast(self, a: Pointer, step: int, steps: int) -> Value:
        lanes, groups = a.code.isa.lanes, steps - self.singles
        if step >= groups:
            return a[groups * self.depth + step - groups].spread(lanes)
        pairs = (a + step * self.depth).of(I64).load(Span(self.depth // 2))
        return pairs.lanes([lane % pairs.width for lane in range(lanes // 2)]).bits_as(F32)

    def _store(self, c: list[list[Value]], sums: Sums) -> None:
        """Whole rows lie end to end, so every `depth` vectors make one."""
        width = len(c[0]) * c[0][0].width // self.depth
        stretches = [[each for row in c for each in row]] if width == sums.pitch else c
        for i, c_row in enumerate(stretches):
            for first in range(0, len(c_row), self.depth):
                totals = joined(c_row[first : first + self.depth])
                for _ in range(self.depth.bit_length() - 1):
                    totals = totals.lanes(range(0, totals.width, 2)) + totals.lanes(range(1, totals.width, 2))
                (sums.target + sums.pitch * i + first * c_row[0].width // self.depth).store(totals)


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
    "bf16": _dot_bfloats,
    "f16": _dot_halves,
}


@dataclass(frozen=True)
class TileProduct(Product):
    """AMX: up to four 16 x 16 blocks of sums in tile registers 0 to 3, A in 4 and 5, and B in 6 and 7."""

    instruction: str = ""
    streams_rows: bool = True
    """Whether A passes through the first-level cache without staying, so that B can stay. Otherwise B does."""
    is_direct: bool = False
    """Whether A is read where it lies. Rows and runs are then rounded up to whole tiles, past their ends."""

    @property
    def k_multiple(self) -> int:
        return 16 * self.depth

    def needs_staging(self, dtype: np.dtype, run: int) -> bool:
        return not self.is_direct

    def tiles(self, isa: Isa) -> list[Tile]:
        return [Tile(32, 32), Tile(32, 16), Tile(32, 64)]

    def heights(self, tile: Tile) -> list[int]:
        return [16, 32]

    def begin(self, code: Code) -> None:
        palette, row_bytes, rows = [1] + [0] * 15, [64, 0] * 8 + [0] * 16, [16] * 8 + [0] * 8
        shapes = ir.GlobalVariable(code.module, llvm_type(U8, 64), "tile_shapes")
        shapes.initializer = ir.Constant(shapes.value_type, palette + row_bytes + rows)
        shapes.global_constant, shapes.linkage = True, "private"
        code.call("llvm.x86.ldtilecfg", ir.VoidType(), shapes)

    def end(self, code: Code) -> None:
        code.call("llvm.x86.tilerelease", ir.VoidType())

    def multiply(self, tile: Tile, a: Left, b: Right, sums: Sums, unroll: int = 1) -> None:
        for column in range(0, tile.columns, 32):
            part = Tile(tile.rows, min(32, tile.columns - column))
            right = Right(b.panel + column * self.depth, b.columns, None if column else b.ahead)
            self._square(
                part, a, right, sums._replace(target=sums.target + column, start=sums.start and sums.start + column)
            )

    def _square(self, tile: Tile, a: Left, b: Right, sums: Sums) -> None:
        code, firsts = b.panel.code, (0, a.split)
        assert a.pitch is not None
        blocks = [(i, j) for i in range(tile.rows // 16) for j in range(tile.columns // 16)]
        for i, j in blocks:
            start = sums.start and sums.start + code.value(firsts[i], I64) * sums.start_pitch + 16 * j
            on_tiles(code, "tileloadd64" if start else "tilezero", [2 * i + j], start, sums.start_pitch)
        rows = [a.row(first) for first in firsts[: tile.rows // 16]]
        load_a, load_b = ("tileloaddt164", "tileloadd64")[:: 1 if self.streams_rows else -1]
        for tap in code.range(a.taps):
            offset = a.tap_offsets[tap] if a.tap_offsets else 0
            for step in code.range(0, a.run, self.k_multiple):
                k = tap * a.run + step
                for i, j in blocks:
                    if j == 0:
                        on_tiles(code, load_a, [4 + i], rows[i] + offset + step, a.pitch)
                    if i == 0:
                        on_tiles(
                            code, load_b, [6 + j], b.panel + k * b.columns + 16 * j * self.depth, b.columns * self.depth
                        )
                    on_tiles(code, self.instruction, [2 * i + j, 4 + i, 6 + j])
                if b.ahead:
                    for line in code.range(
                        k * b.ahead.per_value, (k + self.k_multiple) * b.ahead.per_value, CACHE_LINE
                    ):
                        (b.ahead.start + line).prefetch(level=2)
                if sums.meanwhile:
                    sums.meanwhile()
        for i, j in blocks:
            first = code.value(firsts[i], I64)
            on_tiles(code, "tilestored64", [2 * i + j], sums.target + first * sums.pitch + 16 * j, sums.pitch)


def on_tiles(
    code: Code, name: str, registers: Sequence[int], at: Pointer | None = None, stride: Value | int = 0
) -> None:
    place = [at, code.value(stride, I64) * at.dtype.itemsize] if at else []
    code.call(f"llvm.x86.{name}", ir.VoidType(), *map(ir.IntType(8), registers), *place)


FLOAT = Product("f32", F32, F32, F32, 1, 2)
_PAIRS = Product("s16s8", I16, I8, I32, 2, 3)
VNNI = Product("u8s8", U8, I8, I32, 4, 8)
_NEON_DOT = Product("s8s8", I8, I8, I32, 4, 8)
_HALF = Product("f16", F16, F16, F32, 2, 2)
_BFLOAT = Product("bf16", BF16, BF16, F32, 2, 4)
_AMX_BYTES = TileProduct("u8s8tile", U8, I8, I32, 4, 32, "tdpbusd")
_AMX_BFLOAT = TileProduct("bf16tile", BF16, BF16, F32, 2, 16, "tdpbf16ps")


def products_for(left: np.dtype, right: np.dtype, isa: Isa) -> list[Product]:
    """The ways to multiply two types, the likeliest to be fastest first."""
    if left == I8 and isa.has("dotprod"):
        return [_NEON_DOT]
    if left in BYTES:
        in_registers = VNNI if isa.has("avx512vnni") or isa.has("avxvnni") else _PAIRS
        return [_AMX_BYTES, in_registers] if isa.has("amx-int8") else [in_registers]
    if left == right == BF16 and isa.has("avx512bf16"):
        return [_AMX_BFLOAT if isa.has("amx-bf16") else _BFLOAT]
    return [_HALF, FLOAT] if left == right == F16 and isa.has("fp16fml") else [FLOAT]


def folded_for(columns: int, isa: Isa) -> list[Product]:
    """The ways in which so many columns of floats take one vector or two."""
    counts = {depth: math.ceil(columns * depth / isa.lanes) for depth in (4, 2)}
    depths = sorted((depth for depth in counts if counts[depth] <= 2), key=lambda depth: counts[depth])
    return [
        FoldedProduct(f"f32x{depth}", F32, F32, F32, depth, 2 * depth / counts[depth], counts[depth])
        for depth in depths
    ]


def staged_pitch(k: int, product: Product) -> int:
    """An odd number of cache lines, so that rows spread over the cache's sets, with room for a vector past the end."""
    lines = round_up(k, product.k_multiple) * product.left.itemsize // CACHE_LINE + 1
    return (lines | 1) * CACHE_LINE // product.left.itemsize


def unroll_for(steps: int, product: Product, tile: Tile, isa: Isa) -> int:
    """Enough steps in each turn of the loop to hide its overhead. Unrolled integer adds get regrouped, and spill."""
    vectors = tile.rows * tile.columns // product.columns_in_vector(isa)
    if isinstance(product, FoldedProduct) and product.singles:
        return steps
    if product is not _PAIRS and steps * vectors <= _MOST_UNROLLED and not isinstance(product, TileProduct):
        return steps
    most = 1 if vectors >= 20 or product is _PAIRS else 2 if vectors > 12 else 4
    return next(each for each in range(most, 0, -1) if steps % each == 0)
