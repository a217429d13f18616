"""Set HALFSTEP_TEST_GRAPHS to run more graphs than the quick set."""

import os

import pytest

from tests.engine.random_graphs import assert_matches, random_graph
from tests.engine.random_moves import MOVES
from tests.engines import engine_of

GRAPHS = int(os.environ.get("HALFSTEP_TEST_GRAPHS", "0"))


@pytest.mark.parametrize(
    ("device", "seed"),
    [(device, seed) for device, count in (("reference", 300), ("cpu", 60)) for seed in range(GRAPHS or count)],
)
def test_a_random_graph_agrees_with_onnx_runtime(device, seed):
    net, outputs = random_graph(seed, MOVES)

    results = engine_of(net.model(*outputs), device, threads=1 + seed % 2).run(net.given)

    assert list(results) == outputs
    assert_matches(net, results)
