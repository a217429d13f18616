"""An engine as numbered steps over numbered tensors, with every program that its range of shapes needs.

A library cannot compile. So shapes from across the range are followed through loops and down both branches of each If,
with several values for each size that the data decides, and a region gets a program for whatever reaches it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import product

import numpy as np

from halfstep.backends.base import Program
from halfstep.errors import DataError, ModelError
from halfstep.export.c.backend import LibraryBackend
from halfstep.export.c.interface import Interface
from halfstep.export.c.loops import NO_SLOT, Loop
from halfstep.export.c.slots import Slots
from halfstep.ir.graph import Graph, Shape, TensorSpec
from halfstep.ir.onnx.nodes import describe
from halfstep.ir.sizes.solving import at_shapes
from halfstep.ir.sizes.terms import hint_of
from halfstep.lowering.flow.steps import Control, Flow, Region
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.flow.region import RegionCompiler, RegionRunner, blank
from halfstep.runtime.graph_compiler import GraphCompiler
from halfstep.runtime.preparation import sampled_shapes
from halfstep.runtime.programs import Shapes

LARGEST_COUNT = 2**30
_COUNTS = (64, 0, 1, 2, 3, LARGEST_COUNT)
_TRIES = 6
_MOST_PROGRAMS, _MOST_FOR_ONE_SHAPE = 48, 8
_MOST_CASES, _MOST_BRANCHES = 50_000, 8
_TOO_MANY_PROGRAMS = (
    "This model needs a program for each size of a free dimension, and a C library cannot compile. "
    "Build the engine with --min-shapes and --max-shapes equal on that axis."
)

Case = dict[int, Shape]
"""The shape of each slot that has been written, in one way that a call can go."""
Scope = dict[str, int]
_IS_AT_BOUNDS = -1
"""In a case, in place of a slot: (1,) while each size that the data decides has been at its largest, and else (0,)."""


class Kind(IntEnum):
    REGION = 0
    BRANCH = 1
    JOIN = 2
    """Ends a branch. The tensors that it reads become those that it writes."""
    ENTER = 3
    REPEAT = 4
    """The body of a Loop or a Scan lies between these two."""


@dataclass
class Step:
    kind: Kind
    reads: list[int]
    writes: dict[str, int]
    target: int = 0
    counts: int = 0
    loop: Loop | None = None
    compiler: GraphCompiler | None = None
    programs: dict[Program, Shapes] = field(default_factory=dict)
    """Each with the shapes for which it was made."""
    misfits: Counter[tuple[int, ...]] = field(default_factory=Counter)


class StepPlanner:
    def __init__(self, engine: Compiler, interface: Interface) -> None:
        assert isinstance(engine.backend, LibraryBackend)
        self._engine, self._backend, graph = engine, engine.backend, engine.file.graph
        self.steps: list[Step] = []
        self.slots = Slots()
        self._failure: Exception | None = None
        self._is_certain = True
        if (network := engine.first_network()) is None:
            raise ModelError("The engine has no shape that its model takes. Build it with --shapes.")
        self.tuned = {spec.name: tensor.shape for spec, tensor in zip(graph.inputs, network.inputs, strict=True)}
        first: GraphCompiler = RegionCompiler(engine.flow.first_graph if engine.flow else graph, engine.toolchain)
        prepared, start = {}, self.tuned
        if in_place := interface.append_in_place(engine, self.tuned):
            prepared = {each.program: _hints(each.input_shapes) for each in in_place.programs.guarded}
            first, graph, start = in_place, in_place.step_graph.graph, in_place.by_name(next(iter(prepared.values())))
        scope = {spec.name: self.slots.add(spec.name) for spec in interface.fed}
        for spec in interface.fed:
            self.slots.describe(scope[spec.name], spec.dtype, len(start[spec.name]))

        flow, outputs = engine.flow and engine.flow.runner.flow, [*interface.outputs, *interface.next_state]
        reads = [scope[spec.name] for spec in graph.inputs]
        step = self._add(Kind.REGION, reads, flow.steps[0].outputs if flow else outputs, scope)
        step.compiler, step.programs = first, prepared
        cases = []
        for shapes in self._sample_shapes(
            step, replace(graph, inputs=tuple(map(interface.as_sampled, graph.inputs))), start
        ):
            cases += self._after(step, dict(zip(reads, shapes, strict=True)) | {_IS_AT_BOUNDS: (1,)}, shapes)
        if flow:
            cases = self._walk(replace(flow, steps=flow.steps[1:]), scope, cases)
        self._require(cases)
        tensors = dict(zip(_names(graph.outputs), flow.results, strict=True)) if flow else {}
        self.results = {name: scope[tensors.get(name, name)] for name in outputs}
        self._check_bounds(cases, reads)

    def _check_bounds(self, cases: Sequence[Case], inputs: Sequence[int]) -> None:
        """`output_shapes` takes each size that the data decides at its largest, which must give the largest outputs."""
        for name, slot in self.results.items():
            bounds: dict[Shapes, Shape] = {}
            for case in sorted(cases, key=lambda case: not case[_IS_AT_BOUNDS][0]):
                known = bounds.get(given := tuple(map(case.__getitem__, inputs)))
                bounds[given] = tuple(map(max, known or case[slot], case[slot]))
                if not case[_IS_AT_BOUNDS][0] and bounds[given] != known:
                    raise ModelError(
                        f"A C library cannot bound output {name!r}, as the data decides a size whose largest value "
                        "does not give the largest result. Serve the engine with --format triton, or from Python."
                    )

    def _sample_shapes(self, step: Step, graph: Graph, start: Mapping[str, Shape]) -> list[Shapes]:
        """The tuned ones come first. An axis with no limit is tried up to some times its tuned size."""
        compiler, tuned = step.compiler, tuple(start.values())
        assert compiler
        if not self._program_for(step, tuned) or not compiler.has_free_sizes:
            return [tuned]
        if (guarded := compiler.guarded_for(tuned)) is None:
            raise ModelError(_TOO_MANY_PROGRAMS)
        step.programs.setdefault(guarded.program, tuned)
        return [*dict.fromkeys([tuned, *sampled_shapes(_with_limits(graph, start), tuned, guarded)])]

    def _walk(self, flow: Flow, scope: Scope, cases: list[Case]) -> list[Case]:
        for name in (*(name for step in flow.steps for name in step.reads), *flow.results):
            if name not in scope and (value := flow.graph.constants.get(name)) is not None:
                scope[name] = slot = self.slots.add(name, value)
                self.slots.describe(slot, value.dtype, value.ndim)
                cases = [case | {slot: value.shape} for case in cases]
        for each in flow.steps:
            if isinstance(each, Region):
                cases = self._region(each, scope, cases)
            else:
                cases = (self._branch if each.node.op == "If" else self._loop)(each, scope, cases)
        return cases

    def _region(self, region: Region, scope: Scope, cases: list[Case]) -> list[Case]:
        _check_sizes(region)
        if len(cases) * len(_COUNTS) ** len(region.sizes) > _MOST_CASES:
            raise _refusal(region, region.sizes[0], "one of too many sizes that the data decides")
        self._is_certain &= not region.sizes
        runner, slots = RegionRunner(region, self._engine.toolchain), {name: scope[name] for name in region.reads}
        step = self._add(Kind.REGION, [*map(slots.__getitem__, region.reads)], region.outputs, scope)
        step.counts, after = len(region.sizes), []
        for case, counts in product(cases, product(_COUNTS, repeat=step.counts)):
            tensors = {name: blank(case[slot], np.dtype(self.slots[slot].dtype)) for name, slot in slots.items()}
            for name, count in zip(region.sizes, counts, strict=True):
                if tensors[name].size != 1 or tensors[name].dtype not in (np.int32, np.int64):
                    raise _refusal(region, name, "sizes from the data that are not one integer")
                tensors[name] = np.full(tensors[name].shape, count, tensors[name].dtype)
            call = runner.call_for(tensors)
            step.compiler = step.compiler or call.compiler
            is_less = any(count != LARGEST_COUNT for count in counts)
            after += self._after(step, case | {_IS_AT_BOUNDS: (0,)} if is_less else case, call.shapes)
        return [*{tuple(case.items()): case for case in after}.values()]

    def _branch(self, control: Control, scope: Scope, cases: list[Case]) -> list[Case]:
        node = control.node
        if sum(step.kind is Kind.BRANCH for step in self.steps) == _MOST_BRANCHES:
            raise ModelError(f"Node {describe(node)} is an If beyond the {_MOST_BRANCHES} that a C library can have.")
        branch = self._add(Kind.BRANCH, [scope[node.inputs[0]]], (), scope)
        writes = {str(at): self.slots.add(name) for at, name in enumerate(node.outputs)}
        joins, after = [], []
        for body in (control.bodies["then_branch"], control.bodies["else_branch"]):
            branch.target, inner = len(self.steps), {name: scope[name] for name in _names(body.graph.inputs)}
            ends = self._walk(body, inner, cases)
            joins.append(Step(Kind.JOIN, [inner[name] for name in body.results], writes))
            self.steps.append(joins[-1])
            pairs = [*zip(joins[-1].reads, writes.values(), strict=True)]
            for source, slot in pairs if ends else ():
                self.slots.describe_like(slot, source)
            after += [case | {slot: case[source] for source, slot in pairs} for case in ends]
        for join in joins:
            join.target = len(self.steps)
        scope.update(zip(node.outputs, writes.values(), strict=True))
        return after

    def _loop(self, control: Control, scope: Scope, cases: list[Case]) -> list[Case]:
        node, body, first = control.node, control.bodies["body"], len(self.steps)
        names = _names(body.graph.inputs)
        own, outputs = ([*map(self.slots.add, each)] for each in (names[: len(node.inputs)], node.outputs))
        given = [scope[name] if name else NO_SLOT for name in node.inputs]
        inner = dict(zip(names, [*own, *map(scope.__getitem__, names[len(own) :])], strict=True))
        self._require(cases)
        self.steps.append(Step(Kind.ENTER, [], {}, loop=(loop := Loop(node, self.slots, given, own, outputs))))
        self._require(ends := self._walk(body, inner, [case | loop.body_shapes(case) for case in cases]))
        loop.take_results([inner[name] for name in body.results])
        self.steps[first].target = len(self.steps)
        self.steps.append(Step(Kind.REPEAT, [], {}, target=first))
        scope.update(zip(node.outputs, outputs, strict=True))
        return [
            case | loop.final_shapes(case, length) | ({_IS_AT_BOUNDS: (0,)} if is_less else {})
            for case in ends
            for is_less, length in enumerate(loop.lengths(case))
        ]

    def _require(self, cases: Sequence[Case]) -> None:
        if not cases:
            raise self._failure or ModelError(_TOO_MANY_PROGRAMS)

    def _after(self, step: Step, case: Case, shapes: Shapes) -> list[Case]:
        """No case, if the model cannot take the shapes."""
        if (program := self._program_for(step, shapes)) is None:
            return []
        outputs = self._backend.networks[program].outputs
        for name, slot in step.writes.items():
            self.slots.describe(slot, outputs[name].dtype, len(outputs[name].shape))
        sizes = at_shapes([outputs[name].shape for name in step.writes], shapes)
        return [case | dict(zip(step.writes.values(), sizes, strict=True))]

    def _program_for(self, step: Step, shapes: Shapes) -> Program | None:
        compiler = step.compiler
        assert compiler
        programs = compiler.programs
        if program := programs.find(shapes):
            return program
        if (tuned := compiler.tuned_shapes) and not programs.guarded and (guarded := compiler.guarded_for(tuned)):
            step.programs[guarded.program] = tuned
            return self._program_for(step, shapes)
        refusals = tuple(each.refusal(shapes) for each in programs.guarded)
        if refusals and step.misfits[refusals] == _TRIES:
            return None
        try:
            compiler.lower(compiler.by_name(shapes))
        except (DataError, ModelError) as error:
            step.misfits[refusals] += 1
            self._failure = self._failure or error
            return None
        narrow = len(programs.exact) + sum(each.is_pinned for each in programs.guarded)
        if narrow > _MOST_FOR_ONE_SHAPE or len(step.programs) == _MOST_PROGRAMS:
            raise ModelError(_TOO_MANY_PROGRAMS)
        if self._is_certain and not step.programs:
            compiler.tuned_shapes = shapes
        step.programs[program := compiler.program_for(shapes)] = shapes
        return program

    def _add(self, kind: Kind, reads: list[int], outputs: Sequence[str], scope: Scope) -> Step:
        writes = {name: self.slots.add(name) for name in outputs}
        scope.update(writes)
        self.steps.append(Step(kind, reads, writes))
        return self.steps[-1]


def _names(specs: Sequence[TensorSpec]) -> list[str]:
    return [spec.name for spec in specs]


def _hints(shapes: Sequence[Shape]) -> Shapes:
    return tuple(tuple(map(hint_of, shape)) for shape in shapes)


def _with_limits(graph: Graph, tuned: Mapping[str, Shape]) -> Graph:
    def limited(spec: TensorSpec) -> TensorSpec:
        return replace(spec, max_shape=spec.max_shape or tuple(max(4 * size, 32) for size in tuned[spec.name]))

    return replace(graph, inputs=tuple(map(limited, graph.inputs)))


def _check_sizes(region: Region) -> None:
    """A size from the data may only end a Slice, as NMS's count does, since that gives the result a bound."""
    for name in region.sizes:
        if any(node.op != "Slice" or _places(node.inputs, name) != [2] for node in region.graph.consumers[name]):
            raise _refusal(region, name, "a size that the data decides and nothing bounds")
    for name, source in region.shapes.items():
        if name != source:
            raise _refusal(region, name, "the shape of a tensor from before a size or branch that the data decides")


def _places(inputs: Sequence[str], name: str) -> list[int]:
    return [at for at, each in enumerate(inputs) if each == name]


def _refusal(region: Region, name: str, what: str) -> ModelError:
    return ModelError(
        f"Node {describe(region.graph.consumers[name][0])} takes {what}, which a C library cannot run yet. "
        "Serve the engine with --format triton, or from Python."
    )
