"""What every device's programs do alike on the host."""

import gc
import weakref

import numpy as np
import pytest

from halfstep.backends.cpu.runtime import call as cpu_call
from halfstep.backends.executor import Executor, HostStep
from halfstep.runtime.engine import compiler_of
from tests.engines import engine_of, network_of
from tests.models import Net, run_onnxruntime


def mixed():
    """Its outputs come from a segment, from a kernel after it, and straight from the input."""
    net = Net()
    x = net.input("x", [3, 4, 4])
    determinants = net.Det(net.Relu(x), outputs=["determinants"])
    return net, net.model(determinants, net.Neg(determinants, outputs=["negated"]), net.Identity(x, outputs=["same"]))


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_outputs_come_in_order_and_share_no_memory(device):
    net, model = mixed()
    engine, feed = engine_of(model, device), net.feed()

    first, second = engine.run(feed), engine.run(feed)

    assert list(first) == ["determinants", "negated", "same"]
    arrays = [*first.values(), *second.values(), feed["x"]]
    assert not any(np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at])
    for name, expected in run_onnxruntime(model, feed).items():
        np.testing.assert_allclose(first[name], expected, 1e-5)


def test_a_host_step_lets_go_of_what_no_later_step_reads():
    net = Net()
    y = net.input("x", [2, 8])
    for _ in range(3):
        y = net.MatMul(y, net.weight(8, 8))
    network, made, alive = network_of(net.graph(y)), [], []

    def compute(values):
        alive.append([each() is not None for each in made])
        made.append(weakref.ref(result := values[0] @ values[1]))
        return [result]

    steps = [HostStep.unplaced(position, layer, compute) for position, layer in enumerate(network.layers)]
    Executor(network, [(layer, "") for layer in network.layers], steps).run([net.feed()["x"]])

    assert alive == [[], [True], [False, True]]


def test_kernels_never_write_over_an_input_even_one_that_is_copied():
    """A call that suspects an overflow is run again, and must then find its inputs as they were."""
    net = Net()
    engine = engine_of(net.model(net.Neg(net.input("x", [256, 256]), outputs=["y"])))
    compiled, (x,) = compiler_of(engine).prepare(net.feed())
    given = x.copy()
    call, held = compiled._open([given.T], {}), {compiled._network.inputs[0]: given.T}

    call.start(held, {"y": given})
    call.launch(*compiled._stages)

    np.testing.assert_array_equal(given, x)
    np.testing.assert_array_equal(call.finish(held, {"y": given})["y"], -x.T)


def test_an_arena_goes_with_its_engine(monkeypatch):
    blocks, allocate = [], cpu_call.aligned_bytes

    def noted(count):
        blocks.append(weakref.ref((memory := allocate(count)).base))
        return memory

    monkeypatch.setattr(cpu_call, "aligned_bytes", noted)
    net, model = mixed()
    engine = engine_of(model)
    for _ in range(2):
        engine.run(net.feed())
    assert [block() is not None for block in blocks] == [True]

    del engine
    gc.collect()

    assert blocks[0]() is None
