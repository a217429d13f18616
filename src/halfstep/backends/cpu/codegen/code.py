"""A thin typed layer over llvmlite's builder. Arithmetic on a `Value` emits IR; Python loops unroll as it is built."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from halfstep.backends.cpu.isa import Isa
from halfstep.layers.tensor import BOOL, F32, I32, I64, U8

POINTER = ir.PointerType()
CACHE_LINE = 64
F64 = np.dtype(np.float64)
_FLOAT_TYPES = {F32: ir.FloatType(), F64: ir.DoubleType()}


def llvm_type(dtype: np.dtype, width: int = 0) -> ir.Type:
    """Width 0 is a scalar. Half-precision values are carried as their bits."""
    element = _FLOAT_TYPES.get(dtype) or ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return ir.VectorType(element, width) if width else element


def suffix(dtype: np.dtype, width: int) -> str:
    """A type as it appears in an intrinsic's name."""
    element = f"f{8 * dtype.itemsize}" if dtype in _FLOAT_TYPES else str(llvm_type(dtype))
    return f"v{width}{element}" if width else element


def power_of_two(count: int) -> int:
    """The least that is not below `count`. Zero stays zero."""
    return count and 1 << (count - 1).bit_length()


class Span(NamedTuple):
    """The lanes that a load or store touches. Those that a mask leaves out load as zero."""

    width: int = 0
    mask: Value | None = None


SCALAR = Span()


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. A scalar, or a Python number, spreads to the width of what it meets."""

    code: Code
    raw: ir.Value
    dtype: np.dtype
    width: int = 0

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOAT_TYPES

    def _binary(self, other: Operand, on_floats: str, on_integers: str) -> Value:
        a, b = self.code.aligned(self, other)
        return a.like(getattr(self.code.builder, on_floats if a.is_float else on_integers)(a.raw, b.raw))

    def __add__(self, other: Operand) -> Value:
        return self._binary(other, "fadd", "add")

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "fsub", "sub")

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "fmul", "mul")

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "fdiv", "")

    def __floordiv__(self, other: Operand) -> Value:
        return self._binary(other, "", "udiv")

    def __mod__(self, other: Operand) -> Value:
        return self._binary(other, "", "urem")

    def quotient(self, other: Operand) -> Value:
        """Signed, which // is not, and rounded towards zero."""
        return self._binary(other, "", "sdiv")

    def remainder(self, other: Operand) -> Value:
        return self._binary(other, "frem", "srem")

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "", "and_")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "", "or_")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "", "lshr")

    def shifted_right(self, other: Operand) -> Value:
        """Keeping the sign, which >> does not."""
        return self._binary(other, "", "ashr")

    def __neg__(self) -> Value:
        return self.like(self.code.builder.fneg(self.raw)) if self.is_float else self * -1

    def __invert__(self) -> Value:
        return self ^ 1 if self.dtype == BOOL else self ^ -1

    def compare(self, relation: str, other: Operand) -> Value:
        a, b = self.code.aligned(self, other)
        builder = self.code.builder
        on_floats = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        method = on_floats if a.is_float else builder.icmp_signed if a.dtype.kind == "i" else builder.icmp_unsigned
        return Value(self.code, method(relation, a.raw, b.raw), BOOL, a.width)

    def __lt__(self, other: Operand) -> Value:
        return self.compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self.compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self.compare(">=", other)

    def is_nan(self) -> Value:
        return self.compare("!=", self)

    def choose(self, if_true: Operand, if_false: Operand) -> Value:
        a, b = self.code.aligned(if_true, if_false, width=self.width)
        return a.like(self.code.builder.select(self.raw, a.raw, b.raw))

    def at_least(self, bound: Operand) -> Value:
        return (self < bound).choose(bound, self)

    def at_most(self, bound: Operand) -> Value:
        return (self > bound).choose(bound, self)

    def like(self, raw: ir.Value) -> Value:
        return Value(self.code, raw, self.dtype, self.width)

    def converted(self, instruction: str, dtype: np.dtype) -> Value:
        raw = getattr(self.code.builder, instruction)(self.raw, llvm_type(dtype, self.width))
        return Value(self.code, raw, dtype, self.width)

    def bits_as(self, dtype: np.dtype) -> Value:
        width = self.width * self.dtype.itemsize // dtype.itemsize
        return Value(self.code, self.code.builder.bitcast(self.raw, llvm_type(dtype, width)), dtype, width)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """An LLVM intrinsic whose arguments and result all have this value's type."""
        args = self.code.aligned(self, *others)
        full_name = f"llvm.{name}.{suffix(self.dtype, args[0].width)}"
        return args[0].like(self.code.call(full_name, args[0].raw.type, *args))

    def times_plus(self, factor: Operand, addend: Operand) -> Value:
        """Fused where the processor can. Epilogue arithmetic must not use it."""
        return self.intrinsic("fmuladd", factor, addend) if self.is_float else self * factor + addend

    def spread(self, width: int) -> Value:
        if self.width or not width:
            return self
        if isinstance(self.raw, ir.Constant):
            return Value(self.code, ir.Constant(llvm_type(self.dtype, width), [self.raw] * width), self.dtype, width)
        one = self.code.builder.insert_element(ir.Constant(llvm_type(self.dtype, 1), None), self.raw, ir.IntType(32)(0))
        return Value(self.code, one, self.dtype, 1).lanes([0] * width)

    def lanes(self, picks: Sequence[int], second: Value | None = None) -> Value:
        """The picked lanes. Those of `second`, or else zeros, are numbered after this value's."""
        if list(picks) == list(range(self.width)):
            return self
        other = second.raw if second else ir.Constant(self.raw.type, None)
        order = ir.Constant(llvm_type(I32, len(picks)), list(picks))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, other, order), self.dtype, len(picks))

    def padded(self, width: int) -> Value:
        return self.lanes([min(lane, self.width) for lane in range(width)])

    def filled_out(self) -> Value:
        """Padded to a power of two. LLVM takes any other vector apart into scalars wherever it crosses a branch."""
        return self.padded(power_of_two(self.width))

    def any(self) -> Value:
        if not self.width:
            return self
        name = f"llvm.vector.reduce.or.{suffix(self.dtype, self.width)}"
        return Value(self.code, self.code.call(name, llvm_type(self.dtype), self), self.dtype)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All the lanes combined into a scalar. The width is a power of two."""
        value = self
        while value.width > 1:
            value = combine(value.lanes(range(value.width // 2)), value.lanes(range(value.width // 2, value.width)))
        if not value.width:
            return value
        return Value(self.code, self.code.builder.extract_element(value.raw, ir.IntType(32)(0)), self.dtype)


Operand = Value | int | float


def opaque(x: Value, *alive: Value) -> Value:
    """The same register, of which LLVM then knows nothing: it can neither hoist, share nor regroup what uses it.

    The values that are kept `alive` until here cannot give their registers to `x`.
    """
    register = "w" if x.code.isa.has("neon") else "v" if x.code.isa.has("avx512f") else "x"
    raw = [each.raw for each in (x, *alive)]
    kind, constraints = ir.FunctionType(x.raw.type, [each.type for each in raw]), f",{register}" * len(alive)
    return x.like(x.code.builder.asm(kind, "", f"={register},0{constraints}", raw, side_effect=True))


def joined(parts: Sequence[Value]) -> Value:
    """The vectors end to end."""
    if len(parts) == 1:
        return parts[0]
    half = 1 << (len(parts) - 1).bit_length() - 1
    low, high = joined(parts[:half]), joined(parts[half:])
    width = max(low.width, high.width)
    return low.padded(width).lanes([*range(low.width), *range(width, width + high.width)], high.padded(width))


def transposed(rows: Sequence[Value]) -> list[Value]:
    """A square of 4, 8 or 16 words a side. Shuffles stay within 16 bytes at first, where they are cheapest."""
    side, rows = len(rows), list(rows)

    def shuffle_pairs(apart: int, picks: Callable[[int], list[int]]) -> None:
        for i in (i for i in range(side) if not i & apart):
            rows[i], rows[i + apart] = (rows[i].lanes(picks(half), rows[i + apart]) for half in (0, 1))

    def unpacked(*order: int) -> Callable[[int], list[int]]:
        return lambda half: [quad + 2 * half + each for quad in range(0, side, 4) for each in order]

    shuffle_pairs(1, unpacked(0, side, 1, side + 1))
    shuffle_pairs(2, unpacked(0, 1, side, side + 1))
    rows[1::4], rows[2::4] = rows[2::4], rows[1::4]
    for apart in (4, 8)[: side // 8]:
        shuffle_pairs(apart, lambda half: [lane for lane in range(2 * side) if lane // 4 % 2 == half])
    return rows


@dataclass(frozen=True, eq=False)
class Pointer:
    """Offsets count elements. Booleans are stored as bytes."""

    code: Code
    raw: ir.Value
    dtype: np.dtype

    @property
    def _stored(self) -> np.dtype:
        return U8 if self.dtype == BOOL else self.dtype

    def __add__(self, offset: Operand) -> Pointer:
        if isinstance(offset, int) and not offset:
            return self
        index = self.code.value(offset, I64).raw
        return Pointer(
            self.code, self.code.builder.gep(self.raw, [index], source_etype=llvm_type(self._stored)), self.dtype
        )

    def __getitem__(self, offset: Operand) -> Value:
        return (self + offset).load()

    def of(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.code, self.raw, dtype)

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        return Pointer(self.code, self.code.builder.select(condition.raw, other.raw, self.raw), self.dtype)

    def load(self, span: Span = SCALAR) -> Value:
        kind = llvm_type(self._stored, span.width)
        if span.mask is None:
            raw = self.code.builder.load(self.raw, typ=kind, align=1)
        else:
            name = f"llvm.masked.load.{suffix(self._stored, span.width)}.p0"
            raw = self.code.call(name, kind, self, ir.IntType(32)(1), span.mask, ir.Constant(kind, None))
        value = Value(self.code, raw, self._stored, span.width)
        return value.compare("!=", 0) if self.dtype == BOOL else value

    def store(self, value: Value, span: Span | None = None) -> None:
        assert value.dtype == self.dtype, f"{value.dtype} stored as {self.dtype}"
        value = (value.converted("zext", U8) if self.dtype == BOOL else value).spread(span.width if span else 0)
        if span is None or span.mask is None:
            self.code.builder.store(value.raw, self.raw, align=1)
        else:
            name = f"llvm.masked.store.{suffix(self._stored, span.width)}.p0"
            self.code.call(name, ir.VoidType(), value, self, ir.IntType(32)(1), span.mask)

    def prefetch(self, level: int = 2) -> None:
        """Into that level of cache."""
        read, locality, data = (ir.IntType(32)(number) for number in (0, 4 - level, 1))
        self.code.call("llvm.prefetch.p0", ir.VoidType(), self, read, locality, data)


class Variable:
    """A value that changes from one turn of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, start: Value) -> None:
        self._width, self._kept = start.width, start.filled_out()
        self._slot = start.code.allocate(self._kept.raw.type)
        self.set(start)

    def get(self) -> Value:
        kept = self._kept.like(self._kept.code.builder.load(self._slot, typ=self._kept.raw.type))
        return kept.lanes(range(self._width))

    def set(self, value: Value) -> None:
        self._kept.code.builder.store(value.spread(self._width).filled_out().raw, self._slot)


class Code:
    """One function being built. Its parameters are 64-bit integers, and so is its result, if it has one."""

    def __init__(self, isa: Isa, name: str, parameters: int, has_result: bool = False) -> None:
        self.isa, self._has_result = isa, has_result
        self.module = ir.Module()
        self.module.triple = isa.triple
        result = llvm_type(I64) if has_result else ir.VoidType()
        function = ir.Function(self.module, ir.FunctionType(result, [llvm_type(I64)] * parameters), name)
        function.attributes.add("nounwind")
        self.parameters = [Value(self, arg, I64) for arg in function.args]
        self._entry = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))

    def finish(self) -> str:
        """A function that runs to its end gives 0."""
        if self._has_result:
            self.builder.ret(self.value(0, I64).raw)
        else:
            self.builder.ret_void()
        return str(self.module)

    def return_if(self, condition: Value, result: Value) -> None:
        with self.when(condition):
            self.builder.ret(result.raw)

    def value(self, number: Operand, dtype: np.dtype) -> Value:
        if isinstance(number, Value):
            return number
        with np.errstate(over="ignore"):
            plain = float(np.float32(number)) if dtype == F32 else float(number) if dtype == F64 else int(number)
        return Value(self, ir.Constant(llvm_type(dtype), plain), dtype)

    def vector(self, numbers: np.ndarray) -> Value:
        raw = ir.Constant(llvm_type(numbers.dtype, numbers.size), numbers.tolist())
        return Value(self, raw, numbers.dtype, numbers.size)

    def aligned(self, *operands: Operand, width: int = 0) -> list[Value]:
        """The operands with one type and width."""
        known = [each for each in operands if isinstance(each, Value)]
        width = max([width, *(each.width for each in known)])
        return [self.value(each, known[0].dtype if known else I64).spread(width) for each in operands]

    def call(self, name: str, result: ir.Type, *args: Value | Pointer | ir.Value) -> ir.Value:
        raw = [arg.raw if isinstance(arg, Value | Pointer) else arg for arg in args]
        function = self.module.globals.get(name)
        function = function or ir.Function(self.module, ir.FunctionType(result, [arg.type for arg in raw]), name)
        return self.builder.call(function, raw)

    def pointer_at(self, address: Value, dtype: np.dtype) -> Pointer:
        return Pointer(self, self.builder.inttoptr(address.raw, POINTER), dtype)

    def allocate(self, kind: ir.Type, count: int = 1) -> ir.Value:
        slot = self._entry.alloca(ir.ArrayType(kind, count) if count > 1 else kind)
        slot.type, slot.align = POINTER, CACHE_LINE
        slot.descr = lambda buffer: buffer.append(f"alloca [{count} x {kind}], align {CACHE_LINE}\n")
        return slot

    def stack(self, dtype: np.dtype, count: int) -> Pointer:
        return Pointer(self, self.allocate(llvm_type(dtype), count), dtype)

    def keep_order(self) -> None:
        """Stop LLVM from hoisting later loads above this point, where it would run out of registers."""
        self.builder.fence("seq_cst", "singlethread")

    def when(self, condition: Value, likely: bool | None = None) -> AbstractContextManager:
        return self.builder.if_then(condition.raw, likely)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, done = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(done)

    def range(self, start: Operand, stop: Operand | None = None, step: Operand = 1) -> Iterator[Value]:
        """A loop in the generated code: the Python body runs once."""
        first, end = (0, start) if stop is None else (start, stop)
        index = Variable(self.value(first, I64))
        with self.repeat_while(lambda: index.get() < end):
            current = index.get()
            yield current
            index.set(current + step)

    def first_lanes(self, count: Value, width: int) -> Span:
        return Span(width, self.vector(np.arange(width, dtype=I32)) < count.at_most(width).converted("trunc", I32))

    def spans(self, count: Value | int, width: int) -> Iterator[tuple[Value, Span]]:
        """Cover `count` lanes: a loop of whole vectors, then the rest, which is masked unless its size is known now."""
        whole = count & -width if isinstance(count, Value) else count - count % width
        if not isinstance(whole, int) or whole:
            for offset in self.range(0, whole, width):
                yield offset, Span(width)
        if isinstance(count, Value):
            with self.when(count > whole):
                yield self.value(whole, I64), self.first_lanes(count - whole, width)
        elif count % width:
            yield self.value(whole, I64), Span(count % width)

    def cases(self, amount: Value, limits: Sequence[int]) -> Iterator[int]:
        """One branch for each limit. The one taken has the least limit that holds `amount`, or else the greatest."""
        ordered, done = sorted(set(limits)), self.builder.append_basic_block()
        for limit in ordered[:-1]:
            with self.when(amount <= limit):
                yield limit
                self.builder.branch(done)
        yield ordered[-1]
        self.builder.branch(done)
        self.builder.position_at_end(done)
