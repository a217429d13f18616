"""Makes the programs that an engine's range of shapes needs, so that no call has to."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from halfstep.errors import DataError, ModelError
from halfstep.ir.feeds import check_shape
from halfstep.ir.graph import Graph, Shape, TensorSpec
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.solving import at_shapes
from halfstep.ops.symbolic import free_axes, may_be_empty
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.flow.remainder import EngineFlow, first_program
from halfstep.runtime.programs import GuardedProgram, Shapes

_MOST_PREPARED = 12
_TRIES = 3  # Sizes that fail one guard mostly fail alike, so after this many the model is taken to refuse them all.
_SMALL_SIZES = 16
_STEPS = 24
_MIXTURES = 64


def prepare_programs(compiler: Compiler) -> None:
    """Sizes across the range are put to the guards, and a program is made for each that none serves."""
    graph, start = compiler.file.graph, compiler.tuned_shapes
    if compiler.first and (program := first_program(compiler.first[0])):
        compiler.backend.warm_up(program, compiler.first[1])
    if start is not None and compiler.flow:
        _prepare_regions(compiler, compiler.flow, start)
    if start is None or not compiler.has_free_sizes or not (first := _prepared(compiler, start)):
        return
    samples = list(sampled_shapes(graph, start, first))
    _cover(compiler, samples)
    if any(spec.max_shape for spec in graph.inputs):
        served = ((first_program(compiler.programs.find(shapes)), shapes) for shapes in (start, *samples))
        compiler.backend.reserve((program, shapes) for program, shapes in served if program)


def _prepare_regions(compiler: Compiler, flow: EngineFlow, start: Shapes) -> None:
    """For usual sizes after the points where the data decides, and for a detector that finds nothing."""
    if flow.rehearsal is None:
        return
    regions = flow.rehearsal.regions
    if not all(each.is_certain for each in regions):
        with suppress(DataError, ModelError):
            regions += flow.rehearse(compiler.lower(compiler.by_name(start)), guesses=(0,)).regions
    for call, _, _ in regions:
        with suppress(DataError, ModelError):
            call.compiler.program_for(call.shapes)
            if (compiler.has_free_sizes or call.blanks) and call.compiler.has_free_sizes:
                call.compiler.guarded_for(call.shapes)


def _cover(compiler: Compiler, samples: Sequence[Shapes]) -> None:
    tries: Counter[tuple[int, ...]] = Counter()
    for shapes in samples:
        programs = compiler.programs.guarded
        if len(programs) >= _MOST_PREPARED or programs[-1].is_pinned:
            return
        refusals = tuple(each.refusal(shapes) for each in programs)
        if all(refusals) and tries[refusals] < _TRIES and shapes not in compiler.programs.exact:
            tries[refusals] += 1
            _prepared(compiler, shapes)


def _prepared(compiler: Compiler, shapes: Shapes) -> GuardedProgram | None:
    with suppress(DataError, ModelError):  # A call with such shapes gets the message.
        return compiler.guarded_for(shapes)
    return None


def sampled_shapes(graph: Graph, start: Shapes, first: GuardedProgram) -> Iterator[Shapes]:
    """Each free dimension goes through its sizes while the others are at their least, tuned or most."""
    sizes = _sizes_to_try(graph, start)
    tuned = {name: start[position][axis] for name, position, axis in free_axes(graph)}
    bases = [{name: pick(each) for name, each in sizes.items()} for pick in (max, min)]
    points = [base | {name: size} for base in (*bases, tuned) for name, each in sizes.items() for size in each[::-1]]
    rng = np.random.default_rng(0)
    points += [{name: each[rng.integers(len(each))] for name, each in sizes.items()} for _ in range(_MIXTURES)]
    for point in dict.fromkeys(tuple(each[name] for name in sizes) for each in points):
        shapes = _consistent(graph, start, dict(zip(sizes, point, strict=True)), first)
        if all(map(_is_in_range, graph.inputs, shapes)):
            yield shapes


def _sizes_to_try(graph: Graph, start: Shapes) -> dict[Hashable, list[int]]:
    """With no range: the tuned size, 2 in place of 1, as a model may treat 1 apart, and 0 for a cache."""
    found: dict[Hashable, set[int]] = {}
    for name, position, axis in free_axes(graph):
        spec, tuned = graph.inputs[position], start[position][axis]
        low = spec.min_shape[axis] if spec.min_shape else int(not may_be_empty(graph, spec) or not axis)
        high = spec.max_shape[axis] if spec.max_shape else max(tuned, 2)
        sizes = {tuned, high, *[0] * (low == 0)}
        if spec.min_shape or spec.max_shape:
            steps = np.geomspace(max(low, 1), max(high, 1), _STEPS).astype(int).tolist()
            sizes |= {*range(low, low + _SMALL_SIZES), *steps, *(size - size % 32 for size in steps), high - 1}
        found.setdefault(name, set()).update(size for size in sizes if low <= size <= high)
    return {name: sorted(sizes) for name, sizes in found.items()}


def _consistent(graph: Graph, start: Shapes, sizes: Mapping[Hashable, int], first: GuardedProgram) -> Shapes:
    """An axis that the model ties to others, such as a mask's to a cache's, follows them."""
    shapes = [list(shape) for shape in start]
    axes = list(free_axes(graph))
    for name, position, axis in axes:
        shapes[position][axis] = sizes[name]
    terms = [first.input_shapes[position][axis] for _, position, axis in axes]
    for (_, position, axis), term, size in zip(axes, terms, at_shapes(terms, shapes), strict=True):
        if not is_fixed(term):
            shapes[position][axis] = size
    return tuple(map(tuple, shapes))


def _is_in_range(spec: TensorSpec, shape: Shape) -> bool:
    with suppress(DataError):
        check_shape(spec, shape)
        return all(size >= 0 for size in shape)
    return False
