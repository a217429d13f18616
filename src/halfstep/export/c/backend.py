"""The CPU backend, made to lay programs out for a library and not to load them."""

import re
from collections.abc import Mapping
from dataclasses import replace

from halfstep.backends.base import Program
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.runtime.call import Layout
from halfstep.backends.cpu.runtime.program import CpuProgram
from halfstep.backends.segments import Segments
from halfstep.errors import ModelError
from halfstep.layers.kinds import Network, PluginCall, Segment
from halfstep.runtime.file import EngineFile

_USUAL_THREADS = (1, 4, 16)


class LibraryBackend(CpuBackend):
    """A launch table is made for a count of threads, and the library's is not known yet, so each gets several."""

    def __init__(self, file: EngineFile, isa: Isa, threads: int) -> None:
        super().__init__(Segments(1), threads, isa)
        found = (re.fullmatch(rf"cpu .* {isa.name} x([1-9][0-9]{{0,2}})", key) for key in file.metadata.tactics)
        tuned = {each[0]: int(each[1]) for each in found if each}
        if tuned and self.target not in tuned:
            self.target = max(tuned, key=tuned.__getitem__)
        self.thread_counts = sorted({*_USUAL_THREADS, threads, tuned.get(self.target, threads)})
        self.layouts: dict[Program, list[Layout]] = {}
        """One for each of `thread_counts`."""

    def compile(self, network: Network, tactics: Mapping[str, str]) -> Program:
        _refuse_host_layers(network)
        layouts = []
        for threads in self.thread_counts:
            self._machine = replace(self._machine, threads=threads, is_loaded=False)
            program = super().compile(network, tactics)
            assert isinstance(program, CpuProgram)
            layouts.append(program.layout)
        self.layouts[program] = layouts
        return program


def _refuse_host_layers(network: Network) -> None:
    for layer in network.layers:
        if isinstance(segment := layer.core, Segment):
            node = next((each for each in segment.nodes if each.user_names), segment.nodes[0])
            is_standard = not node.domain or node.domain.startswith(("ai.onnx", "com.microsoft"))
            needs = "ONNX Runtime" if is_standard and not isinstance(segment, PluginCall) else "a plugin"
            raise ModelError(
                f"Node {node.name!r} ({node.op}) needs {needs}, which a C library does not have. {segment.reason}. "
                "Export the model without that node, or serve it with --format triton."
            )
