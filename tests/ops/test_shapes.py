import numpy as np
import pytest

from halfstep.errors import DataError, ModelError
from halfstep.ops.onnxruntime.session import Session
from halfstep.ops.shapes import default_shapes, infer
from tests.models import Net, run_onnxruntime


def test_shape_and_mask_arithmetic_is_evaluated():
    net = Net()
    x = net.input("x", ["n", "length", 4])
    length = net.Gather(net.Shape(x), 1)
    square = net.Concat(*[net.Unsqueeze(length, [0])] * 2, axis=0)
    mask = net.Where(
        net.Equal(net.Trilu(net.ConstantOfShape(square)), 0.0), net.Cast(net.Range(0, length, 1), to=1), -1.0
    )
    only_in_onnxruntime = net.Softplus(mask)
    y = net.MatMul(only_in_onnxruntime, x)
    graph = net.graph(y)
    for size in (3, 5):
        found, feed = infer(graph, {"x": (2, size, 4)}), net.feed(length=size)
        assert found.types[y] == (np.float32, (2, size, 4))
        assert y not in found.values
        for name, value in Session(graph, [mask, only_in_onnxruntime]).run(feed).items():
            assert np.array_equal(found.values[name], value)


@pytest.mark.parametrize(
    "build",
    [
        lambda net, x: net.Resize(
            x, None, None, [2, 5], coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        ),
        lambda net, x: net.Softmax(net.LayerNormalization(x, net.weight(7), net.weight(7)), axis=0),
        lambda net, x: net.LayerNormalization(x, net.weight(7), outputs=2)[1],
        lambda net, x: net.Div(net.Cast(net.Mul(x, 9.0), to=7), -2),
        lambda net, x: net.Mod(net.Cast(net.Mul(x, 9.0), to=7), -4),
        lambda net, x: net.Split(x, axis=1, num_outputs=3, outputs=3)[2],
        lambda net, x: net.ScatterND(x, [[2], [0]], net.Slice(x, [0], [2])),
        lambda net, x: net.GatherElements(x, [[-1, 0]], axis=1),
        lambda net, x: net.CumSum(x, 1, reverse=1),
        lambda net, x: net.QuantizeLinear(x, [0.1, 0.01, 0.5], np.int8([3, 0, -9]), axis=0),
    ],
)
def test_constants_fold_to_what_onnx_runtime_computes(build):
    net = Net()
    y = build(net, net.Mul(net.weight(3, 7), 2.0))
    expected = run_onnxruntime(net.model(y), {})[y]
    np.testing.assert_allclose(net.graph(y).constants[y], expected, rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda net, x: net.MaxPool(x, kernel_shape=[2, 2], strides=[3, 3], pads=[1, 1, 1, 1], ceil_mode=1),
        lambda net, x: net.AveragePool(x, kernel_shape=[3, 1], strides=[2, 2], ceil_mode=1),
        lambda net, x: net.Resize(x, None, [1.0, 1.0, 0.7, 2.3]),
        lambda net, x: net.Slice(x, [-100], [-200], [2], [-1]),
        lambda net, x: net.Slice(x, [-1], [2**63 - 1], [3], [-2]),
        lambda net, x: net.ConvTranspose(x, net.weight(2, 1, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
        lambda net, x: net.ConvTranspose(x, net.weight(2, 1, 1, 1), strides=[3, 2], auto_pad="SAME_LOWER"),
        lambda net, x: net.Conv(x, net.weight(2, 2, 2, 3), strides=[2, 3], auto_pad="SAME_LOWER"),
    ],
)
def test_edge_cases_have_the_shapes_that_onnx_runtime_gives(build):
    net = Net()
    y = build(net, net.input("x", [1, 2, "h", "w"]))
    graph = net.graph(y)
    session = Session(graph, threads=1)
    for size in range(4, 13):
        feed = net.feed(h=size, w=size + 6)
        assert infer(graph, {"x": feed["x"].shape}).types[y].shape == session.run(feed)[y].shape


@pytest.mark.parametrize(
    "build",
    [
        lambda net, x: net.Reshape(x, [7, 2], name="culprit"),
        lambda net, x: net.Reshape(x, [-1, 7], name="culprit"),
        lambda net, x: net.Add(x, net.weight(4), name="culprit"),
        lambda net, x: net.MatMul(x, net.weight(4, 2), name="culprit"),
        lambda net, x: net.Gemm(net.Flatten(x), net.weight(4, 2), name="culprit"),
        lambda net, x: net.Conv(x, net.weight(1, 2, 1), name="culprit"),
        lambda net, x: net.Conv(x, net.weight(1, 3, 6), strides=[4], name="culprit"),
        lambda net, x: net.Gather([1.0, 2.0], net.Shape(x), name="culprit"),
    ],
)
def test_shapes_that_do_not_fit_name_the_node(build):
    net = Net()
    graph = net.graph(build(net, net.input("x", ["a", "b", "c"])))
    with pytest.raises(DataError, match=r"x 2x3x5.*'culprit'"):
        infer(graph, {"x": (2, 3, 5)})


def test_a_node_with_wrong_types_is_the_models_fault():
    net = Net()
    graph = net.graph(net.Add(net.input("x", [2]), [1, 2], name="culprit"))
    with pytest.raises(ModelError, match="'culprit'"):
        infer(graph, {"x": (2,)})


def test_shapes_that_depend_on_data_are_absent():
    net = Net()
    indices = net.Neg(net.NonZero(net.input("x", [4])))
    found = infer(net.graph(indices), {"x": (4,)})
    assert indices not in found.types
    assert found.dtypes[indices] == np.int64


def test_large_narrow_weights_are_not_widened():
    net = Net()
    weight = net.DequantizeLinear(np.ones((64, 64), np.int8), 0.5)
    bias = net.DequantizeLinear(np.ones(64, np.int32), 0.25)
    found = infer(net.graph(net.Gemm(net.input("x", [1, 64]), net.Neg(weight), bias)), {"x": (1, 64)})
    assert not [name for name, value in found.values.items() if value.ndim == 2 and value.dtype == np.float32]
    assert found.values[bias].tolist() == [0.25] * 64


@pytest.mark.parametrize(("kernel", "size"), [(1, 1), (4, 64), (400, 1024), (2000, 1)])
def test_default_shapes_grow_until_the_model_takes_them(kernel, size):
    net = Net()
    graph = net.graph(net.Conv(net.input("x", ["n", 1, "time"]), net.weight(2, 1, kernel)))
    assert default_shapes(graph) == {"x": (1, 1, size)}


def test_default_shapes_are_tied_by_name():
    net = Net()
    graph = net.graph(net.input("a", ["n", 3]), net.input("b", ["n", "m"]))
    assert default_shapes(graph, {}) == {"a": (1, 3), "b": (1, 1)}
    assert default_shapes(graph, {"a": (5, 3)}) == {"a": (5, 3), "b": (5, 1)}
    for given, message in [({"c": (1,)}, "no input named 'c'"), ({"a": (5, 4)}, "takes nx3")]:
        with pytest.raises(DataError, match=message):
            default_shapes(graph, given)
