import numpy as np
import pytest

import halfstep
from halfstep.arguments.data import open_data
from halfstep.data import independence
from halfstep.data.batching import batching_by_shapes
from halfstep.data.dataset import run_dataset
from halfstep.errors import DataError
from halfstep.ops.batch_axes import trace_batch
from halfstep.passes.load import load_model
from tests.models import Net, run_onnxruntime


def run(model, data, batch=None):
    return halfstep.run(model, data, batch=batch, device="reference", threads=1)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


def lstm(time, batch):
    net = Net()
    x, state = net.input("x", [time, batch, 3]), net.input("h", [1, batch, 2])
    weights = net.weight(1, 8, 3), net.weight(1, 8, 2)
    return net, net.model(*net.LSTM(x, *weights, None, None, state, hidden_size=2, outputs=["y", "last"]))


@pytest.mark.parametrize("batch", [None, 2, 5])
@pytest.mark.parametrize("dims", [("a", "b"), ("batch", "time"), (5, "b"), (5, 5), ("a", 5)])
def test_a_time_major_sequence_whatever_its_axes_are_called(dims, batch):
    net, model = lstm(*dims)
    feed = net.feed(**dict.fromkeys(map(str, dims), 5))
    expected, result = run_onnxruntime(model, feed), run(model, feed, batch)
    assert result.samples == 5
    close(result.outputs["y"], np.moveaxis(expected["y"], 2, 0))
    close(result.outputs["last"], np.moveaxis(expected["last"], 1, 0))


def test_made_up_inputs_get_the_same_axis():
    graph = load_model(lstm("batch", "time")[1])
    assert batching_by_shapes(graph, {"x": (1, 1, 3), "h": (1, 1, 2)}).axes == {"x": 1, "h": 1}


def along_first_axis(net, x):
    frames = net.Unsqueeze(net.Transpose(x), [0])
    return net.Transpose(net.Squeeze(net.Conv(frames, net.weight(4, 4, 2), dilations=[5], pads=[5, 0]), [0]))


MIXING = {
    "softmax": lambda net, x: net.Softmax(x, axis=0),
    "centred": lambda net, x: net.Sub(x, net.ReduceMean(x, [0])),
    "faint": lambda net, x: net.Add(net.Add(x, 100.0), net.Mul(net.ReduceMean(x, [0]), 0.05)),
    "pooled": lambda net, x: net.ReduceMax(x, [0], keepdims=0),
    "attention": lambda net, x: net.MatMul(net.MatMul(x, net.Transpose(x)), x),
    "reversed": lambda net, x: net.Slice(x, [-1], [-99], [0], [-1]),
    "shifted": lambda net, x: net.Pad(x, [1, 0, -1, 0]),
    "delayed": lambda net, x: net.Add(x, net.Slice(net.Pad(x, [5, 0, 0, 0]), [0], [-5])),
    "delayed by a history": lambda net, x: net.Add(
        x, net.Slice(net.Concat(np.zeros((5, 4), np.float32), x, axis=0), [0], net.Shape(x, end=1))
    ),
    "rolled": lambda net, x: net.Concat(net.Slice(x, [-5], [2**62]), net.Slice(x, [0], [-5]), axis=0),
    "running sum": lambda net, x: net.CumSum(x, 0),
    "size": lambda net, x: net.Div(x, net.Cast(net.Shape(x, end=1), to=1)),
    "places": lambda net, x: net.Add(x, net.Slice(net.weight(9, 4), [0], net.Shape(x, end=1))),
    "folded": lambda net, x: net.Transpose(net.Reshape(x, [4, -1])),
    "indices": lambda net, x: net.NonZero(net.Relu(x)),
    "distant frames": along_first_axis,
}


@pytest.mark.parametrize("rows", ["batch", 7])
@pytest.mark.parametrize("kind", MIXING)
def test_a_feed_runs_whole_if_its_rows_affect_one_another(kind, rows):
    net = Net()
    model = net.model(y := MIXING[kind](net, net.input("x", [rows, 4])))
    feed = net.feed(batch=7)
    expected = run_onnxruntime(model, feed)[y]
    close(run(model, feed, batch=2).outputs[y].reshape(expected.shape), expected)


@pytest.mark.parametrize("dims", [("n", "features"), ("n", 3, 4), ("n", 3, "height", "width")])
def test_channels_and_pixels_are_no_batch_for_being_independent(dims):
    net = Net()
    model, feed = net.model(y := MIXING["centred"](net, net.input("x", dims))), net.feed(n=7)
    close(run(model, feed).outputs[y][0], run_onnxruntime(model, feed)[y])


def test_labels_for_rows_that_affect_one_another():
    net = Net()
    graph = net.graph(MIXING["centred"](net, net.input("x", ["n", 4])))
    data = open_data(net.feed(n=7), graph, labels=[0] * 7)
    assert [each.count for each in data.batches(2)] == [7]
    with pytest.raises(DataError, match="each feed must run whole"):
        open_data([net.feed(n=3), net.feed(n=4)], graph, labels=[0] * 7)


def test_a_graphs_nodes_are_not_samples():
    net = Net()
    model = net.model(y := net.MatMul(net.input("edges", ["n", "n"]), net.input("x", ["n", 4])))
    feeds = [net.feed(n=5), net.feed(n=5)]
    close(run(model, feeds, batch=2).outputs[y], np.stack([run_onnxruntime(model, each)[y] for each in feeds]))


@pytest.mark.parametrize("rows", [5, 6])
def test_an_input_that_all_samples_share(rows):
    net = Net()
    model = net.model(y := net.Gemm(net.input("x", ["n", 4]), net.input("table", ["m", 4]), transB=1))
    feed = net.feed(n=5, m=rows)
    close(run(model, feed, batch=2).outputs[y], run_onnxruntime(model, feed)[y])


def test_inputs_that_must_have_as_many_samples():
    net = Net()
    model = net.model(net.Add(net.input("a", ["n", 4]), net.input("b", ["m", 4])))
    with pytest.raises(DataError, match="3 for 'a', 2 for 'b'"):
        run(model, net.feed(n=3, m=2))


@pytest.mark.parametrize("batch", [None, 2, 3])
def test_outputs_are_laid_out_alike_at_every_batch(batch):
    net = Net()
    x = net.input("x", ["n", 3, 2])
    outputs = net.Transpose(x, perm=[1, 2, 0]), net.Reshape(x, [-1, 2]), net.Identity(np.ones((1, 3), np.float32))
    feed = net.feed(n=5)
    last, merged, table = run(net.model(*outputs), feed, batch).outputs.values()
    close(last, feed["x"])
    close(merged, feed["x"])
    assert len(table) == 5


@pytest.mark.parametrize("model_batch", [1, "n"])
@pytest.mark.parametrize("counts", [(1, 1, 1), (0, 1, 0), (2, 1, 3)])
def test_a_list_of_detections_keeps_its_axis(model_batch, counts):
    net = Net()
    rows = net.Reshape(net.input("x", [model_batch, 3, 6]), [-1, 6])
    model = net.model(net.Compress(rows, net.Greater(net.Gather(rows, 4, axis=1), 0.0), axis=0, outputs=["found"]))
    x = np.float32([np.outer(np.arange(3) < count, np.arange(6) + sample) for sample, count in enumerate(counts)])
    results = run_dataset(lambda feed: run_onnxruntime(model, feed), open_data(x, load_model(model)), batch=3)
    found = [row for _, outputs in results for row in outputs["found"]]
    np.testing.assert_equal(found, [each[:count] for each, count in zip(x, counts, strict=True)])


def test_shapes_alone_settle_attention_with_merged_heads(monkeypatch):
    monkeypatch.delattr(independence, "Session")
    net = Net()
    x = net.input("x", ["n", 5, 4])
    heads = net.Transpose(net.Reshape(net.Transpose(x, perm=[1, 0, 2]), [5, -1, 2]), perm=[1, 0, 2])
    mixed = net.MatMul(net.Softmax(net.MatMul(heads, net.Transpose(heads, perm=[0, 2, 1]))), heads)
    graph = net.graph(y := net.Reshape(net.Transpose(mixed, perm=[1, 0, 2]), [5, -1, 4]))
    batching = open_data(net.feed(n=4), graph).batching
    assert (batching.axes, batching.outputs) == ({"x": 0}, {y: 1})


@pytest.mark.parametrize(("step", "is_apart"), [(3, True), (2, False)])
def test_shapes_follow_a_gather_from_a_flattened_batch(step, is_apart):
    net = Net()
    x = net.input("x", ["n", 3])
    starts = net.Mul(net.Range(0, net.Squeeze(net.Shape(x, end=1)), 1), step)
    graph = net.graph(net.Gather(net.Reshape(x, [-1]), net.Add(net.Unsqueeze(starts, [1]), [2, 0])))
    assert (trace_batch(graph, {"x": (1, 3)}, {"x": 0}).outputs is not None) == is_apart


def places(net, x):
    return net.Range(0, net.Squeeze(net.Shape(x, end=1)), 1)


def row_and_column(net, rows):
    rows = net.Unsqueeze(rows, [1])
    return net.Concat(rows, net.Expand(np.int64([2]), net.Shape(rows)), axis=1)


def own_cells(net, x, change=lambda rows: rows):
    return net.GatherND(x, row_and_column(net, change(places(net, x))))


APART = {
    "own cells": own_cells,
    "filled": lambda net, x: net.Add(x, net.ConstantOfShape(net.Shape(x))),
    "sliced to the end": lambda net, x: net.Slice(x, [0, 1], [2**63 - 1, 3], [0, 1]),
    "sliced to its size": lambda net, x: net.Slice(x, [0, 1], net.Shape(x)),
    "squeezed": lambda net, x: net.Squeeze(net.Unsqueeze(x, [1])),
    "sizes in INT32": lambda net, x: net.Reshape(
        x, net.Cast(net.Mul(net.Cast(net.Shape(x), to=6), np.int32([1, 1])), to=7)
    ),
}
ONLY_SEEM_APART = {
    "the first three cells": lambda net, x: own_cells(net, x, lambda rows: net.Mod(rows, 3)),
    "the first sample's cells": lambda net, x: own_cells(net, x, lambda rows: net.Mul(rows, 0)),
    "late rows masked": lambda net, x: net.Where(net.Unsqueeze(net.Less(places(net, x), 50), [1]), x, 0.0),
    "large batches scaled": lambda net, x: net.Mul(x, net.Cast(net.Greater(net.Shape(x, end=1), 50), to=1)),
    "the first 50 rows": lambda net, x: net.Slice(x, [0], [50]),
    "the last 50 rows": lambda net, x: net.Slice(x, [-50], [2**63 - 1]),
    "numbered": places,
    "places of maxima": lambda net, x: net.MaxPool(net.Unsqueeze(x, [1]), kernel_shape=[2], outputs=["y", "at"])[1],
    "written in one row": lambda net, x: net.ScatterElements(x, np.int64([[0]]), np.float32([[9]]), axis=1),
}


@pytest.mark.parametrize("kind", APART | ONLY_SEEM_APART | MIXING)
def test_a_proof_holds_for_a_batch_of_any_size(kind):
    net = Net()
    graph = net.graph(y := (APART | ONLY_SEEM_APART | MIXING)[kind](net, net.input("x", ["n", 4])))
    assert trace_batch(graph, {"x": (1, 4)}, {"x": 0}).outputs == ({y: 0} if kind in APART else None)


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("width", [4, 2**24])
def test_a_batch_that_a_constant_holds_has_no_proof(rows, width):
    net = Net()
    graph = net.graph(net.Reshape(net.input("x", ["n", width]), [rows, width]))
    assert trace_batch(graph, {"x": (1, width)}, {"x": 0}).outputs is None


def test_runs_settle_a_model_that_takes_only_so_many_rows():
    net = Net()
    x = net.input("x", ["n", 4])
    model = net.model(y := net.Add(x, net.Slice(np.ones((8, 4), np.float32), [0], net.Shape(x, end=1))))
    feed = net.feed(n=20)
    close(run(model, feed, batch=4).outputs[y], feed["x"] + 1)


def test_data_overrides_an_inputs_default():
    net = Net()
    net.constant(2.0, net.input("gain", []))
    model = net.model(y := net.Mul(net.input("x", ["n", 4]), "gain"))
    x = np.ones((3, 4), np.float32)
    close(run(model, {"x": x}, batch=2).outputs[y], 2 * x)
    close(run(model, {"x": x, "gain": np.float32(5)}, batch=2).outputs[y], 5 * x)


@pytest.mark.parametrize("rows", ["n", 2])
def test_runs_settle_an_output_of_strings(rows):
    net = Net()
    classes = net.ArgMax(net.input("x", [rows, 2]), axis=1, keepdims=0)
    net.opsets["ai.onnx.ml"] = 2
    y = net.LabelEncoder(classes, keys_int64s=[0, 1], values_strings=["cat", "dog"], domain="ai.onnx.ml")
    x = np.float32([[1, 0], [0, 1], [0, 1]])
    assert run(net.model(y), x, batch=2).outputs[y].tolist() == ["cat", "dog", "dog"]


def test_runs_settle_a_fixed_batch_that_the_model_spells_out():
    net = Net()
    model = net.model(y := net.Transpose(net.Reshape(net.input("x", [4, 2, 2]), [4, 4])))
    x = np.arange(24, dtype=np.float32).reshape(6, 2, 2)
    close(run(model, x).outputs[y], x.reshape(6, 4))


ONE_ROW = {
    "reshaped": lambda net, x: net.Reshape(x, [1, 4]),
    "flattened": lambda net, x: net.Reshape(x, [1, -1]),
    "first row": lambda net, x: net.Gather(x, np.int64(0)),
    "first rows": lambda net, x: net.Slice(x, [0], [1]),
}


@pytest.mark.parametrize("batch", [None, 4])
@pytest.mark.parametrize("kind", ONE_ROW)
def test_a_free_batch_that_the_model_holds_at_one(kind, batch):
    net, weight = Net(), np.arange(12, dtype=np.float32).reshape(4, 3) % 5
    model = net.model(net.MatMul(ONE_ROW[kind](net, net.input("x", ["n", 4])), weight, outputs=["y"]))
    feed = net.feed(n=7)
    close(run(model, feed, batch).outputs["y"], feed["x"] @ weight)
    data = {**feed, "labels": (feed["x"] @ weight).argmax(axis=1)}
    assert halfstep.eval(model, data=data, batch=batch, device="reference").engines[0].metrics["top1"] == 100


def test_a_sequence_that_fits_one_table_runs_whole_though_one_row_would_broadcast():
    net, table = Net(), np.arange(28, dtype=np.float32).reshape(7, 4)
    model = net.model(net.Add(net.input("x", ["n", 4]), table, outputs=["y"]))
    feed = net.feed(n=7)
    close(run(model, feed).outputs["y"][0], feed["x"] + table)
