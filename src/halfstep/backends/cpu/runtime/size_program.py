"""Terms as a program that native code runs for each new input shape: guards, sizes, offsets and tables."""

import ctypes
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE
from halfstep.backends.cpu.codegen.jit import function_address
from halfstep.backends.cpu.isa import host_isas
from halfstep.backends.cpu.runtime.size_loop import RANK, Operation, Register, interpreter
from halfstep.backends.strided import SLACK
from halfstep.ir.sizes.arithmetic import arange
from halfstep.ir.sizes.terms import Size, Table, Term, closure, hint_of, is_one, is_real
from halfstep.layers.tensor import F32, I64, U8

NEEDS_MEMORY = -1
_WORD = I64.itemsize
_AGAINST_ZERO = {"positive": "less", "zero": "equal"}


@cache
def _native() -> Callable[[int, int, int, int], int]:
    """It keeps the GIL, which another thread could otherwise hold for far longer than a size program takes."""
    isa = host_isas()[0]
    address = function_address(("sizes", isa), partial(interpreter, isa))
    return ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)(address)


class TableAddress(NamedTuple):
    """So many bytes into a table."""

    table: Table
    offset: int


class Address(NamedTuple):
    """So many bytes past one of the addresses that an evaluation is given after its sizes."""

    base: int
    offset: int


class SizeProgram:
    """It checks `guards`, and then writes each of `results` to its word of an output. A table's word is its address."""

    def __init__(self, results: Mapping[int, Any], guards: Mapping[Size, bool] = {}, bases: int = 0) -> None:
        assembler = _Assembler(bases)
        # A table is made only for sizes that have passed the plain guards.
        for term in sorted(guards, key=lambda term: any(isinstance(each, Table) for each in closure([term]))):
            holds = assembler.register(term)
            assembler.emit(Operation.REQUIRE, 0, holds if guards[term] else assembler.apply(Operation.EQUAL, holds))
        for position, term in results.items():
            if isinstance(term, Address):
                assembler.emit(Operation.STORE, position, assembler.register(term.offset), assembler.bases[term.base])
            else:
                assembler.emit(Operation.STORE, position, assembler.stored(term))
        self.axes: list[tuple[int, int]] = [term.args for term in assembler.dimensions]
        """The position of the input, and the axis, of each size that it takes."""
        self.given = [*assembler.dimensions.values(), *assembler.bases]
        self.words, self.registers = np.array(assembler.words, I64), np.array(assembler.registers, I64)
        self.arrays, self._run = assembler.arrays, _native()

    def sizes_of(self, inputs: Sequence[Any]) -> list[int]:
        return [inputs[position].shape[axis] for position, axis in self.axes]

    def workspace(self) -> "Workspace":
        run = partial(self._run, self.words.ctypes.data, len(self.words))
        return Workspace(self, run, self.registers.copy(), self.given)


class Workspace:
    """The registers and tables of one evaluation. The tables last until the next."""

    def __init__(
        self, program: SizeProgram, run: Callable[[int, int], int], registers: np.ndarray, given: Sequence[int]
    ) -> None:
        """`given` are the registers of the sizes and addresses that an evaluation takes."""
        self._program, self._run, self._given = program, run, given
        self._registers = registers.data  # Python reaches a memoryview in a third of the time of an array.
        self._address = registers[Register.ITSELF] = registers.ctypes.data
        self.tables, self._start = np.empty(0, U8), 0

    def evaluate(self, sizes: Sequence[int], output: int = 0) -> int:
        """0, or else a number that names the first guard that the sizes fail. `output` is an address."""
        registers = self._registers
        for register, size in zip(self._given, sizes, strict=True):
            registers[register] = size
        while True:
            registers[Register.FREE] = self._start
            if (status := self._run(self._address, output)) != NEEDS_MEMORY:
                return status
            self.tables = np.empty(2 * (registers[Register.FREE] - self._start) + CACHE_LINE, U8)
            self._start = self.tables.ctypes.data + -self.tables.ctypes.data % CACHE_LINE
            registers[Register.END] = self.tables.ctypes.data + len(self.tables)


class _Walk(NamedTuple):
    """The registers of an array's address, and of its strides in bytes."""

    address: int
    strides: tuple[int, ...] = ()


class _Assembler:
    """Its methods take terms and numbers, or registers where they say so, and give registers."""

    def __init__(self, bases: int) -> None:
        self.words: list[int] = []
        self.registers = [0] * len(Register)
        self.dimensions: dict[Term, int] = {}
        self.arrays: dict[int, np.ndarray] = {}
        """By the register that has its address."""
        self._known: dict[Hashable, int] = {}
        self._zero = self._constant(0)
        self.bases = [self._new() for _ in range(bases)]

    def emit(self, operation: Operation, result: int, *registers: int) -> int:
        self.words += operation, result, *registers, *[self._zero] * (3 - len(registers))
        return result

    def apply(self, operation: Operation, *registers: int) -> int:
        """An operand that is left out is zero."""
        return self._once((operation, *registers), lambda: self.emit(operation, self._new(), *registers))

    def register(self, value: Any) -> int:
        """That of a table has its address."""
        if not isinstance(value, Term):
            return self._constant(value)
        if value not in self._known:
            for term in closure([value], self._known):
                self._known[term] = self._table(term) if isinstance(term, Table) else self._scalar(term)
        return self._known[value]

    def stored(self, value: Any) -> int:
        """With a table's elements in its own type."""
        if isinstance(value, TableAddress):
            return self.apply(Operation.ADD, self.stored(value.table), self.register(value.offset))
        if not isinstance(value, Table) or value.dtype.itemsize == _WORD:
            return self.register(value)
        narrow, flat = Operation.SINGLE_BITS if value.dtype == F32 else Operation.COPY, value.ravel()
        return self._once(("stored", value), lambda: self._mapped(narrow, flat.shape, [flat], value.dtype.itemsize))

    def _new(self, word: int = 0) -> int:
        self.registers.append(word)
        return len(self.registers) - 1

    def _once(self, key: Hashable, make: Callable[[], int]) -> int:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _constant(self, value: float | np.ndarray) -> int:
        if isinstance(value, np.ndarray):
            self.arrays[len(self.registers)] = array = np.ascontiguousarray(value)
            return self._new(array.ctypes.data)
        word = int(np.float64(value).view(I64)) if isinstance(value, float) else int(value)
        return self._once(word, lambda: self._new(word))

    def _scalar(self, term: Term) -> int:
        first = term.args[0]
        if term.op == "dimension":
            return self.dimensions.setdefault(term, self._new())
        if isinstance(term, Size) and term.op == "sum":
            return reduce(partial(self.apply, Operation.ADD), self._monomials(term))
        if term.op == "total":
            return self._reduced("add", first, 0)
        if term.op == "argmin":
            return self._argmin(first.ravel())
        operation, operands = _instruction(term)
        return self.apply(operation, *(self._as_real(x) if real else self.register(x) for x, real in operands))

    def _monomials(self, size: Size) -> Iterable[int]:
        for monomial, coefficient in size.polynomial.items():
            factors = [self._known[size.trace.terms[number]] for number in monomial]
            factors += [self._constant(coefficient)] * (coefficient != 1 or not factors)
            yield reduce(partial(self.apply, Operation.MULTIPLY), factors)

    def _as_real(self, value: Any) -> int:
        if is_real(value):
            return self.register(value)
        if isinstance(value, Table):
            return self._once(("real", value), lambda: self._mapped(Operation.REAL, (value.size,), [value.ravel()]))
        if isinstance(value, Term):
            return self.apply(Operation.REAL, self.register(value))
        return self._constant(value * 1.0)

    def _table(self, table: Table) -> int:
        first = table.args[0]
        if table.op == "view":
            return self._walk(first, ()).address
        if table.op == "arange":
            return self._mapped(Operation.INDEX, table.shape, [])
        if table.op == "join":
            return self._joined(table)
        operation, operands = _instruction(table)
        return self._mapped(operation, table.shape, [self._walk(x, table.shape, real) for x, real in operands])

    def _joined(self, table: Table) -> int:
        address, start = self._allocated(table.size * _WORD), 0
        for part in table.args:
            count = getattr(part, "size", 1)
            target = self.apply(Operation.ADD, address, self.register(start * _WORD))
            source = self._walk(part, (), table.is_real).address
            self._loop(Operation.COPY, (count,), [_Walk(each, (self._constant(_WORD),)) for each in (target, source)])
            start += count
        return address

    def _reduced(self, op: str, table: Table, start: float) -> int:
        operation = Operation[("REAL_" * table.is_real + op).upper()]
        total = self.emit(Operation.COPY, self._new(), self._constant(float(start) if table.is_real else start))
        kept = _Walk(self._address_of(total))
        self._loop(operation, (table.size,), [kept, kept, self._walk(table.ravel(), (table.size,))])
        return total

    def _argmin(self, table: Table) -> int:
        least = _Walk(self._address_of(self._reduced("minimum", table, math.inf if table.is_real else 2**62)))
        equal = Operation.REAL_EQUAL if table.is_real else Operation.EQUAL
        is_least = _Walk(self._mapped(equal, table.shape, [table, least]), (self._constant(_WORD),))
        place = self.emit(Operation.COPY, self._new(), self.register(table.size - 1))
        kept, places = _Walk(self._address_of(place)), arange(table.size)
        candidates = self._mapped(Operation.CHOOSE, table.shape, [is_least, places, kept])
        self._loop(Operation.MINIMUM, table.shape, [kept, kept, _Walk(candidates, is_least.strides)])
        return place

    def _mapped(self, operation: Operation, shape: Sequence[int], operands: list[Any], itemsize: int = _WORD) -> int:
        """The address of a new table."""
        walks = [each if isinstance(each, _Walk) else self._walk(each, shape) for each in operands]
        address = self._allocated(math.prod(shape) * itemsize)
        self._loop(operation, shape, [_Walk(address, self._strides(shape, itemsize)), *walks])
        return address

    def _allocated(self, nbytes: int) -> int:
        return self.emit(Operation.ALLOCATE, self._new(), self.register(nbytes + SLACK))

    def _loop(self, operation: Operation, shape: Sequence[int], walks: list[_Walk]) -> None:
        axes = [axis - len(shape) for axis, size in enumerate(shape) if not is_one(size)]
        idle = RANK - len(axes)
        assert idle >= 0
        words = [*[self._constant(1)] * idle, *(self.register(shape[axis]) for axis in axes)]
        for address, strides in [*walks, *[_Walk(Register.ITSELF)] * (4 - len(walks))]:
            padded = (self._zero,) * len(shape) + strides
            words += address, *[self._zero] * idle, *(padded[axis] for axis in axes)
        self.emit(Operation.TABLE, operation)
        self.words += words

    def _walk(self, value: Any, shape: Sequence[int], as_real: bool = False) -> _Walk:
        """For a loop over `shape`, against which the value broadcasts. Guards hold it to do so as at the hints."""
        register = self._as_real(value) if as_real else self.register(value)
        if not isinstance(value, Table | np.ndarray):
            return _Walk(self._address_of(register))
        axes = zip(value.shape[::-1], shape[::-1], self._strides(value.shape, _WORD)[::-1], strict=False)
        strides = [step if hint_of(size) == hint_of(whole) else self._zero for size, whole, step in axes]
        return _Walk(register, tuple(strides[::-1]))

    def _strides(self, shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
        steps = (0 if is_one(size) else math.prod(shape[axis + 1 :]) * itemsize for axis, size in enumerate(shape))
        return tuple(map(self.register, steps))

    def _address_of(self, register: int) -> int:
        return self.apply(Operation.ADD, Register.ITSELF, self._constant(register * _WORD))


def _instruction(term: Term) -> tuple[Operation, list[tuple[Any, bool]]]:
    """The operation that computes a term, and its operands, each with whether it is read as a float."""
    op, args = _AGAINST_ZERO.get(term.op, term.op), (0, *term.args) if term.op in _AGAINST_ZERO else term.args
    if op == "choose":
        return Operation.CHOOSE, [(args[0], False), (args[1], term.is_real), (args[2], term.is_real)]
    real = term.is_real or any(map(is_real, args))
    name = "copy" if op == "floor" and not real else "real_" * real + op
    return Operation[name.upper()], [(arg, real) for arg in args]
