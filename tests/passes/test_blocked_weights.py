"""ONNX Runtime's blocked weights, and the quantisers of TensorRT's domain."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import halfstep
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.errors import ModelError
from halfstep.layers.kinds import BlockedMatMul
from halfstep.lowering.lower import Lowerer
from halfstep.passes.load import load_model
from tests.engines import engine_of
from tests.models import Net, run_onnxruntime
from tests.passes.expansions import MICROSOFT, assert_matches, check_left_alone, check_native


def n_bits(bits=4, zero=None, depth=80, outputs=6, bias=False, dtype=np.float32, block=32, **attributes):
    net, blocks = Net(), -(-depth // block)
    zeros = {
        None: None,
        "packed": net.random.integers(0, 256, (outputs, -(-blocks * bits // 8)), np.uint8),
        "whole": net.random.integers(0, 16, (outputs, blocks)).astype(dtype),
        "fractions": net.random.uniform(6, 9, (outputs, blocks)).astype(dtype),
    }
    y = net.MatMulNBits(
        net.input("x", ["b", "s", depth], dtype),
        net.random.integers(0, 256, (outputs, blocks, block * bits // 8), np.uint8),
        (net.random.uniform(-1, 1, (outputs, blocks)) / 2**bits).astype(dtype),
        zeros[zero],
        None,
        net.weight(outputs) if bias else None,
        K=depth,
        N=outputs,
        bits=bits,
        block_size=block,
        domain=MICROSOFT,
        **attributes,
    )
    return net, net.model(y)


@pytest.mark.parametrize(
    "options",
    [
        *({"bits": bits, "zero": zero} for bits in (2, 4, 8) for zero in (None, "packed")),
        {"zero": "whole", "bias": True},
        {"depth": 32, "outputs": 1},
        {"dtype": np.float16},
    ],
    ids=str,
)
def test_a_matmul_of_few_bits_is_native(options):
    net, model = n_bits(**options)
    check_native(model, [net.feed(), net.feed(b=1, s=7)], tolerance=1e-2 if "dtype" in options else 2e-5)


@pytest.mark.parametrize(
    ("block", "zero", "level"), [(16, None, 4), (32, "packed", 4), (128, None, 4), (256, "packed", 4), (64, None, 1)]
)
def test_the_input_is_rounded_to_bytes_just_where_the_file_allows_it(block, zero, level):
    net, model = n_bits(zero=zero, depth=300, block=block, accuracy_level=level)
    feeds, engine = (
        [net.feed(b=1, s=1), net.feed(s=7)],
        engine_of(model, "cpu" if block == 32 else "reference", fallback=False),
    )
    graph = load_model(model)
    network = Lowerer(graph, abilities=CpuBackend.abilities).lower({"x": (2, 7, 300)})

    assert [layer.core for layer in network.layers] == [BlockedMatMul(block, rounds_input=level == 4)]
    for feed in feeds:
        assert_matches(engine.run(feed), run_onnxruntime(model, feed))


def test_a_float16_input_is_rounded_by_the_product_too():
    net, model = n_bits(dtype=np.float16, accuracy_level=4)
    network = Lowerer(load_model(model), abilities=CpuBackend.abilities).lower({"x": (2, 2, 80)})
    assert [(layer.core, layer.inputs[0].dtype) for layer in network.layers] == [(BlockedMatMul(32, True), np.float16)]
    check_native(model, [net.feed()], tolerance=3e-2)


def test_fractional_zero_points_stay_in_onnx_runtime():
    net, model = n_bits(zero="fractions")
    check_left_alone(model, net.feed(), "MatMulNBits")


@pytest.mark.parametrize(("bits", "zero"), [(4, None), (4, "packed"), (8, None)])
def test_the_engine_file_keeps_the_weights_narrow_and_standard(bits, zero, tmp_path):
    net, model = n_bits(bits, zero, depth=256, outputs=128)
    path, feed = tmp_path / "engine.onnx", net.feed()
    halfstep.build(model, device="reference").save(path)

    assert path.stat().st_size < 1.2 * model.ByteSize()
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    expected = run_onnxruntime(model, feed)
    assert_matches(halfstep.load(path, threads=1, no_fallback=True).run(feed), expected)
    assert_matches(run_onnxruntime(path, feed), expected)


@pytest.mark.parametrize("has_zero", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [(np.uint8, 4), (np.uint8, 8), (ml_dtypes.int4, 4), (ml_dtypes.uint4, 4)])
def test_a_blocked_table_is_native(dtype, bits, has_zero):
    net = Net()

    def levels(count):
        size = -(-count * bits // 8) if dtype == np.uint8 else count
        return net.random.integers(0, 256, (5, size), np.uint8).astype(dtype)

    operands = levels(48), net.input("ids", ["b", "s"], np.int64), net.weight(5, 3), *[levels(3)] * has_zero
    y = net.GatherBlockQuantized(*operands, bits=bits, block_size=16, domain=MICROSOFT)
    check_native(net.model(y), [net.feed(), net.feed(s=5)])


def through_fp8(x, scale):
    return np.clip(x / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale


def test_modelopts_fp8_pairs_become_onnxs():
    net, scale = Net(opset=17), np.float32(0.004)
    weight = net.random.standard_normal((16, 8)).astype(np.float32)

    def pair(x):
        narrow = net.TRT_FP8QuantizeLinear(x, net.Constant(value_float=float(scale)), domain="trt")
        return net.TRT_FP8DequantizeLinear(narrow, scale, domain="trt")

    model = net.model(net.MatMul(pair(net.input("x", ["b", 16])), pair(weight), outputs=["y"]))
    check_native(
        model, [net.feed()], oracle=lambda feed: {"y": through_fp8(feed["x"], scale) @ through_fp8(weight, scale)}
    )
    assert {node.domain for node in load_model(model).nodes} == {""}
    assert {value.dtype.name for value in load_model(model).constants.values() if value.ndim == 2} == {"float8_e4m3fn"}


@pytest.mark.parametrize("form", ["levels", "floats", "pair"])
def test_modelopts_int4_weights(form):
    net = Net()
    weight, scale = (
        net.random.standard_normal((64, 24)).astype(np.float32),
        np.float32(net.random.uniform(0.2, 0.4, (4, 24))),
    )
    levels = np.clip(np.rint(weight / scale.repeat(16, 0)), -8, 7)
    options = {"domain": "trt", "axis": 0, "block_size": 16}
    if form == "pair":
        real = net.TRT_INT4DequantizeLinear(net.TRT_INT4QuantizeLinear(weight, scale, **options), scale, **options)
    else:
        real = net.DequantizeLinear(weight if form == "floats" else levels.astype(ml_dtypes.int4), scale, **options)
    model = net.model(net.MatMul(net.input("x", ["b", 64]), real, outputs=["y"]))
    check_native(model, [net.feed()], oracle=lambda feed: {"y": feed["x"] @ (levels * scale.repeat(16, 0))})


def test_a_quantiser_that_onnx_lacks_is_refused_by_name():
    net = Net()
    y, _ = net.TRT_FP4DynamicQuantize(net.input("x", [2, 16]), 1.0, domain="trt", outputs=2)
    with pytest.raises(ModelError, match="TRT_FP4DynamicQuantize"):
        halfstep.load(net.model(y))
