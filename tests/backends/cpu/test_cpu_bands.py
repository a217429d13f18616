"""Layers that go depth-first must give the very bits that they give one whole layer at a time."""

import os
from dataclasses import replace

import numpy as np
import pytest

import halfstep
from halfstep.backends.base import SCHEDULE
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.schedule import bands, launches
from halfstep.backends.segments import Segments
from halfstep.ir.feeds import shapes_of
from halfstep.ir.sizes.terms import Trace
from halfstep.layers.tensor import F32
from halfstep.lowering.lower import Lowerer
from halfstep.ops.symbolic import free_shapes
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.planning.planner import make_plan
from halfstep.runtime import tuning
from halfstep.runtime.engine import compiler_of
from tests.engines import engine_of
from tests.models import Net
from tests.runtime.test_random_graphs import spoiled_bytes

NETWORKS = int(os.environ.get("HALFSTEP_TEST_GRAPHS", "10"))


def random_network(seed):
    net = Net(seed=seed)
    rng, channels = net.random, 8
    feed = {"x": rng.standard_normal((1 + seed % 3, channels, int(rng.integers(30, 44)), 6)).astype(F32)}

    def window(stride=1):
        side, gap = int(rng.choice([1, 3, 3, 5])), int(rng.choice([1, 1, 2]))
        reach = gap * (side - 1)
        before = int(rng.integers(0, min(reach, side - 1) + 1)) if gap == 1 else reach // 2
        return {
            "kernel_shape": [side, 3],
            "dilations": [gap, 1],
            "strides": [stride, 1],
            "pads": [before, 1, reach - before, 1],
        }

    def convolve(x, inputs=channels, group=1, stride=1):
        attributes = window(stride)
        w = net.weight(channels, inputs // group, *attributes["kernel_shape"])
        return net.Relu(net.Conv(x, w, net.weight(channels), group=group, **attributes))

    def turned(x):
        return net.Slice(x, [-1], [-1000], [int(rng.choice([0, 2]))], [-1])

    moves = [
        convolve,
        lambda x: convolve(x, group=channels, stride=int(rng.choice([1, 1, 2]))),
        lambda x: net.Add(convolve(convolve(x), group=channels), x),
        lambda x: convolve(net.Concat(convolve(x), x, axis=1), 2 * channels),
        lambda x: net.MaxPool(x, **window() | {"dilations": [1, 1], "kernel_shape": [3, 3], "pads": [1] * 4}),
        lambda x: net.AveragePool(x, kernel_shape=[3, 1], strides=[2, 1]),
        lambda x: net.Resize(x, None, np.array([1, 1, 1.5, 1], F32), mode=str(rng.choice(["nearest", "linear"]))),
        lambda x: net.Mul(x, net.Sigmoid(net.GlobalAveragePool(x))),
        lambda x: net.Add(x, turned(x)),
    ]
    tensors = [convolve(net.input("x", feed["x"].shape))]
    for _ in range(5):
        tensors.append(moves[rng.integers(len(moves))](tensors[-1]))
    graph = net.graph(*dict.fromkeys([tensors[-1], tensors[rng.integers(3, len(tensors))]]))
    if seed % 2:
        graph = apply_plan(graph, make_plan(graph, "int8", calibrate(graph, [feed], threads=1)))
    return graph, feed


def compiled(graph, shapes, threads, schedule="layers"):
    """With Winograd's largest patches wherever they are offered, as their rounding depends on where they start."""
    backend = CpuBackend(Segments(1), threads)
    network = Lowerer(graph, backend.byte_dtype, abilities=backend.abilities).lower(shapes)
    patched = {layer.name: backend.tactics(layer)[-1] for layer in network.layers}
    tactics = {name: tactic for name, tactic in patched.items() if "winograd" in tactic}
    return backend.compile(network, tactics | {SCHEDULE: schedule})


def force_bands(seed, monkeypatch):
    monkeypatch.setattr("halfstep.backends.strided._LONG_RUN", 2)
    monkeypatch.setattr(launches, "is_worth_planning", lambda *_: True)
    monkeypatch.setattr(bands, "_spill", lambda size, beside=0: 0 if beside else size**2)
    counts = {(2, 3, 7, 1, 4)[seed % 5], 4}
    monkeypatch.setattr(bands._CostModel, "band_counts", lambda self, end: counts if self._links[end - 1] else set())


def check_bands_with_a_free_batch(seed, monkeypatch):
    graph, feed = random_network(seed)
    sample = feed["x"].shape[1:]
    graph = replace(graph, inputs=(replace(graph.inputs[0], shape=("batch", *sample)),))
    force_bands(seed, monkeypatch)
    trace, threads = Trace(), 1 + seed % 4 // 2
    shapes = free_shapes(graph, shapes_of(feed), trace)
    whole, banded = (compiled(graph, shapes, threads, schedule) for schedule in ("layers", "bands"))

    assert banded._chains and not trace.is_pinned
    for batch in (4, 1, 2):
        x = np.random.default_rng(batch).standard_normal((batch, *sample), F32)
        expected = whole.run([x])
        for name, result in banded.run([x]).items():
            np.testing.assert_array_equal(result, expected[name])


@pytest.mark.parametrize("seed", range(NETWORKS))
def test_bands_give_the_bits_of_whole_layers(seed, monkeypatch):
    monkeypatch.setattr("halfstep.backends.cpu.runtime.call.aligned_bytes", spoiled_bytes)
    graph, feed = random_network(seed)
    force_bands(seed, monkeypatch)
    expected = compiled(graph, shapes_of(feed), 1).run([feed["x"]])

    program = compiled(graph, shapes_of(feed), 1 + seed % 4 // 2, "bands")

    assert program._chains
    for name, result in program.run([feed["x"]]).items():
        np.testing.assert_array_equal(result, expected[name])
    seconds = program.profile([feed["x"]])
    layers, _ = program._chains[0]
    assert seconds[layers[0]] > 0 and seconds[layers[-1]] > 0


@pytest.mark.parametrize("threads", [1, 2])
def test_a_norms_slabs_and_a_skip_connection_go_in_bands(threads, monkeypatch):
    monkeypatch.setattr("halfstep.backends.cpu.runtime.call.aligned_bytes", spoiled_bytes)
    monkeypatch.setattr("halfstep.ops.operators.channel_norms._WORTH_SLABS", 1)
    net = Net()

    def convolve(x, inputs):
        return net.Conv(x, net.weight(8, inputs, 3, 3), pads=[1] * 4)

    skip = net.GroupNormalization(
        convolve(net.input("x", [2, 3, 21, 6]), 3), net.weight(8), net.weight(8), num_groups=2
    )
    joined = net.Concat(convolve(net.Slice(skip, [2], [7], [1]), 5), convolve(skip, 8), skip, axis=1)
    graph, feed = net.graph(convolve(joined, 24)), net.feed()
    force_bands(0, monkeypatch)
    ((name, expected),) = compiled(graph, shapes_of(feed), 1).run([feed["x"]]).items()

    program = compiled(graph, shapes_of(feed), threads, "bands")

    assert "reduction" in {program.layers[index][0].core.kind for layers, _ in program._chains for index in layers}
    np.testing.assert_array_equal(program.run([feed["x"]])[name], expected)


def test_filling_a_halo_does_not_spoil_a_residual():
    """The residual and the sum lie alike, each in a concatenation with a halo. Five channels make no whole vectors."""
    net = Net()

    def pointwise(x):
        return net.Conv(x, net.weight(5, 5, 1, 1))

    def joined(first, second):
        return net.Conv(net.Concat(first, second, axis=1), net.weight(5, 10, 3, 3), pads=[1] * 4)

    x = net.input("x", [1, 5, 6, 6])
    residual = pointwise(x)
    y = joined(residual, pointwise(x))
    z = joined(net.Add(pointwise(y), residual), pointwise(y))
    model, feed = net.model(z), net.feed()

    np.testing.assert_allclose(engine_of(model).run(feed)[z], engine_of(model, "reference").run(feed)[z], atol=1e-5)


def test_the_fastest_schedule_is_kept_in_the_engine_and_the_timing_cache(tmp_path, monkeypatch):
    net = Net()
    y = net.Conv(net.Relu(net.Conv(net.input("x", [4, 3, 9, 9]), net.weight(4, 3, 3, 3))), net.weight(4, 4, 3, 3))
    options = {"threads": 2, "timing_cache": tmp_path / "timings"}
    monkeypatch.setattr(bands, "_CYCLES_PER_LAUNCH", -1e6)
    monkeypatch.setattr(tuning, "_seconds_per_call", lambda program, _: 1 - bool(program._chains) / 2)

    halfstep.build(net.model(y), **options).save(tmp_path / "engine.onnx")
    monkeypatch.setattr(tuning, "_seconds_per_call", None)

    assert compiler_of(halfstep.load(tmp_path / "engine.onnx", threads=2)).first[0]._chains
    assert compiler_of(halfstep.build(net.model(y), **options)).first[0]._chains
    assert not compiler_of(halfstep.load(tmp_path / "engine.onnx", threads=1)).first[0]._chains
