"""The ways to multiply words of levels by an input, which are all that differs between instruction sets.

An instruction adds `depth` products into each lane. It takes a part of a word: that many levels, evenly spaced, which
one shift and one mask set free. The input's values are staged in the order that this gives.
"""

from dataclasses import dataclass

import numpy as np

from halfstep.backends.cpu.codegen.code import Pointer, Value, llvm_type, opaque
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.kernels.microkernel import FLOAT, NEON_DOT, PAIRS, VNNI, Microkernel
from halfstep.layers.tensor import F32, I8, I16, I32, U8

_TWO_TO_23 = 0x4B000000  # As a float, it has units in its lowest bit.


@dataclass(frozen=True)
class Arithmetic:
    """`values` is the type in which the input is staged, and `sums` that in which a stretch of products adds up."""

    name: str
    ukernel: Microkernel
    values: np.dtype
    sums: np.dtype

    @property
    def depth(self) -> int:
        return 4 // self.values.itemsize

    @property
    def rounds(self) -> bool:
        return self.values != F32

    @property
    def ones(self) -> int:
        """A part whose levels are all 1."""
        return sum(1 << place for place in range(0, 32, 32 // self.depth))

    def parts(self, bits: int) -> int:
        return 32 // bits // self.depth

    def order(self, bits: int, count: int) -> list[int]:
        """The position along K of each of so many staged values."""
        fields, parts = 32 // bits, self.parts(bits)
        return [at - at % fields + at % fields // self.depth + at % self.depth * parts for at in range(count)]

    def part(self, word: Value, bits: int, index: int, zero_point: Value | None = None) -> Value:
        """As floats, the levels lose their zero point here. Integers leave it to the end of the block."""
        if self.parts(bits) == 1:
            return word
        mask = (2**bits - 1) * self.ones
        if zero_point is None:
            return (word >> index * bits) & mask
        # A level can stay where it is in its byte, under the exponent that makes its lowest bit a unit.
        byte, place = divmod(index * bits, 8)
        offset = (word >> 8 * byte) & (mask << place) | (_TWO_TO_23 - (place << 23))
        return (offset.bits_as(F32) - (zero_point + 2.0 ** (23 - place))).bits_as(I32)

    def broadcast(self, staged: Pointer) -> Value:
        return staged.of(F32 if self.values == F32 else I32).load().spread(staged.code.isa.lanes).bits_as(self.values)

    def multiply_add(self, sums: Value, values: Value, part: Value) -> Value:
        if self.sums == I16:  # Left to itself, LLVM does all the multiplications first, and spills.
            return opaque(sums + _x86(sums, "pmaddubs.w", "pmadd.ub.sw", part.bits_as(U8), values))
        if self.ukernel == VNNI:
            return VNNI.multiply_add(sums, part.bits_as(U8), values)
        return self.ukernel.multiply_add(sums, values, part.bits_as(self.values))


def widened(shorts: Value) -> Value:
    """Each pair of 16-bit sums, added up in 32 bits."""
    ones = shorts.code.value(1, I16).spread(shorts.width)
    return _x86(shorts.bits_as(I32), "pmaddw.d", "pmadd.wd", shorts, ones)


def _x86(like: Value, in_avx512: str, in_avx2: str, a: Value, b: Value) -> Value:
    name = f"llvm.x86.avx512.{in_avx512}.512" if like.code.isa.lanes == 16 else f"llvm.x86.avx2.{in_avx2}"
    return like.like(like.code.call(name, llvm_type(like.dtype, like.width), a, b))


def arithmetic_for(rounds_input: bool, bits: int, isa: Isa) -> Arithmetic:
    if not rounds_input:
        return Arithmetic(f"f32w{bits}", FLOAT, F32, F32)
    if isa.has("dotprod") or isa.has("avx512vnni") or isa.has("avxvnni"):
        return Arithmetic(f"s8w{bits}", NEON_DOT if isa.has("dotprod") else VNNI, I8, I32)
    if bits == 4 and isa.has("avx2"):  # Sixteen products of 15 and 127 fit 16 bits, so 32 values can share two lanes.
        return Arithmetic("s8w4", PAIRS, I8, I16)
    return Arithmetic(f"s16w{bits}", PAIRS, I16, I32)
