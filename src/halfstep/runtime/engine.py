"""The engine that users hold, and the checks of the arrays that they give it to fill."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from halfstep.backends.base import Backend
from halfstep.errors import DataError, HalfstepError
from halfstep.findings import Finding
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import TensorSpec
from halfstep.ir.onnx.mapped import check_unchanged
from halfstep.layers.kinds import Network
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.file import EngineFile, write_engine_file
from halfstep.runtime.findings import engine_findings
from halfstep.runtime.preparation import prepare_programs
from halfstep.runtime.target import Target


class Engine:
    """A model compiled for one device. Get one from `halfstep.build` or `halfstep.load`. Threads may share it."""

    def __init__(self, compiler: Compiler, network: Network | None) -> None:
        """`network` is for the shapes that were tuned, where there are any."""
        self._compiler = compiler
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
        program, arrays = self._compiler.prepare(feed)
        if out is not None:
            _check_out(out, self.outputs, self._compiler.backend)
            arrays = apart_from_outputs(arrays, out, self._compiler.backend)
        try:
            return program.run(arrays, out)
        except HalfstepError as error:
            self._compiler.explain_failure(error, program, arrays)
            raise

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


def _check_out(out: Mapping[str, object], outputs: Sequence[TensorSpec], backend: Backend) -> None:
    if not isinstance(out, Mapping):
        raise DataError(f"`out` must be a dictionary of arrays, as `run` returns, not {type(out).__name__}.")
    specs = {spec.name: spec for spec in outputs}
    for name, array in out.items():
        if name not in specs:
            raise DataError(f"The model has no output named {name!r}. It has: {', '.join(map(repr, specs))}.")
        spec = specs[name]
        fits = isinstance(array, np.ndarray) and array.dtype == spec.dtype and array.flags.writeable
        if not fits and spec.onnx_type is None:
            backend.check_fillable(array, spec)


def apart_from_outputs(inputs: list[object], out: Mapping[str, object], backend: Backend) -> list[object]:
    """The inputs, with a copy in place of each that an output would overwrite. Overlapping outputs are refused."""
    arrays: list[Any] = [*out.values(), *inputs]
    if all(type(each) is np.ndarray and each.base is None for each in arrays) and (
        len(set(map(id, arrays))) == len(arrays)
    ):
        return inputs
    names = list(out)
    labels = [*names, *["input"] * len(inputs)]
    arrays = [backend.as_array(each, label) for label, each in zip(labels, arrays, strict=True)]
    apart = list(inputs)
    for first, second in _close_pairs(arrays):
        if second < len(names):
            if not isinstance(arrays[first], np.ndarray) or np.shares_memory(arrays[first], arrays[second]):
                raise DataError(
                    f"out[{names[first]!r}] and out[{names[second]!r}] share memory. Give each output its own array."
                )
        elif first < len(names):
            array = arrays[second]
            apart[second - len(names)] = array.copy() if isinstance(array, np.ndarray) else array.clone()
    return apart


def _close_pairs(arrays: Sequence[object]) -> Iterator[tuple[int, int]]:
    """The positions, lower first, of each two arrays whose spans of addresses meet."""
    open_spans: list[tuple[int, int]] = []
    for start, end, place in sorted((*_span(array), place) for place, array in enumerate(arrays)):
        if start < end:
            open_spans = [span for span in open_spans if span[0] > start]
            yield from ((min(place, other), max(place, other)) for _, other in open_spans)
            open_spans.append((end, place))


def _span(array: Any) -> tuple[int, int]:
    """A strided tensor has none, as a GPU program reads a dense copy of it. Nor has a sequence or a map."""
    if isinstance(array, np.ndarray):
        return byte_bounds(array) if array.size else (0, 0)
    if hasattr(array, "data_ptr") and array.is_contiguous():
        return array.data_ptr(), array.data_ptr() + array.nbytes
    return 0, 0
