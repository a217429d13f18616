from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import halfstep
from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.errors import HalfstepError, ModelError, UsageError
from halfstep.ir.onnx.proto import to_proto
from halfstep.layers.tensor import F8
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.formats.float8 import Float8
from halfstep.quantize.formats.table import FORMATS
from halfstep.quantize.plan import Adjustments, Decision
from halfstep.quantize.plan_reader import plan_from_json
from halfstep.quantize.planning.planner import Planner, make_plan
from halfstep.runtime.introspect import describe_layers, file_of
from tests.commands import pretend_speeds
from tests.models import Net, relative_error, run_onnxruntime
from tests.quantize.models import error_of, feed_for, narrow, parse, rounded_tensors, transformer


def cnn():
    return parse(
        """(float[N,3,8,8] x) => (float[N,10] y) {
            stem = Conv<pads=[1,1,1,1]>(x, w1)
            a = Relu(stem)
            dense = Conv<pads=[1,1,1,1]>(a, w2, b2)
            b = Relu(dense)
            c = Conv(b, w5, b2)
            d = Conv(c, w5)
            e = Clip(d, zero, six)
            f = Conv(e, w5)
            g = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(f)
            point = Conv(g, w5, b2)
            each = Conv<group=16>(point, w3)
            flat = Flatten(each)
            h = Gemm<transB=1>(flat, w4)
            i = MatMul(h, w6)
            y = MatMul(i, w6)
        }""",
        w1=(16, 3, 3, 3),
        w2=(16, 16, 3, 3),
        b2=(16,),
        w3=(16, 1, 3, 3),
        w4=(10, 576),
        w6=(10, 10),
        zero=np.float32(0),
        six=np.float32(6),
        w5=(16, 16, 1, 1),
    )


def test_only_dense_gemms_are_fp8_and_the_rest_say_why():
    plan, explicit = narrow(cnn(), "fp8")

    weighted = ("to_stem", "to_dense", "to_each", "to_y")
    assert [plan.nodes[name].precision for name in weighted] == ["fp16", "fp8", "fp16", "fp8"]
    assert "fewer than 16" in plan.reasons["to_stem"] and "grouped" in plan.reasons["to_each"]
    assert sum(value.dtype == F8 and value.size > 1 for value in explicit.constants.values()) == 4
    assert all(np.frexp(scale)[0] == 0.5 for scale in plan.fp8_scales.values())


@pytest.mark.parametrize("model", [cnn, transformer])
@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_an_engine_runs_natively_and_as_onnxruntime_runs_it(model, device, tmp_path):
    graph, path = model(), tmp_path / "engine.onnx"
    feed = feed_for(graph, samples=4)
    halfstep.build(to_proto(graph), path, precision="fp8", calib=feed_for(graph), device="reference")

    engine = halfstep.load(path, device=device, threads=1)

    result = engine.run(feed)["y"]
    assert 0.01 < relative_error(result, run_onnxruntime(to_proto(graph), feed)["y"]) < 0.2
    for optimize in (False, True):
        assert relative_error(result, run_onnxruntime(onnx.load(path), feed, optimize)["y"]) < 0.01
    assert "segment" not in {layer.kind for layer in describe_layers(engine)}
    codes = [finding.code for finding in engine.findings]
    assert "no-native-precision" in codes and "float-fallback" not in codes


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("scale", [4.0, 0.3])
def test_every_value_is_rounded_as_fp8_rounds_it(device, scale):
    net, zero = Net(), np.zeros((), F8)
    model = net.model(net.DequantizeLinear(net.QuantizeLinear(net.input("x", ["n"]), scale, zero), scale, zero))
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    halves[np.isnan(halves)] = np.nan
    x = np.concatenate([halves, *(np.nextafter(halves, np.float32(end)) for end in (-np.inf, np.inf))])

    (result,) = halfstep.load(model, device=device, threads=1).run({"x": x}).values()

    with np.errstate(invalid="ignore", over="ignore"):
        expected = np.clip(x / np.float32(scale), -448, 448).astype(F8).astype(np.float32) * np.float32(scale)
    np.testing.assert_array_equal(result, expected)


def test_fp8_that_leaves_the_model_is_left_to_onnxruntime():
    net = Net()
    narrowed = net.QuantizeLinear(net.Relu(net.input("x", [4])), 1.0, np.zeros((), F8))
    engine = halfstep.load(net.model(net.Cast(narrowed, to=1)), threads=1)
    (result,) = engine.run({"x": np.array([-1, 0.3, 17, 1e4], np.float32)}).values()
    assert result.tolist() == [0, 0.3125, 16, 448]


def test_a_range_is_never_invented():
    with pytest.raises(UsageError, match="FP8 needs calibration data"):
        make_plan(cnn(), "fp8")


def planned_for_a_card(graph):
    return Planner(graph, calibrate(graph, [feed_for(graph)]), fast_half="fp16").plan("int8")


def test_on_a_gpu_what_an_int8_transformer_leaves_in_float_is_fp16():
    graph = transformer()
    plan = planned_for_a_card(graph)
    explicit = apply_plan(graph, plan)

    assert plan.storage == plan.nodes["to_shares"].precision == "fp16"
    assert {"q", "v", "context", "hidden"} <= rounded_tensors(explicit) and "x" not in rounded_tensors(explicit)
    assert error_of(graph, explicit, axis=-1) < 0.03
    assert narrow(graph)[0].storage == "fp32"


def test_on_a_cpu_with_bf16_only_the_attention_of_an_int8_transformer_takes_it():
    graph = transformer()
    planner = Planner(graph, calibrate(graph, [feed_for(graph)]), fast_half="bf16")
    plan = planner.plan("int8")
    explicit = apply_plan(graph, plan)

    assert (plan.storage, plan.nodes["to_shares"].precision) == ("fp32", "bf16")
    assert {"q", "v"} <= rounded_tensors(explicit) and not {"x", "context", "hidden"} & rounded_tensors(explicit)
    assert error_of(graph, explicit, axis=-1) < 0.03
    assert planner.plan("fp32").nodes["to_shares"].precision == "fp32"


@pytest.mark.parametrize(("bias", "precision"), [(3, "bf16"), (100, "fp32")])
def test_attention_stays_fp32_if_bf16_would_drown_its_scores_in_a_bias(bias, precision):
    net = Net()
    x, offsets = net.input("x", [2, 9, 32]), np.float32(bias) * (np.arange(32) % 16 == 0)
    q, k = (net.Add(net.MatMul(x, net.weight(32, 32)), offsets * share) for share in (np.float32(0.3), np.float32(1)))
    shares = net.Softmax(net.Div(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), 32**0.5), name="shares")
    model, feed = net.model(y := net.MatMul(shares, net.MatMul(x, net.weight(32, 32)))), net.feed()
    graph = net.graph(y)

    plan = Planner(graph, calibrate(graph, [feed]), fast_half="bf16").plan("int8")

    assert plan.nodes["shares"].precision == precision
    narrowed = run_onnxruntime(to_proto(apply_plan(graph, plan)), feed)[y]
    assert relative_error(narrowed, run_onnxruntime(model, feed)[y]) < 0.08


@pytest.mark.parametrize("size", [1e4, 1e-5])
def test_it_stays_fp32_if_a_tensor_nears_an_end_of_fp16(size):
    graph = transformer()
    graph.constants["wv"] = graph.constants["wv"] * np.float32(size)
    graph.constants["wo"] = graph.constants["wo"] / np.float32(size)

    plan = planned_for_a_card(graph)

    assert plan.storage == "fp32" and "too near an end of FP16's range" in plan.reasons["to_shares"]
    assert error_of(graph, apply_plan(graph, plan), axis=-1) < 0.03


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_it_stays_fp32_if_a_mask_that_calibration_never_met_reaches_a_gemm(precision):
    net = Net()
    x, keep = net.input("x", [2, 6, 32]), net.input("keep", [2, 6, 1])
    hidden = net.LayerNormalization(net.MatMul(x, net.weight(32, 32)), np.ones(32, np.float32))
    masked = net.Add(hidden, net.Mul(net.Sub(1.0, keep), -1e9))
    y = net.Mul(net.MatMul(masked, net.weight(32, 32)), keep)
    graph, whole = net.graph(y), net.feed() | {"keep": np.ones((2, 6, 1), np.float32)}
    padded = whole | {"keep": whole["keep"] * (np.arange(6) < 4)[:, None]}

    plan = Planner(graph, calibrate(graph, [whole]), fast_half="fp16").plan(precision)

    result = run_onnxruntime(to_proto(apply_plan(graph, plan)), padded)[y]
    assert relative_error(result, run_onnxruntime(net.model(y), padded)[y]) < 0.1
    assert plan.storage == "fp32" and any("a mask's huge constant" in each.reason for each in plan.nodes.values())


def test_diff_names_what_fp8_clips():
    graph = cnn()
    model, feed = to_proto(graph), feed_for(graph)
    engine = halfstep.build(model, precision="fp8", calib=feed, device="reference")
    plan = plan_from_json(file_of(engine).metadata.plan)
    plan = replace(plan, fp8_scales=plan.fp8_scales | {"b": plan.fp8_scales["b"] / 64})

    rival = halfstep.build(model, plan=plan.to_json(), device="reference")

    first = halfstep.diff(model, rival, data=feed, device="reference").findings[0]
    assert first.code == "clipping" and "to_c" in first.nodes


def test_diff_blames_fp8_on_a_device_that_holds_it_in_fp16():
    model, feed = to_proto(cnn()), feed_for(cnn())
    engine = halfstep.build(model, precision="fp8", calib=feed, device="reference")

    rows = {row.name: row.precision for row in halfstep.diff(model, engine, data=feed, device="reference").layers}

    assert (rows["to_stem"], rows["to_dense"]) == ("fp16", "fp8")


def test_optimize_tries_fp8_where_it_is_fast(monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "fast_precisions", ("fp32", "fp8"))
    pretend_speeds(monkeypatch, fp32=2, fp8=1)
    graph = transformer()

    result = halfstep.optimize(
        to_proto(graph), feed_for(graph), calib=feed_for(graph, seed=2), max_drop=20, device="reference"
    )

    assert result.chosen == "fp8"


def test_the_dla_refuses_it_for_its_type():
    graph = parse("(float[1,16,4,4] x) => (float[1,16,4,4] y) { y = Conv(x, w) }", w=(16, 16, 1, 1))
    engine = halfstep.build(to_proto(graph), precision="fp8", calib=feed_for(graph, samples=1), device="reference")
    with pytest.raises(HalfstepError, match="float8_e4m3fn, and the DLA has only FP16 and INT8"):
        describe_layers(halfstep.load(engine, device="dla-sim"))


def test_export_refuses_it_plainly(tmp_path):
    engine = halfstep.build(to_proto(cnn()), precision="fp8", calib=feed_for(cnn()), device="reference")
    with pytest.raises(ModelError, match="is an FP8 engine"):
        halfstep.export(engine, tmp_path / "out.onnx")


def test_a_tensor_that_two_8_bit_floats_read_has_a_scale_at_which_neither_saturates(monkeypatch):
    monkeypatch.setitem(FORMATS, "e5m2", Float8("e5m2", np.dtype(ml_dtypes.float8_e5m2)))
    graph = parse(
        "(float[N,32] x) => (float[N,8] y, float[N,8] z) { y = MatMul(x, w1) z = MatMul(x, w2) }",
        w1=(32, 8),
        w2=(32, 8),
    )
    planner = Planner(graph, calibrate(graph, [feed_for(graph)]))

    mixed = planner.plan("fp8", Adjustments(widened={"to_z": Decision("e5m2")}))

    assert [mixed.nodes[name].precision for name in ("to_y", "to_z")] == ["fp8", "e5m2"]
    assert mixed.fp8_scales == planner.plan("fp8").fp8_scales
