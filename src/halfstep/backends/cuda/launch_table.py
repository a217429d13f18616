"""A program's launches as the driver reads them: its structures and the kernels' arguments, in one array of words.

Words that depend on the inputs' sizes are filled in by a size program, and addresses are added afterwards.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cpu.runtime.foreign_calls import WORDS_READ, ForeignCall, call_loop
from halfstep.backends.cpu.runtime.size_program import SizeProgram
from halfstep.backends.cuda.driver import Gpu, Stream
from halfstep.backends.cuda.graph import KernelCall
from halfstep.backends.cuda.launch import Matrix, Pointer, buffers_of
from halfstep.backends.strided import Buffer
from halfstep.errors import DeviceError
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.layers.kinds import StatePorts
from halfstep.layers.tensor import I64

_WORD = I64.itemsize
_MAP_WORDS = 16  # The size of a CUtensorMap, and its alignment.
_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # The unsigned CUtensorMapDataType of each size.
_PROMOTE_128_BYTES = 2
_START_EARLY = (6, 1, *[0] * 7)  # The CUlaunchAttribute for programmatic stream serialisation.
_STREAM = object()


class _AddressOf(NamedTuple):
    """That of another word."""

    position: int


class Entry(NamedTuple):
    """The positions of one launch's words."""

    node: int
    """Its CUDA_KERNEL_NODE_PARAMS_v2."""
    descriptors: list[int]
    """The driver calls that encode its TMA descriptors."""
    launch: int
    """The driver call that launches it."""
    loose: list[Buffer]
    """Those of its parameters' buffers that each have an address of their own."""
    varying: list[int]
    """The words that follow a context's state, such as its grid. A graph must read them again when they change."""


class Relocations(NamedTuple):
    """The words at `positions` are addresses: those at `offsets`, each added to its base."""

    positions: np.ndarray
    offsets: slice


class LaunchTable:
    """A buffer is a constant at a known address, is `loose` and given an address later, or lies in the arena."""

    def __init__(
        self,
        gpu: Gpu,
        offsets: Mapping[Buffer, int],
        constants: Mapping[Buffer, int],
        loose: Iterable[Buffer],
        state: StatePorts | None,
        arguments: Buffer,
    ) -> None:
        """`arguments` is for those that kernels read from memory."""
        self._state, self._arguments = state, arguments
        self._in_memory: list[Any] = []
        self._switches: list[int] = []
        self.gpu, self.offsets, self.constants, self.run = gpu, offsets, constants, call_loop()
        self.loose = {buffer: number for number, buffer in enumerate(loose)}
        self.functions: dict[int, str] = {}
        """The name of each driver call, by its position."""
        self.kernels: list[int] = []
        """The positions of the kernels' handles."""
        self._words: list[Any] = []
        self._start_early = self._block(*_START_EARLY)

    def add(self, call: KernelCall) -> Entry:
        (_, programs, arguments, in_memory), (function, binary) = call
        start, loose = len(self._words), [each for each in buffers_of(arguments) if each in self.loose]
        if in_memory:
            arguments += (Pointer(self._arguments, _WORD * len(self._in_memory)),)
            self._in_memory += in_memory
        slots: list[_AddressOf] = []
        descriptors, boxes = [], iter(binary.boxes)
        for argument in arguments:
            if isinstance(argument, Matrix):
                self._words += [0] * (-len(self._words) % _MAP_WORDS)
                slots.append(self._block(*[0] * _MAP_WORDS))
                descriptors.append(self._describe(programs, slots[-1], argument, *next(boxes)))
                slots += map(self._block, (argument.rows, argument.columns, argument.row_stride, 1))
            else:
                slots.append(self._block(_bits(argument) if isinstance(argument, np.generic) else argument))
        parameters = self._block(*slots, *[self._block(0)] * (binary.parameters - len(slots)))
        geometry = _pair(programs, 1), _pair(1, binary.threads), _pair(1, 1), binary.shared_bytes
        node = self._block(function, *geometry, parameters, 0, 0, 0)
        configuration = self._block(*geometry, _STREAM, self._start_early, int(self.gpu.hardware.is_hopper_or_newer))
        launch = self._call("cuLaunchKernelEx", programs, configuration, function, parameters, 0)
        self.kernels += node.position, launch + ForeignCall.ARGUMENTS + 1
        varying = [at for at in range(start, len(self._words)) if self._varies(self._words[at])] if self._state else []
        self._switches += {launch + ForeignCall.WHEN}.intersection(varying)
        return Entry(node.position, descriptors, launch, loose, varying)

    def add_arguments_upload(self) -> list[int]:
        """After the last launch. Empty if no kernel reads any from memory."""
        return [self.add_upload(self._block(*self._in_memory), self._arguments)] if self._in_memory else []

    def add_upload(self, table: Any, copy: Buffer) -> int:
        """The driver has read pageable memory when it returns, so the next shape may overwrite the table."""
        return self._call("cuMemcpyAsync", copy.nbytes, Pointer(copy, 0), table, copy.nbytes, _STREAM)

    def note(self, numbers: Sequence[int]) -> slice:
        """Words that the driver does not read, for the host to find these numbers in."""
        return slice(self._block(*numbers).position, len(self._words))

    def close(self) -> None:
        words = self._words
        pointers = {at: word for at, word in enumerate(words) if isinstance(word, Pointer)}
        in_loose = {at: each for at, each in pointers.items() if each.buffer in self.loose}
        in_arena = {at: each for at, each in pointers.items() if at not in in_loose and each.buffer in self.offsets}
        self.in_loose = Relocations(_positions(in_loose), self.note([each.offset for each in in_loose.values()]))
        self.owners = _positions(self.loose[each.buffer] for each in in_loose.values())
        """For each of `in_loose`, the number of its buffer."""
        offsets = [self.offsets[buffer] + offset for buffer, offset in in_arena.values()]
        self.in_arena = Relocations(_positions(in_arena), self.note(offsets))
        self.in_constants = [at for at, each in pointers.items() if each.buffer in self.constants]
        self.in_itself = _positions(at for at, word in enumerate(words) if isinstance(word, _AddressOf))
        self.streams = _positions(at for at, word in enumerate(words) if word is _STREAM)
        self.words = np.array([*map(self._first_value, words), *[0] * WORDS_READ], I64)
        terms = {at: word for at, word in enumerate(words) if not is_fixed(word)}
        terms |= {
            at: self.constants[buffer] + offset
            for at, (buffer, offset) in pointers.items()
            if buffer in self.constants and not is_fixed(offset)
        }
        self.terms, self.sizes = terms, SizeProgram(terms) if terms else None
        axes = self.sizes.axes if self.sizes else []
        self.are_steady = [self._state is None or each in self._state.steady_axes for each in axes]
        """For each of the size program's sizes, whether another value of it calls for another graph."""
        self.switches = _positions(self._switches)
        """The words that say whether a launch is made, where that follows the state."""
        self._words = []

    def _varies(self, word: Any) -> bool:
        term = self.offsets.get(word.buffer, 0) + word.offset if isinstance(word, Pointer) else word
        return self._state is not None and self._state.varies(term)

    def _first_value(self, word: Any) -> int:
        if isinstance(word, Pointer):
            word = self.constants[word.buffer] + word.offset if word.buffer in self.constants else 0
        if isinstance(word, _AddressOf):
            return word.position * _WORD
        return word if is_fixed(word) and word is not _STREAM else 0

    def _block(self, *words: Any) -> _AddressOf:
        self._words += words
        return _AddressOf(len(self._words) - len(words))

    def _call(self, function: str, when: int, *arguments: Any) -> int:
        position = self._block(when, self.gpu.address_of(function), *arguments).position
        self.functions[position] = function
        return position

    def _describe(self, when: int, slot: _AddressOf, matrix: Matrix, block: list[int], swizzle: int) -> int:
        itemsize = matrix.start.buffer.dtype.itemsize
        sizes, strides = self._block(matrix.columns, matrix.rows), self._block(matrix.row_stride * itemsize)
        geometry = matrix.start, sizes, strides, self._block(_pair(*block[::-1])), self._block(_pair(1, 1))
        options = 0, swizzle, _PROMOTE_128_BYTES, 0
        return self._call("cuTensorMapEncodeTiled", when, slot, _MAP_TYPES[itemsize], 2, *geometry, *options)


class Words:
    """A copy of a table for one arena, with the sizes of one input shape."""

    def __init__(self, table: LaunchTable) -> None:
        self._table, memory = table, np.empty(len(table.words) + _MAP_WORDS, I64)
        self._words = memory[-memory.ctypes.data // _WORD % _MAP_WORDS :][: len(table.words)]
        self._words[:], self._address, self._stream = table.words, self._words.ctypes.data, 0
        self._words[table.in_itself] += self._address
        self._workspace = table.sizes and table.sizes.workspace()

    def evaluate(self, sizes: Sequence[int]) -> None:
        if self._workspace and self._workspace.evaluate(sizes, self._address):
            raise DeviceError("These input shapes need more memory than can be addressed. Use a smaller batch.")

    def numbers(self, note: slice) -> list[int]:
        return self._words[note].tolist()

    def at(self, positions: np.ndarray) -> np.ndarray:
        return self._words[positions]

    def address(self, position: int) -> int:
        return self._address + position * _WORD

    def has_programs(self, entry: Entry) -> bool:
        return self._words.item(entry.launch + ForeignCall.WHEN) != 0

    def point_at_arena(self, address: int) -> None:
        positions, offsets = self._table.in_arena
        self._words[positions] = self._words[offsets] + address

    def point_at_loose(self, addresses: Iterable[int]) -> None:
        positions, offsets = self._table.in_loose
        self._words[positions] = self._words[offsets] + np.fromiter(addresses, I64)[self._table.owners]

    def call(self, calls: np.ndarray, stream: Stream | None = None) -> None:
        """Make the driver calls at these positions."""
        if stream and stream.handle != self._stream:
            self._words[self._table.streams] = self._stream = stream.handle
        if failure := self._table.run(self._address, calls.ctypes.data, len(calls)):
            position, status = divmod(failure, 1 << 32)
            raise self._table.gpu.error(self._table.functions[position], status)


def _positions(numbers: Iterable[int]) -> np.ndarray:
    return np.fromiter(numbers, I64)


def _pair(low: int, high: int) -> int:
    """Two 32-bit fields."""
    return low + (high << 32)


def _bits(number: np.generic) -> int:
    return int.from_bytes(number.tobytes(), "little", signed=True)
