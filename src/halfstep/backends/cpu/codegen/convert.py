"""Conversions between types, written so that none calls into a library."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from halfstep.backends.cpu.codegen.code import Value, joined, llvm_type, suffix
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.tensor import BF16, BOOL, F16, F32, I16, I32


def convert(x: Value, dtype: np.dtype) -> Value:
    if x.dtype == dtype:
        return x
    if x.dtype in (F16, BF16):
        return convert(_from_half(x) if x.dtype == F16 else (x.converted("zext", I32) << 16).bits_as(F32), dtype)
    if dtype in (F16, BF16):
        return _to_half(convert(x, F32)) if dtype == F16 else _to_bfloat(convert(x, F32))
    if dtype == BOOL:
        return x.compare("!=", 0)
    if x.dtype == F32:
        name = f"llvm.fptosi.sat.{suffix(dtype, x.width)}.{suffix(F32, x.width)}"
        return Value(x.code, x.code.call(name, llvm_type(dtype, x.width), x), dtype, x.width)
    if dtype == F32:
        return (x if x.dtype.itemsize >= 4 else convert(x, I32)).converted("sitofp", F32)
    if x.dtype != BOOL and dtype.itemsize <= x.dtype.itemsize:
        return x.converted("trunc", dtype)
    return x.converted("sext" if x.dtype.kind == "i" else "zext", dtype)


def nearest_integer(x: Value) -> Value:
    """Ties go to even. `x` must fit an int32."""
    name = f"llvm.lrint.{suffix(I32, x.width)}.{suffix(F32, x.width)}"
    return Value(x.code, x.code.call(name, llvm_type(I32, x.width), x), I32, x.width)


def quantize(x: Value, zero_point: Value | None, dtype: np.dtype, fits: bool = False) -> Value:
    """saturate(rint(x) + zero_point). `fits` says that x is a number of under 2**30."""
    limits, far = np.iinfo(dtype), 1 << 14
    x = x if fits else (x < far).choose(x, far)
    if x.code.isa.has("avx2") and x.width and not (zero_point and zero_point.width):
        group = 4 * x.code.isa.lanes
        parts = (x.lanes(range(start, min(start + group, x.width))) for start in range(0, x.width, group))
        return joined([_pack_bytes(part, zero_point, dtype) for part in parts])
    whole = nearest_integer(x.at_least(-far))
    whole = whole + zero_point.converted("fptosi", I32) if zero_point else whole
    return whole.intrinsic("smin", int(limits.max)).intrinsic("smax", int(limits.min)).converted("trunc", dtype)


def _pack_bytes(x: Value, zero_point: Value | None, dtype: np.dtype) -> Value:
    """Up to four registers of floats, through x86's saturating packs. What is too low converts to the lowest int32."""
    code, lanes = x.code, x.code.isa.lanes

    def pack(name: str, parts: list[Value], narrow: np.dtype) -> Value:
        full_name = f"llvm.x86.avx512.{name}.512" if lanes == 16 else f"llvm.x86.avx2.{name}"
        width = 2 * parts[0].width
        return Value(code, code.call(full_name, llvm_type(narrow, width), parts[0], parts[-1]), narrow, width)

    wholes = [_convert_register(register) for register in _registers(x)]
    shorts = [pack("packssdw", wholes[start : start + 2], I16) for start in range(0, len(wholes), 2)]
    if zero_point:
        shorts = [each.intrinsic("sadd.sat", zero_point.converted("fptosi", I16)) for each in shorts]
    # The packs interleave their sources four values at a time.
    groups = pack("packuswb" if dtype.kind == "u" else "packsswb", shorts, dtype).bits_as(I32)
    in_order = groups.lanes([part * 4 + source for source in range(4) for part in range(lanes // 4)])
    return in_order.bits_as(dtype).lanes(range(x.width))


def _convert_register(x: Value) -> Value:
    kind = llvm_type(I32, x.width)
    if x.width == 8:
        return Value(x.code, x.code.call("llvm.x86.avx.cvt.ps2dq.256", kind, x), I32, 8)
    every_lane, current_rounding = ir.IntType(16)(-1), ir.IntType(32)(4)
    raw = x.code.call(
        "llvm.x86.avx512.mask.cvtps2dq.512", kind, x, ir.Constant(kind, None), every_lane, current_rounding
    )
    return Value(x.code, raw, I32, x.width)


def _registers(x: Value) -> list[Value]:
    lanes = x.code.isa.lanes
    whole = x.padded(round_up(x.width, lanes))
    return [whole.lanes(range(start, start + lanes)) for start in range(0, whole.width, lanes)]


def by_register(function: Callable[[Value], Value], x: Value) -> Value:
    """Apply a function that takes exactly one register to a vector of any width."""
    return joined([function(register) for register in _registers(x)]).lanes(range(x.width))


def _has_half_conversions(x: Value) -> bool:
    return x.code.isa.has("f16c") or x.code.isa.has("neon")


def _half_type(x: Value) -> ir.Type:
    return ir.VectorType(ir.HalfType(), x.width) if x.width else ir.HalfType()


def _from_half(x: Value) -> Value:
    builder = x.code.builder
    if _has_half_conversions(x):
        return Value(
            x.code, builder.fpext(builder.bitcast(x.raw, _half_type(x)), llvm_type(F32, x.width)), F32, x.width
        )
    bits = x.converted("zext", I32)
    moved = (bits & 0x7FFF) << 13
    magnitude = (moved >= 0x7C00 << 13).choose(moved | 0x7F800000, (moved.bits_as(F32) * 2.0**112).bits_as(I32))
    return (magnitude | (bits & 0x8000) << 16).bits_as(F32)


def _to_half(x: Value) -> Value:
    builder = x.code.builder
    if _has_half_conversions(x):
        return Value(
            x.code, builder.bitcast(builder.fptrunc(x.raw, _half_type(x)), llvm_type(F16, x.width)), F16, x.width
        )
    size = x.intrinsic("fabs")
    bits = size.bits_as(I32)
    normal = ((bits + 0xFFF + ((bits >> 13) & 1) - (112 << 23)) >> 13).at_most(0x7C00)
    subnormal = (size + 0.5).bits_as(I32) - 0x3F000000  # Adding a half leaves the rounded multiple of 2**-24.
    magnitude = x.is_nan().choose(0x7E00, (size < 2.0**-14).choose(subnormal, normal))
    return (magnitude | (x.bits_as(I32) >> 16) & 0x8000).converted("trunc", F16)


def _to_bfloat(x: Value) -> Value:
    if x.code.isa.has("avx512bf16") and x.width:
        registers = _registers(x)
        pairs = (registers[start : start + 2] for start in range(0, len(registers), 2))
        return joined([_bfloat_registers(pair) for pair in pairs]).lanes(range(x.width))
    bits = x.bits_as(I32)
    return x.is_nan().choose(0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).converted("trunc", BF16)


class _BFloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloatType)

    def __hash__(self) -> int:
        return hash(_BFloatType)


def bfloat_type(width: int) -> ir.Type:
    """llvmlite has no such type, and some intrinsics need it."""
    return ir.VectorType(_BFloatType(), width)


def _bfloat_registers(registers: list[Value]) -> Value:
    """One instruction takes one or two."""
    code, width = registers[0].code, 16 * len(registers)
    name = "cvtneps2bf16" if len(registers) == 1 else "cvtne2ps2bf16"
    raw = code.call(f"llvm.x86.avx512bf16.{name}.512", bfloat_type(width), *reversed(registers))
    return Value(code, code.builder.bitcast(raw, llvm_type(BF16, width)), BF16, width)
