import numpy as np
import pytest
from scipy.special import softmax

from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.segments import Segments
from halfstep.lowering.lower import Lowerer
from tests.models import Net

K = 4096
MOST_ERROR = 4e-7
"""One chain of K additions leaves about 1.1e-6, and stretches about 2.2e-7."""


def linear(net, draw):
    x, w = draw(7, K), draw(K, 80)
    return net.MatMul(net.input("x", x.shape), w), [x], x.astype(float) @ w


def convolution_with_short_runs(net, draw):
    x, w = draw(1, 32, 2 * K // 32 + 20), draw(32, 32, K // 32)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), 2 * K // 32 - 1, 2)[..., ::2]
    return net.Conv(net.input("x", x.shape), w, dilations=[2]), [x], np.einsum("ncpt,oct->nop", windows, w)


def two_activations(net, draw):
    a, b = draw(2, 7, K), draw(2, K, 20)
    return net.MatMul(net.input("a", a.shape), net.input("b", b.shape)), [a, b], a.astype(float) @ b


def attention(net, draw):
    q, k, v = draw(1, 2, 7, 16) / 16, draw(1, 2, 16, K), draw(1, 2, K, 16)
    weights = net.Softmax(net.MatMul(net.input("q", q.shape), net.input("k", k.shape)), axis=-1)
    return net.MatMul(weights, net.input("v", v.shape)), [q, k, v], softmax(q.astype(float) @ k, -1) @ v


@pytest.mark.parametrize("case", [linear, convolution_with_short_runs, two_activations, attention])
def test_a_long_sum_rounds_little_under_every_tactic(case):
    net, rng = Net(), np.random.default_rng(0)
    result, inputs, exact = case(net, lambda *shape: rng.standard_normal(shape, np.float32))
    graph, backend = net.graph(result), CpuBackend(Segments(1), 1)
    network = Lowerer(graph).lower({spec.name: spec.shape for spec in graph.inputs})
    (layer,) = network.layers
    for tactic in backend.tactics(layer):
        (found,) = backend.compile(network, {layer.name: tactic}).run(inputs).values()
        assert np.linalg.norm(found - exact) < MOST_ERROR * np.linalg.norm(exact), tactic
