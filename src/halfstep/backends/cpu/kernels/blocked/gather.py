"""Rows of a table in blocks, read from the panels that a product reads. A bad index is treated as in any gather."""

from dataclasses import dataclass

from llvmlite import ir

from halfstep.backends.cpu.codegen.code import Value, llvm_type
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.blocked.packing import Packing
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue
from halfstep.backends.cpu.kernels.gather import checked_index
from halfstep.backends.cpu.launch import KernelCode
from halfstep.layers.tensor import F32, I32, I64, U8


@dataclass(frozen=True)
class BlockedTake:
    packing: Packing
    zero: int
    indices: Access
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        packing, outer, decoded = self.packing, code.value(0, I64), code.scratch.of(F32)
        raw = ir.Constant(llvm_type(I32, packing.fields), list(range(32 - packing.bits, -1, -packing.bits)))
        to_top, down = Value(code, raw, I32, packing.fields), 32 - packing.bits
        for row in code.my_range("rows"):
            index = checked_index(code, self.indices.at(code, outer, row).load())
            panel = code.pointer("weights", U8) + index // packing.columns * packing.panel_bytes
            column = index % packing.columns
            for block in code.range(packing.blocks):
                record = panel + block * packing.record_bytes
                zero = packing.zero_point(record, column) if packing.has_zero_points else self.zero
                scale = packing.scale(record, column)
                for word in code.range(packing.words):
                    tops = packing.word(record, word, column=column) << to_top
                    levels = convert(tops.shifted_right(down) if packing.is_signed else tops >> down, F32)
                    (decoded + block * packing.block + word * packing.fields).store((levels - zero) * scale)
            for lane, span in code.spans(code.number("length"), code.isa.lanes):
                self.epilogue.along(code, outer, lane, span).row(row, (decoded + lane).load(span))
