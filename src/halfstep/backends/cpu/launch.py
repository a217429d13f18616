"""What a layer becomes on the CPU: kernels, each with its arguments and a number of tasks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from halfstep.backends.cpu.codegen.code import Code, Pointer, Value
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.overflow import BY_FLAG, BY_VALUES, WORD, FlagWatch, ValueWatch
from halfstep.backends.cpu.weights import CpuWeights
from halfstep.backends.layout import Needs, PlacedLayer
from halfstep.backends.strided import Buffer, Strided, merged_axes
from halfstep.ir.sizes.arithmetic import arange, choose, clamped, is_fixed, joined, smallest
from halfstep.ir.sizes.caches import size_cache
from halfstep.ir.sizes.terms import same
from halfstep.layers.kinds import Layer
from halfstep.layers.tensor import I64, U8

Argument: TypeAlias = "int | np.ndarray | Strided | Launch | list[Argument]"
"""A number; the address of a constant array, of a tensor or of a launch's kernel; or a block of these."""

_CYCLES_PER_TASK = 12_000  # Less work than this is not worth handing to another thread.
_TASKS_PER_THREAD = 8  # Enough for threads that finish early to even out the load.


class KernelCode(Code):
    """A kernel is called as kernel(arguments, task, scratch). The scratch memory is its thread's own."""

    def __init__(self, isa: Isa, name: str, argument_names: Sequence[str]) -> None:
        super().__init__(isa, name, 3)
        self._names = list(argument_names)
        self._arguments = self.pointer_at(self.parameters[0], I64)
        self.task = self.parameters[1]
        self.scratch = self.pointer_at(self.parameters[2], U8)
        self.overflow: FlagWatch | ValueWatch | None = None
        if WORD in self._names:
            watch, rank = (FlagWatch, BY_FLAG) if BY_FLAG in self._names else (ValueWatch, BY_VALUES)
            self.overflow = watch(self, self.pointer(WORD), self.number(rank))

    def finish(self) -> str:
        if self.overflow:
            self.overflow.end_task()
        return super().finish()

    def number(self, name: str) -> Value:
        value = self._arguments[self._names.index(name)]
        value.raw.set_metadata("invariant.load", self.module.add_metadata([]))
        return value

    def size(self, name: str, fixed: int | None) -> Value | int:
        """A size that is compiled in if it can be, and otherwise an argument."""
        return self.number(name) if fixed is None else fixed

    def pointer(self, name: str, dtype: np.dtype = I64) -> Pointer:
        return self.pointer_at(self.number(name), dtype)

    def block(self, name: str) -> Pointer:
        """A list's words. The argument says how far on they lie."""
        return self._arguments + self.number(name)

    def share(self, count: Value, part: Value | None = None, parts: Value | None = None) -> tuple[Value, Value]:
        """The bounds of one of several even parts of a count. By default, this task's part."""
        part, parts = part or self.task, parts or self.number("tasks")
        return count * part // parts, count * (part + 1) // parts

    def my_range(self, name: str) -> Iterator[Value]:
        return self.range(*self.share(self.number(name)))


class Kernel(Protocol):
    """A frozen dataclass of all that is fixed at compile time. Its repr is its key in the code cache."""

    def emit(self, code: KernelCode) -> None: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: dict[str, Argument]
    tasks: int
    cycles: float
    """A rough estimate for one thread."""
    scratch: int = 0
    buffers: tuple[Buffer, ...] = ()
    """Memory in the arena that holds no tensor, through which a layer's launches pass results to each other."""
    threads: int | None = None
    """How many share it, if that does not follow from its cycles."""
    streams: np.ndarray | None = None
    """Weights that it reads once, each thread an even part. Threads that wait before it fetch the start of theirs."""

    @property
    def all_arguments(self) -> dict[str, Argument]:
        return {**self.arguments, "tasks": self.tasks}


def launches_by_case(*cases: tuple[Any, Callable[[], Launch]]) -> list[Launch]:
    """A launch for each case that some size reaches. In a call, only that of the first condition to hold has tasks."""
    launches: list[Launch] = []
    is_open: Any = 1
    for condition, make in cases:
        if not same(is_taken := is_open * condition, 0):
            launch = make()
            launches.append(replace(launch, tasks=launch.tasks * is_taken, cycles=choose(is_taken, launch.cycles, 0.0)))
        is_open -= is_taken
    return launches


def fixed_or_none(size: int) -> int | None:
    """For a kernel's field. None stands for a size that is an argument."""
    return size if is_fixed(size) else None


@dataclass(frozen=True)
class Machine:
    isa: Isa
    threads: int
    weights: CpuWeights
    coarseness: float = 1
    """How many times more work than a task's a layer needs before threads share it."""
    suspects: set[str] = field(default_factory=set, compare=False)
    """The names of the layers that have set the overflow flag."""
    is_loaded: bool = True
    """If not, programs are only laid out, for a library that may be for another processor."""

    def workers_for(self, cycles: float) -> int:
        if self.threads == 1:
            return 1
        shares = math.floor(2 * cycles / _CYCLES_PER_TASK)
        return choose(shares >= math.ceil(2 * self.coarseness), clamped(shares, 1, self.threads), 1)

    def tasks_for(self, units: int, cycles: float) -> int:
        """How many tasks to make of `units` equal pieces of work, which take `cycles` in all."""
        workers = self.workers_for(cycles)
        each = clamped(math.floor(cycles / workers / _CYCLES_PER_TASK), 1, _TASKS_PER_THREAD)
        return smallest(units, workers * each)


class KernelGenerator(NamedTuple):
    """How one kind of layer becomes a launch, or one for each range of sizes that wants its own kernel."""

    needs: Callable[[Layer], Needs]
    tactics: Callable[[Layer, Isa], list[str]]
    """The first is the choice by rule. None may depend on a free dimension, or a new shape would repack weights."""
    launches: Callable[[PlacedLayer, str, Machine], list[Launch]]
    granule: Callable[[Layer, str, Isa], int] = lambda layer, tactic, isa: 1
    """A slice of the layer is bit-identical to the whole layer's rows if it starts at a multiple of this many rows."""


def only_tactic(name: str) -> Callable[[Layer, Isa], list[str]]:
    return lambda layer, isa: [f"{name}_{isa.name}"]


@size_cache(maxsize=512)
def offsets(shape: tuple[int, ...], strides: tuple[int, ...], spare: int = 0) -> np.ndarray:
    """The offset of each position on some axes, in C order, and then the last one `spare` times more."""
    loops = merged_axes(shape, [strides])
    table, *inner = [arange(count) * stride for count, (stride,) in loops] or [np.zeros(1, I64)]
    for steps in inner:
        table = (table[:, None] + steps).ravel()
    last = sum((count - 1) * stride for count, (stride,) in loops)
    return joined([table, np.zeros(spare, I64) + last]) if spare else table


def offsets_along(place: Strided, start: int, stop: int, spare: int = 0) -> np.ndarray:
    return offsets(place.shape[start:stop], place.strides[start:stop], spare)


def channels_last(place: Strided) -> Strided:
    return place.transposed([0, *range(2, len(place.shape)), 1])
