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
from halfstep.backends.cpu.codegen.jit import library_function
from halfstep.backends.cpu.isa import Isa, portable
from halfstep.backends.cpu.runtime import size_loop
from halfstep.backends.cpu.runtime.size_program import NEEDS_MEMORY
from halfstep.backends.strided import SLACK
from halfstep.errors import UsageError
from halfstep.export.c.backend import Home, LibraryBackend
from halfstep.export.c.c_text import literal, members, source, sources_in
from halfstep.export.c.cpu import CpuLibraryBackend
from halfstep.export.c.cuda import CudaLibraryBackend
from halfstep.export.c.interface import Interface
from halfstep.export.c.linking import find_compiler, link
from halfstep.export.c.records import Records
from halfstep.export.c.steps import LARGEST_COUNT, Kind, StepPlanner
from halfstep.export.c.targets import TARGETS, feature_bits, gpu_target, machine_of, saved_registers, target_name
from halfstep.export.folder import files_in, new_folder
from halfstep.overwrites import FilePath
from halfstep.results import ExportResult
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.file import EngineFile
from halfstep.runtime.target import Target, allowed_cores

_FUNCTIONS = ("create", "output_shapes", "run", "reset", "error", "destroy")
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
    name, gpu = library_name(output), gpu_target(target)
    target = gpu.architecture if gpu else target_name(target)
    isa = gpu.host if gpu else TARGETS[target]
    compiler = find_compiler(machine_of(isa))
    backend = (
        CudaLibraryBackend(file, gpu, allowed_cores())
        if gpu
        else CpuLibraryBackend(file, isa, threads or allowed_cores())
    )
    with progress.step("Preparing the programs"):
        library = _Library(file, name, target, isa, backend)
    with new_folder(output) as folder, tempfile.TemporaryDirectory() as scratch:
        checksum = backend.weights.write(folder / f"{name}.weights")
        for written, own in {f"{name}.h": "header.h", "example.c": "", "CMakeLists.txt": ""}.items():
            (folder / written).write_text(source(own or written, library.public_values))
        exported = [f"{name}_{each}" for each in _FUNCTIONS]
        link(compiler, Path(scratch), library.write_parts(Path(scratch), checksum), exported, folder / f"lib{name}.so")
    command = f"cd {shlex.quote(os.fspath(output))} && cc example.c -L. -l{name} -Wl,-rpath,'$ORIGIN' -o example"
    files = files_in(output)
    return ExportResult(findings=backend.notices, format="c", output=os.fspath(output), command=command, files=files)


class _Library:
    def __init__(self, file: EngineFile, name: str, target: str, isa: Isa, backend: LibraryBackend) -> None:
        self._name, self._target, self._isa, self._backend = name, target, isa, backend
        self._interface = interface = Interface(file.graph)
        engine = Compiler(replace(file, graph=interface.graph), Target(), backend)
        self._plan = plan = StepPlanner(engine, interface)
        self._results = [*plan.results.values()]
        self._records = Records(backend, plan.steps, plan.slots, self._results)
        self._declared = backend.declarations()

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
        builders = {"SizeLoop": size_loop.interpreter, **self._declared.loops}
        loops = {kind: _write(folder, (kind, plain), partial(build, plain)) for kind, build in builders.items()}
        kernels = [_write(folder, *each) for each in progress.track(self._declared.kernels, "Compiling kernels")]
        texts = sources_in("common") | sources_in(self._backend.sources)
        for name, text in (texts | {"engine.h": self._engine_header(loops, kernels, checksum)}).items():
            (folder / name).write_text(text)
        objects = (f"{each}.o" for each in dict.fromkeys((*loops.values(), *kernels)))
        return [*sorted(name for name in texts if name.endswith(".c")), *objects]

    def _ports(self, slots: Mapping[str, int]) -> str:
        described = (
            (name, np.dtype(self._plan.slots[at].dtype), self._plan.slots[at].rank) for name, at in slots.items()
        )
        ports = (literal((name, dtype.name, dtype.itemsize, rank)) for name, dtype, rank in described)
        return "{ \\\n    " + ", \\\n    ".join(ports) + "}"

    def _engine_header(self, loops: Mapping[str, str], kernels: list[str], checksum: int) -> str:
        interface, records, plan = self._interface, self._records, self._plan
        numbers = members(HOME=Home, KIND=Kind, REGISTER=size_loop.Register) | {
            "INPUTS": len(interface.inputs),
            "OUTPUTS": len(interface.outputs),
            "STATES": len(interface.state),
            "CACHES": len(interface.blocks),
            "SLACK": SLACK,
            "SLOT_COUNT": len(plan.slots),
            "STEP_COUNT": len(plan.steps),
            "MOST_SIZES": 1 + max(sum(plan.slots[at].rank or 1 for at in step.reads) for step in plan.steps),
            "LARGEST_COUNT": LARGEST_COUNT,
            "NEEDS_MEMORY": NEEDS_MEMORY,
            "SAVED_REGISTERS": saved_registers(self._isa),
            **self._declared.numbers,
        }
        constants = {
            "char TARGET[]": self._target,
            "char STAMP[]": records.weights.stamp,
            "char WEIGHTS_NAME[]": f"{self._name}.weights",
            "int64_t WEIGHTS_BYTES": records.weights.nbytes,
            "int64_t CHECKSUM": checksum,
            "Feature FEATURES[]": [*feature_bits(self._isa), ()],
            f"Program PROGRAMS[][{len(records.programs[0])}]": records.programs,
            "Step STEPS[]": records.steps,
            "Slot SLOTS[]": records.slots,
            "Limits LIMITS[]": [interface.limits(spec, plan.slots[at].rank) for at, spec in enumerate(interface.fed)],
            "int LENGTH_AXES[]": interface.length_axes,
            "int64_t RESULTS[]": self._results,
            "char *const OUTPUT_NAMES[]": [f"Output {each!r}" for each in interface.outputs],
            **self._declared.constants,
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
