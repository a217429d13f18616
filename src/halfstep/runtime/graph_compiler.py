"""Turns one graph into a handful of programs: one for its tuned shapes, and a few guarded ones for all others."""

import os
import threading
import weakref
from collections.abc import Mapping
from functools import partial

from halfstep.backends.base import Backend, Program
from halfstep.errors import DataError, ModelError
from halfstep.ir.graph import Graph, Shape, TensorSpec
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.caches import forget_terms
from halfstep.ir.sizes.terms import Trace
from halfstep.layers.kinds import Network, Segment, is_fallback
from halfstep.layers.tensor import Derived
from halfstep.lowering.flow.branches import SizedBranches
from halfstep.lowering.lower import Lowerer
from halfstep.ops.evaluate import draws_noise
from halfstep.ops.symbolic import free_shapes
from halfstep.ops.types import InvalidNodeError, MisfitError
from halfstep.runtime.file import EngineFile
from halfstep.runtime.programs import GuardedProgram, Programs, Shapes
from halfstep.runtime.target import Target

_MOST_MISSES = 3  # After so many shapes in a row that each needed a program of their own, terms are given up.
_toolchains: "weakref.WeakSet[Toolchain]" = weakref.WeakSet()


class Toolchain:
    """What the compilers of one engine's graphs share."""

    def __init__(self, file: EngineFile, target: Target, backend: Backend) -> None:
        self.file, self.target, self.backend = file, target, backend
        self.derived = Derived()
        self.lock = threading.RLock()
        """Held while compiling. A call that has its program never waits for it."""
        _toolchains.add(self)

    @property
    def tactics(self) -> Mapping[str, str]:
        return self.file.metadata.tactics.get(self.backend.target, {})

    def compile(self, network: Network) -> Program:
        return self.backend.compile(network, self.tactics)


class GraphCompiler:
    tuned_shapes: Shapes | None
    """They get a program of their own, in which every size is a number."""

    def __init__(self, graph: Graph, toolchain: Toolchain) -> None:
        self._graph, self._toolchain = graph, toolchain
        self.target, self.backend = toolchain.target, toolchain.backend
        self.programs = Programs()
        self.first: tuple[Program, Shapes] | None = None
        """This program is never dropped, so the weights that it packed serve every later one."""
        self._branches = SizedBranches(graph)
        self._lowerers: dict[Graph, Lowerer] = {}
        self._input_names = tuple(spec.name for spec in graph.inputs)
        self._misses = 0
        self.has_open_ranks = False
        """Whether the data may have decided the rank of an input, so that a node that refuses it may still be valid."""

    @property
    def tactics(self) -> Mapping[str, str]:
        return self._toolchain.tactics

    @property
    def has_free_sizes(self) -> bool:
        """Whether one program can serve several shapes."""
        return self.backend.takes_terms and any(map(_takes_several_shapes, self._graph.inputs))

    @property
    def gives_up_terms(self) -> bool:
        return self._misses >= _MOST_MISSES

    def in_order(self, shapes: Mapping[str, Shape]) -> Shapes:
        return tuple(tuple(shapes.get(name, ())) for name in self._input_names)

    def by_name(self, shapes: Shapes) -> dict[str, Shape]:
        pairs = zip(self._graph.inputs, shapes, strict=True)
        return {spec.name: shape for spec, shape in pairs if spec.onnx_type is None}

    def lower(self, shapes: Mapping[str, Shape], joined: bool = True) -> Network:
        return self.permitted(self.lower_freely(shapes, joined))

    def permitted(self, network: Network) -> Network:
        if not self.target.fallback and (segments := _forbidden_segments(network)):
            raise ModelError(
                f"Part of the model needs ONNX Runtime, which --no-fallback forbids. {segments[0].reason}. "
                "Allow the fallback, or export the model without those nodes."
            )
        return network

    def compile(self, network: Network) -> Program:
        return self._toolchain.compile(network)

    def program_for(self, shapes: Shapes) -> Program:
        if self.first and self.first[1] == shapes:
            return self.first[0]
        is_tuned = not self.has_free_sizes or shapes == self.tuned_shapes
        find = (lambda: self.programs.exact.get(shapes)) if is_tuned else partial(self.programs.find, shapes)
        if program := find():
            return program
        with self._toolchain.lock:
            program = find() or self._new_program(shapes, is_tuned or self.gives_up_terms)
            self.first = self.first or (program, shapes)
        return program

    def guarded_for(self, shapes: Shapes) -> GuardedProgram | None:
        """None if a program for these shapes would serve no others."""
        with self._toolchain.lock:
            known = next((each for each in self.programs.guarded if not each.refusal(shapes)), None)
            return known or self._new_guarded(shapes)

    def lower_freely(self, shapes: Mapping[str, Shape], joined: bool = True) -> Network:
        """With segments, even where they are forbidden."""
        backend, target = self.backend, self.target
        with self._toolchain.lock:
            graph = self._branches.graph_at(shapes) if backend.runs_control_flow else self._graph
            if graph not in self._lowerers:
                least = target.min_segment_size if target.fallback else 0
                derived = self._toolchain.derived
                self._lowerers[graph] = Lowerer(graph, backend.byte_dtype, least, backend.abilities, derived)
        try:
            network = backend.lower(lowerer := self._lowerers[graph], shapes)
        except ModelError as error:
            is_one_of_several = graph is not self._graph and any(map(_takes_several_shapes, graph.inputs))
            is_refusal = isinstance(error.__cause__, MisfitError | InvalidNodeError)
            if is_refusal and (self.has_open_ranks or is_one_of_several):
                reason = str(error).removesuffix(" Export the model again.")
                raise DataError(f"These inputs lead to shapes that the model cannot take. {reason}") from error
            raise
        return lowerer.joined(network) if joined and backend.abilities.joins_gemms else network

    def _new_program(self, shapes: Shapes, is_exact: bool) -> Program:
        if not is_exact and (guarded := self._new_guarded(shapes)):
            return guarded.program
        self.programs.add_exact(shapes, program := self.compile(self.lower(self.by_name(shapes))))
        return program

    def _new_guarded(self, shapes: Shapes) -> GuardedProgram | None:
        try:
            return self._traced(shapes)
        finally:
            forget_terms()

    def _traced(self, shapes: Shapes) -> GuardedProgram | None:
        trace = Trace()
        network = self.lower_freely(free_shapes(self._graph, self.by_name(shapes), trace))
        is_one_shape = trace.is_pinned and all(is_fixed(*tensor.shape) for tensor in network.inputs)
        self._misses = self._misses + 1 if is_one_shape else 0
        # With every size known, a node that reads only sizes is folded, and needs no ONNX Runtime.
        if is_one_shape or (not self.target.fallback and _forbidden_segments(network)):
            return None
        self.programs.add_guarded(guarded := GuardedProgram(self.compile(network), network, trace, shapes))
        return guarded


def _takes_several_shapes(spec: TensorSpec) -> bool:
    is_held = spec.min_shape is not None and spec.min_shape == spec.max_shape
    return spec.onnx_type is None and not is_held and (spec.shape is None or str in map(type, spec.shape))


def _forbidden_segments(network: Network) -> list[Segment]:
    """Random nodes stay in ONNX Runtime in any case, so that a seed gives the numbers that it gives there."""
    segments = (layer.core for layer in network.layers if is_fallback(layer.core))
    return [each for each in segments if not all(draws_noise(node) and not node.bodies for node in each.nodes)]


def _after_fork() -> None:
    """In the child, the thread that held a lock does not exist."""
    for toolchain in _toolchains:
        toolchain.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
