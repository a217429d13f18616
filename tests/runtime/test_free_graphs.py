"""Random graphs, each at several sizes through one engine. HALFSTEP_TEST_GRAPHS picks other seeds, as for the fixed."""

from dataclasses import replace

import numpy as np
import pytest

from halfstep.errors import HalfstepError
from halfstep.layers.kinds import Segment
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.engine import Engine, compiler_of, ready_to_serve
from halfstep.runtime.file import read_engine_file
from halfstep.runtime.target import Target
from tests.backends.checks import assert_agrees
from tests.runtime.free_graphs import free_graph, quantised_free_graph
from tests.runtime.free_moves import FREE_MOVES, QUANTISED_MOVES
from tests.runtime.random_graphs import assert_matches
from tests.runtime.test_random_graphs import GRAPHS, harsh_cpu  # noqa: F401

_ONE_QUANTISED_IN = 4


def untuned_engine(file, device, threads=1, **options):
    """No shape has a program of its own, so the first that is run gives the hints."""
    compiler = Compiler(file, Target(device, threads, **options))
    compiler.tuned_shapes = None
    return Engine(compiler, None)


def with_ranges(file, trials):
    """As --min-shapes and --max-shapes that just hold these trials, and perhaps not the others."""

    def ranged(spec):
        shapes = [trial.given[spec.name].shape for trial in trials]
        low, high = (tuple(map(end, zip(*shapes, strict=True))) for end in (min, max))
        return replace(spec, min_shape=low, max_shape=high)

    return replace(file, graph=replace(file.graph, inputs=tuple(map(ranged, file.graph.inputs))))


def outcome(engine, feed):
    try:
        return engine.run(feed)
    except HalfstepError as error:
        return f"{type(error).__name__}: {error}"


def assert_refused_in_time(engine, exact, feed):
    """Sizes that lowering refuses have no program, unless the node that cannot take them may be ONNX Runtime's."""
    try:
        compiler_of(exact).prepare(feed)
    except HalfstepError:
        try:
            program, _ = compiler_of(engine).prepare(feed)
        except HalfstepError:
            return
        assert any(isinstance(layer.core, Segment) for layer, _ in program.layers)


def check_free_graph(seed, device):
    """The reference device lowers each shape anew, so it says what a program for that one shape gives."""
    is_quantised = seed % _ONE_QUANTISED_IN == 0
    net, outputs = quantised_free_graph(seed, QUANTISED_MOVES) if is_quantised else free_graph(seed, FREE_MOVES)
    file = read_engine_file(net.model(*outputs))
    if net.chance(0.25):
        file = with_ranges(file, net.trials[: net.pick(3, 5, 6)])
    engine, exact = untuned_engine(file, device, 1 + seed // _ONE_QUANTISED_IN % 2), untuned_engine(file, "reference")
    if net.chance(0.06):  # As `load` does.
        del compiler_of(engine).tuned_shapes
        ready_to_serve(engine)
    trials = [net.trials[index] for index in net.random.permutation(len(net.trials))]

    for trial in (*trials, *trials[:2]):
        results = outcome(engine, trial.given)
        if not (is_quantised or trial.is_refused or isinstance(results, str)):
            assert_matches(trial, results)
        elif isinstance(expected := outcome(exact, trial.given), str) or isinstance(results, str):
            assert results == expected
            assert_refused_in_time(engine, exact, trial.given)
        elif is_quantised:
            for name, want in expected.items():
                assert_agrees(results[name], want, 0, label=name)
        else:
            assert [*map(np.shape, results.values())] == [*map(np.shape, expected.values())]
    return engine


@pytest.mark.parametrize("seed", GRAPHS or range(48))
def test_a_random_graph_serves_each_of_its_sizes(seed):
    check_free_graph(seed, "cpu")


@pytest.mark.parametrize("seed", [1887, 4299], ids=["an index past a free axis", "an index before its start"])
def test_rare_graphs_do_too(seed):
    check_free_graph(seed, "cpu")
