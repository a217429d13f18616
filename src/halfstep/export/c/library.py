"""Writes an engine as a shared library, with its weights, a header, a CMake file and an example."""

import os
import re
import shlex
import tempfile
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from halfstep import progress
from halfstep.backends.cpu.codegen.code import Code
from halfstep.backends.cpu.codegen.jit import kernel_code, library_function
from halfstep.backends.cpu.isa import portable
from halfstep.backends.cpu.runtime import layer_loop, size_loop
from halfstep.backends.cpu.runtime.size_program import NEEDS_MEMORY
from halfstep.errors import UsageError
from halfstep.export.c.backend import LibraryBackend
from halfstep.export.c.c_text import literal, source
from halfstep.export.c.interface import Interface
from halfstep.export.c.linking import find_compiler, link
from halfstep.export.c.records import Home, Records
from halfstep.export.c.steps import LARGEST_COUNT, Kind, StepPlanner
from halfstep.export.c.targets import TARGETS, feature_bits, machine_of, saved_registers, target_name
from halfstep.export.folder import files_in, new_folder
from halfstep.overwrites import FilePath
from halfstep.results import ExportResult
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.file import EngineFile
from halfstep.runtime.target import Target

_FUNCTIONS = ("create", "output_shapes", "run", "reset", "error", "destroy")
_LOOPS = {"CallerLoop": layer_loop.caller_loop, "WorkerLoop": layer_loop.worker_loop, "SizeLoop": size_loop.interpreter}
_TAKEN = re.compile(
    "c|m|dl|rt|gcc|gcc_s|pthread|timer|sem|epoll|memfd|thrd|mtx|cnd|tss|"
    "assert|complex|ctype|errno|fenv|float|inttypes|iso646|limits|locale|math|setjmp|signal|string|tgmath|threads|time|"
    "std(align|arg|atomic|bit|bool|ckdint|def|int|io|lib|noreturn)|uchar|wchar|wctype|"
    "alloca|dirent|dlfcn|endian|fcntl|features|libintl|malloc|memory|poll|sched|semaphore|strings|syscall|unistd"
)
"""Their libraries, functions or headers would stand in for the system's."""


def library_name(output: FilePath) -> str:
    """The folder's, as a C identifier."""
    name = re.sub(r"\W", "_", Path(os.path.abspath(output)).name, flags=re.ASCII)  # noqa: PTH100, as links keep names.
    if not name[:1].isalpha() or _TAKEN.fullmatch(name):
        raise UsageError(
            f"The folder names the library's functions, and {name!r} cannot. Give -o a name that starts with a "
            "letter, and that the C library does not use."
        )
    return name


def export_library(file: EngineFile, output: FilePath, target: str | None, threads: int | None) -> ExportResult:
    name, target = library_name(output), target_name(target)
    compiler = find_compiler(machine_of(TARGETS[target]))
    with progress.step("Preparing the programs"):
        library = _Library(file, name, target, Target("cpu", threads))
    with new_folder(output) as folder, tempfile.TemporaryDirectory() as scratch:
        checksum = library.records.weights.write(folder / f"{name}.weights")
        for written, own in {f"{name}.h": "header.h", "example.c": "", "CMakeLists.txt": ""}.items():
            (folder / written).write_text(source(own or written, library.public_values))
        exported = [f"{name}_{each}" for each in _FUNCTIONS]
        link(compiler, Path(scratch), library.write_parts(Path(scratch), checksum), exported, folder / f"lib{name}.so")
    command = f"cd {shlex.quote(os.fspath(output))} && cc example.c -L. -l{name} -Wl,-rpath,'$ORIGIN' -o example"
    return ExportResult(findings=(), format="c", output=os.fspath(output), command=command, files=files_in(output))


class _Library:
    def __init__(self, file: EngineFile, name: str, processor: str, target: Target) -> None:
        self._name, self._processor, self._isa = name, processor, TARGETS[processor]
        self._interface = interface = Interface(file.graph)
        self._backend = LibraryBackend(file, self._isa, target.thread_count)
        engine = Compiler(replace(file, graph=interface.graph), target, self._backend)
        self._plan = plan = StepPlanner(engine, [*interface.inputs, *interface.state])
        self._results = [plan.results[each] for each in (*interface.outputs, *interface.pairs.values())]
        self.records = Records(self._backend, plan.steps, plan.slots, self._results)

        inputs = {spec.name: slot for slot, spec in enumerate(interface.inputs)}
        tensors = (f"{{NULL, {len(shape)}, {literal(shape)}}}" for shape in interface.first_shapes(plan.tuned))
        self.public_values = {
            "name": name,
            "NAME": name.upper(),
            "input_count": literal(len(inputs)),
            "input_ports": self._ports(inputs),
            "output_count": literal(len(interface.outputs)),
            "output_ports": self._ports({each: plan.results[each] for each in interface.outputs}),
            "example_inputs": f"{{{', '.join(tensors)}}}",
        }

    def write_parts(self, folder: Path, checksum: int) -> list[str]:
        """Gives the files to compile and link."""
        plain = portable(self._isa.triple)
        loops = {kind: _write(folder, (kind, plain), partial(build, plain)) for kind, build in _LOOPS.items()}
        kernels = [
            _write(folder, (kernel, names, self._isa), partial(kernel_code, kernel, names, self._isa))
            for kernel, names in progress.track([*self.records.kernels], "Compiling kernels")
        ]
        (folder / "engine.h").write_text(self._engine_header(loops, kernels, checksum))
        for each in ("records.h", "library.c"):
            (folder / each).write_text(source(each))
        return ["library.c", *(f"{each}.o" for each in dict.fromkeys((*loops.values(), *kernels)))]

    def _ports(self, slots: Mapping[str, int]) -> str:
        described = (
            (name, np.dtype(self._plan.slots[at].dtype), self._plan.slots[at].rank) for name, at in slots.items()
        )
        ports = (literal((name, dtype.name, dtype.itemsize, rank)) for name, dtype, rank in described)
        return "{ \\\n    " + ", \\\n    ".join(ports) + "}"

    def _engine_header(self, loops: Mapping[str, str], kernels: list[str], checksum: int) -> str:
        interface, records, plan, threads = self._interface, self.records, self._plan, self._backend.thread_counts
        enums = {"HOME": Home, "KIND": Kind, "HEADER": layer_loop.Header, "LAUNCH": layer_loop.Step}
        enums |= {"TEAM": layer_loop.Team, "REGISTER": size_loop.Register}
        numbers = {f"{prefix}_{each.name}": each for prefix, enum in enums.items() for each in enum} | {
            "INPUTS": len(interface.inputs),
            "OUTPUTS": len(interface.outputs),
            "STATES": len(interface.state),
            "SLOT_COUNT": len(plan.slots),
            "STEP_COUNT": len(plan.steps),
            "PLAN_COUNT": len(threads),
            "MOST_SIZES": 1 + max(sum(plan.slots[at].rank or 1 for at in step.reads) for step in plan.steps),
            "LARGEST_COUNT": LARGEST_COUNT,
            "LAUNCH_WORDS": len(layer_loop.Step),
            "TEAM_WORDS": layer_loop.team_words(threads[-1]),
            "NEEDS_MEMORY": NEEDS_MEMORY,
            "SAVED_REGISTERS": saved_registers(self._isa),
        }
        fed = (*interface.inputs, *interface.state)
        constants = {
            "char TARGET[]": self._processor,
            "char STAMP[]": records.weights.stamp,
            "char WEIGHTS_NAME[]": f"{self._name}.weights",
            "int64_t WEIGHTS_BYTES": records.weights.nbytes,
            "int64_t CHECKSUM": checksum,
            "Feature FEATURES[]": [*feature_bits(self._isa), ()],
            "int PLAN_THREADS[]": threads,
            f"Program PROGRAMS[][{len(records.programs[0])}]": records.programs,
            "Step STEPS[]": records.steps,
            "Slot SLOTS[]": records.slots,
            "Limits LIMITS[]": [interface.limits(spec, plan.tuned[spec.name]) for spec in fed],
            "int64_t RESULTS[]": self._results,
            "char *const OUTPUT_NAMES[]": [f"Output {each!r}" for each in interface.outputs],
        }
        lines = [source("header.h", self.public_values), f"#define CONTEXT {self._name}_context"]
        lines += [f"#define PUBLIC(function) {self._name}_##function"]
        lines += [f"enum {{ {key} = {literal(value)} }};" for key, value in numbers.items()]
        lines += [f"static const {key} = {literal(value)};" for key, value in constants.items()]
        for kind, function in loops.items():
            lines += f"{kind} {function};", f"#define {kind.removesuffix('Loop').upper()}_LOOP {function}"
        lines += [f"Kernel {each};" for each in kernels]
        return "\n".join([*lines, f"static Kernel *const KERNELS[] = {{{', '.join(kernels) or 0}}};\n"])


def _write(folder: Path, key: Hashable, build: Callable[[str], Code]) -> str:
    """The function's name, which its object file has too."""
    name, machine_code = library_function(key, build)
    (folder / f"{name}.o").write_bytes(machine_code)
    return name
