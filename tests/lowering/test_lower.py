"""Segments, constants, and how lowering grows."""

import gc

import ml_dtypes
import numpy as np
import pytest

from halfstep.layers.tensor import F16, F32, I8, Derived, identity_of
from halfstep.lowering.lower import Lowerer
from tests.engines import engine_of, kinds_of, network_of
from tests.lowering.checks import lowered, rounded
from tests.models import relative_error, run_onnxruntime


@pytest.mark.parametrize("x", [(3, 1), (1, 5), ()])
def test_a_uniform_constant_still_widens_what_it_meets(net, x):
    y = net.Add(net.input("x", x), np.full((3, 5), 2, F32))
    lowered(net, net.Softmax(y), net.ReduceSum(y, [-1]), net.MatMul(y, net.weight(5, 4)), y)


def test_a_constant_of_both_zeros_is_not_uniform(net):
    lowered(net, net.Tanh(net.Div(net.input("x", [2, 2]), np.array([[0, -0.0], [0, 0]], F32))))


def test_foreign_nodes_that_do_not_wait_for_each_other_share_a_segment(net):
    x = net.Relu(net.input("x", [3, 4]))
    first = net.Exp(net.Atan(x, name="odd"))
    network = lowered(net, net.Add(first, net.Asinh(x)), kinds=["elementwise", "segment", "elementwise"])

    assert [node.op for node in network.layers[1].nodes] == ["Atan", "Asinh"]
    assert network.layers[1].core.reason == "odd (Atan): there is no native layer for this operator"


def test_work_after_a_foreign_node_of_known_shape_stays_native(net):
    x = net.input("x", [1, 3, 8])
    values, indices = net.MaxPool(x, kernel_shape=[4], strides=[4], outputs=2)
    network = lowered(net, net.MatMul(values, net.weight(2, 5)), net.Gather(net.Reshape(x, [-1]), indices))
    assert [node.op for node in network.layers[0].nodes] == ["MaxPool"]


def test_what_follows_a_shape_that_depends_on_the_data_joins_the_segment(net):
    lowered(net, net.Neg(net.NonZero(net.Relu(net.input("x", [3, 4])))), kinds=["elementwise", "segment"])


@pytest.mark.parametrize(("least", "kinds"), [(2, ["segment", "elementwise", "segment"]), (3, ["segment"])])
def test_small_islands_join_the_segments_around_them(net, least, kinds):
    y = net.Atan(net.Exp(net.Neg(net.Atan(net.input("x", [3, 4])))))
    lowered(net, y, kinds=kinds, min_segment_size=least)


def test_single_numbers_do_not_part_two_segments(net):
    lowered(net, net.Atan(net.Exp(net.Atan(net.input("x", [])))), kinds=["segment"])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_segment_keeps_every_quantisation_step(net, dtype):
    x = net.Compress(net.input("x", [4, 9]), np.array([True, False, True, True]), axis=0)
    twice = rounded(net, rounded(net, x, 0.3, 7, dtype), 0.11, 50, dtype)
    lowered(net, net.Slice(twice, [0], [2]), tolerance=0)


@pytest.mark.parametrize("where", ["segment", "constants"])
def test_integer_sums_do_not_saturate_outside_our_kernels(net, where):
    x = net.input("x", [3, 8])
    rows = net.Compress(x, np.array([True, True, True]), axis=0) if where == "segment" else np.ones((3, 8), F32)
    y = net.MatMulInteger(net.QuantizeLinear(rows, 1e-3), np.full((8, 5), 127, I8))
    assert (engine_of(net.model(y), "reference").run({"x": np.ones((3, 8), F32)})[y] == 8 * 255 * 127).all()


def test_an_empty_piece_of_a_concatenation_needs_no_segment(net):
    y = net.Concat(net.input("past", [2, 0, 4]), net.input("x", [2, 3, 4]), axis=1)
    lowered(net, net.Relu(y), kinds=["elementwise"])


def test_outputs_that_nothing_reads_need_no_segment(net):
    y, _ = net.MaxPool(net.input("x", [1, 2, 4, 4]), kernel_shape=[2, 2], outputs=2)
    lowered(net, y, kinds=["pooling"])


@pytest.mark.parametrize("batch_dims", [0, 1])
def test_gather_nd_with_constant_indices_is_native(net, batch_dims):
    indices = np.array([[[1, -1], [0, 2], [1, 0]], [[-2, 1], [1, 1], [0, 0]]])
    lowered(net, net.GatherND(net.input("x", [2, 3, 4, 5]), indices, batch_dims=batch_dims), kinds=["gather"])


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("bqc,bchw->bqhw", [2, 3, 4], [2, 4, 5, 6]),
        ("bnhd,hdo->bno", [2, 3, 4, 5], [4, 5, 6]),
        ("...ij,...kj", [2, 1, 3, 4], [1, 5, 6, 4]),
        ("ij,ij->i", [3, 4], [3, 4]),
        ("bij,bjk->bik", [2, 3, 4], [2, 1, 5]),
        ("ijl,jlk->ik", [3, 1, 2], [4, 2, 5]),
    ],
)
def test_an_einsum_is_a_matrix_product(net, equation, left, right):
    lowered(net, net.Einsum(net.input("a", left), net.input("b", right), equation=equation), kinds=["matmul"])


@pytest.mark.parametrize("byte_dtype", [np.dtype(np.uint8), I8])
@pytest.mark.parametrize("offset", [0.0, 9.0, -9.0])
def test_a_dynamically_quantised_linear_layer_is_native(net, byte_dtype, offset):
    steps, scale, zero = net.DynamicQuantizeLinear(net.Add(net.input("x", [2, 3, 8]), offset), outputs=3)
    sums = net.MatMulInteger(steps, net.random.integers(-64, 63, (8, 5)).astype(I8), zero, np.int8(3))
    network = lowered(net, net.Mul(net.Cast(sums, to=1), scale), steps, zero, byte_dtype=byte_dtype)
    assert "segment" not in kinds_of(network)


def test_resize_takes_a_scale_for_the_fraction_that_it_stands_for(net):
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    y = net.Resize(net.input("x", [1, 20]), None, [1.0, 0.6], **options)
    picked = engine_of(net.model(y), "reference").run({"x": np.arange(20, dtype=F32)[None]})[y]
    assert picked[0].tolist() == [index * 5 // 3 for index in range(12)]


def test_a_resize_that_crops_is_not_skipped_at_a_scale_of_one(net):
    mode = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    y = net.Resize(net.input("x", [4, 6]), [0.2, 0.2, 0.7, 0.7], None, [4, 6], **mode)
    assert kinds_of(network_of(net.graph(y))) == ["segment"]


@pytest.mark.parametrize(
    "widen",
    [
        lambda net, w: net.Mul(net.Cast(w.astype(I8), to=1), net.weight(64)),
        lambda net, w: net.DequantizeLinear(w.astype(ml_dtypes.int4), 0.1),
        lambda net, w: net.DequantizeLinear(w.astype(I8), np.ones((2, 64), F32), axis=0, block_size=16),
        lambda net, w: net.Relu(net.Cast(w.astype(F16), to=1)),
        lambda net, w: net.DequantizeLinear(w.astype(I8), 0.1),
    ],
)
def test_weights_in_any_encoding_are_decoded_once_for_all_shapes(net, widen):
    y = net.MatMul(net.input("x", ["rows", 32]), widen(net, net.random.integers(-7, 7, (32, 64))))
    lowered(net, y, kinds=["matmul"])

    lowerer = Lowerer(net.graph(y))
    networks = [lowerer.lower({"x": (rows, 32)}) for rows in (1, 5)]
    assert len({identity_of(network.layers[0].inputs[1].array) for network in networks}) == 1


def test_what_is_derived_goes_with_its_source():
    derived, made = Derived(), []
    source = np.zeros(4)
    for _ in range(2):
        derived.get("how", [source[1:]], lambda: made.append(np.ones(3)))
    assert len(made) == 1

    del source
    gc.collect()
    assert not derived._entries


def test_formulas_do_not_depend_on_the_sequence_length(net):
    x = net.LayerNormalization(net.input("x", [1, "length", 8]), net.weight(8))
    weights = net.Softmax(net.Add(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])), net.input("mask", [1, "length"])))
    lowerer = Lowerer(net.graph(net.ReduceMean(net.MatMul(weights, x), [1])))
    networks = [lowerer.lower({"x": (1, length, 8), "mask": (1, length)}) for length in (2, 8, 33)]
    assert len({tuple(layer.epilogue for layer in network.layers) for network in networks}) == 1


@pytest.mark.parametrize(
    ("step", "count"),
    [
        (lambda net, x: net.Tanh(x), 1500),
        (lambda net, x: net.Neg(net.Reshape(net.Transpose(x), [2, 3])), 700),
        (lambda net, x: net.Slice(net.Concat(x, x, axis=0), [1], [3]), 700),
        (lambda net, x: net.Concat(x, "x", axis=0), 1100),
        (lambda net, x: net.Relu(net.Add(net.Mul(x, 0.5), net.Mul(x, 0.51))), 58),
    ],
)
def test_deep_graphs_need_neither_deep_recursion_nor_exponential_work(net, step, count):
    x = net.input("x", [2, 3])
    for _ in range(count):
        x = step(net, x)
    y = net.QuantizeLinear(x, 0.0123, np.uint8(99))
    model, feed = net.model(y), net.feed()

    assert relative_error(engine_of(model).run(feed)[y], run_onnxruntime(model, feed)[y]) == 0
    assert max(len(layer.epilogue.steps) for layer in network_of(net.graph(y)).layers) < 200


@pytest.mark.parametrize("op", ["Sum", "Mean", "Max"])
def test_an_operator_may_have_any_number_of_inputs(net, op):
    lowered(net, net.node(op, *(net.input(f"x{index}", [3]) for index in range(1200))), tolerance=1e-4)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("op", ["Conv", "AveragePool", "MaxPool"])
def test_same_padding_is_never_negative(net, op, mode):
    x = np.arange(12, dtype=np.float32).reshape(1, 1, 12)
    weights = [np.ones((1, 1, 1), np.float32)] if op == "Conv" else []
    y = net.node(op, net.input("x", x.shape), *weights, kernel_shape=[1], strides=[6], auto_pad=mode)
    assert engine_of(net.model(y), "reference").run({"x": x})[y].ravel().tolist() == [0, 6]
