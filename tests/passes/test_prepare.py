import math

import numpy as np
import onnx
import onnx.parser
import pytest

from halfstep.ir.onnx.proto import to_proto
from halfstep.ops.onnxruntime.session import Session
from halfstep.ops.shapes import infer
from halfstep.passes.load import load_model
from tests.models import Net, relative_error, run_onnxruntime

MICROSOFT = "com.microsoft"


def prepared(net, *outputs, tolerance=1e-5, **sizes):
    """The prepared graph, once it is seen to be valid and to compute what the model does."""
    model, feed = net.model(*outputs), net.feed(**sizes)
    graph = load_model(model)
    if all(spec.shape is not None for spec in graph.outputs):
        onnx.checker.check_model(to_proto(graph), full_check=True)
    assert len({node.name for node in graph.nodes}) == len(graph.nodes)
    actual = Session(graph, threads=1, optimize=False).run(feed)
    types = infer(graph, {name: value.shape for name, value in feed.items()}).types
    for name, expected in run_onnxruntime(model, feed).items():
        assert relative_error(actual[name], expected) <= tolerance
        assert types[name] == (expected.dtype, expected.shape)
    return graph


def ops(graph):
    return [node.op for node in graph.nodes]


def batch_norm(net, x, channels, **options):
    variance = net.random.uniform(0.5, 2, channels).astype(np.float32)
    return net.BatchNormalization(x, *(net.weight(channels) for _ in range(3)), variance, **options)


OLD_FORMS = {
    "clip": (7, lambda net, x: net.Clip(x, min=-0.5)),
    "slice": (9, lambda net, x: net.Slice(x, starts=[1], ends=[-1], axes=[2])),
    "pad": (9, lambda net, x: net.Pad(x, pads=[0, 0, 1, 2, 0, 0, 3, 0], value=2.0)),
    "top_k": (9, lambda net, x: net.TopK(x, k=2, outputs=2)[0]),
    "upsample_7": (7, lambda net, x: net.Upsample(x, scales=[1.0, 1.0, 2.0, 1.5])),
    "upsample_9": (9, lambda net, x: net.Upsample(x, [1.0, 1.0, 2.0, 3.0], mode="linear")),
    "enlarge": (10, lambda net, x: net.Resize(x, [1.0, 1.0, 1.7, 2.0])),
    "shrink": (10, lambda net, x: net.Resize(x, [1.0, 1.0, 0.6, 0.7])),
    "resize_sizes": (11, lambda net, x: net.Resize(x, np.float32([]), np.float32([]), [2, 4, 7, 7])),
    "softmax": (11, lambda net, x: net.Softmax(x, axis=2)),
    "log_softmax": (11, lambda net, x: net.LogSoftmax(x)),
    "split": (11, lambda net, x: net.Split(x, axis=1, outputs=2)[1]),
    "split_sizes": (11, lambda net, x: net.Split(x, axis=1, split=[1, 3], outputs=2)[1]),
    "reductions": (12, lambda net, x: net.ReduceMax(net.ReduceSum(x, axes=[1]), axes=[-1], keepdims=0)),
    "squeeze": (12, lambda net, x: net.Squeeze(net.Unsqueeze(x, axes=[0, 2]), axes=[0])),
    "scatter": (9, lambda net, x: net.Scatter(x, [[[[1]]]], [[[[7.0]]]])),
    "dropout": (7, lambda net, x: net.Relu(net.Dropout(x, ratio=0.5, outputs=2)[0])),
    "batch_norm": (7, lambda net, x: batch_norm(net, x, 4, spatial=1)),
    "grid_sample": (16, lambda net, x: net.GridSample(x, net.input("grid", [2, 3, 3, 2]), mode="bilinear")),
    "roi_align": (10, lambda net, x: net.RoiAlign(x, [[0.0, 1.0, 4.0, 3.0]], [1], output_height=2)),
    "dft": (17, lambda net, x: net.DFT(net.Unsqueeze(x, [-1]))),
}


@pytest.mark.parametrize("form", OLD_FORMS)
def test_raising_the_opset_keeps_meaning_and_names(form):
    opset, build = OLD_FORMS[form]
    net = Net(opset)
    graph = prepared(net, build(net, net.input("x", ["n", 4, 5, 10])))
    assert graph.opsets[""] == 21
    assert {node.name for node in net.nodes if node.op_type != "Dropout"} <= {node.name for node in graph.nodes}


def test_an_opset_is_kept_if_raising_would_change_the_meaning():
    net, each_value = Net(opset=7), np.full((2, 3), 0.5, np.float32)
    y = net.BatchNormalization(net.input("x", [1, 2, 3]), *[each_value] * 4, spatial=0)
    assert prepared(net, y).opsets[""] == 7


def test_onnxs_default_opset_is_lowered_to_one_that_runs():
    net = Net(opset=onnx.defs.onnx_opset_version())
    y = net.Relu(net.input("x", [2]))
    assert Session(net.graph(y)).run({"x": np.float32([-1, 1])})[y].tolist() == [0, 1]


@pytest.mark.parametrize(("shape", "axis"), [(["n", 10], 1), (["n", "m", 3], 2), ([2, 5, 3], 2), (["n", 6, 1, 1], 1)])
def test_an_old_softmax_on_one_axis_stays_one_node(shape, axis):
    net = Net(opset=11)
    assert ops(prepared(net, net.Softmax(net.input("x", shape), axis=axis))) == ["Softmax"]


@pytest.mark.parametrize("layer", ["conv", "transposed", "gemm", "gemm_t"])
def test_norms_scales_and_shifts_fold_into_the_layer(layer):
    net = Net()
    x = net.input("x", ["n", 4] if "gemm" in layer else ["n", 4, 5, 5])
    y = {
        "conv": lambda: net.Conv(x, net.weight(6, 2, 3, 3), group=2, name="layer"),
        "transposed": lambda: net.ConvTranspose(x, net.weight(4, 3, 2, 2), net.weight(6), group=2, name="layer"),
        "gemm": lambda: net.Gemm(x, net.weight(4, 6), net.weight(1, 6), alpha=0.5, beta=2.0, name="layer"),
        "gemm_t": lambda: net.Gemm(x, net.weight(6, 4), transB=1, name="layer"),
    }[layer]()
    per_channel = (6,) if "gemm" in layer else (6, 1, 1)
    y = net.Mul(net.weight(*per_channel), batch_norm(net, y, 6, name="norm"), name="scale")
    (node,) = prepared(net, net.Sub(y, net.weight(*per_channel), name="shift")).nodes
    assert (node.name, node.origins) == ("layer", ("layer", "norm", "scale", "shift"))


def test_folding_leaves_what_is_not_per_channel_or_is_shared():
    net = Net()
    x, weight = net.input("x", [1, 4, 4, 4]), net.weight(4, 4, 1, 1)
    along_width = net.Mul(net.Conv(x, weight), net.weight(4))
    twice_read = net.Conv(along_width, weight)
    graph = prepared(net, net.Add(batch_norm(net, twice_read, 4), twice_read))
    assert ops(graph) == ["Conv", "Mul", "Conv", "Mul", "Add", "Add"]


@pytest.mark.parametrize(
    ("pads", "value", "mode", "folds"),
    [
        ([0, 0, 1, 0, 0, 0, 2, 1], 0.0, "constant", True),
        ([0, 0, 1, 1, 0, 0, 1, 1], 1.0, "constant", False),
        ([0, 0, 1, 1, 0, 0, 1, 1], None, "reflect", False),
        ([0, 0, -1, 0, 0, 0, 0, 0], None, "constant", False),
        ([1, 0, 0, 0, 0, 0, 0, 0], None, "constant", False),
    ],
)
def test_only_zero_padding_folds(pads, value, mode, folds):
    net = Net()
    padded = net.Pad(net.input("x", [1, 2, 6, 6]), pads, value, mode=mode)
    graph = prepared(net, net.Conv(padded, net.weight(3, 2, 3, 3), pads=[1, 0, 0, 1]))
    assert ops(graph) == (["Conv"] if folds else ["Pad", "Conv"])


def test_idle_dead_and_duplicate_nodes_go():
    net = Net()
    x = net.Identity(net.input("x", ["n", 3]))
    net.Exp(x)
    first, second = net.Add(x, 1.0, name="first"), net.Add(net.Cast(x, to=1), 1.0, name="second")
    graph = prepared(net, net.Identity(net.Mul(net.Dropout(first, name="drop"), second)), x)
    assert ops(graph) == ["Identity", "Add", "Mul"]
    assert set(graph.nodes[1].origins) == {"first", "second", "drop"}


def test_folding_spares_random_huge_and_narrow_constants():
    net = Net()
    noise = [net.RandomUniformLike([1.0]) for _ in range(2)]
    huge = net.ConstantOfShape([1024, 1024])
    half = net.Cast(np.ones((2, 2), np.float16), to=1)
    integers = net.DequantizeLinear(net.QuantizeLinear(net.weight(2, 2), 0.1, np.int8(0)), 0.1)
    graph = net.graph(net.Sub(*noise), huge, net.Add(half, integers), net.Sqrt(4.0))
    assert ops(graph) == [*["RandomUniformLike"] * 2, "ConstantOfShape", "Cast", "DequantizeLinear", "Sub", "Add"]


def test_a_quantised_weight_is_transposed_as_stored():
    net = Net()
    weight = net.DequantizeLinear(np.arange(6, dtype=np.int8).reshape(2, 3), [0.5, 0.25], axis=0)
    graph = prepared(net, net.MatMul(net.input("x", [4, 3]), net.Transpose(weight)))
    assert ops(graph) == ["DequantizeLinear", "MatMul"]


def test_subgraphs_are_raised_and_known_branches_inlined():
    model = onnx.parser.parse_model("""<ir_version: 7, opset_import: ["": 11]>
    g (float[2, 3] x, bool c) => (float[2] y) {
        same = Identity(x)
        yes = Constant<value = bool {1}>()
        y = If(yes) <
            then_branch = a () => (float[2] r) {
                t = Neg(same)
                r = If(c) <
                    then_branch = b () => (float[2] s) { s = ReduceSum<axes = [1], keepdims = 0>(t) },
                    else_branch = d () => (float[2] s) { s = ReduceMax<axes = [1], keepdims = 0>(same) }>
            },
            else_branch = e () => (float[2] r) { r = ReduceMin<axes = [1], keepdims = 0>(x) }>
    }""")
    graph = load_model(model)
    onnx.checker.check_model(to_proto(graph), full_check=True)
    assert ops(graph) == ["Identity", "Neg", "If"]
    x, session = np.float32([[1, 2, 3], [4, 5, 6]]), Session(graph)
    assert [session.run({"x": x, "c": np.array(c)})["y"].tolist() for c in (True, False)] == [[-6, -15], [3, 6]]


def test_stray_doubles_are_narrowed_and_meant_ones_kept():
    net = Net()
    grid = net.Mul(net.Cast(net.input("grid", [1, 2, 2, 2]), to=11), np.float64(0.5))
    y = net.GridSample(net.input("x", [1, 1, 4, 4]), grid)
    graph = net.graph(y)
    assert ops(graph) == ["Mul", "GridSample"]
    assert Session(graph).run(net.feed())[y].dtype == np.float32

    net = Net()
    meant = net.Cast(net.Add(net.Cast(net.input("x", [3]), to=11), np.float64(1e-12)), to=1)
    assert ops(prepared(net, meant)) == ["Cast", "Add", "Cast"]


def spelled_layer_norm(net, x, style, axis=-1, power=2.0):
    mean = net.ReduceMean(x, axes=[axis])
    difference = net.Sub(x, mean)
    square = net.Mul(difference, difference) if style != "pytorch" else net.Pow(difference, power)
    deviation = net.Sqrt(net.Add(net.ReduceMean(square, axes=[axis]), 1e-3))
    if style == "pytorch":
        return net.Add(net.Mul(net.Div(net.Sub(x, mean), deviation), net.weight(6)), net.weight(6))
    if style == "bare":
        return net.Mul(net.Div(1.0, deviation), difference)
    factor = net.Mul(net.Reciprocal(deviation), net.weight(6))
    if style == "keras":
        return net.Add(net.Mul(x, factor), net.Add(net.Mul(net.Neg(mean), factor), net.weight(6)))
    return net.Add(net.Mul(x, factor), net.Sub(net.weight(1, 1, 6), net.Mul(mean, factor)))


@pytest.mark.parametrize(
    ("style", "width", "axis"),
    [("pytorch", 6, -1), ("pytorch", "c", 2), ("bare", 6, -1), ("tensorflow", "c", 2), ("keras", 6, -1)],
)
def test_layer_norm_is_recognised(style, width, axis):
    net = Net(opset=13)
    (node,) = prepared(net, spelled_layer_norm(net, net.input("x", ["n", 6, width]), style, axis), c=6).nodes
    assert node.op == "LayerNormalization"
    assert set(node.origins) == {each.name for each in net.nodes}


@pytest.mark.parametrize("change", [{"axis": 1}, {"power": 4.0}])
def test_near_misses_of_layer_norm_stay(change):
    net = Net(opset=13)
    graph = prepared(net, spelled_layer_norm(net, net.input("x", ["n", 6, 6]), "pytorch", **change))
    assert "LayerNormalization" not in ops(graph)


def erf_gate(net, x, root=2**0.5):
    return net.Add(net.Erf(net.Div(x, root)), 1.0)


def tanh_gate(net, x, cube=0.044715):
    return net.Add(1.0, net.Tanh(net.Mul(math.sqrt(2 / math.pi), net.Add(x, net.Mul(net.Pow(x, 3.0), cube)))))


def factored_tanh_gate(net, x):
    return net.Add(net.Tanh(net.Mul(net.Mul(x, 0.7978845608), net.Add(net.Mul(net.Mul(x, 0.044715), x), 1.0))), 1.0)


ACTIVATIONS = [
    ("Gelu", lambda net, x: net.Mul(net.Mul(x, erf_gate(net, x)), 0.5)),
    ("Gelu", lambda net, x: net.Mul(net.Mul(0.5, x), erf_gate(net, x))),
    ("Gelu", lambda net, x: net.Mul(x, net.Mul(erf_gate(net, x), [0.5]))),
    ("Gelu", lambda net, x: net.Mul(net.Mul(x, 0.5), net.Sub(1.0, net.Erf(net.Mul(net.Neg(x), 0.70710678))))),
    ("Gelu", lambda net, x: net.Mul(net.Mul(x, 0.5), tanh_gate(net, x))),
    ("Gelu", lambda net, x: net.Mul(net.Mul(x, 0.5), factored_tanh_gate(net, x))),
    ("HardSwish", lambda net, x: net.Div(net.Mul(x, net.Clip(net.Add(x, 3.0), 0.0, 6.0)), 6.0)),
    ("HardSwish", lambda net, x: net.Mul(x, net.Mul(net.Clip(net.Add(x, 3.0), 0.0, 6.0), 1 / 6))),
    ("HardSwish", lambda net, x: net.Mul(net.HardSigmoid(x, alpha=1 / 6), x)),
    (None, lambda net, x: net.Mul(net.Mul(x, erf_gate(net, x, root=1.4)), 0.5)),
    (None, lambda net, x: net.Mul(net.Mul(x, erf_gate(net, x)), 0.51)),
    (None, lambda net, x: net.Mul(net.Mul(net.Abs(x), erf_gate(net, x)), 0.5)),
    (None, lambda net, x: net.Mul(net.Mul(x, erf_gate(net, x)), [[[0.5]]])),
    (None, lambda net, x: net.Mul(net.Mul(x, 0.5), tanh_gate(net, x, cube=0.04))),
    (None, lambda net, x: net.Div(net.Mul(x, net.Clip(net.Add(x, 3.0), 0.0, 5.0)), 6.0)),
    (None, lambda net, x: net.Mul(net.HardSigmoid(x), x)),
]


@pytest.mark.parametrize(("op", "build"), ACTIVATIONS)
def test_activations_are_recognised_and_near_misses_stay(op, build):
    net = Net(opset=13)
    found = ops(prepared(net, build(net, net.Mul(net.input("x", ["n", 50]), 3.0))))
    assert found == ["Mul", op] if op else not {"Gelu", "HardSwish"} & set(found)


def test_integer_operators_become_float_ones_between_conversions():
    net = Net(opset=13)
    grid = (0.05, np.uint8(120))

    def weight(*shape, channels):  # Seven bits, or ONNX Runtime's own sums saturate without VNNI.
        scales = net.random.uniform(0.002, 0.004, channels).astype(np.float32)
        return net.random.integers(-63, 64, shape, dtype=np.int8), scales, np.zeros(channels, np.int8)

    x = net.QuantizeLinear(net.input("x", [2, 3, 4, 4]), *grid)
    x = net.QLinearConv(x, *grid, *weight(4, 3, 1, 1, channels=4), *grid, np.int32([900, -500, 0, 7000]))
    gate = net.QLinearSigmoid(x, *grid, *grid, domain=MICROSOFT)
    x = net.QLinearAdd(x, *grid, gate, *grid, *grid, domain=MICROSOFT)
    x = net.QLinearConcat(*grid, x, *grid, gate, 0.1, np.uint8(100), axis=1, domain=MICROSOFT)
    x = net.QLinearMatMul(x, *grid, *weight(4, 5, channels=5), *grid)
    x = net.Flatten(net.QLinearGlobalAveragePool(x, *grid, *grid, channels_last=0, domain=MICROSOFT))
    y = net.QGemm(x, *grid, *weight(3, 8, channels=3), np.int32([5, 600, -7000]), transB=1, domain=MICROSOFT)
    graph = prepared(net, y, tolerance=0.02)
    layers = [op for op in ops(graph) if not op.endswith("uantizeLinear")]
    assert layers == ["Conv", "Sigmoid", "Add", "Concat", "MatMul", "GlobalAveragePool", "Flatten", "Gemm"]


FUSED = {
    "BiasGelu": lambda net, x: ([x, net.weight(8)], {}),
    "FastGelu": lambda net, x: ([x], {}),
    "QuickGelu": lambda net, x: ([x], {}),
    "FusedMatMul": lambda net, x: ([x, net.weight(5, 8)], {"transB": 1, "alpha": 0.5}),
    "FusedConv": lambda net, x: ([x, net.weight(2, 3, 1)], {"activation": "Clip", "activation_params": [0.0, 0.5]}),
    "SkipLayerNormalization": lambda net, x: ([x, net.Abs(x), *(net.weight(8) for _ in range(3))], {}),
    "SkipSimplifiedLayerNormalization": lambda net, x: ([x, net.Abs(x), net.weight(8)], {"epsilon": 0.1}),
}


@pytest.mark.parametrize("op", FUSED)
def test_onnx_runtimes_fused_operators_are_written_out(op):
    net = Net()
    inputs, attributes = FUSED[op](net, net.input("x", ["n", 3, 8]))
    outputs = ["y", "", "", "sum"] if op.startswith("Skip") else ["y"]
    net.node(op, *inputs, outputs=outputs, domain=MICROSOFT, name="fused", **attributes)
    graph = prepared(net, *filter(None, outputs))
    assert {node.domain for node in graph.nodes} == {""}
    assert "fused" in {node.name for node in graph.nodes}


@pytest.mark.parametrize("options", [{}, {"is_causal": 1}, {"scale": 0.3, "softcap": 2.0}])
@pytest.mark.parametrize("mask", [None, np.bool_, np.float32])
def test_attention_is_spelled_out(options, mask):
    net = Net(opset=23)
    operands = [net.input(name, ["n", 5, width]) for name, width in [("q", 16), ("k", 8), ("v", 8)]]
    y = net.Attention(*operands, mask and net.input("mask", [5, 5], mask), q_num_heads=4, kv_num_heads=2, **options)
    assert "Attention" not in ops(prepared(net, y))


def test_declared_output_shapes_are_corrected():
    text = "g (float[n, 3] x) => (float[7, 7] y, int64[2, 9] z) { y = Relu(x) z = NonZero(x) }"
    graph = load_model(onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + text))
    assert graph.outputs[0].shape[1] == "y_dim1"
    assert graph.outputs[1].shape == (2, "z_dim1")


@pytest.mark.parametrize(("shape", "options"), [([2, 3, 5, 8], {}), ([2, 5, 24], {"num_heads": 3})])
@pytest.mark.parametrize("by_position", [False, True])
def test_a_rotary_embedding_is_written_out(shape, options, by_position):
    net = Net(opset=23)
    tables = [net.weight(*((9, 4) if by_position else (2, 5, 4))) for _ in range(2)]
    positions = [net.random.integers(0, 9, (2, 5))] if by_position else []
    model = net.model(net.RotaryEmbedding(net.input("x", shape), *tables, *positions, **options))
    graph, feed = load_model(model), net.feed()

    assert "RotaryEmbedding" not in {node.op for node in graph.nodes}
    for name, expected in run_onnxruntime(model, feed).items():
        np.testing.assert_allclose(Session(graph, threads=1).run(feed)[name], expected, atol=1e-6)
