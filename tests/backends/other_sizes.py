"""Holds a program that was lowered for one shape, with all its sizes free, to the reference at other shapes."""

from dataclasses import replace

import numpy as np
import pytest

from halfstep.backends.base import SCHEDULE
from halfstep.backends.cpu.runtime.size_program import SizeProgram
from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.backends.segments import Segments
from halfstep.errors import DataError
from halfstep.ir.sizes.solving import at_shapes
from halfstep.ir.sizes.terms import Trace
from halfstep.lowering.lower import Lowerer
from halfstep.ops.symbolic import free_shapes
from tests.backends.cases import case_named
from tests.backends.checks import assert_agrees, runs_of, tolerance_of

_WAYS = (lambda size: (1, 2, 3, size - 1), lambda size: (size + 1, size + 2, size + 7), lambda size: (1, size + 18))
_MOST_GROWTH = 30


def with_all_sizes_free(graph):
    def freed(spec):
        return replace(spec, shape=tuple(f"{spec.name}:{axis}" for axis in range(len(spec.shape))))

    return replace(graph, inputs=tuple(freed(spec) if spec.shape else spec for spec in graph.inputs))


def other_shapes(input_shapes, guards, hints, random):
    """Smaller, larger and mixed shapes that pass the guards. Axes change one by one, and those tied to them follow."""
    program = SizeProgram({}, guards)
    axes = [(position, axis) for position, shape in enumerate(hints) for axis in range(len(shape))]
    for way in _WAYS:
        shapes = hints
        for position, axis in random.permutation(axes).tolist():
            for size in random.permutation(way(hints[position][axis])).tolist():
                tried = [list(shape) for shape in shapes]
                tried[position][axis] = size
                tried = at_shapes(input_shapes, tried)
                is_small = all(
                    np.prod(new) <= _MOST_GROWTH * np.prod(old) for new, old in zip(tried, hints, strict=True)
                )
                if (
                    is_small
                    and min(map(min, filter(None, tried))) >= 0
                    and not program.workspace().evaluate([tried[at][each] for at, each in program.axes])
                ):
                    shapes = tried
                    break
        if shapes != hints:
            yield shapes


def check_case_at_other_sizes(name, open_backend):
    """With every tactic that each layer has, and every schedule."""
    case, graph = case_named(name)
    graph, trace, hints = with_all_sizes_free(graph), Trace(), [array.shape for array in case.given.values()]
    backend = open_backend(Segments(1))
    lowerer = Lowerer(graph, backend.byte_dtype, abilities=backend.abilities)
    network = lowerer.lower(free_shapes(graph, dict(zip(case.given, hints, strict=True)), trace))
    offered = {layer.name: backend.tactics(layer) for layer in network.layers}
    offered[SCHEDULE] = backend.schedules(network)
    turns = range(max(map(len, offered.values())))
    choices = [{name: each[turn % len(each)] for name, each in offered.items()} for turn in turns]
    programs = [backend.compile(network, tactics) for tactics in choices]
    trace.is_closed = True

    others = list(other_shapes([each.shape for each in network.inputs], trace.guards, hints, np.random.default_rng(0)))
    assert others
    for shapes in others:
        feed = {key: np.resize(array, shape) for (key, array), shape in zip(case.given.items(), shapes, strict=True)}
        try:
            ((_, expected),) = runs_of(graph, feed, ReferenceBackend)
        except DataError:
            with pytest.raises(DataError, match="index outside"):
                programs[0].run(list(feed.values()))
            continue
        for tactics, program in zip(choices, programs, strict=True):
            for key, got in program.run(list(feed.values())).items():
                label = f"{key} at {shapes} by {sorted(set(tactics.values()))}"
                assert_agrees(got, expected[key], tolerance_of(case), case.each_value, label)
