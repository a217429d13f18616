"""A kernel for a chain of layers gives what they give apart."""

import itertools

import numpy as np
import pytest

import halfstep
from halfstep.backends.base import IN_CHAIN, Chain, chain_key
from halfstep.backends.cuda import source
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.backends.segments import Segments
from halfstep.diagnose.repro.cases import Case as Reproduction
from halfstep.errors import Fp16OverflowError
from halfstep.ir.feeds import shapes_of
from halfstep.layers.tensor import F16, F32, I8
from halfstep.lowering.lower import Lowerer
from halfstep.runtime import chain_tuning
from halfstep.runtime.engine import compiler_of
from halfstep.runtime.file import read_engine_file
from halfstep.runtime.introspect import file_of
from halfstep.runtime.timing_cache import TimingCache
from tests.backends.cases import Case
from tests.backends.checks import assert_agrees, runs_of, tolerance_of
from tests.backends.cuda.chain_cases import BUILDERS, case_named, convolved, stored
from tests.backends.cuda.free_cases import FreeCase
from tests.backends.cuda.test_cuda_shapes import check_sizes
from tests.backends.overflows import PEAK, planned
from tests.runtime.test_free_graphs import untuned_engine


def lowered(graph, feed, gpu):
    backend = CudaBackend(Segments(1), gpu, "fp16", 4)
    lowerer = Lowerer(graph, backend.byte_dtype, abilities=backend.abilities)
    return backend, lowerer.lower({name: array.shape for name, array in feed.items()})


def chained_programs(graph, feed, gpu):
    """The interpreter is slow, so it tries only a chain's first and last tactics."""
    backend, network = lowered(graph, feed, gpu)
    choices = [
        (chain, {chain_key(chain.layers[0]): name})
        for chain in backend.chains(network)
        for name in (
            dict.fromkeys(chain.tactics[:: len(chain.tactics) - 1 or 1]) if "Emulated" in gpu.name else chain.tactics
        )
    ]
    assert choices
    backend.precompile((network, tactics) for _, tactics in choices)
    for chain, tactics in choices:
        program = backend.compile(network, tactics)
        assert [dict(program.layers)[each] for each in chain.layers] == [IN_CHAIN] * (len(chain.layers) - 1) + [
            *tactics.values()
        ]
        yield tactics, program


@pytest.mark.parametrize("name", BUILDERS)
def test_every_chain_agrees_with_the_reference(name, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "hardware", gpu.hardware._replace(sm_count=2))
    case, graph = case_named(name)
    ((_, expected),) = runs_of(graph, case.given, ReferenceBackend)
    tolerance = 0.1 if "fp8" in name else tolerance_of(case)  # A sum that is off by a bit can round to the next FP8.
    for tactics, program in chained_programs(graph, case.given, gpu):
        outputs = program.run([case.given[spec.name] for spec in graph.inputs])
        for key, want in expected.items():
            assert_agrees(outputs[key], want, tolerance, label=f"{key} by {tactics}")


@pytest.mark.parametrize("name", ["mlp-float16", "gated-float16", "separable-float16", "pooled-stem-float16"])
def test_a_nan_reaches_only_the_outputs_that_read_it(name, gpu):
    case, graph = case_named(name)
    feed = {key: array.copy() for key, array in case.given.items()}
    feed["input_0"][1, 0, 5] = np.nan
    ((_, expected),) = runs_of(graph, feed, ReferenceBackend)
    for _, program in chained_programs(graph, feed, gpu):
        for key, got in program.run([feed[spec.name] for spec in graph.inputs]).items():
            assert np.array_equal(np.isnan(got), np.isnan(expected[key])) and 0 < np.isnan(got).mean() < 0.5


def near_overflow(name, culprit):
    """Each layer adds PEAK and an offset that cancels it, but not in lanes past the end nor in the culprit's last."""
    c, count = Case(), itertools.count()

    def rounded(y, *shape):
        offset = np.full(shape, -PEAK, F32)
        offset.flat[-1] *= next(count) != culprit
        return stored(c, c.Add(c.Add(y, F32.type(PEAK)), c.constant(offset)), F16)

    def pointwise(x, inputs, outputs):
        return rounded(convolved(c, x, inputs, outputs, F16), 1, outputs, 5, 7)

    x = c.floats(1, 3 if name == "pool" else 24, 5, 7, dtype=F16)
    if name == "pool":
        y = rounded(convolved(c, x, 3, 24, F16, 3), 24, 1, 1)
        y = rounded(c.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]), 1, 24, 1, 2)
    elif name == "shortcut":
        y = pointwise(x, 24, 40)
        y = rounded(c.Add(convolved(c, x, 24, 40, F16), y), 1, 40, 5, 7)
    elif name == "depthwise":
        y = pointwise(rounded(convolved(c, x, 24, 24, F16, 3, group=24, pads=[1] * 4), 1, 24, 5, 7), 24, 40)
    else:
        y = pointwise(pointwise(pointwise(x, 24, 24), 24, 72), 72, 24)
    return planned(c.graph(y)), c.given


@pytest.mark.parametrize(("name", "layers"), [("pool", 2), ("shortcut", 2), ("depthwise", 2), ("pointwise", 3)])
def test_an_overflow_names_its_own_layer_and_no_lane_past_the_end_has_one(name, layers, gpu):
    def run(culprit, is_chained):
        graph, feed = near_overflow(name, culprit)
        backend, network = lowered(graph, feed, gpu)
        (chain,) = (each for each in backend.chains(network) if len(each.layers) == layers)
        program = backend.compile(network, {chain_key(chain.layers[0]): chain.tactics[0]} if is_chained else {})
        assert (dict(program.layers)[chain.layers[0]] == IN_CHAIN) == is_chained
        return program.run([*feed.values()])

    def message(culprit, is_chained):
        with pytest.raises(Fp16OverflowError) as caught:
            run(culprit, is_chained)
        return str(caught.value)

    assert all(np.isfinite(each).all() for each in run(None, True).values())
    messages = [message(culprit, True) for culprit in range(layers)]
    assert messages == [message(culprit, False) for culprit in range(layers)] and len(set(messages)) == layers


def engine_with_chains(model, shapes):
    """Untuned, but for the first tactic of each chain. Sizes that the model leaves free stay so."""
    file = read_engine_file(model)
    compiler = compiler_of(engine := untuned_engine(file, "cuda"))
    chains = compiler.backend.chains(compiler.lower(shapes))
    file.metadata.tactics[compiler.backend.target] = {chain_key(each.layers[0]): each.tactics[0] for each in chains}
    return engine


def free_chains(c):
    """A pooled stem, a separable convolution, and a shortcut."""
    y = stored(c, convolved(c, c.free("n", 3, "h", "w", dtype=I8, zero=4), 3, 12, I8, 3, strides=[2, 2]), I8)
    x = stored(c, c.MaxPool(y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), I8)
    y = stored(c, convolved(c, x, 12, 12, I8, 3, group=12, pads=[1] * 4), I8, 3)
    y = stored(c, convolved(c, y, 12, 20, I8), I8, 3)
    main = stored(c, convolved(c, c.DequantizeLinear(c.narrowed(c.Add(y, y), I8), 0.02, I8.type(0)), 20, 20, I8), I8, 6)
    return c.model(c.narrowed(c.Add(convolved(c, x, 12, 20, I8), main), I8))


@pytest.mark.parametrize("is_wide", [False, True])
def test_chains_serve_other_sizes_and_far_from_their_own_run_apart(is_wide, gpu, monkeypatch):
    if is_wide:
        monkeypatch.setattr(source, "MOST_NARROW_INDEX", -1)
    c = FreeCase()
    model = free_chains(c)
    feeds = [c.feed(n=n, h=h, w=w) for n, h, w in [(2, 19, 15), (1, 33, 17), (1, 3, 4)][: 3 - 2 * is_wide]]
    engine = engine_with_chains(model, shapes_of(feeds[0]))
    tactics = check_sizes(c, file_of(engine), feeds, engine)
    assert [each.split("_")[1] for each in tactics if each.startswith("chain_")] == ["pool", "tail", "shortcut"]


def test_the_commands_take_an_engine_with_chains(emulated):
    c = FreeCase()
    y = stored(c, convolved(c, c.free(1, 16, 3, 3, dtype=I8), 16, 16, I8), I8)
    model, feed = c.model(c.narrowed(convolved(c, y, 16, 16, I8), I8)), c.feed()
    engine = engine_with_chains(model, shapes_of(feed))
    assert halfstep.verify(engine).passed
    assert halfstep.diff(engine, engine, data=feed, device_a="reference").layers
    assert any(row.tactic == IN_CHAIN for row in halfstep.inspect(engine).layers)
    file = file_of(engine)
    assert Reproduction(file, file, feed).fed(feed).b.metadata.tactics == file.metadata.tactics


def test_a_stem_whose_activation_falls_is_not_pooled_first(emulated):
    c = Case()
    y = convolved(c, c.floats(1, 3, 12, 12, dtype=F16), 3, 16, F16, 3)
    graph = c.graph(c.MaxPool(stored(c, c.Mul(y, c.Sigmoid(y)), F16), kernel_shape=[2, 2], strides=[2, 2]))
    backend, network = lowered(graph, c.given, emulated.open_gpu(0))
    assert not backend.chains(network)


@pytest.mark.parametrize("gate", [(16, 1, 1), (1, 6, 5)])
def test_a_result_that_is_broadcast_is_no_shortcut(gate, emulated):
    """With one sample such a kernel is right by chance, so tuning would take it."""
    c = Case()
    scales = stored(c, convolved(c, c.floats(1, 16, *gate[1:], dtype=F16), 16, gate[0], F16), F16)
    graph = c.graph(c.Mul(convolved(c, c.floats(1, 16, 6, 5, dtype=F16), 16, 16, F16), scales))
    backend, network = lowered(graph, c.given, emulated.open_gpu(0))
    assert len(network.layers) == 2 and not backend.chains(network)


def test_tuning_keeps_the_chains_that_save_most_and_remembers_them(emulated, monkeypatch, tmp_path):
    case, graph = case_named("bottleneck-int8")
    backend, network = lowered(graph, case.given, emulated.open_gpu(0))
    chains = [Chain(each.layers, each.tactics[:1]) for each in backend.chains(network)]
    monkeypatch.setattr(backend, "chains", lambda network: chains)
    (longest,) = (each for each in chains if len(each.layers) == 3)

    def kernels(trial, program, inputs):
        return sum(tactic != IN_CHAIN for layer, tactic in program.layers if layer in trial.layers)

    def tuned():
        return chain_tuning.tune_chains(
            backend, network, {}, TimingCache(tmp_path / "t", "gpu"), np.random.default_rng(0)
        )

    monkeypatch.setattr(chain_tuning, "_seconds", kernels)
    assert tuned() == {chain_key(longest.layers[0]): longest.tactics[0]}
    monkeypatch.setattr(chain_tuning, "_fastest", None)
    assert tuned() == {chain_key(longest.layers[0]): longest.tactics[0]}
