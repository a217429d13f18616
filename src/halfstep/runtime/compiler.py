"""An engine's compiler: it checks a feed, and finds the program for it."""

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from halfstep.backends.base import Backend, Program, Shortcut
from halfstep.backends.executor import IndexOutsideError
from halfstep.errors import DataError, DeviceError, HalfstepError
from halfstep.ir.default_inputs import with_defaults_fed
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Graph, Shape, TensorSpec
from halfstep.ir.lazy import cached_property
from halfstep.ir.sizes.solving import at_shapes
from halfstep.ir.structure import downstream
from halfstep.layers.kinds import Layer, Network, Remainder, Segment
from halfstep.lowering.flow.cutting import cut
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import default_shapes, infer, larger_default_shapes
from halfstep.runtime.file import EngineFile
from halfstep.runtime.flow.rehearsal import Rehearsal, is_huge
from halfstep.runtime.flow.remainder import EngineFlow, FlowProgram
from halfstep.runtime.graph_compiler import GraphCompiler, Toolchain
from halfstep.runtime.out_arrays import apart_from_outputs, check_out
from halfstep.runtime.programs import Shapes
from halfstep.runtime.target import Target

_MOST_OVERRIDES = 8
_MOST_RECENT = 256
_compilers: "weakref.WeakSet[Compiler]" = weakref.WeakSet()


class Compiler(GraphCompiler):
    def __init__(self, file: EngineFile, target: Target, backend: Backend | None = None) -> None:
        """With a `backend`, it shares another compiler's packed weights."""
        toolchain = Toolchain(file, target, backend or target.open_backend(file.metadata.precision))
        steps = cut(file.graph) if toolchain.backend.runs_control_flow else None
        self.flow = steps and EngineFlow(steps, toolchain)
        """None unless the data decides a size or a branch."""
        super().__init__(self.flow.first_graph if self.flow else file.graph, toolchain)
        is_plain = all(spec.onnx_type is None and not spec.value_range for spec in file.graph.inputs)
        self._plain_dtypes = tuple(spec.dtype for spec in file.graph.inputs) if is_plain else ()
        """Empty unless the inputs' shapes and types are all there is to check."""
        self._recent: dict[tuple, Program] = {}
        """By each input's shape and type."""
        self._stranded: dict[tuple, Program] | None = None
        """The programs that a forked child can neither run nor free."""
        self._overridden: dict[frozenset[str], Compiler] = {}
        """For each set of inputs whose defaults a feed has overridden, the compiler of the graph that takes them."""
        self.shortcut: Shortcut | None = None
        """To the program for the tuned shapes."""
        _compilers.add(self)

    @property
    def toolchain(self) -> Toolchain:
        return self._toolchain

    @property
    def file(self) -> EngineFile:
        return self._toolchain.file

    @file.setter
    def file(self, file: EngineFile) -> None:
        """For other metadata. The graph stays."""
        self._toolchain.file = file

    @cached_property
    def tuned_shapes(self) -> Shapes | None:
        with suppress(DataError):
            shapes = default_shapes(self.file.graph, self.file.metadata.shapes)
            if all(spec.name in shapes or spec.onnx_type is not None for spec in self.file.graph.inputs):
                return self.in_order(shapes)
        return None

    def lower_freely(self, shapes: Mapping[str, Shape], joined: bool = True) -> Network:
        network = super().lower_freely(shapes, joined)
        return self.flow.joined_to(network) if self.flow else network

    def first_network(self) -> Network | None:
        """None if no shapes were given and the model cannot take the default, as a CNN cannot take one pixel."""
        graph, given = self.file.graph, self.file.metadata.shapes
        shapes = default_shapes(graph, given)
        if any(spec.name not in shapes and spec.onnx_type is None for spec in graph.inputs):
            return None
        best: tuple[Network, Rehearsal | None] | None = None
        for each in chain([shapes], larger_default_shapes(graph, given) if has_bodies(graph) else ()):
            try:
                network = self.lower(each)
            except DataError:
                if all(spec.name in given or spec.shape == each.get(spec.name) for spec in graph.inputs):
                    raise
                if given and not has_bodies(graph):
                    raise
                continue
            if best and is_huge(network):
                break
            rehearsal = self.flow.rehearse(network) if self.flow else None
            if best is None or (rehearsal and best[1] and rehearsal.misfits < best[1].misfits):
                best = network, rehearsal
            if not rehearsal or not rehearsal.misfits:
                break
        if best and best[1] and self.flow:
            self.flow.adopt(best[1])
        return best and best[0]

    def compile(self, network: Network) -> Program:
        if self.flow and network.layers and isinstance(network.layers[-1].core, Remainder):
            return FlowProgram(network, self.flow)
        return super().compile(network)

    def start_with(self, network: Network) -> None:
        self.tuned_shapes = shapes = tuple(tensor.shape for tensor in network.inputs)
        self.programs.add_exact(shapes, program := self.compile(network))
        self.first = program, shapes
        self.shortcut = self.backend.shortcut(program, self._input_names) if self._plain_dtypes else None

    def layers_at(self, shapes: Shapes) -> list[tuple[Layer, str]]:
        if self.flow and not self.flow.rehearsal:
            self.flow.adopt(self.flow.rehearse(self.lower(self.by_name(shapes))))
        return at_shapes(self.program_for(shapes).layers, shapes)

    def run(self, feed: Mapping[str, Any], out: Mapping[str, Any] | None) -> dict[str, Any]:
        program, arrays = self.prepare(feed)
        if out is not None:
            check_out(out, self.file.graph.outputs, self.backend)
            arrays = apart_from_outputs(arrays, out, self.backend)
        try:
            return program.run(arrays, out)
        except HalfstepError as error:
            self._explain_failure(error, program, arrays)
            raise

    def _explain_failure(self, error: Exception, program: Program, arrays: Sequence[Any]) -> None:
        """Guards cover neither ONNX Runtime nor indices that kernels compute. If the sizes are to blame, say so."""
        if isinstance(error, IndexOutsideError):
            may_be_sizes = not self._indexed_by_sizes.isdisjoint(error.node_names)
        else:
            may_be_sizes = bool(self.flow) or any(isinstance(layer.core, Segment) for layer, _ in program.layers)
        if may_be_sizes and len(arrays) == len(self.file.graph.inputs):
            infer(self.file.graph, self.by_name(shapes_in(arrays)))

    @cached_property
    def _indexed_by_sizes(self) -> set[str]:
        """The nodes whose indices no input's values affect. Any other's bad index needs no inference."""
        nodes = self.file.graph.nodes
        from_data = downstream((node for node in nodes if not op_of(node).reads_only_shapes), self._input_names)
        return {node.name for node in nodes if op_of(node).check_indices and node.inputs[1] not in from_data}

    def prepare(self, feed: Mapping[str, Any]) -> tuple[Program, list[Any]]:
        """The program for a feed, and its inputs in order. A feed that a program admits needs no other checks."""
        try:
            arrays = []
            key: list[Any] = []
            for name in self._input_names:  # For a few inputs, a loop takes half the time of `map`.
                arrays.append(array := feed[name])
                key += array.shape, array.dtype
            if len(feed) == len(arrays) and (program := self._recent.get((*key,)) or self._admitting(arrays, (*key,))):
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
        """In the child."""
        if self.backend.fork_refusal and self._stranded is None:
            self._stranded, self._recent = self._recent, {}

    def _admitting(self, arrays: list[Any], key: tuple) -> Program | None:
        """For NumPy arrays of the right types, the guards are all the checks that a new shape needs."""
        shapes, dtypes = key[::2], key[1::2]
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
        arrays = checked_inputs(specs := self.file.graph.inputs, feed, on_device)
        pairs = zip(specs, arrays, strict=True)
        program = self.program_for(self.in_order({s.name: each.shape for s, each in pairs if s.onnx_type is None}))
        if self._plain_dtypes:
            self._remember(tuple(part for each in arrays for part in (tuple(each.shape), each.dtype)), program)
        return program, arrays

    def _overriding(self, feed: Mapping[str, Any]) -> "Compiler | None":
        """None unless the feed has an input that has a default."""
        file = self.file
        names = frozenset(feed).intersection(file.graph.header.inputs_with_defaults).difference(self._input_names)
        if not names:
            return None
        if known := self._overridden.get(names):
            return known
        with self._toolchain.lock:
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


def checked_inputs(specs: Sequence[TensorSpec], feed: Mapping[str, Any], on_device: Mapping[str, Any]) -> list[Any]:
    """A blank host array stands in for each input on the device, so that all feeds are checked alike."""
    blanks = {s.name: np.empty(tuple(on_device[s.name].shape), s.dtype) for s in specs if s.name in on_device}
    blanks |= {s.name: on_device[s.name].cpu() for s in specs if s.name in on_device and s.value_range}
    checked = check_feed(specs, {**feed, **blanks} if blanks else feed)
    return [on_device.get(name, array) for name, array in checked.items()]


def shapes_in(arrays: Sequence[Any]) -> Shapes:
    return tuple(tuple(getattr(array, "shape", ())) for array in arrays)


def has_bodies(graph: Graph) -> bool:
    return any(op_of(node).has_bodies for node in graph.nodes)


def _after_fork() -> None:
    for compiler in _compilers:
        compiler.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
