"""Raised opsets and written-out quantised operators, against ONNX Runtime on the model as it was."""

import numpy as np
import pytest

from halfstep.errors import DataError, ModelError
from tests.engines import engine_of
from tests.models import Net, run_onnxruntime


@pytest.mark.parametrize("scales", [(0.5, 0.375), (2, 0.6), (1.5, 3)])
@pytest.mark.parametrize("source", ["constant", "folded", "shape", "input"])
def test_an_old_nearest_resize_rounds_by_each_axis_scale(scales, source):
    net, scales = Net(opset=10), np.float32([1, 1, *scales])
    x = net.input("x", [1, 1, "height", 8])
    if source == "shape":
        sizes = net.Cast(net.Shape(x), to=1)
        given = net.Div(net.Mul(sizes, scales), sizes)
    elif source == "input":
        given = net.input("scales", [4])
    else:
        given = net.Div(scales * 2, 2.0) if source == "folded" else scales
    y = net.Resize(x, given, mode="nearest")
    feed = net.feed(height=4) | ({"scales": scales} if source == "input" else {})
    np.testing.assert_array_equal(engine_of(net.model(y)).run(feed)[y], run_onnxruntime(net.model(y), feed)[y])
    graph = net.graph(y)
    assert graph.opsets[""] == 21
    if source in ("constant", "folded"):
        assert len(graph.nodes) == 1 + (scales.min() < 1 < scales.max())


@pytest.mark.parametrize("size", [5, 6, 7, "free"])
@pytest.mark.parametrize(("stride", "pads"), [(2, [1, 1, 1, 1]), (3, [0, 1, 2, 0]), (3, [0, 0, 0, 0])])
def test_a_quantised_pool_counts_its_overhang(size, stride, pads):
    net, encoding = Net(opset=13), (0.05, np.uint8(3))
    window = {"kernel_shape": [3, 3], "strides": [stride] * 2, "pads": pads, "ceil_mode": 1, "count_include_pad": 1}
    x = net.input("x", [1, 2, size, size], np.uint8)
    y = net.QLinearAveragePool(x, *encoding, *encoding, domain="com.microsoft", **window)
    feed = {"x": net.feed(free=6)["x"] * 40 + 100}
    found, expected = engine_of(net.model(y)).run(feed)[y], run_onnxruntime(net.model(y), feed)[y]
    np.testing.assert_allclose(found.astype(int), expected.astype(int), atol=1, strict=True)


def test_an_old_dropouts_mask_has_the_type_of_its_data():
    net = Net(opset=9)
    y = net.Mul(*net.Dropout(net.input("x", [3]), outputs=2))
    feed = net.feed()
    np.testing.assert_array_equal(engine_of(net.model(y)).run(feed)[y], feed["x"])


@pytest.mark.parametrize(
    "fault",
    [
        lambda net, x: net.Resize(x, None, np.float64([1, 1, 2, 2]).astype(np.float16), name="culprit"),
        lambda net, x: net.Resize(x, None, [2.0, 2.0], name="culprit"),
        lambda net, x: net.Reshape(x, np.int32([-1, 4]), name="culprit"),
        lambda net, x: net.Reshape(x, [-1, -1], name="culprit"),
        lambda net, x: net.Transpose(x, perm=[0, 1, 2, 7], name="culprit"),
        lambda net, x: net.Conv(x, net.weight(4, 3, 1, 1), name="culprit"),
        lambda net, x: net.MaxPool(x, kernel_shape=[1, 1], strides=[1], name="culprit"),
        lambda net, x: net.Add(x, np.int64(1), name="culprit"),
    ],
)
def test_a_node_that_no_shapes_could_mend_is_blamed_itself(fault):
    net = Net()
    y = fault(net, net.input("x", ["n", 2, "height", 4]))
    with pytest.raises(ModelError, match=r"'culprit' .* is not valid") as caught:
        engine_of(net.model(y)).run(net.feed())
    assert "--shapes" not in str(caught.value)


def test_shapes_are_blamed_where_others_would_do():
    net = Net()
    y = net.Add(net.input("x", ["n"]), np.ones(3, np.float32))
    with pytest.raises(DataError, match="--shapes"):
        engine_of(net.model(y)).run(net.feed(n=2))
