"""The CUDA backend, for a library. It touches no GPU, so addresses are offsets and handles are numbers."""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from halfstep.backends.base import Program
from halfstep.backends.cpu.runtime.foreign_calls import ForeignCall, foreign_loop
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.backends.cuda.binding import MOST_SHAPES, STATUS_BYTES, VISITS_FOR_A_GRAPH, Stage
from halfstep.backends.cuda.call import KERNEL_ALIGNMENT
from halfstep.backends.cuda.compiler import Binary, assembler_release, way_to_older_assembler
from halfstep.backends.cuda.driver import OLDEST_DRIVER, Gpu, Memory
from halfstep.backends.cuda.graph import Function
from halfstep.backends.cuda.kernels import library
from halfstep.backends.cuda.launch import OVERFLOW
from halfstep.backends.cuda.launch_table import Entry, LaunchTable
from halfstep.backends.cuda.overflow import REPORT
from halfstep.backends.cuda.program import ALIGNMENT, CudaProgram, Resources
from halfstep.backends.segments import Segments
from halfstep.backends.strided import Buffer, Strided
from halfstep.export.c.backend import (
    Declarations,
    Home,
    LibraryBackend,
    Link,
    Place,
    Record,
    Table,
    empty_output,
    refuse_host_layers,
)
from halfstep.export.c.c_text import members
from halfstep.export.c.targets import GpuTarget
from halfstep.export.c.weights import WeightsFile
from halfstep.findings import Finding
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.layers.kinds import Network
from halfstep.layers.tensor import I64, U8
from halfstep.runtime.file import EngineFile

_TABLE_FUNCTIONS = ("cuLaunchKernelEx", "cuTensorMapEncodeTiled", "cuMemcpyAsync")


class _AbsentGpu(Gpu):
    def __init__(self, target: GpuTarget) -> None:
        self.name, self.hardware, self.index = target.name, target.hardware, 0
        self.driver_version = target.driver_version

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass

    def address_of(self, function: str) -> int:
        return 0


class _InFile(Memory):
    def __init__(self, offset: int, nbytes: int) -> None:
        self.address, self.nbytes = offset, nbytes


class _FileResources(Resources):
    """Weights go to the start of the file, which the library copies to the GPU in one piece."""

    def __init__(self, gpu: Gpu, weights: WeightsFile) -> None:
        super().__init__(gpu)
        self._file, self.uploaded_bytes = weights, weights.nbytes
        self.binaries: list[Binary] = []

    def load(self, binary: Binary) -> Function:
        self.binaries.append(binary)
        return Function(len(self.binaries) - 1, binary)

    def _upload(self, array: np.ndarray) -> Memory:
        memory = _InFile(self._file.add(array), array.nbytes)
        self.uploaded_bytes = self._file.nbytes
        return memory


class CudaLibraryBackend(CudaBackend, LibraryBackend):
    sources = "cuda"

    def __init__(self, file: EngineFile, target: GpuTarget, processes: int) -> None:
        super().__init__(Segments(1), gpu := _AbsentGpu(target), file.metadata.precision, processes)
        self.weights, self.networks = WeightsFile(ALIGNMENT), {}
        self._machine = self._machine._replace(has_libraries=False)
        self._resources = self._stored = _FileResources(gpu, self.weights)
        if self.target not in file.metadata.tactics:
            self.target = target.tuned_as(file.metadata.tactics) or self.target
        self.notices = tuple(_untuned(file.metadata.tactics.get(self.target), target))
        self._used_binaries: dict[int, int] = {}
        """The library's number for each binary that a table uses."""
        self._overflows: dict[int, Exception] = {}
        """By ticket."""
        self._most = dict.fromkeys(("MOST_PLACES", "MOST_STAGES", "MOST_STATUSES", "MOST_SWITCHES"), 0)

    def compile(self, network: Network, tactics: Mapping[str, str]) -> CudaProgram:
        refuse_host_layers(network)
        self.networks[program := super().compile(network, tactics)] = network
        return program

    def tables(self, program: Program, outputs: Sequence[str]) -> list[Table]:
        assert isinstance(program, CudaProgram)
        placed, table, reporting = program.placed, program.layout.table, program.reporting
        places, words = [*placed.inputs, *map(placed.outputs.__getitem__, outputs)], _Words(table)
        numbers = {at.buffer: number for number, at in enumerate(places) if at and at.buffer in program.ports.movable}
        loose = [*table.loose]
        owners = dict(zip(table.in_loose.positions.tolist(), map(loose.__getitem__, table.owners), strict=True))
        moving = numbers | {REPORT: len(places)}
        moved = [(position, moving[buffer]) for position, buffer in owners.items() if buffer in moving]
        links = [*self._links(program, words, {at: each for at, each in owners.items() if each not in moving})]
        homes = [words.home(at) if at else (Home.NOWHERE, 0, 0) for at in placed.inputs]
        for name, at in zip(outputs, places[len(homes) :], strict=True):
            homes.append(words.home(at) if at else words.nowhere(empty_output(self.networks[program], name).shape))

        if reporting.verdict:
            tickets = range(reporting.tickets.first, reporting.tickets.first + len(reporting.tickets.layers))
            self._overflows |= {each: reporting.tickets.error(each) for each in tickets if each not in self._overflows}
        counts = len(places), len(program.stages), len(program.statuses), len(table.switches)
        for key, count in zip(self._most, counts, strict=True):
            self._most[key] = max(self._most[key], count)
        own = self._launches(program, [position for position, _ in moved]) | {
            "movable": self.weights.words(numbers.values())
        }
        array = np.array(words.numbers, I64)
        return [
            Table(array, words.terms, links, moved, homes, reporting.indexed_layers, program.layout.needs.start, own)
        ]

    def declarations(self) -> Declarations:
        hardware, weights = self._machine.hardware, self.weights
        major = (assembler_release(hardware.capability) or (0,))[0]
        numbers = members(CALL=ForeignCall) | self._most
        numbers |= {
            "CAPABILITY": hardware.capability,
            "STARTS_EARLY": hardware.is_hopper_or_newer,
            "OLDEST_DRIVER": max(OLDEST_DRIVER, 1000 * major),
            "BINARY_COUNT": len(self._used_binaries),
            "KERNEL_ALIGNMENT": KERNEL_ALIGNMENT,
            "MOST_SHAPES": MOST_SHAPES,
            "STATUS_BYTES": STATUS_BYTES,
            "VISITS_FOR_A_GRAPH": VISITS_FOR_A_GRAPH,
        }
        binaries = [
            (weights.add(np.frombuffer(each.cubin, U8)), weights.text(each.name), each.shared_bytes)
            for each in map(self._stored.binaries.__getitem__, self._used_binaries)
        ]
        older = way_to_older_assembler(hardware.capability)
        tickets = range(max(self._overflows, default=0) + 1)
        constants = {
            "char DRIVER_ADVICE[]": f"Update it, or {older} and export the engine again." if older else "Update it.",
            "int64_t UPLOADED_BYTES": self._stored.uploaded_bytes,
            "Binary BINARIES[]": [*binaries, ()],
            "Span OVERFLOWS": weights.texts(self._overflows.get(ticket, "") for ticket in tickets),
            "char *const TABLE_FUNCTIONS[]": _TABLE_FUNCTIONS,
        }
        return Declarations(numbers, constants, {"ForeignLoop": foreign_loop})

    def _links(self, program: CudaProgram, words: "_Words", reports: Mapping[int, Buffer]) -> Iterator[Link]:
        table, statuses = program.layout.table, list[Buffer](program.statuses)
        yield from ((position, Home.ARENA, 0) for position in table.in_arena.positions)
        yield from ((position, Home.WEIGHTS, 0) for position in table.in_constants)
        yield from ((position, Home.TABLE, 0) for position in table.in_itself)
        for position, name in table.functions.items():
            yield position + ForeignCall.FUNCTION, Home.DRIVER, _TABLE_FUNCTIONS.index(name)
        for position in table.kernels:
            yield position, Home.KERNELS, self._used_binaries.setdefault(words.take(position), len(self._used_binaries))
        for position, buffer in reports.items():
            home, number = (Home.OVERFLOW, 0) if buffer is OVERFLOW else (Home.STATUSES, statuses.index(buffer))
            yield position, home, number

    def _launches(self, program: CudaProgram, moved: Sequence[int]) -> Record:
        """`moved` has the positions, in order, of the addresses that change from call to call."""
        weights, layout, network = self.weights, program.layout, self.networks[program]
        calls, launches, stages, watched = list[int](), list[tuple](), list[tuple](), list[tuple]()
        axes = [(position, axis) for position, each in enumerate(network.inputs) for axis in range(len(each.shape))]
        steady = (at for at, axis in enumerate(axes) if not network.state or axis in network.state.steady_axes)
        for stage in program.stages:
            assert isinstance(stage, Stage)
            stages.append((len(launches), len(stage.entries), stage.ends_index_checks))
            for entry in stage.entries:
                assert isinstance(entry, Entry)
                own = moved[bisect(moved, calls[-1] if calls else 0) : bisect(moved, entry.launch)]
                watched += ((len(launches), position) for position in (*own, *entry.varying))
                launches.append((entry.node, len(calls), len(calls) + len(entry.descriptors)))
                calls += *entry.descriptors, entry.launch
        return {
            "calls": weights.words(calls),
            "launches": weights.rows(launches),
            "stages": weights.rows(stages),
            "watched": weights.rows(watched),
            "steady": weights.words(steady),
            "switches": weights.words(layout.table.switches),
            "uploads": weights.words(layout.uploads),
            "arguments": weights.words(layout.arguments_upload),
            "streams": weights.words(layout.table.streams),
            "is_exact": not layout.table.sizes,
            "has_verdict": bool(program.reporting.verdict),
            "can_spoil_outputs": program.reporting.may_return_early,
        }


class _Words:
    """A copy of a closed table, in which each address is its own offset, as in a CPU's table."""

    def __init__(self, table: LaunchTable) -> None:
        self._table, self.numbers, self.terms = table, table.words.tolist(), dict(table.terms)
        for positions, offsets in (table.in_arena, table.in_loose):
            for position, note in zip(positions.tolist(), range(offsets.start, offsets.stop), strict=True):
                self._put(position, self.take(note))

    def take(self, position: int) -> Any:
        """The word is left at 0."""
        word, self.numbers[position] = self.terms.pop(position, self.numbers[position]), 0
        return word

    def home(self, at: Strided) -> Place:
        """A context's blocks have none."""
        if not (is_constant := at.buffer in self._table.constants) and at.buffer not in self._table.offsets:
            return self.nowhere(at.shape)
        start = (self._table.constants if is_constant else self._table.offsets)[at.buffer]
        notes = self._note(start + at.offset * at.dtype.itemsize, *at.shape)
        return Home.WEIGHTS if is_constant else Home.ARENA, notes, 0

    def nowhere(self, shape: Shape) -> Place:
        return Home.NOWHERE, self._note(0, *shape), 0

    def _note(self, *words: Any) -> int:
        start = len(self.numbers)
        self.numbers += [0] * len(words)
        for position, word in enumerate(words, start):
            self._put(position, word)
        return start

    def _put(self, position: int, word: Any) -> None:
        (self.numbers if is_fixed(word) else self.terms)[position] = word


def _untuned(tactics: Mapping[str, str] | None, target: GpuTarget) -> Iterator[Finding]:
    if tactics is None:
        yield Finding(
            "untuned-target",
            f"The library's tactics were picked by rule, as none were timed on {target.architecture}.",
            "Run `halfstep build --device cuda` on this file with such a GPU, and export the result.",
        )
    elif layers := tuple(name for name, tactic in tactics.items() if tactic in library.TACTICS):
        yield Finding(
            "untuned-target",
            f"A library cannot call cuBLASLt or cuDNN, so the tactics of {len(layers)} layers were picked by rule.",
            "Build the engine where PyTorch is not installed, so that only Halfstep's own kernels are timed.",
            layers,
        )
