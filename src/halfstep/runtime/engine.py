"""The engine that users hold."""

import os
from collections.abc import Mapping
from typing import Any

from halfstep.findings import Finding
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import TensorSpec
from halfstep.ir.onnx.mapped import check_unchanged
from halfstep.layers.kinds import Network
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.file import EngineFile, write_engine_file
from halfstep.runtime.findings import engine_findings
from halfstep.runtime.preparation import prepare_programs
from halfstep.runtime.state.context import Context, Contexts
from halfstep.runtime.target import Target


class Engine:
    """A model compiled for one device. Get one from `halfstep.build` or `halfstep.load`. Threads may share it."""

    def __init__(self, compiler: Compiler, network: Network | None) -> None:
        """`network` is for the shapes that were tuned, where there are any."""
        self._compiler, self._contexts = compiler, Contexts(compiler)
        if network:
            compiler.start_with(network)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._compiler.file.graph.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._compiler.file.graph.outputs

    @property
    def device(self) -> str:
        return self._compiler.target.device

    @property
    def threads(self) -> int:
        return self._compiler.target.thread_count

    @property
    def precision(self) -> str:
        return self._compiler.file.metadata.precision

    @property
    def findings(self) -> list[Finding]:
        first = self._compiler.first
        layers = [layer for layer, _ in self._compiler.layers_at(first[1])] if first else []
        return list(engine_findings(self._compiler, layers))

    def run(self, feed: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The outputs by name, which are the caller's to keep. Arrays in `out` are filled and returned instead.

        An input that has a default value is not among `inputs`, and may be fed or left out.
        On a GPU, CUDA tensors in give CUDA tensors out, and the work is queued on PyTorch's current stream.
        """
        if out is None and (shortcut := self._compiler.shortcut) and (results := shortcut(feed)):
            return results
        return self._compiler.run(feed, out)

    def context(self, start: Mapping[str, Any] | None = None) -> Context:
        """Holds the state of one sequence or stream, which begins empty or at zero unless `start` has it.

        `start` may also have inputs that no output feeds. The context then keeps them, and feeds them in each call.
        """
        return self._contexts.new(start)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_engine_file(self._compiler.file, path)

    def __reduce__(self) -> tuple:
        """Pickled as its graph, weights and options, and compiled again where it is unpickled."""
        check_unchanged(self._compiler.file.graph.constants.values())
        return serving_engine, (self._compiler.file, self._compiler.target)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {format_shape(spec.shape or ())}" for spec in self.inputs)
        return f"<Engine {self.precision} on {self.device}, {inputs}>"


def compiler_of(engine: Engine) -> Compiler:
    """All of an engine that is not public: its file, target, backend and programs."""
    return engine._compiler


def open_engine(file: EngineFile, target: Target) -> Engine:
    """Nothing is timed: on a target that the engine has not met, tactics are picked by rule."""
    compiler = Compiler(file, target)
    return Engine(compiler, compiler.first_network())


def ready_to_serve(engine: Engine) -> Engine:
    """With the programs for its range of shapes. An engine that a command uses for a while makes them on demand."""
    prepare_programs(compiler_of(engine))
    return engine


def serving_engine(file: EngineFile, target: Target) -> Engine:
    return ready_to_serve(open_engine(file, target))
