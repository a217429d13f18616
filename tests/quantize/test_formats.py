"""What every format in the table must do, so that a new one is tested by being listed."""

import numpy as np
import pytest

from halfstep.ir.quantization import PRECISION_OF, parse_qdq
from halfstep.quantize.formats.int8_writing import counts_steps
from halfstep.quantize.formats.table import FORMATS, format_of_type, own_precision
from tests.quantize.models import error_of, narrow, parse, run

NARROW = [pytest.param(each, id=name) for name, each in FORMATS.items() if each.is_narrow]


def two_layers():
    return parse(
        "(float[N,32] x) => (float[N,32] y) { a = MatMul(x, w1) b = Relu(a) y = MatMul(b, w2) }",
        w1=(32, 32),
        w2=(32, 32),
    )


def test_each_narrow_type_has_a_format_and_each_format_a_type():
    assert {format_of_type(dtype).name for dtype in PRECISION_OF} == set(PRECISION_OF.values())
    assert [each.name for each in FORMATS.values() if each.is_narrow and format_of_type(each.dtype) != each] == []


@pytest.mark.parametrize("format", NARROW)
def test_what_a_format_writes_is_recognised_and_within_its_limit(format):
    graph = two_layers()
    _, explicit = narrow(graph, format.name)

    assert [own_precision(explicit, node) for node in explicit.nodes if node.op == "MatMul"] == [format.name] * 2
    assert 0 < 100 * error_of(graph, explicit) < format.ruin_limit


@pytest.mark.parametrize("format", [each for each in NARROW if each.values[0].has_scales])
def test_a_format_rounds_as_onnxruntime_does(format):
    graph = parse(
        "(float[N] x) => (float[N] y) { q = QuantizeLinear(x, one, zero) y = DequantizeLinear(q, one, zero) }",
        one=np.float32(1),
        zero=np.zeros((), format.dtype),
    )
    _, largest = format.levels(format.dtype)
    values = np.r_[np.arange(-20, 20, 0.25), np.linspace(-2 * largest, 2 * largest, 1001)].astype(np.float32)

    stored = format.quantize(values, format.dtype, 0)
    np.testing.assert_array_equal(stored.astype(np.float32), run(graph, {"x": values})["y"])


def test_a_dq_gives_its_scales_along_its_axis():
    _, explicit = narrow(two_layers())
    weight = explicit.producers["w2/dequantized"]
    qdq = parse_qdq(weight, explicit.constants)
    scale, zero_point = qdq.broadcast(2)

    assert (qdq.quantizes, qdq.dtype, qdq.axis, qdq.tensor_scale) == (False, np.int8, 1, None)
    restored = (explicit.constants[weight.inputs[0]] - zero_point) * scale
    assert (np.abs(restored - two_layers().constants["w2"]) <= 0.501 * scale).all()


def test_only_tensors_that_are_scaled_by_channel_count_steps():
    graph = parse(
        """(float[N,8,8,8] x) => (float[N,8,4,4] y) {
            spread = Conv(x, w1)
            pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(spread)
            filtered = Conv<group=8>(pooled, w2)
            y = Conv(filtered, w3)
        }""",
        w1=np.diag(np.logspace(-3, 1, 8, dtype="f"))[:, :, None, None],
        w2=np.logspace(3, -1, 8, dtype="f").reshape(8, 1, 1, 1),
        w3=(8, 8, 1, 1),
    )
    _, explicit = narrow(graph)

    layers = [node for node in explicit.nodes if node.op == "Conv"]
    assert [counts_steps(explicit, node.inputs[0]) for node in layers] == [False, True, False]
    assert counts_steps(explicit, next(node for node in explicit.nodes if node.op == "MaxPool").outputs[0])
