"""The innermost loop of every matrix product, and the small part of it that differs between instruction sets.

A tile is MR rows of A against a panel of NR columns of B. A panel is packed [K / depth][NR][depth], where depth is
how many products one instruction adds into a lane.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from halfstep.backends.cpu.code import Code, Pointer, Span, Value, Variable, llvm_type
from halfstep.backends.cpu.convert import bfloat_type, convert
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.launch import round_up
from halfstep.layers.tensor import BF16, BYTES, F32, I8, I16, I32, U8

_CACHE_LINE = 64


class Tile(NamedTuple):
    rows: int
    columns: int


class Left(NamedTuple):
    """The rows of A. Each is `taps` runs of `run` values, which start at `tap_offsets` from the row's pointer.

    Rows that are evenly spaced, with one run each, say so with a `pitch`.
    """

    row: Callable[[int], Pointer]
    run: Value
    pitch: Value | None = None
    taps: Value | int = 1
    tap_offsets: Pointer | None = None


class Right(NamedTuple):
    """A panel of B. While it is read, `ahead` is prefetched, moving on one `spread`th as fast."""

    panel: Pointer
    columns: int
    ahead: Pointer | None = None
    spread: Value | None = None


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

    def needs_staging(self, dtype: np.dtype) -> bool:
        return dtype != self.left

    def tiles(self, isa: Isa) -> list[Tile]:
        """The best first. A tile's sums, one row of B and a broadcast of A must all fit the registers."""
        shapes = ((6, 4), (8, 3), (10, 2), (7, 2), (5, 4), (10, 1)) if isa.registers == 32 else ((6, 2), (4, 3), (8, 1))
        spare = isa.registers - (2 if self.left == I16 else 1)
        return [Tile(rows - ((rows + 1) * vectors > spare), vectors * isa.lanes) for rows, vectors in shapes]

    def heights(self, tile: Tile) -> list[int]:
        """Shorter tiles for the last rows."""
        return [1, tile.rows // 2, tile.rows]

    def begin(self, code: Code) -> None:
        """Called at the start of a task."""

    def end(self, code: Code) -> None:
        """Called at the end of a task."""

    def multiply(
        self,
        tile: Tile,
        a: Left,
        b: Right,
        sums: Pointer,
        pitch: Value | int,
        start: Pointer | None = None,
        unroll: int = 1,
    ) -> None:
        """sums[MR][pitch] = start + A @ B. `unroll` divides the number of steps in a run."""
        code, lanes = sums.code, sums.code.isa.lanes
        columns = range(0, tile.columns, lanes)
        first = [(start + j).load(Span(lanes)) if start else code.value(0, self.sums).spread(lanes) for j in columns]
        c = [[Variable(each) for each in first] for _ in range(tile.rows)]
        rows = [a.row(i) for i in range(tile.rows)]
        prefetch = Prefetcher(b, unroll * self.depth, lines_per_prefetch=4)

        for tap in code.range(a.taps):
            offset = a.tap_offsets[tap] if a.tap_offsets else code.value(0, tap.dtype)
            for k in code.range(0, a.run, unroll * self.depth):
                prefetch.step()
                for step in range(0, unroll * self.depth, self.depth):
                    packed = b.panel + (tap * a.run + k) * b.columns + step * b.columns
                    b_row = [(packed + j * self.depth).load(Span(lanes * self.depth)) for j in columns]
                    for row, c_row in zip(rows, c, strict=True):
                        a_value = self._broadcast(row + (offset + k) + step)
                        for c_value, b_value in zip(c_row, b_row, strict=True):
                            c_value.set(_MULTIPLY_ADD[self.name](c_value.get(), a_value, b_value))
        for i, c_row in enumerate(c):
            for j, c_value in zip(columns, c_row, strict=True):
                (sums + pitch * i + j).store(c_value.get())

    def _broadcast(self, a: Pointer) -> Value:
        return a.of(self.sums if self.depth == 1 else I32).load().spread(a.code.isa.lanes).bits_as(self.left)


class Prefetcher:
    """Brings the next panel in from memory while the tiles of this one are computed, a share for each tile."""

    def __init__(self, b: Right, k_per_step: int, lines_per_prefetch: int) -> None:
        self._ahead = b.ahead
        if b.ahead and b.spread:
            step_bytes = k_per_step * b.columns * b.panel.dtype.itemsize
            self._count = max(1, step_bytes // _CACHE_LINE // lines_per_prefetch)
            self._stride = b.panel.code.value(step_bytes // self._count, b.spread.dtype) // b.spread
            self._offset = Variable(self._stride * 0)

    def step(self) -> None:
        if self._ahead:
            for _ in range(self._count):
                (self._ahead.of(U8) + self._offset.get()).prefetch(level=2)
                self._offset.set(self._offset.get() + self._stride)


def _dot_bytes(c: Value, a: Value, b: Value) -> Value:
    return c.like(c.code.call(f"llvm.x86.avx512.vpdpbusd.{32 * c.width}", c.raw.type, c, a, b))


def _dot_pairs(c: Value, a: Value, b: Value) -> Value:
    """Bytes are widened to 16 bits first, as vpmaddubsw would saturate."""
    b, isa = convert(b, I16), c.code.isa
    if isa.has("avx2"):
        name = "llvm.x86.avx512.pmaddw.d.512" if c.width == 16 and isa.has("avx512bw") else "llvm.x86.avx2.pmadd.wd"
        return c + c.like(c.code.call(name, c.raw.type, a, b))
    products = convert(a, I32) * convert(b, I32)
    return c + (products.lanes(range(0, a.width, 2)) + products.lanes(range(1, a.width, 2)))


def _dot_bfloats(c: Value, a: Value, b: Value) -> Value:
    pairs = (c.code.builder.bitcast(each.raw, bfloat_type(each.width)) for each in (a, b))
    return c.like(c.code.call("llvm.x86.avx512bf16.dpbf16ps.512", c.raw.type, c, *pairs))


_MULTIPLY_ADD: dict[str, Callable[[Value, Value, Value], Value]] = {
    "f32": lambda c, a, b: a.times_plus(b, c),
    "u8s8": _dot_bytes,
    "s16s8": _dot_pairs,
    "bf16": _dot_bfloats,
}


@dataclass(frozen=True)
class TileProduct(Product):
    """AMX: up to four 16 x 16 blocks of sums in tile registers 0 to 3, A in 4 and 5, and B in 6 and 7."""

    instruction: str = ""

    @property
    def k_multiple(self) -> int:
        return 16 * self.depth

    def needs_staging(self, dtype: np.dtype) -> bool:
        return True

    def tiles(self, isa: Isa) -> list[Tile]:
        return [Tile(32, 32), Tile(32, 16)]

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

    def multiply(
        self,
        tile: Tile,
        a: Left,
        b: Right,
        sums: Pointer,
        pitch: Value | int,
        start: Pointer | None = None,
        unroll: int = 1,
    ) -> None:
        code = sums.code
        assert a.pitch is not None

        def on_tiles(
            name: str, registers: Sequence[int], memory: Pointer | None = None, stride: Value | int = 0
        ) -> None:
            place = [memory, code.value(stride, a.run.dtype) * memory.dtype.itemsize] if memory else []
            code.call(f"llvm.x86.{name}", ir.VoidType(), *map(ir.IntType(8), registers), *place)

        blocks = [(i, j) for i in range(tile.rows // 16) for j in range(tile.columns // 16)]
        for i, j in blocks:
            on_tiles("tileloadd64" if start else "tilezero", [2 * i + j], start and start + 16 * j)
        first_row, prefetch = a.row(0), Prefetcher(b, self.k_multiple, lines_per_prefetch=2)
        for k in code.range(0, a.run, self.k_multiple):
            for i, j in blocks:
                if j == 0:
                    on_tiles("tileloadd64", [4 + i], first_row + a.pitch * (16 * i) + k, a.pitch)
                if i == 0:
                    on_tiles(
                        "tileloadd64", [6 + j], b.panel + k * b.columns + 16 * j * self.depth, b.columns * self.depth
                    )
                on_tiles(self.instruction, [2 * i + j, 4 + i, 6 + j])
            prefetch.step()
        for i, j in blocks:
            on_tiles("tilestored64", [2 * i + j], sums + pitch * (16 * i) + 16 * j, pitch)


FLOAT = Product("f32", F32, F32, F32, 1, 2)
_PAIRS = Product("s16s8", I16, I8, I32, 2, 3)
_VNNI = Product("u8s8", U8, I8, I32, 4, 8)
_BFLOAT = Product("bf16", BF16, BF16, F32, 2, 4)
_AMX_BYTES = TileProduct("u8s8tile", U8, I8, I32, 4, 32, "tdpbusd")
_AMX_BFLOAT = TileProduct("bf16tile", BF16, BF16, F32, 2, 16, "tdpbf16ps")


def products_for(left: np.dtype, right: np.dtype, isa: Isa) -> list[Product]:
    """The ways to multiply two types, the likeliest to be fastest first."""
    if left in BYTES:
        in_registers = _VNNI if isa.has("avx512vnni") or isa.has("avxvnni") else _PAIRS
        return [_AMX_BYTES, in_registers] if isa.has("amx-int8") else [in_registers]
    if left == right == BF16 and isa.has("avx512bf16"):
        return [_AMX_BFLOAT if isa.has("amx-bf16") else _BFLOAT]
    return [FLOAT]


def staged_pitch(k: int, product: Product) -> int:
    """An odd number of cache lines, so that rows spread over the cache's sets, with room for a vector past the end."""
    lines = round_up(k, product.k_multiple) * product.left.itemsize // _CACHE_LINE + 1
    return (lines | 1) * _CACHE_LINE // product.left.itemsize
