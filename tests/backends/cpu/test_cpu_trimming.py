"""Results that nothing reads are not computed, and the others keep their very bits."""

import os

import numpy as np
import pytest

from halfstep.backends import trimming
from halfstep.ir.feeds import shapes_of
from halfstep.layers.tensor import F32
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.planning.planner import make_plan
from tests.backends.cpu.test_cpu_bands import compiled
from tests.models import Net
from tests.runtime.test_random_graphs import spoiled_bytes

NETWORKS = int(os.environ.get("HALFSTEP_TEST_GRAPHS", "12"))
WIDTH, HEADS = 32, 2


@pytest.fixture
def computed_shapes(monkeypatch):
    """Runs a graph trimmed and whole, in memory that is full of NaN, and gives the trimmed layers' shapes by kind."""
    monkeypatch.setattr("halfstep.backends.cpu.runtime.call.aligned_bytes", spoiled_bytes)

    def check(graph, feed, threads=1, schedule="layers"):
        program = compiled(graph, shapes_of(feed), threads, schedule)
        with monkeypatch.context() as patch:
            patch.setattr(trimming, "_WORTH_TRIMMING", 0)
            whole = compiled(graph, shapes_of(feed), 1)
        assert whole.computed_shapes == [layer.shape for layer, _ in whole.layers]
        expected = whole.run(list(feed.values()))
        for name, result in program.run(list(feed.values())).items():
            assert np.isfinite(result).all()
            np.testing.assert_array_equal(result, expected[name])
        shapes = {}
        for (layer, _), shape in zip(program.layers, program.computed_shapes, strict=True):
            shapes.setdefault(layer.core.kind, []).append(shape)
        return shapes

    return check


def linear(net, x):
    return net.Add(net.MatMul(x, net.weight(WIDTH, WIDTH)), net.weight(WIDTH))


def norm(net, x):
    return net.LayerNormalization(x, net.weight(WIDTH), net.weight(WIDTH))


def attend(net, x, mask):
    def heads(order):
        return net.Transpose(net.Reshape(linear(net, x), [0, 0, HEADS, -1]), perm=order)

    scores = net.Add(net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), mask)
    mixed = net.MatMul(net.Softmax(scores, axis=-1), heads([0, 2, 1, 3]))
    return net.Add(x, linear(net, net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])))


def tokens(net, batch, length):
    return net.input("x", [batch, length, WIDTH]), net.input("mask", [batch, 1, length, length])


def test_pixels_that_no_window_reads(computed_shapes):
    net = Net()
    y = net.Conv(net.input("x", [2, 3, 11, 14]), net.weight(5, 3, 3, 3), pads=[1] * 4)
    graph = net.graph(net.MaxPool(y, kernel_shape=[3, 3], strides=[3, 3]))

    assert computed_shapes(graph, net.feed())["convolution"] == [(2, 5, 9, 12)]


@pytest.mark.parametrize("token", [0, 4, -1])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_head_on_one_token_needs_that_row_back_to_the_last_keys_and_values(computed_shapes, batch, token):
    net = Net()
    x, mask = tokens(net, batch, 9)
    y = norm(net, attend(net, norm(net, attend(net, x, mask)), mask))
    shapes = computed_shapes(net.graph(linear(net, net.Gather(y, np.array(token), axis=1))), net.feed())

    assert [shape[2] for shape in shapes["attention"]] == [9, 1]
    assert sorted(shape[1] for shape in shapes["matmul"][:-1]) == [1, 1, 9, 9, 9, 9, 9, 9]


def test_rows_that_another_output_holds_are_computed(computed_shapes):
    net = Net()
    y = norm(net, attend(net, *tokens(net, 2, 9)))
    shapes = computed_shapes(net.graph(linear(net, net.Gather(y, np.array(0), axis=1)), y), net.feed())

    assert shapes["attention"] == [(2, HEADS, 9, WIDTH // HEADS)]


@pytest.mark.parametrize("seed", range(NETWORKS))
def test_any_slices_of_any_views(computed_shapes, seed):
    net = Net(seed=seed)
    rng = net.random
    shape = [int(rng.integers(1, 5)), int(rng.integers(2, 20)), WIDTH]
    x, mask = tokens(net, *shape[:2])

    def joined(x):
        return net.Slice(net.Concat(linear(net, x), norm(net, x), axis=1), [1], [shape[1] + 1], [1])

    moves = [
        lambda x: attend(net, x, mask),
        lambda x: norm(net, x),
        lambda x: net.Add(x, net.Relu(linear(net, x))),
        lambda x: net.Reshape(linear(net, net.Reshape(x, [-1, WIDTH])), shape),
        lambda x: net.Transpose(linear(net, net.Transpose(x, perm=[1, 0, 2])), perm=[1, 0, 2]),
        lambda x: net.Mul(net.Slice(x, [-1], [-1000], [int(rng.integers(2))], [-1]), net.weight(*shape[1:])),
        lambda x: net.MatMul(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])), norm(net, x)),
        joined,
    ]
    tensors = [attend(net, x, mask)]
    for _ in range(4):
        tensors.append(moves[rng.integers(len(moves))](tensors[-1]))

    def sliced(x):
        sizes = shape if rng.random() < 0.7 else [shape[1], shape[0], WIDTH]
        axis, step = int(rng.integers(2)), int(rng.choice([1, 1, 2, -1]))
        start = int(rng.integers(sizes[axis]))
        end = start + 2 * step if start + 2 * step >= 0 else -1000
        return net.Tanh(net.Slice(net.Reshape(x, sizes), [start], [end], [axis], [step]))

    graph = net.graph(sliced(tensors[-1]), sliced(tensors[rng.integers(len(tensors))]))
    feed = {name: value.astype(F32) for name, value in net.feed().items()}
    if seed % 2:
        graph = apply_plan(graph, make_plan(graph, "int8", calibrate(graph, [feed], threads=1)))

    assert computed_shapes(graph, feed, 1 + seed % 3 // 2)


@pytest.mark.parametrize("schedule", ["layers", "bands"])
@pytest.mark.parametrize("axis", [0, 2])
def test_a_crop_between_convolutions(computed_shapes, axis, schedule):
    net = Net()
    y = net.Conv(net.input("x", [6, 8, 30, 30]), net.weight(8, 8, 3, 3), pads=[1] * 4)
    y = net.Add(y, net.Transpose(y, perm=[0, 1, 3, 2]))
    y = net.Conv(net.Slice(y, [2], [5], [axis]), net.weight(8, 8, 1, 1))
    graph = net.graph(net.Conv(y, net.weight(8, 8, 3, 3), pads=[1] * 4))

    assert any(shape[axis] == 3 for shape in computed_shapes(graph, net.feed(), 2, schedule)["elementwise"])
