import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest

from halfstep.errors import DataError, ModelError
from halfstep.ir.feeds import check_feed
from halfstep.ir.onnx.proto import to_proto
from halfstep.ops.onnxruntime.session import Session, subgraph
from halfstep.ops.shapes import infer
from halfstep.passes.load import load_model
from tests.models import Net, relative_error, run_onnxruntime


def test_any_tensor_can_be_an_output_and_any_part_a_graph():
    net = Net()
    product = net.MatMul(net.input("x", ["n", 256]), net.weight(256, 256, name="w"))
    y = net.Add(product, net.input("other", [1]))
    graph, x = net.graph(y), net.feed()["x"]
    found = Session(graph, [product, "x", "w"]).run({"x": x})
    assert relative_error(found[product], found["x"] @ found["w"]) < 1e-5
    part = subgraph(graph, graph.nodes[1:], {product: np.float32}, [y], {"other": np.float32([2])})
    assert Session(part).run({product: np.float32([1, 2])})[y].tolist() == [3, 4]


def test_bfloat16_goes_in_and_out():
    net = Net()
    weight = net.random.standard_normal((300, 300)).astype(ml_dtypes.bfloat16)
    total = net.Add(net.Cast(net.input("x", [300], ml_dtypes.bfloat16), to=1), net.Cast(weight, to=1))
    y = net.Cast(total, to=onnx.TensorProto.BFLOAT16)
    feed = net.feed()
    actual = Session(net.graph(y)).run(feed)[y]
    assert actual.dtype == ml_dtypes.bfloat16
    assert np.array_equal(actual, feed["x"] + weight)


def test_integer_sums_do_not_saturate():
    net = Net()
    x = net.DequantizeLinear(net.input("x", [1, 64], np.uint8), 1.0, np.uint8(0))
    product = net.MatMul(x, net.DequantizeLinear(np.full((64, 16), 127, np.int8), 1.0, np.int8(0)))
    y = net.QuantizeLinear(product, 64.0 * 255, np.uint8(0))
    assert Session(net.graph(y)).run({"x": np.full((1, 64), 255, np.uint8)})[y].tolist() == [[127] * 16]


def test_sequences_optionals_and_strings():
    graph = load_model(
        onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (seq(float[n]) items, optional(float[1]) maybe, string[1] word)
          => (seq(float[n]) rest, bool has, string[1] two) {
            rest = SequenceErase(items)
            has = OptionalHasElement(maybe)
            two = StringConcat(word, word)
        }""")
    )
    feed = check_feed(graph.inputs, {"items": [np.float32([1]), np.float32([2, 3])], "word": ["ab"]})
    found = Session(graph).run(feed)
    assert (found["rest"], found["has"], found["two"]) == ([1], False, ["abab"])


def test_failures_are_ours_and_name_the_node(capfd):
    net = Net()
    with pytest.raises(ModelError, match="Nothing can run node 'culprit'"):
        Session(net.graph(net.Det(net.input("x", [2, 2], np.complex64), name="culprit")))
    net = Net()
    session = Session(net.graph(net.Gather([1.0], net.input("x", [1], np.int64), name="lookup")))
    with pytest.raises(DataError, match="lookup"):
        session.run({"x": np.array([5])})
    assert capfd.readouterr() == ("", "")


def sample_by_definition(value, sizes, starts, locations, weights):
    result = np.zeros((*weights.shape[:3], value.shape[3]))
    for n, q, m, level, p in np.ndindex(weights.shape):
        height, width = sizes[level]
        x, y = locations[n, q, m, level, p] * (width, height) - 0.5
        for row, column in np.ndindex(height, width):
            share = max(0, 1 - abs(row - y)) * max(0, 1 - abs(column - x)) * weights[n, q, m, level, p]
            result[n, q, m] += share * value[n, starts[level] + row * width + column, m]
    return result


@pytest.mark.parametrize("domain", ["nvidia", ""])
def test_the_deformable_attention_plugin_stays_one_node_and_runs_anywhere(domain):
    net, sizes, starts = Net(opset=12), np.int32([[3, 4], [2, 1]]), np.int32([0, 12])
    inputs = (
        net.input("v", ["n", 14, 2, 3]),
        sizes,
        starts,
        net.input("l", ["n", 5, 2, 2, 4, 2]),
        net.input("w", ["n", 5, 2, 2, 4]),
    )
    y = net.MultiscaleDeformableAttnPlugin_TRT(*inputs, domain=domain, version="1", namespace="")
    feed = net.feed()
    feed["l"] = feed["l"] * 0.4 + 0.5
    model = to_proto(net.graph(y))
    onnx.checker.check_model(model, full_check=True)
    graph = load_model(model)
    assert [node.op for node in graph.nodes] == ["MultiscaleDeformableAttnPlugin_TRT"]
    assert infer(graph, {name: value.shape for name, value in feed.items()}).types[y].shape == (2, 5, 2, 3)
    expected = sample_by_definition(feed["v"], sizes, starts, feed["l"], feed["w"])
    for outputs in (Session(graph).run(feed), run_onnxruntime(model, feed)):
        assert relative_error(outputs[y], expected) < 1e-5


def test_a_float16_recurrent_model_does_not_crash_the_optimiser():
    net = Net()

    def weight(*shape):
        return net.random.normal(0, 0.2, shape).astype(np.float16)

    embedded = net.Transpose(net.Gather(weight(20, 16), net.input("x", ["n", "length"], np.int64)), perm=[0, 2, 1])
    mixed = net.Transpose(net.Relu(net.Conv(embedded, weight(16, 16, 3), weight(16), pads=[1, 1])), perm=[2, 0, 1])
    states = net.Squeeze(net.LSTM(mixed, weight(1, 48, 16), weight(1, 48, 12), hidden_size=12), [1])
    scores = net.Add(net.MatMul(net.Transpose(states, perm=[1, 0, 2]), weight(12, 7)), weight(7))
    y = net.Cast(net.LogSoftmax(scores), to=1)
    graph, feed = net.graph(y), {"x": np.arange(10).reshape(2, 5)}

    np.testing.assert_allclose(Session(graph).run(feed)[y], Session(graph, optimize=False).run(feed)[y], atol=0.01)


@pytest.mark.parametrize(("size", "stride"), [("length", 1), (9, 2), (10, 3)])
@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_a_dilated_pool_is_padded_for_its_whole_window(size, stride, mode):
    net = Net()
    x = net.input("x", [1, 2, size])
    graph = net.graph(net.MaxPool(x, kernel_shape=[3], dilations=[2], strides=[stride], auto_pad=mode))
    feed = net.feed(length=7)
    length = feed["x"].shape[2]
    count = -(-length // stride)
    total = (count - 1) * stride + 5 - length
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    padded = np.pad(feed["x"], [(0, 0), (0, 0), (before, total - before)], constant_values=-np.inf)
    expected = np.stack([padded[..., at * stride : at * stride + 5 : 2].max(axis=2) for at in range(count)], axis=2)
    (got,) = Session(graph, threads=1).run(feed).values()
    np.testing.assert_array_equal(got, expected)
