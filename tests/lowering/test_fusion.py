"""What fuses, what must not, and that the numbers hold either way."""

import math

import numpy as np
import pytest

from halfstep.layers.tensor import F16, F32, I8, U8
from tests.engines import engine_of, kinds_of, network_of
from tests.lowering.checks import lowered, rounded


def conv(net, x, channels=4, **options):
    return net.Conv(x, net.weight(channels, 4, 3, 3), net.weight(channels), pads=[1, 1, 1, 1], **options)


@pytest.fixture
def x(net):
    return net.input("x", [2, 4, 6, 6])


def test_a_residual_and_an_activation_join_their_convolution(net, x):
    y = net.Add(conv(net, x, name="main"), x)
    (layer,) = lowered(net, net.Mul(y, net.Sigmoid(y)), kinds=["convolution"]).layers

    assert layer.name == "main"
    assert [node.op for node in layer.nodes] == ["Conv", "Add", "Sigmoid", "Mul"]
    assert len(layer.outputs) == 1


def test_a_layer_stores_each_of_its_results_that_is_read(net, x):
    y = conv(net, x)
    (layer,) = lowered(net, y, net.Relu(y), kinds=["convolution"]).layers
    assert len(layer.outputs) == 2


def test_a_layer_waits_for_an_operand_that_cannot_hold_the_sum(net, x):
    y = conv(net, x)
    padded = net.Pad(net.input("narrow", [2, 3, 6, 6]), [0, 0, 0, 0, 0, 1, 0, 0])
    lowered(net, net.Relu(net.Add(y, padded)), kinds=["concat", "convolution"])


def test_a_layer_does_not_wait_for_what_is_computed_from_it(net, x):
    y = conv(net, x)
    gate = net.Sigmoid(net.GlobalAveragePool(y))
    lowered(net, net.Mul(y, gate), kinds=["convolution", "reduction", "elementwise"])


def test_a_result_and_its_own_transpose_do_not_meet_in_one_epilogue(net, x):
    y = conv(net, x)
    lowered(net, net.Add(y, net.Transpose(y, perm=[0, 1, 3, 2])), kinds=["convolution", "elementwise"])


def test_an_activation_moves_up_through_views(net, x):
    y = net.Transpose(net.Reshape(conv(net, x), [2, 4, 36]), perm=[0, 2, 1])
    lowered(net, net.Relu(net.Mul(y, 3.0)), kinds=["convolution"])


@pytest.mark.parametrize(("end", "kinds"), [(5, ["convolution"]), (3, ["convolution", "elementwise"])])
def test_an_activation_moves_through_a_slice_only_if_that_keeps_most(net, x, end, kinds):
    lowered(net, net.Tanh(net.Slice(conv(net, x), [0], [end], [3])), kinds=kinds)


def test_quantisation_joins_a_cropped_transposed_convolution(net, x):
    y = net.ConvTranspose(x, net.weight(4, 3, 4, 4), strides=[2, 2], pads=[1, 1, 1, 1])
    (layer,) = lowered(net, net.QuantizeLinear(net.Relu(y), 0.1), kinds=["convolution"]).layers
    assert [output.dtype for output in layer.outputs] == [U8]


def test_work_on_an_expansion_is_done_before_it(net):
    y = net.Exp(net.Expand(net.input("x", [3, 1]), [5, 3, 7]))
    assert lowered(net, y, kinds=["elementwise"]).layers[0].shape == (3, 1)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "LpNormalization"])
def test_a_row_operation_sees_the_whole_of_an_expanded_row(net, op):
    lowered(net, net.node(op, net.Expand(net.input("x", [3, 1]), [3, 7])))


def test_int8_stays_narrow_from_one_convolution_to_the_next(net, x):
    def narrow_conv(x):
        weights = net.random.integers(-127, 127, (4, 4, 1, 1)).astype(I8)
        return net.Conv(rounded(net, x), net.DequantizeLinear(weights, 0.00317))

    y = net.MaxPool(rounded(net, net.Relu(narrow_conv(x))), kernel_shape=[2, 2])
    kinds = ["elementwise", "convolution", "pooling", "concat", "convolution"]
    layers = lowered(net, narrow_conv(net.Concat(y, y, axis=0)), kinds=kinds).layers

    assert [layer.outputs[0].dtype for layer in layers] == [U8, U8, U8, U8, F32]


@pytest.mark.parametrize(("zero", "clamps"), [(0, False), (10, True)])
def test_a_relu_that_saturation_implies_costs_nothing(net, x, zero, clamps):
    (layer,) = lowered(net, net.QuantizeLinear(net.Relu(conv(net, x)), 0.1, np.uint8(zero))).layers
    assert layer.epilogue.uses("at_least") == clamps


def test_quantisation_after_a_concatenation_goes_to_its_pieces(net, x):
    y = net.QuantizeLinear(net.Concat(conv(net, x), conv(net, x, 3), axis=1), 0.1, np.uint8(128))
    layers = lowered(net, y, kinds=["convolution", "convolution", "concat"]).layers
    assert {output.dtype for layer in layers for output in layer.outputs} == {U8}


@pytest.mark.parametrize("multiplier", [-3e38, -1e9, -1e4])
def test_a_mask_multiplier_is_not_spread_over_a_quantised_sum(net, multiplier):
    hidden = net.Mul(net.Sub(1.0, net.Cast(net.input("mask", [400], bool), to=1)), multiplier)
    lowered(net, net.QuantizeLinear(net.Add(net.input("x", [400]), hidden), 0.002, np.uint8(128)))


def test_a_float16_chain_is_rounded_only_where_it_is_stored(net):
    y = net.Sqrt(net.Mul(x := net.input("x", [1], F16), x))
    assert engine_of(net.model(y), "reference").run({"x": np.array([1000], F16)})[y] == 1000


def test_a_cast_always_rounds(net):
    lowered(net, net.Neg(net.Cast(net.Cast(net.Abs(net.input("x", [8])), to=10), to=1)), tolerance=0)


def test_a_norm_and_its_per_row_quantisation_are_one_pass(net):
    y = net.LayerNormalization(net.Add(net.input("x", [3, 8]), net.input("skip", [3, 8])), net.weight(8))
    step = net.Div(net.ReduceMax(net.Abs(y), [-1]), 127.0)
    lowered(net, step, net.QuantizeLinear(net.Div(y, step), 1.0, np.uint8(128)), kinds=["normalization"])


def scores_of(net, batch=(2, 3)):
    return net.Mul(net.MatMul(net.input("q", [*batch, 5, 4]), net.input("k", [*batch, 4, 7])), 0.5)


def attended(net, weights, batch=(2, 3)):
    return net.MatMul(weights, net.input("v", [*batch, 7, 6]))


@pytest.mark.parametrize("mask", [(2, 1, 1, 7), (2, 3, 5, 7)])
def test_attention_takes_a_mask_that_is_computed_after_its_scores(net, mask):
    scores = scores_of(net)
    weights = net.Softmax(net.Add(scores, net.Neg(net.input("mask", mask))))
    lowered(net, attended(net, weights), kinds=["elementwise", "attention"])


def test_attention_is_found_where_heads_are_split_off_for_the_mask(net):
    scores = net.Add(net.Reshape(scores_of(net, (6,)), [2, 3, 5, 7]), net.input("mask", [2, 1, 1, 7]))
    lowered(net, attended(net, net.Softmax(net.Reshape(scores, [6, 5, 7])), (6,)), kinds=["attention"])


def test_attention_is_found_around_a_flattened_softmax(net):
    weights = net.Reshape(net.Softmax(net.Reshape(scores_of(net), [30, 7])), [2, 3, 5, 7])
    lowered(net, attended(net, weights), kinds=["attention"])


def test_attention_keeps_the_guard_for_rows_that_are_all_masked(net):
    mask = np.zeros((5, 7), F32)
    mask[1] = -math.inf
    weights = net.Softmax(net.Add(scores_of(net), mask))
    (layer,) = lowered(net, attended(net, net.Where(net.IsNaN(weights), 0.0, weights)), kinds=["attention"]).layers
    assert layer.core.zero_nan


@pytest.mark.parametrize(
    "weigh",
    [
        lambda net, scores: net.Softmax(scores, axis=-2),
        lambda net, scores: net.Mul(net.Softmax(scores), net.weight(7)),
        lambda net, scores: net.Reshape(net.Softmax(net.Reshape(scores, [6, 7, 5])), [2, 3, 5, 7]),
        lambda net, scores: net.Where(net.IsNaN(weights := net.Softmax(scores)), 1.0, weights),
        lambda net, scores: net.Softmax(rounded(net, scores)),
    ],
)
def test_near_misses_are_not_attention(net, weigh):
    assert "attention" not in kinds_of(lowered(net, attended(net, weigh(net, scores_of(net)))))


@pytest.mark.parametrize(
    ("options", "weights", "is_fused"),
    [({}, 1, True), ({"align_corners": 1}, 1, False), ({"padding_mode": "border"}, 1, False), ({}, 5, False)],
)
@pytest.mark.parametrize("stacked", [True, False])
def test_spelled_out_deformable_attention_is_one_layer(net, options, weights, is_fused, stacked):
    maps = [net.input(f"map{height}", [2, 5, height, 3]) for height in (4, 2)]
    levels = [net.GridSample(each, net.input(f"{each}_grid", [2, 6, 3, 2]), **options) for each in maps]
    if stacked:
        samples = net.Reshape(net.Concat(*(net.Unsqueeze(each, [3]) for each in levels), axis=3), [2, 5, 6, 6])
    else:
        samples = net.Concat(*levels, axis=-1)
    y = net.ReduceSum(net.Mul(samples, net.input("weights", [2, weights, 6, 6])), [-1], keepdims=int(stacked))

    kinds = kinds_of(lowered(net, y))

    assert ("deformable attention" in kinds, "grid sample" in kinds) == (is_fused, not is_fused)


def test_a_constant_mask_does_not_stretch_a_padding_mask_over_the_queries(net):
    padding = net.Greater(net.input("padding", [2, 1, 1, 7]), 0.0)
    mask = net.Where(net.And(np.ones((1, 1, 5, 1), bool), padding), 0.0, -1e9)
    layers = lowered(net, attended(net, net.Softmax(net.Add(scores_of(net), mask)))).layers
    assert [layer.shape for layer in layers if layer.core.kind == "elementwise"] == [(2, 1, 1, 7)]


@pytest.mark.parametrize("mish", [lambda net, x: net.Mish(x), lambda net, x: net.Mul(x, net.Tanh(net.Softplus(x)))])
def test_mish_takes_one_exponential_and_is_accurate_in_both_tails(net, mish):
    x = np.array([-80, -30, -5, -1e-6, 0, 1e-6, 0.3, 9, 21, 100, 1e30, np.inf, np.nan], np.float32)
    y = mish(net, net.input("x", x.shape))
    (layer,) = network_of(net.graph(y)).layers
    assert not layer.epilogue.uses("log", "tanh")
    with np.errstate(invalid="ignore"):
        expected = x * np.tanh(np.logaddexp(0, x.astype(np.float64)))
    np.testing.assert_allclose(engine_of(net.model(y)).run({"x": x})[y], expected, rtol=2e-6)
