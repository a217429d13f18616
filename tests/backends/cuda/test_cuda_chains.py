"""A kernel for a chain of layers gives what they give apart."""

import numpy as np
import pytest

from halfstep.backends.base import IN_CHAIN, Chain, chain_key
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.backends.segments import Segments
from halfstep.layers.tensor import F16
from halfstep.lowering.lower import Lowerer
from halfstep.runtime import chain_tuning
from halfstep.runtime.timing_cache import TimingCache
from tests.backends.cases import Case
from tests.backends.checks import assert_agrees, runs_of, tolerance_of
from tests.backends.cuda.chain_cases import BUILDERS, case_named, convolved, stored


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
