"""Turns one engine's graph into a handful of programs, and finds the program for a feed."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from halfstep.backends.base import Program
from halfstep.backends.executor import IndexOutsideError
from halfstep.errors import DataError, DeviceError, ModelError
from halfstep.ir.default_inputs import with_defaults_fed
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Shape, TensorSpec
from halfstep.ir.lazy import cached_property
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.caches import forget_terms
from halfstep.ir.sizes.solving import at_shapes
from halfstep.ir.sizes.terms import Trace
from halfstep.ir.structure import downstream
from halfstep.layers.kinds import Layer, Network, Segment
from halfstep.lowering.lower import Lowerer
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import default_shapes, infer
from halfstep.ops.symbolic import free_shapes
from halfstep.runtime.file import EngineFile
from halfstep.runtime.programs import GuardedProgram, Programs, Shapes
from halfstep.runtime.target import Target

_MOST_MISSES = 3  # After so many shapes in a row that each needed a program of their own, terms are given up.
_MOST_OVERRIDES = 8
_MOST_RECENT = 256
_shape_and_type = attrgetter("shape", "dtype")
_compilers: "weakref.WeakSet[Compiler]" = weakref.WeakSet()


class Compiler:
    def __init__(self, file: EngineFile, target: Target) -> None:
        self.file, self.target = file, target
        self.backend = backend = target.open_backend(file.graph, file.metadata.precision)
        self.programs = Programs()
        self.first: tuple[Program, Shapes] | None = None
        """This program is never dropped, so the weights that it packed serve every later one."""
        self._lowerer = Lowerer(file.graph, backend.byte_dtype, target.min_segment_size, backend.abilities)
        self._input_names = tuple(spec.name for spec in file.graph.inputs)
        is_plain = all(spec.onnx_type is None and not spec.value_range for spec in file.graph.inputs)
        self._plain_dtypes = tuple(spec.dtype for spec in file.graph.inputs) if is_plain else ()
        """Empty unless the inputs' shapes and types are all there is to check."""
        self._recent: dict[tuple, Program] = {}
        """By each input's shape and type."""
        self._stranded: dict[tuple, Program] | None = None
        """The programs that a forked child can neither run nor free."""
        self._misses = 0
        self._overridden: dict[frozenset[str], Compiler] = {}
        """For each set of inputs whose defaults a feed has overridden, the compiler of the graph that takes them."""
        self._lock = threading.Lock()
        """Held while compiling. A call that has its program never waits for it."""
        _compilers.add(self)

    @property
    def tactics(self) -> Mapping[str, str]:
        return self.file.metadata.tactics.get(self.backend.target, {})

    @property
    def has_free_sizes(self) -> bool:
        """Whether one program can serve several shapes."""
        return self.backend.takes_terms and any(map(_takes_several_shapes, self.file.graph.inputs))

    @cached_property
    def tuned_shapes(self) -> Shapes | None:
        """They get a program of their own, in which every size is a number."""
        with suppress(DataError):
            shapes = default_shapes(self.file.graph, self.file.metadata.shapes)
            if all(spec.name in shapes or spec.onnx_type is not None for spec in self.file.graph.inputs):
                return self.in_order(shapes)
        return None

    def in_order(self, shapes: Mapping[str, Shape]) -> Shapes:
        return tuple(tuple(shapes.get(name, ())) for name in self._input_names)

    def lower(self, shapes: Mapping[str, Shape], joined: bool = True) -> Network:
        network = self._lower(shapes, joined)
        if not self.target.fallback and (segments := _segments(network)):
            raise ModelError(
                f"Part of the model needs ONNX Runtime, which --no-fallback forbids. {segments[0].reason}. "
                "Allow the fallback, or export the model without those nodes."
            )
        return network

    def _lower(self, shapes: Mapping[str, Shape], joined: bool) -> Network:
        network = self.backend.lower(self._lowerer, shapes)
        return self._lowerer.joined(network) if joined and self._lowerer.abilities.joins_gemms else network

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
        self.tuned_shapes = shapes = tuple(tensor.shape for tensor in network.inputs)
        self.programs.add_exact(shapes, program := self.compile(network))
        self.first = program, shapes

    def program_for(self, shapes: Shapes) -> Program:
        if self.first and self.first[1] == shapes:
            return self.first[0]
        is_tuned = not self.has_free_sizes or shapes == self.tuned_shapes
        find = (lambda: self.programs.exact.get(shapes)) if is_tuned else partial(self.programs.find, shapes)
        if program := find():
            return program
        with self._lock:
            program = find() or self._new_program(shapes, is_tuned or self._misses >= _MOST_MISSES)
            self.first = self.first or (program, shapes)
        return program

    def guarded_for(self, shapes: Shapes) -> GuardedProgram | None:
        """None if a program for these shapes would serve no others."""
        with self._lock:
            known = next((each for each in self.programs.guarded if not each.refusal(shapes)), None)
            return known or self._new_guarded(shapes)

    def layers_at(self, shapes: Shapes) -> list[tuple[Layer, str]]:
        return at_shapes(self.program_for(shapes).layers, shapes)

    def explain_failure(self, error: Exception, program: Program, arrays: Sequence[Any]) -> None:
        """Guards cover neither ONNX Runtime nor indices that kernels compute. If the sizes are to blame, say so."""
        if isinstance(error, IndexOutsideError):
            may_be_sizes = not self._indexed_by_sizes.isdisjoint(error.node_names)
        else:
            may_be_sizes = any(isinstance(layer.core, Segment) for layer, _ in program.layers)
        if may_be_sizes and len(arrays) == len(self.file.graph.inputs):
            infer(self.file.graph, self._by_name(shapes_in(arrays)))

    @cached_property
    def _indexed_by_sizes(self) -> set[str]:
        """The nodes whose indices no input's values affect. Any other's bad index needs no inference."""
        nodes = self.file.graph.nodes
        from_data = downstream((node for node in nodes if not op_of(node).reads_only_shapes), self._input_names)
        return {node.name for node in nodes if op_of(node).check_indices and node.inputs[1] not in from_data}

    def _new_program(self, shapes: Shapes, is_exact: bool) -> Program:
        if not is_exact and (guarded := self._new_guarded(shapes)):
            return guarded.program
        self.programs.add_exact(shapes, program := self.compile(self.lower(self._by_name(shapes))))
        return program

    def _new_guarded(self, shapes: Shapes) -> GuardedProgram | None:
        try:
            return self._traced(shapes)
        finally:
            forget_terms()

    def _traced(self, shapes: Shapes) -> GuardedProgram | None:
        trace = Trace()
        network = self._lower(free_shapes(self.file.graph, self._by_name(shapes), trace), True)
        is_one_shape = (
            all(is_fixed(*tensor.shape) for tensor in network.inputs if not tensor.opaque) and trace.is_pinned
        )
        self._misses = self._misses + 1 if is_one_shape else 0
        # With every size known, a node that reads only sizes is folded, and needs no ONNX Runtime.
        if is_one_shape or (_segments(network) and not self.target.fallback):
            return None
        self.programs.add_guarded(guarded := GuardedProgram(self.compile(network), network, trace, shapes))
        return guarded

    def _by_name(self, shapes: Shapes) -> dict[str, Shape]:
        pairs = zip(self.file.graph.inputs, shapes, strict=True)
        return {spec.name: shape for spec, shape in pairs if spec.onnx_type is None}

    def prepare(self, feed: Mapping[str, Any]) -> tuple[Program, list[Any]]:
        """The program for a feed, and its inputs in order. A feed that a program admits needs no other checks."""
        try:
            arrays = [*map(feed.__getitem__, self._input_names)]
            key = tuple(map(_shape_and_type, arrays))
            if len(feed) == len(arrays) and (program := self._recent.get(key) or self._admitting(arrays, key)):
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
            self._stranded, self._recent = self._recent, {}

    def _admitting(self, arrays: list[Any], key: tuple) -> Program | None:
        """For NumPy arrays of the right types, the guards are all the checks that a new shape needs."""
        shapes, dtypes = zip(*key, strict=True)
        if dtypes != self._plain_dtypes or {*map(type, arrays)} != {np.ndarray} or self._stranded is not None:
            return None
        program = None if shapes == self.tuned_shapes else self.programs.find(shapes)
        return program and self._remember(key, program)

    def _remember(self, key: tuple, program: Program) -> Program:
        if len(self._recent) >= _MOST_RECENT:
            self._recent = {}
        self._recent[key] = program
        return program

    def _prepare_new(self, feed: Mapping[str, Any], on_device: Mapping[str, Any]) -> tuple[Program, list[Any]]:
        """A blank host array stands in for each input on the device, so that all feeds are checked alike."""
        specs = self.file.graph.inputs
        blanks = {s.name: np.empty(tuple(on_device[s.name].shape), s.dtype) for s in specs if s.name in on_device}
        blanks |= {s.name: on_device[s.name].cpu() for s in specs if s.name in on_device and s.value_range}
        checked = check_feed(specs, {**feed, **blanks} if blanks else feed)
        program = self.program_for(self.in_order({s.name: checked[s.name].shape for s in specs if s.onnx_type is None}))
        arrays = [on_device.get(name, array) for name, array in checked.items()]
        if self._plain_dtypes:
            self._remember(tuple((tuple(each.shape), each.dtype) for each in arrays), program)
        return program, arrays

    def _overriding(self, feed: Mapping[str, Any]) -> "Compiler | None":
        """None unless the feed has an input that has a default."""
        file = self.file
        names = frozenset(feed).intersection(file.graph.header.inputs_with_defaults).difference(self._input_names)
        if not names:
            return None
        if known := self._overridden.get(names):
            return known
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


def shapes_in(arrays: Sequence[Any]) -> Shapes:
    return tuple(tuple(getattr(array, "shape", ())) for array in arrays)


def _takes_several_shapes(spec: TensorSpec) -> bool:
    is_held = spec.min_shape is not None and spec.min_shape == spec.max_shape
    return spec.onnx_type is None and not is_held and (spec.shape is None or str in map(type, spec.shape))


def _segments(network: Network) -> list[Segment]:
    return [layer.core for layer in network.layers if isinstance(layer.core, Segment)]


def _after_fork() -> None:
    for compiler in _compilers:
        compiler.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
