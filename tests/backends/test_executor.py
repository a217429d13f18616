"""What every device's programs do alike on the host."""

import gc
import weakref

import numpy as np
import pytest

from halfstep.backends.cpu.runtime import call as cpu_call
from halfstep.backends.executor import Executor, HostStep
from halfstep.errors import DataError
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


@pytest.mark.parametrize("threads", [1, 2])
def test_the_shortcut_takes_only_exact_feeds_and_leaves_others_to_the_checks(threads):
    net = Net()
    x, shift = net.input("x", [48, 128]), net.input("shift", [128])
    y = net.Add(net.MatMul(x, net.weight(128, 128)), shift, outputs=["y"])
    engine, feed = engine_of(model := net.model(y, net.Neg(shift, outputs=["a"])), threads=threads), net.feed()
    expected, shortcut = engine.run(feed), compiler_of(engine).shortcut
    np.testing.assert_allclose(expected["y"], run_onnxruntime(model, feed)["y"], atol=1e-4)

    first = shortcut(feed | {"x": np.asfortranarray(feed["x"])})
    shortcut(net.feed() | {"shift": feed["shift"] + 1})

    assert [*first] == ["y", "a"]
    np.testing.assert_equal(first, expected)
    for converted in (feed["shift"].astype(np.float64), feed["shift"].astype(">f4"), feed["shift"].tolist()):
        np.testing.assert_equal(engine.run(feed | {"shift": converted}), expected)
    for wrong, message in (
        (feed | {"shift": feed["shift"][:1]}, "has shape 1, but"),
        (feed | {"shift": feed["shift"].view(np.int32)}, "has type int32"),
        (feed | {"more": feed["shift"]}, "no input named 'more'"),
        ({"x": feed["x"], "shifts": feed["shift"]}, "no input named 'shifts'"),
        ([*feed.values()], "must be a dictionary"),
    ):
        with pytest.raises(DataError, match=message):
            engine.run(wrong)
