"""Random graphs with branches, loops and sizes that the data decides. `HALFSTEP_TEST_GRAPHS` runs more."""

from contextlib import suppress

from halfstep.errors import DataError
from tests.engines import engine_of
from tests.runtime.flow.flow_graphs import flow_graph
from tests.runtime.flow.flow_moves import FLOW_MOVES
from tests.runtime.random_graphs import assert_matches
from tests.runtime.test_random_graphs import harsh_cpu, seeds  # noqa: F401


def check_flow_graph(device, seed):
    """A feed that ONNX Runtime refuses may be refused here, and must leave the engine fit for the next."""
    net, model = flow_graph(seed, FLOW_MOVES)
    engine = engine_of(model, device, threads=1 + seed % 2)
    for trial in (*net.trials, net.trials[0]):
        if trial.is_refused:
            with suppress(DataError):
                engine.run(trial.given)
        else:
            results = engine.run(trial.given)
            assert list(results) == [output.name for output in model.graph.output]
            assert_matches(trial, results)


@seeds(reference=50, cpu=10)
def test_a_random_graph_agrees_with_onnx_runtime_on_every_feed(device, seed):
    check_flow_graph(device, seed)
