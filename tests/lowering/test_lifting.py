"""Formulas that join a layer behind transposes, reshapes and rolls."""

import numpy as np
import pytest

from halfstep.ir.sizes.terms import Trace
from halfstep.layers.kinds import Abilities
from halfstep.layers.tensor import F16
from halfstep.lowering.lower import Lowerer
from halfstep.ops.symbolic import free_shapes
from tests.engines import kinds_of, network_of
from tests.lowering.checks import lowered
from tests.models import Net
from tests.quantize.models import narrow

TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def norm(net, x, width=8):
    return net.LayerNormalization(x, net.weight(width), net.weight(width))


def rolled(net, x, axis, by=2):
    return net.Concat(net.Slice(x, [by], [99], [axis]), net.Slice(x, [0], [by], [axis]), axis=axis)


def windows(net, x):
    """Of [2, 4, 6, 8]."""
    return net.Reshape(net.Transpose(net.Reshape(x, [2, 2, 2, 2, 3, 8]), perm=[0, 1, 3, 2, 4, 5]), [8, 6, 8])


def scaled_by_row(net, x):
    low = net.Min(net.ReduceMin(x, [-1]), 0.0)
    step = net.Div(net.Max(net.ReduceMax(net.Sub(x, low), [-1]), net.Neg(low)), 255.0)
    return step, net.Round(net.Div(net.Sub(x, low), step))


def convnext_block(net, shape):
    x = net.Conv(net.input("x", shape), net.weight(8, 8, 1, 1))
    y = net.Transpose(net.MatMul(net.Transpose(x, perm=TO_LAST), net.weight(8, 8)), perm=TO_FIRST)
    return net.Add(net.Mul(y, net.weight(8, 1, 1)), x)


def test_a_layer_scale_and_a_residual_join_the_gemm_behind_a_transpose(net):
    lowered(net, convnext_block(net, [2, 8, 3, 5]), kinds=["convolution", "matmul"])


def test_channel_scales_and_quantising_join_the_norm_behind_a_transpose(net):
    y = net.Transpose(norm(net, net.input("x", [2, 3, 5, 8])), perm=TO_FIRST)
    lowered(net, net.QuantizeLinear(net.Mul(y, net.weight(8, 1, 1)), 0.05, np.uint8(99)), kinds=["normalization"])


@pytest.mark.parametrize(("shape", "layers"), [([2, 15, 8], 1), ([2, 3, 40], 2)])
def test_a_norm_joins_a_sum_behind_a_reshape_that_keeps_its_rows(net, shape, layers):
    total = net.Add(net.input("x", [2, 3, 5, 8]), net.input("y", [2, 3, 5, 8]))
    assert len(lowered(net, norm(net, net.Reshape(total, shape), shape[-1])).layers) == layers


@pytest.mark.parametrize("operand", [(6, 1), (2, 1, 8), (2, 6, 8), (8,)])
def test_a_broadcast_follows_a_reshape(net, operand):
    y = net.Reshape(net.MatMul(net.input("x", [2, 2, 3, 4]), net.weight(4, 8)), [2, 6, 8])
    lowered(net, net.Add(y, net.input("other", operand)), kinds=["matmul"])


def test_a_broadcast_that_a_reshape_would_spell_out_stays_behind_it(net):
    y = net.Reshape(net.MatMul(net.input("x", [6, 4]), net.weight(4, 8)), [2, 3, 8])
    lowered(net, net.Add(y, net.input("other", [3, 8])), kinds=["matmul", "elementwise"])


def test_a_residual_that_would_need_a_copy_stays_behind_the_views(net):
    y = net.Reshape(net.MatMul(net.input("x", [8, 6, 4]), net.weight(4, 8)), [2, 2, 2, 2, 3, 8])
    y = net.Reshape(net.Transpose(y, perm=[0, 1, 3, 2, 4, 5]), [2, 4, 6, 8])
    lowered(net, net.Add(y, net.input("residual", [2, 4, 6, 8])), kinds=["matmul", "elementwise"])


def test_scales_by_row_are_found_in_the_norm_before_a_roll_and_a_partition(net):
    y = windows(net, rolled(net, rolled(net, norm(net, net.input("x", [2, 4, 6, 8])), 1), 2))
    assert [kind for kind in kinds_of(lowered(net, *scaled_by_row(net, y))) if kind != "concat"] == ["normalization"]


def test_a_static_scale_is_applied_in_the_norm_before_a_roll(net):
    y = windows(net, rolled(net, norm(net, net.input("x", [2, 4, 6, 8])), 1, by=1))
    lowered(net, net.QuantizeLinear(y, 0.05, np.uint8(99)), kinds=["normalization", "concat"])


@pytest.mark.parametrize("ends", [(3, 1), (2, 2)])
def test_slices_that_repeat_an_element_are_no_roll(net, ends):
    y = norm(net, net.input("x", [2, 4, 8]))
    y = net.Concat(*(net.Slice(y, [0], [end], [1]) for end in ends), axis=1)
    lowered(net, net.Softmax(y), kinds=["normalization", "concat", "normalization"])


@pytest.mark.parametrize("seed", range(60))
def test_any_formula_behind_any_moves_keeps_its_values(seed):
    net = Net(seed=seed)
    random, shape = net.random, [2, 3, 1, 4, 6]
    x = net.input("x", shape)
    y = [net.Relu, lambda x: norm(net, x, 6), lambda x: net.MatMul(x, net.weight(6, 6))][seed % 3](x)
    for step in range(6):
        axis, choice = int(random.integers(len(shape))), random.integers(6)
        if choice == 0:
            order = random.permutation(len(shape)).tolist()
            y, shape = net.Transpose(y, perm=order), [shape[each] for each in order]
        elif choice == 1 and axis:
            both = shape[axis - 1] * shape[axis]
            shape = [*shape[: axis - 1], *([both] if step % 2 else [shape[axis], shape[axis - 1]]), *shape[axis + 1 :]]
            y = net.Reshape(y, shape)
        elif choice == 2 and shape[axis] > 1:
            y = rolled(net, y, axis, by=1)
        elif choice == 3:
            y = net.Softmax(y)
        else:
            sizes = [size if random.integers(3) else 1 for size in shape[axis:]]
            y = net.Add(y, net.weight(*sizes) if choice == 4 else net.input(f"operand {step}", sizes))
    lowered(net, y)


def test_moving_operands_adds_no_guard(net):
    graph = net.graph(norm(net, net.Reshape(net.Relu(convnext_block(net, ["batch", 8, "height", 8])), [0, -1, 8])))
    traces, networks = (Trace(), Trace()), []
    for trace, moves in zip(traces, (True, False), strict=True):
        lowerer = Lowerer(graph, abilities=Abilities(moves_operands=moves))
        networks.append(lowerer.lower(free_shapes(graph, {"x": (1, 8, 8, 8)}, trace)))

    assert len(networks[0].layers) < len(networks[1].layers)
    assert len(traces[0].guards) == len(traces[1].guards)


def attention_on_slices(net):
    joined = net.Reshape(net.MatMul(net.input("x", [2, 5, 8]), net.weight(8, 36)), [2, 5, 3, 2, 6])
    parts = net.Split(net.Transpose(joined, perm=[2, 0, 3, 1, 4]), num_outputs=3, outputs=3)
    q, k, v = (net.Squeeze(part, [0]) for part in parts)
    scores = net.MatMul(net.Mul(q, 0.4), net.Div(net.Transpose(k, perm=[0, 1, 3, 2]), 1.5))
    return net.MatMul(net.Softmax(net.Add(scores, net.weight(2, 5, 5))), v)


def test_factors_on_slices_of_a_gemm_go_to_the_scores(net):
    lowered(net, attention_on_slices(net), kinds=["matmul", "attention"])


def test_queries_and_keys_whose_factors_go_to_the_scores_are_still_narrow(net):
    network = network_of(narrow(net.graph(attention_on_slices(net)), "fp16", feed=net.feed())[1])
    assert kinds_of(network) == ["elementwise", "matmul", "attention"]
    assert {tensor.dtype for tensor in network.layers[-1].inputs[:3]} == {F16}
