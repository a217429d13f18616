"""A call for one token has few launches, and they blame the right layer."""

import numpy as np
import pytest

import halfstep
from halfstep.backends.base import MERGED
from halfstep.backends.cuda.kernels.block_weights import BlockWeights
from halfstep.errors import Fp16OverflowError
from halfstep.ir.feeds import shapes_of
from halfstep.layers.kinds import Blocked
from halfstep.layers.tensor import F16, F32
from halfstep.lowering.lower import Lowerer
from halfstep.measure.speed.roofline import _Demand, _with_launches_merged
from halfstep.runtime.introspect import file_of
from tests.backends.cases import Case
from tests.backends.checks import assert_agrees
from tests.backends.cuda.cases import case_named
from tests.backends.cuda.test_cuda_compiler import GPUS, backend_for, launches_of
from tests.runtime.test_free_graphs import untuned_engine


def kernel_names(name):
    return [launch.kernel.source.removeprefix("def ").partition("(")[0] for launch in launches_of(name, GPUS["H100"])]


@pytest.mark.parametrize("name", ["decoder-fp16", "decoder-blocks"])
def test_norms_siblings_and_rotations_share_launches(name):
    assert [each for each in kernel_names(name) if each != "elementwise"] == [
        "matvec",
        "small_layers",
        "matvec",
        "matvec",
        "matvec",
    ]


def test_a_long_cache_is_shared_among_programs_that_each_take_a_group_of_heads():
    shares, join = launches_of("cache-split-fp16", GPUS["H100"]._replace(sm_count=16))
    assert (shares.programs, join.programs) == (2 * 8, 2 * 4)


@pytest.mark.parametrize(("columns", "fetches"), [(1000, True), (140_000, False)])
def test_a_launch_of_very_many_programs_fetches_nothing_ahead(columns, fetches):
    c, backend = Case(), backend_for(GPUS["H100"])
    graph = c.graph(c.Add(c.MatMul(c.floats(1, 8, dtype=F16), c.weights((8, columns), F16, 1)), c.weight(columns)))
    (planned,) = backend.plan(Lowerer(graph, backend.byte_dtype).lower({}), {})[1]
    assert planned.tactic.startswith("matvec") and ("hs.prefetch" in planned.launches[0].kernel.source) == fetches


def test_the_head_and_the_embedding_hold_one_table():
    case, graph = case_named("blocks-table")
    backend = backend_for(GPUS["H100"])
    network = Lowerer(graph, backend.byte_dtype, abilities=backend.abilities).lower(shapes_of(case.given))
    gather, head = (BlockWeights(each).places for each in network.layers if isinstance(each.core, Blocked))
    assert all(
        np.shares_memory(a.buffer.data, b.buffer.data) and a.buffer.layout == b.buffer.layout
        for a, b in zip(gather, head, strict=True)
    )


def siblings(culprit=None, keeps_row=False):
    """A norm and two linear layers, each of whose results is stored in FP16. The culprit's are too large."""
    c = Case()
    factors = [np.float32(3e4 if each == culprit else 1) for each in ("norm/Mul", "first", "second")]
    row = c.RMSNormalization(c.array(np.eye(1, 40, dtype=F32) + 0.1), np.full(40, factors[0], F32), name="norm")
    products = [
        c.MatMul(row, np.full((40, columns), factor, F32), name=name)
        for name, columns, factor in zip(("first", "second"), (5, 7), factors[1:], strict=True)
    ]
    readers = [*zip(products, (5, 7), strict=True), *[(row, 40)] * keeps_row]
    model = c.model(*(c.MatMul(y, c.weight(depth, 3)) for y, depth in readers))
    return file_of(halfstep.build(model, precision="fp16", device="reference")), c.given


@pytest.mark.parametrize("keeps_row", [False, True])
def test_a_norm_joins_its_readers_only_if_no_other_needs_its_row(keeps_row, gpu):
    file, feed = siblings(keeps_row=keeps_row)
    engine = untuned_engine(file, "cuda")
    results = engine.run(feed)
    for name, expected in untuned_engine(file, "reference").run(feed).items():
        assert_agrees(results[name], expected, 2e-3)
    tactics = {row.name: row.tactic for row in halfstep.inspect(engine).layers}
    assert tactics["first"] == MERGED and (tactics["norm/Mul"] == MERGED) != keeps_row


def test_the_roofline_gives_a_merged_launch_the_work_of_all_its_layers():
    demands = {
        0: _Demand(None, 0, 1, 2),
        1: _Demand("fp16", 10, 20, 30),
        2: _Demand("fp16", 1, 1, 1),
        3: _Demand(None, 0, 0, 5),
    }
    timed = [(None, tactic) for tactic in (MERGED, MERGED, "matvec", "elementwise")]
    assert _with_launches_merged(timed, demands) == {2: _Demand("fp16", 11, 22, 33), 3: demands[3]}


@pytest.mark.parametrize("culprit", ["norm/Mul", "first", "second"])
def test_an_overflow_in_a_merged_launch_names_its_own_layer(culprit, gpu):
    file, feed = siblings(culprit)
    with pytest.raises(Fp16OverflowError, match=f"^FP16 overflow in layer '{culprit}'"):
        untuned_engine(file, "cuda").run(feed)
