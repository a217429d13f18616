"""Writes a kernel in Triton's Python. Every name in it is made here, so nothing from a model can reach the text."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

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
)
from halfstep.backends.strided import Strided
from halfstep.layers.tensor import BF16, BOOL, F8, F16, F32, FLOATS, I8, I16, I32, I64, U8

TYPES = {BOOL: "tl.int1", BF16: "tl.bfloat16", F8: "tl.float8e4nv"}
TYPES |= {each: f"tl.{each}" for each in (F32, F16, I8, U8, I16, I32, I64)}
_STORED = {BOOL: "i8", F32: "fp32", F16: "fp16", BF16: "bf16", I8: "i8", U8: "u8", I16: "i16", I32: "i32", I64: "i64"}
_STORED[F8] = "fp8e4nv"
_MOST_BYTES_PREFETCHED = 16 << 20
_MOST_WAVES_TO_PREFETCH = 8  # In a longer kernel, the first wait for memory counts for nothing.
_WIDEST_ACCESS = 16
# Values of one thread that share a test for overflow. More take registers, but branches slow a persistent GEMM.
_WATCHED_AT_ONCE, _WATCHED_IN_A_LOOP = 16, 64
MOST_NARROW_INDEX = 2**31 - 2**24
"""Tensors up to this size are indexed in 32 bits. The margin is for tiles that overhang."""


def number_text(number: float, dtype: np.dtype) -> str:
    if dtype not in (*FLOATS, F8):
        return str(int(number))
    return repr(float(number)) if math.isfinite(number) else f'float("{float(number)}")'


class Source:
    def __init__(self, name: str, machine: Machine, places: Iterable[Strided]) -> None:
        """`places` decide how wide the indices must be. A window's may start in its padding, before its buffer."""
        self.machine, self._name = machine, name
        reaches = (max(each.buffer.size - min(each.offset, 0), math.prod(each.shape)) for each in places)
        self._is_wide = any(reach > MOST_NARROW_INDEX for reach in reaches)
        self._lines: list[str] = []
        self._depth = 1
        self._parameters: list[Parameter] = []
        self._arguments: list[Argument] = []
        self._pointers: dict[Pointer, str] = {}
        self._constants: dict[Strided, str] = {}
        self._last_watch: tuple[int, str] | None = None

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, expression: str) -> str:
        """A new variable. A later line may assign to it again, as a loop's running total."""
        name = f"v{len(self._lines)}"
        self.line(f"{name} = {expression}")
        return name

    @contextmanager
    def loop(self, steps: str) -> Iterator[str]:
        name = f"i{len(self._lines)}"
        self.line(f"for {name} in {steps}:")
        self._depth += 1
        yield self.index(name)
        self._depth -= 1

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        self.line(f"if {condition}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def repeat(self, count: int, unrolled: bool = False) -> Iterator[str]:
        """A loop, unless it would run only once."""
        if count == 1:
            yield "0"
            return
        with self.loop(f"tl.static_range({count})" if unrolled else f"range({count})") as index:
            yield index

    def index(self, expression: str) -> str:
        """The number in a type that can address every tensor."""
        return f"tl.cast({expression}, tl.int64)" if self._is_wide else expression

    @property
    def program(self) -> str:
        return self.index("tl.program_id(0)")

    def full(self, number: float, dtype: np.dtype, shape: tuple[int, ...] = ()) -> str:
        return self.let(f"tl.full({list(shape)}, {number_text(number, dtype)}, {TYPES[dtype]})")

    def pointer(self, place: Strided) -> str:
        return self._pointer(Pointer(place.buffer, place.offset * place.dtype.itemsize))

    def _pointer(self, pointer: Pointer) -> str:
        if pointer not in self._pointers:
            parameter = Parameter(f"*{_STORED[pointer.buffer.dtype]}", math.gcd(pointer.offset, _WIDEST_ACCESS))
            self._pointers[pointer] = self._add(parameter, pointer)
        return self._pointers[pointer]

    def watched_half(self, x: str, limit: str, both_signs: bool) -> str:
        arguments = f"{x}, {limit}, {self._word_and_ticket}, {both_signs}"
        self._last_watch = (len(self._lines), arguments) if self._depth == 1 else None
        return self.let(f"hs.watched_half({arguments}, {_WATCHED_AT_ONCE if self._depth == 1 else _WATCHED_IN_A_LOOP})")

    @cached_property
    def _word_and_ticket(self) -> str:
        """`with_ticket` fills in the ticket."""
        return f"{self._pointer(Pointer(OVERFLOW, 0))}, {self.scalar(np.zeros((), I32))}"

    def matrix(self, matrix: Matrix, block: tuple[int, int]) -> str:
        return self._add(Parameter(f"tensordesc<{_STORED[matrix.start.buffer.dtype]}{list(block)}>"), matrix)

    def count(self, value: int, multiple_of: int = 1) -> str:
        """A size that is passed at run time, so that other batch sizes share the kernel."""
        dtype = I64 if self._is_wide else I32
        return self._add(Parameter(_STORED[dtype], math.gcd(multiple_of, _WIDEST_ACCESS)), dtype.type(value))

    def constant(self, place: Strided, value: np.ndarray) -> str:
        """The one value in a place. Its uses share an argument, so that the compiler can merge equal steps."""
        if place not in self._constants:
            self._constants[place] = self.scalar(value)
        return self._constants[place]

    def scalar(self, value: np.ndarray) -> str:
        """A constant that is passed at run time, so that layers with other scales share the kernel."""
        passed = F32 if value.dtype in (*FLOATS, F8) else I64 if value.dtype == I64 else I32
        name = self._add(Parameter(_STORED[passed]), passed.type(value.astype(passed)))
        return name if passed == value.dtype else f"{name}.to({TYPES[value.dtype]})"

    def launch(self, programs: int, warps: int = 4, stages: int = 1, registers: int | None = None) -> Launch:
        if self._last_watch:
            at, arguments = self._last_watch
            self._lines[at] = self._lines[at].replace("watched_half", "last_half")
            self.line(f"hs.last_watch({arguments})")
        opening = [f"    {line}" for line in self._opening(programs, 32 * warps)]
        names = ", ".join(f"a{position}" for position in range(len(self._parameters)))
        text = "\n".join([f"def {self._name}({names}):", *opening, *self._lines, ""])
        kernel = Kernel(text, tuple(self._parameters), warps, stages, registers)
        return Launch(kernel, programs, tuple(self._arguments))

    def _opening(self, programs: int, threads: int) -> Iterator[str]:
        """A kernel that starts early has its constants fetched while it waits for the one before."""
        hardware = self.machine.hardware
        if not hardware.is_hopper_or_newer:
            return
        if programs <= _MOST_WAVES_TO_PREFETCH * hardware.processors:
            for buffer in dict.fromkeys(buffers_of(self._arguments)):
                if buffer.data is not None and buffer.nbytes <= _MOST_BYTES_PREFETCHED:
                    yield f"hs.prefetch({self._pointer(Pointer(buffer, 0))}, {buffer.nbytes}, {threads})"
        yield "hs.follow_previous_kernel()"

    def _add(self, parameter: Parameter, argument: Argument) -> str:
        self._parameters.append(parameter)
        self._arguments.append(_undisguised(argument))
        return f"a{len(self._arguments) - 1}"


def _undisguised(argument: Argument) -> Argument:
    if isinstance(argument, Pointer) and isinstance(argument.buffer, Disguised):
        return argument._replace(buffer=argument.buffer.real)
    if isinstance(argument, Matrix) and isinstance(argument.start.buffer, Disguised):
        return argument._replace(start=argument.start._replace(buffer=argument.start.buffer.real))
    return argument
