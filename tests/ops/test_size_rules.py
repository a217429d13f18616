"""What exporters write must need one program for all sizes, and the edges of the rules must get their own."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from halfstep.layers.kinds import Segment
from halfstep.runtime.engine import compiler_of
from halfstep.runtime.file import read_engine_file
from tests.models import Net, run_onnxruntime
from tests.runtime.test_free_graphs import outcome, untuned_engine

SIZES = [(2, 6, 9), (1, 1, 1), (3, 17, 4), (1, 2, 35), (2, 7, 7)]
ONE = numpy_helper.from_array(np.ones(1, np.float32))


def size(n, x, axis):
    return n.Shape(x, start=axis, end=axis + 1)


def real(n, x):
    return n.Cast(x, to=TensorProto.FLOAT)


def to_a_multiple(n, x):
    amount = n.Sub(n.Mul(n.Div(n.Add(size(n, x, 3), 7), 8), 8), size(n, x, 3))
    return n.Pad(x, n.Concat([0] * 7, amount, axis=0))


def square_grid(n, x):
    area = n.Mul(size(n, x, 2), size(n, x, 2))
    side = n.Cast(n.Pow(real(n, area), 0.5), to=TensorProto.INT64)
    return n.Reshape(n.Neg(x), n.Concat([0, 0], n.Clip(side, 1), [-1], axis=0))


def across_channels(n, x):
    """Attention whose depth is the count of pixels."""
    rows = n.Reshape(x, [0, 0, -1])
    return n.MatMul(n.Softmax(n.Mul(n.MatMul(rows, n.Transpose(rows, perm=[0, 2, 1])), 0.1)), rows)


def deformable(n, x):
    value = n.Reshape(n.Transpose(x, perm=[0, 2, 3, 1]), [0, -1, 2, 2])
    at, weights = n.Sigmoid(n.input("at", ["batch", 3, 2, 1, 2, 2])), n.input("weights", ["batch", 3, 2, 1, 2])
    levels = n.Unsqueeze(n.Shape(x, start=2), [0])
    return n.MultiscaleDeformableAttnPlugin_TRT(value, levels, [0], at, weights, domain="trt")


ORDINARY = {
    "same padding": lambda n, x: n.Conv(x, n.weight(4, 4, 3, 3), strides=[2, 2], auto_pad="SAME_LOWER"),
    "ceil mode": lambda n, x: n.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
    "transposed": lambda n, x: n.ConvTranspose(x, n.weight(4, 4, 2, 2), strides=[2, 2]),
    "resize and back": lambda n, x: n.Resize(n.Resize(x, None, [1, 1, 1.7, 2], mode="linear"), None, None, n.Shape(x)),
    "padding to a multiple": to_a_multiple,
    "a sliced constant": lambda n, x: n.Add(x, n.Slice(n.weight(40), [0], size(n, x, 3))),
    "a causal mask": lambda n, x: n.Mul(x, n.Trilu(n.ConstantOfShape(n.Shape(x, start=2), value=ONE), upper=0)),
    "a product of one size": lambda n, x: n.Reshape(n.Neg(x), n.Concat(n.ReduceProd(size(n, x, 0)), [-1], axis=0)),
    "a square grid": square_grid,
    "attention across channels": across_channels,
    "deformable attention": deformable,
}


def served(make, all_sizes):
    """The programs of an engine, once it has done at each size what a program for that size alone does."""
    net = Net()
    file = read_engine_file(net.model(make(net, net.input("x", ["batch", 4, "height", "width"]))))
    engine, exact = untuned_engine(file, "cpu"), untuned_engine(file, "reference")
    for batch, height, width in all_sizes:
        feed = net.feed(batch=batch, height=height, width=width)
        results, expected = outcome(engine, feed), outcome(exact, feed)
        if isinstance(expected, str) or isinstance(results, str):
            assert results == expected
        else:
            for name, want in expected.items():
                np.testing.assert_allclose(results[name], want, 1e-5, 1e-5, strict=True)
    return compiler_of(engine).programs


@pytest.mark.parametrize("name", ORDINARY)
def test_one_native_program_serves_all_sizes(name):
    programs = served(ORDINARY[name], SIZES)

    assert len(programs.guarded) == 1 and not programs.exact
    assert not any(isinstance(layer.core, Segment) for layer, _ in programs.guarded[0].program.layers)


@pytest.mark.parametrize(
    ("make", "all_sizes"),
    [
        (lambda n, x: n.MaxPool(x, kernel_shape=[3, 1], strides=[3, 1]), [(1, 1, 2), (2, 2, 5), (3, 1, 7)]),
        (lambda n, x: n.Reshape(x, [0, 0, -1]), [(2, 0, 2), (3, 0, 5), (1, 0, 7)]),
        (lambda n, x: n.Range(5, n.Squeeze(size(n, x, 2)), 1), [(1, 2, 2), (1, 5, 2), (2, 3, 1)]),
    ],
    ids=["a window that overhangs its input", "an empty tensor", "an empty range"],
)
def test_one_program_serves_all_sizes_beyond_an_edge(make, all_sizes):
    programs = served(make, all_sizes)

    assert len(programs.guarded) == 1 and not programs.guarded[0].is_pinned


EDGES = {
    "a negative size": lambda n, x: n.Concat(n.ConstantOfShape(n.Sub(size(n, x, 2), 3)), n.Reshape(x, [-1]), axis=0),
    "a division by zero": lambda n, x: n.Mul(x, n.Div(1.0, real(n, n.Sub(size(n, x, 2), 2)))),
    "a huge whole float": lambda n, x: n.Add(x, n.Mul(real(n, size(n, x, 2)), -1e30)),
    "a pool with no window": lambda n, x: n.MaxPool(x, kernel_shape=[5, 1], strides=[2, 1]),
    "an index beyond a cut constant": lambda n, x: n.Gather(n.Slice(n.weight(9), [0], size(n, x, 2)), [2, 0, 1]),
    "a pair beyond an axis": lambda n, x: n.GatherND(n.Transpose(x, perm=[2, 3, 0, 1]), [[2, 0], [0, 1]]),
    "an empty constant": lambda n, x: n.Resize(n.ConstantOfShape(n.Sub(size(n, x, 2), 3)), None, None, [40]),
}


@pytest.mark.parametrize("name", EDGES)
def test_a_size_beyond_an_edge_does_not_pass_for_its_neighbour(name):
    served(EDGES[name], [(1, height, 2) for height in (3, 2, 4, 1, 5)])


def test_an_average_of_bytes_rounds_alike_where_one_window_covers_the_input():
    def make(n, x):
        def rounded(y):
            return n.DequantizeLinear(n.QuantizeLinear(y, 0.03, np.uint8(128)), 0.03, np.uint8(128))

        return rounded(n.AveragePool(rounded(x), kernel_shape=[2, 3]))

    served(make, [(2, 4, 4), (99, 2, 3)])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, np.bool_])
@pytest.mark.parametrize(("upper", "edge"), [(1, None), (0, -1), (1, 2), (0, "fed")])
def test_triangles(dtype, upper, edge):
    net = Net()
    edge = net.input("k", [], np.int64) if edge == "fed" else edge
    y = net.Trilu(net.input("x", [2, "rows", "columns"], dtype), edge, upper=upper)
    engine = untuned_engine(read_engine_file(net.model(y)), "cpu")

    for rows, columns in [(3, 5), (1, 1), (19, 2), (4, 40)]:
        feed = net.feed(rows=rows, columns=columns)
        np.testing.assert_array_equal(engine.run(feed)[y], run_onnxruntime(net.model(y), feed)[y], strict=True)
    assert [layer.core.kind for layer, _ in compiler_of(engine).programs.guarded[0].program.layers] == ["elementwise"]


@pytest.mark.parametrize("batch_dims", [0, 1])
def test_gathering_by_pairs_that_are_fed_checks_each_against_its_own_axis(batch_dims):
    net = Net()
    x = net.input("x", [*[2] * batch_dims, "rows", "columns", 3])
    y = net.GatherND(x, net.input("pairs", [2, 2], np.int64), batch_dims=batch_dims)
    engine = untuned_engine(read_engine_file(net.model(y)), "cpu", fallback=False)

    for rows, columns in [(3, 5), (2, 1), (7, 4)]:
        feed = net.feed(rows=rows, columns=columns) | {"pairs": np.array([[-rows, columns - 1], [rows - 1, -1]])}
        np.testing.assert_array_equal(engine.run(feed)[y], run_onnxruntime(net.model(y), feed)[y])
        for outside in ([0, columns], [1, -columns - 1], [rows, 0], [2**62, 0]):
            assert "index outside" in outcome(engine, feed | {"pairs": np.array([[0, 0], outside])})
