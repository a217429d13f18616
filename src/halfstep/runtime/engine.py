"""The engine that users hold."""

import os
import threading
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from halfstep.backends.base import Program
from halfstep.errors import DataError, DeviceError
from halfstep.findings import Finding
from halfstep.ir.default_inputs import with_defaults_fed
from halfstep.ir.feeds import check_feed, format_shape
from halfstep.ir.graph import Shape, TensorSpec
from halfstep.ir.onnx.mapped import check_unchanged
from halfstep.layers.kinds import Network
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.file import EngineFile, write_engine_file
from halfstep.runtime.findings import engine_findings
from halfstep.runtime.forks import unlock_cached_properties
from halfstep.runtime.overlaps import apart_from_outputs
from halfstep.runtime.target import Target
from halfstep.timer import collector_paused

_MOST_PROGRAMS = 256
_MOST_OVERRIDES = 8
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    """A model compiled for one device. Get one from `halfstep.build` or `halfstep.load`. Threads may share it."""

    def __init__(self, compiler: Compiler, network: Network | None) -> None:
        """`network` is for the shapes that were tuned, where there are any."""
        self._compiler = compiler
        self._names = tuple(spec.name for spec in self.inputs)
        self._card = compiler.target.card
        self._programs: dict[tuple, Program] = {}
        self._stranded: dict[tuple, Program] | None = None
        """A GPU's programs after a fork, which the child can neither run nor free."""
        self._overridden: dict[frozenset[str], Engine] = {}
        """For each set of inputs whose defaults a feed has overridden, the engine that takes them."""
        self._lock = threading.Lock()
        _engines.add(self)
        # The first program is never dropped, so the weights that it packed serve every later one.
        self._first = network and self._remember(tuple((t.shape, t.dtype) for t in network.inputs), network)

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
        layers = [layer for layer, _ in self._first.layers] if self._first else []
        return list(engine_findings(self._compiler, layers))

    def run(self, feed: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The outputs by name, which are the caller's to keep. Arrays in `out` are filled and returned instead.

        An input that has a default value is not among `inputs`, and may be fed or left out.
        On a GPU, CUDA tensors in give CUDA tensors out, and the work is queued on PyTorch's current stream.
        """
        try:
            arrays = [feed[name] for name in self._names]
            program = self._programs[tuple([(array.shape, array.dtype) for array in arrays])]
            known = len(feed) == len(arrays)
        except (LookupError, AttributeError, TypeError, ValueError):
            known = False
        if not known:
            if overriding := self._overriding(feed):
                return overriding.run(feed, out)
            program, arrays = self._prepare(feed)
        if out is not None:
            self._check_out(out)
            return program.run(apart_from_outputs(arrays, out, self._card), out)
        return program.run(arrays, None)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_engine_file(self._compiler.file, path)

    def __reduce__(self) -> tuple:
        """Pickled as its graph, weights and options, and compiled again where it is unpickled."""
        check_unchanged(self._compiler.file.graph.constants.values())
        return open_engine, (self._compiler.file, self._compiler.target)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {format_shape(spec.shape or ())}" for spec in self.inputs)
        return f"<Engine {self.precision} on {self.device}, {inputs}>"

    def _overriding(self, feed: Mapping[str, Any]) -> "Engine | None":
        """None unless the feed has an input that has a default."""
        file = self._compiler.file
        if not file.graph.header.inputs_with_defaults or not isinstance(feed, Mapping) or self._stranded is not None:
            return None
        names = frozenset(feed).intersection(file.graph.header.inputs_with_defaults).difference(self._names)
        with self._lock:
            if names and names not in self._overridden:
                if len(self._overridden) >= _MOST_OVERRIDES:
                    del self._overridden[next(iter(self._overridden))]
                graph = with_defaults_fed(file.graph, names)
                self._overridden[names] = Engine(Compiler(replace(file, graph=graph), self._compiler.target), None)
            return self._overridden.get(names)

    def _prepare(self, feed: Mapping[str, Any]) -> tuple[Program, list[Any]]:
        if overriding := self._overriding(feed):
            return overriding._prepare(feed)
        if self._stranded is not None:
            raise DeviceError("A GPU engine cannot run in a forked process. Start processes with `spawn` instead.")
        self._refuse_normalised_pixels(feed)
        tensors, blanks = self._on_card(feed)
        checked = check_feed(self.inputs, {**feed, **blanks} if blanks else feed)
        shapes = {spec.name: checked[spec.name].shape for spec in self.inputs if spec.onnx_type is None}
        program = self._program_for(shapes)
        arrays = [tensors.get(name, array) for name, array in checked.items()]
        if tensors and len(shapes) == len(arrays):
            with self._lock:  # A tensor's type is not NumPy's, so it needs a key of its own.
                self._keep(tuple((tuple(array.shape), array.dtype) for array in arrays), program)
        return program, arrays

    def _refuse_normalised_pixels(self, feed: Mapping[str, Any]) -> None:
        """The usual advice, to convert the type, would turn them into a picture of nothing."""
        for name in self._compiler.file.metadata.raw_input if isinstance(feed, Mapping) else ():
            if "float" in str(dtype := getattr(feed.get(name), "dtype", "")):
                raise DataError(
                    f"Input {name!r} has type {dtype}, but the engine takes uint8 pixels and normalises them itself. "
                    "Give the image as it was before any scaling: RGB values from 0 to 255, in NHWC order."
                )

    def _on_card(self, feed: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        if self._card is None or not isinstance(feed, Mapping):
            return {}, {}
        from halfstep.backends.cuda.tensors import inputs_on_card

        return inputs_on_card(feed, {spec.name: spec.dtype for spec in self.inputs}, self._card)

    def _program_for(self, shapes: Mapping[str, Shape]) -> Program:
        key = tuple((shapes.get(spec.name), spec.dtype) for spec in self.inputs)
        # Compiling makes so many short-lived objects that it would set off full collections, each as slow as itself.
        with self._lock, collector_paused():
            program = self._programs.get(key) or self._remember(key, self._compiler.lower(shapes))
            self._first = self._first or program
        return program

    def _remember(self, key: tuple, network: Network) -> Program:
        return self._keep(key, self._compiler.compile(network))

    def _keep(self, key: tuple, program: Program) -> Program:
        if len(self._programs) >= _MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        self._programs[key] = program
        return program

    def _check_out(self, out: Mapping[str, Any]) -> None:
        if not isinstance(out, Mapping):
            raise DataError(f"`out` must be a dictionary of arrays, as `run` returns, not {type(out).__name__}.")
        specs = {spec.name: spec for spec in self.outputs}
        for name, array in out.items():
            if name not in specs:
                raise DataError(f"The model has no output named {name!r}. It has: {', '.join(map(repr, specs))}.")
            fits = isinstance(array, np.ndarray) and array.dtype == specs[name].dtype and array.flags.writeable
            if not fits and specs[name].onnx_type is None and not self._can_fill_on_card(array, specs[name]):
                where = "" if self._card is None else ", or a contiguous one on the card"
                raise DataError(f"out[{name!r}] must be a writable array of {specs[name].dtype}{where}.")

    def _can_fill_on_card(self, array: Any, spec: TensorSpec) -> bool:
        if self._card is None:
            return False
        from halfstep.backends.cuda.tensors import can_be_filled

        return can_be_filled(array, spec.name, spec.dtype, self._card)


def open_engine(file: EngineFile, target: Target) -> Engine:
    """Nothing is timed: on a target that the engine has not met, tactics are picked by rule."""
    compiler = Compiler(file, target)
    return Engine(compiler, compiler.first_network())


def _unlock_after_fork() -> None:
    """The thread that held an engine's lock does not exist in the child, and nor does a GPU's context."""
    unlock_cached_properties()
    for engine in _engines:
        engine._lock = threading.Lock()
        if engine._card is not None and engine._stranded is None:
            engine._stranded, engine._programs = engine._programs, {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)
