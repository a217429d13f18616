"""Turns one engine's graph into a program for each set of input shapes, and finds the program for a feed."""

import os
import threading
import weakref
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from halfstep.backends.base import Program
from halfstep.errors import DataError, DeviceError, ModelError
from halfstep.ir.default_inputs import with_defaults_fed
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Network, Segment
from halfstep.lowering.lower import Lowerer
from halfstep.ops.shapes import default_shapes
from halfstep.runtime.file import EngineFile
from halfstep.runtime.target import Target
from halfstep.timer import collector_paused

_MOST_PROGRAMS = 256
_MOST_OVERRIDES = 8
_shape_and_type = attrgetter("shape", "dtype")
_compilers: "weakref.WeakSet[Compiler]" = weakref.WeakSet()


class Compiler:
    def __init__(self, file: EngineFile, target: Target) -> None:
        self.file, self.target = file, target
        self.backend = backend = target.open_backend(file.graph, file.metadata.precision)
        self.first_program: Program | None = None
        """This program is never dropped, so the weights that it packed serve every later one."""
        self._lowerer = Lowerer(file.graph, backend.byte_dtype, target.min_segment_size, backend.abilities)
        self._input_names = tuple(spec.name for spec in file.graph.inputs)
        self._programs: dict[tuple, Program] = {}
        """By each input's shape and type."""
        self._stranded: dict[tuple, Program] | None = None
        """The programs that a forked child can neither run nor free."""
        self._overridden: dict[frozenset[str], Compiler] = {}
        """For each set of inputs whose defaults a feed has overridden, the compiler of the graph that takes them."""
        self._lock = threading.Lock()
        _compilers.add(self)

    @property
    def tactics(self) -> Mapping[str, str]:
        return self.file.metadata.tactics.get(self.backend.target, {})

    def lower(self, shapes: Mapping[str, Shape], joined: bool = True) -> Network:
        lowerer = self._lowerer
        network = self.backend.lower(lowerer, shapes)
        if joined and lowerer.abilities.joins_gemms:
            network = lowerer.joined(network)
        for layer in network.layers:
            if isinstance(layer.core, Segment) and not self.target.fallback:
                raise ModelError(
                    f"Part of the model needs ONNX Runtime, which --no-fallback forbids. {layer.core.reason}. "
                    "Allow the fallback, or export the model without those nodes."
                )
        return network

    def first_network(self) -> Network | None:
        """None if no shapes were given and the model cannot take the default, as a CNN cannot take one pixel."""
        graph, given = self.file.graph, self.file.metadata.shapes
        shapes = default_shapes(graph, given)
        if any(spec.name not in shapes and spec.onnx_type is None for spec in graph.inputs):
            return None
        try:
            return self.lower(shapes)
        except DataError:
            if given or all(spec.shape == shapes.get(spec.name) for spec in graph.inputs):
                raise
            return None

    def compile(self, network: Network) -> Program:
        return self.backend.compile(network, self.tactics)

    def start_with(self, network: Network) -> None:
        key = tuple((tensor.shape, tensor.dtype) for tensor in network.inputs)
        self.first_program = self._keep(key, self.compile(network))

    def program_for(self, shapes: Mapping[str, Shape]) -> Program:
        key = tuple((shapes.get(spec.name), spec.dtype) for spec in self.file.graph.inputs)
        # Compiling makes so many short-lived objects that it would set off full collections, each as slow as itself.
        with self._lock, collector_paused():
            program = self._programs.get(key) or self._keep(key, self.compile(self.lower(shapes)))
            self.first_program = self.first_program or program
        return program

    def prepare(self, feed: Mapping[str, Any]) -> tuple[Program, list[Any]]:
        """The program for a feed, and its inputs in order. A feed like an earlier one needs no checks."""
        try:
            arrays = [*map(feed.__getitem__, self._input_names)]
            program = self._programs[tuple(map(_shape_and_type, arrays))]
            if len(feed) == len(arrays):
                return program, arrays
        except (LookupError, AttributeError, TypeError, ValueError):
            pass
        if self._stranded is not None:
            raise DeviceError(self.backend.fork_refusal)
        on_device: dict[str, Any] = {}
        if isinstance(feed, Mapping):
            if overriding := self._overriding(feed):
                return overriding.prepare(feed)
            self._refuse_normalised_pixels(feed)
            on_device = self.backend.device_inputs(feed, self.file.graph.inputs)
        return self._prepare_new(feed, on_device)

    def after_fork(self) -> None:
        """In the child, where the thread that held the lock does not exist."""
        self._lock = threading.Lock()
        if self.backend.fork_refusal and self._stranded is None:
            self._stranded, self._programs = self._programs, {}

    def _prepare_new(self, feed: Mapping[str, Any], on_device: Mapping[str, Any]) -> tuple[Program, list[Any]]:
        """A blank host array stands in for each input on the device, so that all feeds are checked alike."""
        specs = self.file.graph.inputs
        blanks = {s.name: np.empty(tuple(on_device[s.name].shape), s.dtype) for s in specs if s.name in on_device}
        checked = check_feed(specs, {**feed, **blanks} if blanks else feed)
        shapes = {spec.name: checked[spec.name].shape for spec in specs if spec.onnx_type is None}
        program = self.program_for(shapes)
        arrays = [on_device.get(name, array) for name, array in checked.items()]
        if on_device and len(shapes) == len(arrays):
            with self._lock:  # A tensor's type is not NumPy's, so it needs a key of its own.
                self._keep(tuple((tuple(array.shape), array.dtype) for array in arrays), program)
        return program, arrays

    def _overriding(self, feed: Mapping[str, Any]) -> "Compiler | None":
        """None unless the feed has an input that has a default."""
        file = self.file
        names = frozenset(feed).intersection(file.graph.header.inputs_with_defaults).difference(self._input_names)
        if not names:
            return None
        with self._lock:
            if names not in self._overridden:
                if len(self._overridden) >= _MOST_OVERRIDES:
                    del self._overridden[next(iter(self._overridden))]
                graph = with_defaults_fed(file.graph, names)
                self._overridden[names] = Compiler(replace(file, graph=graph), self.target)
            return self._overridden[names]

    def _refuse_normalised_pixels(self, feed: Mapping[str, Any]) -> None:
        """The usual advice, to convert the type, would turn them into a picture of nothing."""
        for name in self.file.metadata.raw_input:
            if "float" in str(dtype := getattr(feed.get(name), "dtype", "")):
                raise DataError(
                    f"Input {name!r} has type {dtype}, but the engine takes uint8 pixels and normalises them itself. "
                    "Give the image as it was before any scaling: RGB values from 0 to 255, in NHWC order."
                )

    def _keep(self, key: tuple, program: Program) -> Program:
        if len(self._programs) >= _MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        self._programs[key] = program
        return program


def _after_fork() -> None:
    for compiler in _compilers:
        compiler.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
