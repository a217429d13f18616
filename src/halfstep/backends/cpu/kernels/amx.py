"""The GEMM microkernel for AMX's tile unit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Code, Pointer, Value, llvm_type
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.kernels.microkernel import Left, Microkernel, Right, Sums, Tile
from halfstep.layers.tensor import BF16, F32, I8, I32, I64, U8


@dataclass(frozen=True)
class AmxMicrokernel(Microkernel):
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

    def unroll_for(self, steps: int, tile: Tile, isa: Isa) -> int:
        return 1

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
                        (b.ahead.start + line).prefetch()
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


AMX_BYTES = AmxMicrokernel("u8s8tile", U8, I8, I32, 4, 32, "tdpbusd")
AMX_BFLOAT = AmxMicrokernel("bf16tile", BF16, BF16, F32, 2, 16, "tdpbf16ps")
