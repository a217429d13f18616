"""The one layout in which every kernel reads weights in blocks.

A panel has a few vectors of columns, and a record for each block. A record has the block's words of levels, each for
all the panel's columns side by side, then the columns' scales, and then their zero points if there are any.
"""

from dataclasses import dataclass

import numpy as np

from halfstep.backends.cpu.codegen.code import SCALAR, Pointer, Span, Value
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.weights import CpuWeights
from halfstep.ir.blocks import bits_of
from halfstep.ir.nibbles import INT4, paired_rows
from halfstep.ir.onnx.mapped import reading
from halfstep.ir.sizes.arithmetic import divide_up, round_up
from halfstep.layers.kinds import Blocked, Layer
from halfstep.layers.tensor import F32, I8, I32, U8, identity_of

_PACKED_AT_ONCE = 1 << 19  # Bytes, so that packing stays in cache.


@dataclass(frozen=True)
class Packing:
    """Levels are unsigned, or with `is_signed` are signed bytes.

    So are zero points. Those of 4 bits share a byte with the column that is half a panel further on.
    """

    bits: int
    block: int
    blocks: int
    columns: int
    scales: np.dtype
    has_zero_points: bool
    is_signed: bool

    @staticmethod
    def of(layer: Layer, isa: Isa) -> "Packing":
        assert isinstance(layer.core, Blocked)
        _, levels, scales, *zero_points = layer.inputs
        bits, columns = bits_of(levels.dtype), isa.lanes * (4 if isa.has("neon") else 2)
        is_signed = bits == 8 and isa.has("dotprod")
        return Packing(bits, layer.core.block, scales.shape[1], columns, scales.dtype, bool(zero_points), is_signed)

    @property
    def fields(self) -> int:
        """The levels in a word."""
        return 32 // self.bits

    @property
    def words(self) -> int:
        """Those of one column in a block."""
        return self.block // self.fields

    @property
    def scales_at(self) -> int:
        return 4 * self.words * self.columns

    @property
    def zero_points_at(self) -> int:
        return self.scales_at + self.columns * self.scales.itemsize

    @property
    def record_bytes(self) -> int:
        return self.zero_points_at + self.columns * self.bits // 8 * self.has_zero_points

    @property
    def panel_bytes(self) -> int:
        return self.blocks * self.record_bytes

    def stored_zero(self, levels: np.dtype) -> int:
        """What a level of zero is packed as."""
        return (1 << self.bits - 1) * ((levels in (INT4, I8)) - self.is_signed)

    def word(self, record: Pointer, index: Value | int, span: Span = SCALAR, column: Value | int = 0) -> Value:
        return (record.of(I32) + index * self.columns + column).load(span)

    def scale(self, record: Pointer, column: Value | int, span: Span = SCALAR) -> Value:
        return convert(((record + self.scales_at).of(self.scales) + column).load(span), F32)

    def zero_point(self, record: Pointer, column: Value | int, span: Span = SCALAR, dtype: np.dtype = F32) -> Value:
        start, half = (record + self.zero_points_at).of(I8 if self.is_signed else U8), self.columns // 2
        if self.bits == 8:
            return convert((start + column).load(span), dtype)
        shift = column // half * 4
        pairs = convert((start + column % half).load(span), I32)
        return convert((pairs >> (convert(shift, I32) if isinstance(shift, Value) else shift)) & 0x0F, dtype)


def packed_weights(layer: Layer, packing: Packing, weights: CpuWeights) -> np.ndarray:
    """[panels, blocks, record]. A table that a gather and a product both read is packed once."""
    levels, *others = (tensor.array for tensor in layer.inputs[1:])

    def pack() -> np.ndarray:
        panels = weights.allocate((divide_up(len(levels), packing.columns), packing.blocks, packing.record_bytes), U8)
        step = divide_up(_PACKED_AT_ONCE, packing.panel_bytes)
        with reading(others):
            for first in range(0, len(panels), step):
                _pack_panels(panels[first : first + step], first * packing.columns, packing, levels, *others)
        return panels

    return weights.hold(levels, (packing, *map(identity_of, others)), pack)


def _pack_panels(
    panels: np.ndarray,
    first: int,
    packing: Packing,
    levels: np.ndarray,
    scales: np.ndarray,
    zero_points: np.ndarray | None = None,
) -> None:
    """From the row `first` of the weights on."""
    rows = slice(first, min(first + len(panels) * packing.columns, len(levels)))
    sign_bit = np.uint8(abs(packing.stored_zero(levels.dtype)))

    def place(values: np.ndarray, start: int, end: int, dtype: np.dtype) -> None:
        width = (end - start) * packing.blocks // packing.columns // values.itemsize
        if values.shape != (whole := (round_up(len(values), packing.columns), width)):
            values = np.pad(values, [(0, size - given) for size, given in zip(whole, values.shape, strict=True)])
        source = np.ascontiguousarray(values).view(dtype).reshape(len(panels), packing.columns, packing.blocks, -1)
        target = panels[..., start:end].view(dtype).reshape(len(panels), packing.blocks, -1, packing.columns)
        target[...] = source.transpose(0, 2, 3, 1)

    if packing.bits == 4:
        place(paired_rows(levels, rows.start, rows.stop) ^ (sign_bit | sign_bit << 4), 0, packing.scales_at, I32)
    else:
        place(levels[rows].view(U8) ^ sign_bit, 0, packing.scales_at, I32)
    place(scales[rows], packing.scales_at, packing.zero_points_at, packing.scales)
    if zero_points is not None:
        stored = zero_points[rows].view(U8) & np.uint8(2**packing.bits - 1) ^ sign_bit
        stored = np.pad(stored, ((0, -len(stored) % packing.columns), (0, 0)))
        halves = stored.reshape(len(panels), 8 // packing.bits, -1, packing.blocks)
        joined = halves[:, 0] | halves[:, 1] << 4 if packing.bits == 4 else halves[:, 0]
        panels[..., packing.zero_points_at :] = joined.transpose(0, 2, 1)
