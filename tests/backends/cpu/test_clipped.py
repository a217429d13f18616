from unittest.mock import Mock

import numpy as np
import pytest

from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.isa import host_isas
from halfstep.backends.cpu.kernels import clipped
from halfstep.backends.segments import Segments
from halfstep.layers.tensor import I8, U8
from halfstep.lowering.lower import Lowerer
from tests.models import Net

ISAS = [isa for isa in host_isas() if isa.name in ("avx2", "avx512")]
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "small": lambda shape: RANDOM.integers(-32, 33, shape),
    "trained": lambda shape: (35 * RANDOM.standard_normal(shape)).clip(-127, 127),
    "even": lambda shape: RANDOM.integers(-128, 128, shape),
    "highest": lambda shape: np.full(shape, 127),
    "lowest": lambda shape: np.full(shape, -128),
    "one column": lambda shape: np.full(shape, 127) * (np.arange(shape[1]) == 17),
}


@pytest.mark.parametrize("isa", ISAS, ids=lambda isa: isa.name)
@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.usefixtures("any_weights_are_clipped")
def test_sums_are_exact_for_the_inputs_that_push_each_column_furthest(name, isa, monkeypatch):
    monkeypatch.setattr(clipped, "_WEIGHTS_AT_ONCE", 5000)
    w = WEIGHTS[name]((133, 70)).astype(I8)
    x = np.concatenate([255 * (w.T > 0), 255 * (w.T < 0), RANDOM.integers(0, 256, (5, len(w)))]).astype(U8)
    net = Net()
    graph = net.graph(net.MatMulInteger(net.input("x", x.shape, U8), w, np.uint8(3)))
    backend, network = CpuBackend(Segments(1), 1, isa), Lowerer(graph).lower({"x": x.shape})
    (layer,) = network.layers
    tactics = [each for each in backend.tactics(layer) if "u8s8clip" in each]
    assert tactics
    for tactic in tactics:
        (found,) = backend.compile(network, {layer.name: tactic}).run([x]).values()
        np.testing.assert_array_equal(found, (x.astype(int) - 3) @ w)


def convolved(x, w, isa, **attributes):
    """By rule."""
    net = Net()
    graph = net.graph(net.ConvInteger(net.input("x", x.shape, U8), w, **attributes))
    program = CpuBackend(Segments(1), 1, isa).compile(Lowerer(graph).lower({"x": x.shape}), {})
    (found,) = program.run([x]).values()
    return found


@pytest.mark.parametrize("isa", ISAS[:1], ids=lambda isa: isa.name)
def test_taps_that_padding_takes_past_the_longest_k_are_summed_exactly(isa):
    taps = clipped.LONGEST_K // 8 + 50
    x, w = RANDOM.integers(0, 256, (1, 2, 2 * taps)).astype(U8), WEIGHTS["trained"]((64, 2, taps)).astype(I8)
    expected = np.einsum("mct,ctp->mp", w.astype(int), x.reshape(2, taps, 2))
    np.testing.assert_array_equal(convolved(x, w, isa, dilations=[2])[0], expected)


@pytest.mark.parametrize("isa", ISAS[:1], ids=lambda isa: isa.name)
@pytest.mark.parametrize(("name", "is_clipped"), [("trained", True), ("even", False), ("lowest", False)])
def test_weights_with_much_excess_are_multiplied_plainly(name, is_clipped, isa, monkeypatch):
    monkeypatch.setattr(clipped, "with_excess", spy := Mock(wraps=clipped.with_excess))
    x, w = RANDOM.integers(0, 256, (1, 64, 9)).astype(U8), WEIGHTS[name]((64, 64, 1)).astype(I8)
    np.testing.assert_array_equal(convolved(x, w, isa), w[..., 0].astype(int) @ x)
    assert spy.called == is_clipped


def test_the_excess_of_trained_weights_adds_little_to_their_size():
    panels = WEIGHTS["trained"]((1, 8, 192, 16, 4)).astype(I8)
    assert 1 < clipped.with_excess(panels, np.empty).size / panels.size < 1.15
