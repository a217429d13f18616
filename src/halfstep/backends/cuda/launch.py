"""A kernel, and what it is called with."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cuda.driver import Hardware
from halfstep.backends.strided import Buffer, Strided, dense_strides
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import choose, upper_bound
from halfstep.ir.sizes.terms import Term, polynomial_of
from halfstep.layers.kinds import Window
from halfstep.layers.tensor import I32

LONGEST_FP8_SUM = 3072
"""Longer sums are flushed to FP32. Hopper's tensor cores keep about 14 bits, so their error grows with the length."""


class Machine(NamedTuple):
    hardware: Hardware
    precision: str
    """The engine's precision."""
    has_libraries: bool = False
    """Whether cuBLASLt and cuDNN are there to be called."""
    overlaps_int8: bool = True
    """Whether this Triton compiles `intrinsics.overlapped_int8_dot`."""


class Parameter(NamedTuple):
    type: str
    """The type in Triton's notation, such as *fp16."""
    multiple_of: int = 1
    """What the number, or the address in bytes, is always a multiple of."""


class Kernel(NamedTuple):
    """All that the compiler is given. Equal kernels are compiled once."""

    source: str
    parameters: tuple[Parameter, ...]
    warps: int
    stages: int
    registers: int | None
    """The most that a thread may use."""
    through_l1: bool = False
    """Whether copies to shared memory keep their data in the first-level cache, for others that read the same."""

    @property
    def overlaps_int8(self) -> bool:
        return "hs.overlapped_int8_dot" in self.source


@dataclass(frozen=True, eq=False)
class Packed(Buffer):
    """Constants that `pack` makes from `data`. It is called only if the GPU does not hold that `layout` already."""

    layout: Hashable = None
    pack: Callable[[], np.ndarray] = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class Status(Buffer):
    """A word in the host's memory, which a kernel sets when it meets a bad index."""


OVERFLOW = Buffer(I32, 1)
"""The word that a kernel sets when FP16 overflows. The argument after it is what to write, its layer's ticket."""


@dataclass(frozen=True, eq=False)
class Disguised(Buffer):
    """Another buffer's memory, which a kernel is told is of another type."""

    real: Buffer = field(kw_only=True)


def disguised(place: Strided, dtype: np.dtype) -> Strided:
    return place._replace(buffer=Disguised(dtype, place.buffer.size, real=place.buffer))


def packed(
    source: np.ndarray, layout: Hashable, shape: Shape, dtype: np.dtype, pack: Callable[[], np.ndarray]
) -> Strided:
    buffer = Packed(dtype, math.prod(shape), source, (layout, shape, dtype), pack=pack)
    return Strided(buffer, 0, shape, dense_strides(shape, tuple(range(len(shape)))))


class Pointer(NamedTuple):
    buffer: Buffer
    offset: int
    """In bytes."""


class Matrix(NamedTuple):
    """A matrix that the tensor memory accelerator (TMA) reads or writes a block at a time."""

    start: Pointer
    rows: int
    columns: int
    row_stride: int


Argument = Pointer | Matrix | np.generic | Term
"""A term is passed as an integer, or if it is real as a float64."""


class Launch(NamedTuple):
    kernel: Kernel
    programs: int
    arguments: tuple[Argument, ...]
    """The first says whether it takes its work from the last piece to the first."""
    in_memory: tuple[Argument, ...] = ()
    """Further arguments, which the kernel loads from the words that its last parameter points at."""

    @property
    def buffers(self) -> list[Buffer]:
        return buffers_of(self.arguments + self.in_memory)

    def backwards(self) -> "Launch":
        return self._replace(arguments=(np.int32(1), *self.arguments[1:]))

    def only_if(self, condition: Any) -> "Launch":
        """At sizes that fail the condition it has no programs, and is left out."""
        return self._replace(programs=choose(condition, self.programs, 0))


class LibraryCall(NamedTuple):
    """A GEMM by cuBLASLt, or a convolution by cuDNN. The places are the input, the weights and the sums."""

    library: str
    places: tuple[Strided, Strided, Strided]
    tf32: bool
    window: Window | None = None

    @property
    def buffers(self) -> list[Buffer]:
        return [place.buffer for place in self.places]


def buffers_of(arguments: Iterable[Argument]) -> list[Buffer]:
    starts = (each.start if isinstance(each, Matrix) else each for each in arguments)
    return [each.buffer for each in starts if isinstance(each, Pointer)]


def power_of_two(count: int) -> int:
    """The least power of two that is never below `count`."""
    return 1 << (max(upper_bound(count), 1) - 1).bit_length()


def common_factor(*sizes: int) -> int:
    """The largest number that is seen to divide them all, at all sizes."""
    return math.gcd(*(coefficient for size in sizes for coefficient in polynomial_of(size).values()))
