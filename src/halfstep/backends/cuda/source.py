"""Writes a kernel in Triton's Python: its statements, loops and parameters."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cuda.launch import (
    OVERFLOW,
    Argument,
    Disguised,
    Kernel,
    Launch,
    Machine,
    Matrix,
    Parameter,
    Pointer,
    buffers_of,
    common_factor,
)
from halfstep.backends.cuda.values import (
    Address,
    E,
    Mask,
    Operand,
    Term,
    Value,
    call,
    call_text,
    cast,
    literal,
    number_of,
    where,
)
from halfstep.backends.strided import Strided
from halfstep.ir.lazy import cached_property
from halfstep.ir.sizes.arithmetic import always, is_fixed, lower_bound, smallest
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.tensor import BF16, BOOL, F8, F16, F32, FLOATS, I8, I16, I32, I64, U8

_STORED = {BOOL: "i8", F32: "fp32", F16: "fp16", BF16: "bf16", I8: "i8", U8: "u8", I16: "i16", I32: "i32", I64: "i64"}
_STORED[F8] = "fp8e4nv"
_MOST_BYTES_PREFETCHED = 16 << 20
_MOST_WAVES_TO_PREFETCH = 8  # In a longer kernel, the first wait for memory counts for nothing.
_WIDEST_ACCESS = 16
# Values of one thread that share a test for overflow. More take registers, but branches slow a persistent GEMM.
_WATCHED_AT_ONCE, _WATCHED_IN_A_LOOP = 16, 64
MOST_NARROW_INDEX = 2**31 - 2**24
"""Tensors up to this size are indexed in 32 bits. The margin is for tiles that overhang."""

_PROGRAM_ID, PROGRAM_COUNT = Value("tl.program_id(0)", I32), Value("tl.num_programs(0)", I32)


class Source:
    def __init__(self, name: str, machine: Machine, places: Iterable[Strided]) -> None:
        """`places` decide how wide the indices must be. A window's may start in its padding, before its buffer."""
        self.machine, self._name = machine, name
        reaches = (n for at in places for n in (at.buffer.size - smallest(at.offset, 0), math.prod(at.shape)))
        self._index_dtype = I64 if any(reach > MOST_NARROW_INDEX for reach in reaches) else I32
        self.ticket_shift = 0
        """In a kernel for several layers, how far the one being written lies from the last."""
        self._lines: list[str] = []
        self._depth = 1
        self._parameters: list[Parameter] = []
        self._arguments: list[Argument] = []
        self._pointers: dict[Pointer, Address] = {}
        self._descriptors: dict[tuple[Matrix, tuple[int, int]], Descriptor] = {}
        self._constants: dict[Strided, Value] = {}
        self._has_awaited = False
        self._fills: dict[tuple[float, np.dtype], Value] = {}
        self._sizes: dict[Operand, Value] = {}
        self._multiples: dict[int, int] = {}
        self._last_watch: tuple[int, tuple[Term, ...]] | None = None
        self._is_backwards = self.scalar(np.zeros((), I32)) > 0
        self.program = self.index(self._in_turn(_PROGRAM_ID, PROGRAM_COUNT))

    def let(self, expression: E) -> E:
        """A new variable. A later line may `assign` to it, as to a loop's running total."""
        variable = expression.like(f"v{len(self._lines)}")
        self.assign(variable, expression)
        return variable

    def assign(self, variable: E, expression: E) -> None:
        self._line(f"{variable.text} = {expression.text}")

    def increase(self, variable: Value, amount: Value) -> None:
        self._line(f"{variable.text} += {amount.text}")

    def run(self, function: str, *arguments: Term, **options: Term) -> None:
        """Call a function that has no result."""
        self._line(call_text(function, *arguments, **options))

    def full(self, number: float, dtype: np.dtype, shape: tuple[int, ...] = ()) -> Value:
        return self.let(Value(call_text("tl.full", shape, number_of(number, dtype), dtype), dtype))

    def load(self, address: Address, mask: Mask, fill: float | None = None) -> Value:
        """Lanes outside the mask hold `fill`, or anything if there is none."""
        if fill and mask and address.dtype not in FLOATS:
            # Triton 3.6 gives a constant fill to only one lane of each word, and its sign to the others.
            if (key := (fill, address.dtype)) not in self._fills:
                self._fills[key] = self.scalar(np.asarray(fill, address.dtype))
            return self.let(address.load(mask, self._fills[key]))
        return self.let(address.load(mask, fill))

    def store(self, address: Address, value: Value, mask: Mask) -> None:
        assert value.dtype == address.dtype, f"{value.dtype} stored as {address.dtype}"
        self.run("tl.store", address, value, mask=mask)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self._indented(f"if {condition.text}:")

    def repeat_while(self, condition: Value) -> AbstractContextManager[None]:
        return self._indented(f"while {condition.text}:")

    @contextmanager
    def loop(self, *bounds: Operand, kind: str = "range", **options: Term) -> Iterator[Value]:
        """A loop in the generated code, over `range` or one of Triton's own ranges. The Python body runs once."""
        counter = Value(f"i{len(self._lines)}", I32)
        with self._indented(f"for {counter.text} in {call_text(kind, *bounds, **options)}:"):
            yield self.index(counter)

    @contextmanager
    def repeat(self, count: int, unrolled: bool = False, **options: Term) -> Iterator[Value]:
        """A loop, unless it would run only once. The options are those of `tl.range`."""
        if is_one(count):
            yield literal(0)
            return
        kind = "tl.static_range" if unrolled else "tl.range" if options else "range"
        with self.loop(self.size(count), kind=kind, **options) as index:
            yield index

    @contextmanager
    def shared_loop(self, count: int, **options: Term) -> Iterator[Value]:
        """One loop over so many pieces of work, which the programs take in turn. The options are `tl.range`'s."""
        end = self.count(count)
        with self.loop(self.index(_PROGRAM_ID), end, PROGRAM_COUNT, kind="tl.range", **options) as number:
            yield self._in_turn(number, end)

    def index(self, number: Value) -> Value:
        """The number in a type that can address every tensor."""
        return cast(number, I64) if self._index_dtype == I64 else number

    def pointer(self, place: Strided) -> Address:
        return self._pointer(Pointer(place.buffer, place.offset * place.dtype.itemsize))

    def descriptor(self, matrix: Matrix, block: tuple[int, int]) -> "Descriptor":
        if (matrix, block) not in self._descriptors:
            dtype = matrix.start.buffer.dtype
            name = self._add(Parameter(f"tensordesc<{_STORED[dtype]}{list(block)}>"), matrix)
            self._descriptors[matrix, block] = Descriptor(self, name, dtype, block)
        return self._descriptors[matrix, block]

    def count(self, value: Any, multiple_of: int = 1) -> Value:
        """A size that is passed at run time even if it is fixed, so that other batch sizes share the kernel."""
        dtype = self._index_dtype
        argument, factor = (dtype.type(value), multiple_of) if is_fixed(value) else (value, self._factor_of(value))
        return Value(self._add(Parameter(_STORED[dtype], math.gcd(factor, _WIDEST_ACCESS)), argument), dtype)

    def size(self, number: Any) -> Value | int:
        """A term becomes an argument. Anything else stays as it is, so a number is written into the source."""
        if is_fixed(number):
            return number
        if number not in self._sizes:
            self._sizes[number] = self._real(number) if number.is_real else self.count(number)
        return self._sizes[number]

    def assume_multiple(self, size: int, factor: int) -> None:
        """The kernel is to be launched only if this term is a multiple of that number."""
        self._multiples[size] = factor

    def size_value(self, size: int) -> Value:
        operand = self.size(size)
        return operand if isinstance(operand, Value) else literal(operand)

    def constant(self, place: Strided, value: np.ndarray) -> Value:
        """The one value in a place. Its uses share an argument, so that the compiler can merge equal steps."""
        if place not in self._constants:
            self._constants[place] = self.scalar(value)
        return self._constants[place]

    def scalar(self, value: np.ndarray) -> Value:
        """A constant or a table of one number, passed at run time so that layers with other scales share the kernel."""
        passed = F32 if value.dtype in (*FLOATS, F8) else I64 if value.dtype == I64 else I32
        if is_fixed(value):
            argument = Value(self._add(Parameter(_STORED[passed]), passed.type(value.astype(passed))), passed)
        elif passed == F32:
            argument = self._real(value.sum())
        else:
            argument = Value(self._add(Parameter(_STORED[passed]), value.sum()), passed)
        return argument if passed == value.dtype else argument.to(value.dtype)

    def watched_half(self, x: Value, limit: Value, both_signs: bool) -> Value:
        """`x` in FP16. The layer reports an overflow if a finite lane reaches its limit."""
        word, ticket = self._word_and_ticket
        others, is_outermost = (limit, word, ticket + self.ticket_shift, both_signs), self._depth == 1
        self._last_watch = (len(self._lines), (x, *others)) if is_outermost else None
        at_once = _WATCHED_AT_ONCE if is_outermost else _WATCHED_IN_A_LOOP
        return self.let(call("hs.watched_half", x, *others, at_once, returns=F16))

    def await_inputs(self, fetched: Iterable[tuple[Strided, int]], threads: int) -> None:
        """Wait here for the kernel before, and not at the start. Up to here, only constants may have been read.

        So many bytes of some more constants are brought into L2 meanwhile.
        """
        self._has_awaited = True
        if self.machine.hardware.is_hopper_or_newer:
            for place, nbytes in fetched:
                self.run("hs.prefetch", self._pointer(Pointer(place.buffer, 0)), nbytes, threads)
            self.run("hs.follow_previous_kernel")

    def launch(
        self, programs: int, warps: int = 4, stages: int = 1, registers: int | None = None, through_l1: bool = False
    ) -> Launch:
        if self._last_watch:
            at, arguments = self._last_watch
            self._lines[at] = self._lines[at].replace("watched_half", "last_half")
            self.run("hs.last_watch", *arguments)
        body, self._lines = self._lines, []
        if self.machine.hardware.is_hopper_or_newer and not self._has_awaited:
            self._start_early(programs, 32 * warps)
        names = ", ".join(f"a{position}" for position in range(len(self._parameters)))
        text = "\n".join([f"def {self._name}({names}):", *self._lines, *body, ""])
        kernel = Kernel(text, tuple(self._parameters), warps, stages, registers, through_l1)
        return Launch(kernel, programs, tuple(self._arguments))

    def _in_turn(self, number: Value, count: Value) -> Value:
        return self.let(where(self._is_backwards, count - 1 - number, number))

    def _start_early(self, programs: int, threads: int) -> None:
        """The kernel has its constants fetched while it waits for the one before."""
        most = _MOST_WAVES_TO_PREFETCH * self.machine.hardware.sm_count
        constants = (each for each in buffers_of(self._arguments) if isinstance(each.data, np.ndarray))
        fetched = dict.fromkeys(each for each in constants if each.nbytes <= _MOST_BYTES_PREFETCHED)
        if fetched and lower_bound(programs) <= most:
            with nullcontext() if always(programs <= most) else self.when(most >= PROGRAM_COUNT):
                for buffer in fetched:
                    self.run("hs.prefetch", self._pointer(Pointer(buffer, 0)), buffer.nbytes, threads)
        self.run("hs.follow_previous_kernel")

    def _factor_of(self, term: int) -> int:
        known = (
            factor * common_factor(term // size) for size, factor in self._multiples.items() if same(term % size, 0)
        )
        return math.lcm(common_factor(term), *known)

    def _real(self, term: Any) -> Value:
        return Value(self._add(Parameter("fp64"), term), F32).to(F32)

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def _indented(self, header: str) -> Iterator[None]:
        self._line(header)
        self._depth += 1
        yield
        self._depth -= 1

    @cached_property
    def _word_and_ticket(self) -> tuple[Address, Value]:
        """`overflow.with_ticket` fills in the ticket."""
        return self._pointer(Pointer(OVERFLOW, 0)), self.scalar(np.zeros((), I32))

    def _pointer(self, pointer: Pointer) -> Address:
        if pointer not in self._pointers:
            parameter = Parameter(f"*{_STORED[pointer.buffer.dtype]}", common_factor(pointer.offset, _WIDEST_ACCESS))
            self._pointers[pointer] = Address(self._add(parameter, pointer), pointer.buffer.dtype)
        return self._pointers[pointer]

    def _add(self, parameter: Parameter, argument: Argument) -> str:
        self._parameters.append(parameter)
        self._arguments.append(_undisguised(argument))
        return f"a{len(self._arguments) - 1}"


class Descriptor(NamedTuple):
    """A matrix whose blocks the tensor memory accelerator (TMA) moves. It needs no masks at the matrix's edges."""

    source: Source
    name: str
    dtype: np.dtype
    block: tuple[int, int]

    def load(self, row: Value, column: Value) -> Value:
        return Value(call_text(f"{self.name}.load", [cast(row, I32), cast(column, I32)]), self.dtype)

    def store(self, row: Value, column: Value, value: Value) -> None:
        whole = call("tl.broadcast_to", value, self.block)
        self.source.run(f"{self.name}.store", [cast(row, I32), cast(column, I32)], whole)


def _undisguised(argument: Argument) -> Argument:
    if isinstance(argument, Pointer) and isinstance(argument.buffer, Disguised):
        return argument._replace(buffer=argument.buffer.real)
    if isinstance(argument, Matrix) and isinstance(argument.start.buffer, Disguised):
        return argument._replace(start=argument.start._replace(buffer=argument.start.buffer.real))
    return argument
