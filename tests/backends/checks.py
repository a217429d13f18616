"""Holds a backend to the reference. `open_backend` makes one from a graph's `Segments`."""

import numpy as np

from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.backends.segments import Segments
from halfstep.layers.kinds import Abilities, Segment
from halfstep.layers.tensor import BF16, F16, F32, FLOATS
from halfstep.lowering.lower import Lowerer
from tests.backends.cases import case_named

_TOLERANCES = {F32: 2e-5, F16: 2e-3, BF16: 2e-2}


def runs_of(graph, feed, open_backend, abilities=None):
    """The tactics used and the outputs, as often as it takes for each layer to use every tactic that it has."""
    backend = open_backend(Segments(1))
    abilities = abilities or getattr(backend, "abilities", Abilities())
    lowerer = Lowerer(graph, backend.byte_dtype, abilities=abilities)
    network = lowerer.lower({name: array.shape for name, array in feed.items()})
    network = lowerer.joined(network) if abilities.joins_gemms else network
    assert not [layer.core.reason for layer in network.layers if isinstance(layer.core, Segment)]
    offered = {layer.name: backend.tactics(layer) for layer in network.layers}
    for turn in range(max(map(len, offered.values()), default=1)):
        tactics = {name: each[turn % len(each)] for name, each in offered.items()}
        program = backend.compile(network, tactics)
        yield sorted(set(tactics.values())), program.run([feed[spec.name] for spec in graph.inputs])


def check_case(name, open_backend, samples=None):
    """With `samples`, only that slice of the batch is run, and it must give its part of the whole batch's results."""
    case, graph = case_named(name)
    ((_, expected),) = runs_of(graph, case.given, ReferenceBackend)
    feed = case.given
    if samples:
        feed, expected = ({key: array[samples] for key, array in each.items()} for each in (feed, expected))
    for tactics, outputs in runs_of(graph, feed, open_backend):
        for key, want in expected.items():
            assert_agrees(outputs[key], want, tolerance_of(case), case.each_value, f"{key} by {tactics}")


def tolerance_of(case):
    return 0 if case.exact else max(_TOLERANCES.get(array.dtype, 0) for array in (*case.given.values(), np.float32()))


def assert_agrees(got, want, tolerance, each_value=False, label=""):
    """A tolerance is a share of the largest value. Any but 0 also lets a few integers differ by one step."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype), label
    is_float = want.dtype in FLOATS
    if is_float:
        tolerance = tolerance and max(tolerance, _TOLERANCES[want.dtype])
        with np.errstate(invalid="ignore"):
            got, want = got.astype(np.float64), want.astype(np.float64)
    if not tolerance:
        np.testing.assert_array_equal(got, want, label)
    elif not is_float:
        steps = np.abs(got.astype(np.int64) - want)
        assert steps.max() <= 1 and steps.mean() <= 0.02, label
    else:
        scale = 0.1 if each_value else np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, tolerance, tolerance * scale, err_msg=label)
