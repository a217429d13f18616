import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import halfstep
from halfstep.ir.onnx.stored import all_nodes
from halfstep.ops.shapes import default_shapes
from halfstep.passes.load import load_model
from halfstep.runtime.introspect import file_of
from halfstep.runtime.synthetic_inputs import synthetic_feed
from tests.commands import call, write_workspace
from tests.models import Net, relative_error, run_onnxruntime

SAMPLES = {"x": np.random.default_rng(0).standard_normal((8, 3, 8, 8), np.float32)}


def network():
    net = Net()
    x = net.input("x", ["batch", 3, 8, 8])
    stem = net.MaxPool(net.Relu(net.Conv(x, net.weight(8, 3, 3, 3), name="stem")), kernel_shape=[2, 2])
    branch = net.Conv(stem, net.weight(8, 8, 3, 3), net.weight(8), pads=[1] * 4, name="branch")
    joined = net.Concat(net.Relu(net.Add(branch, stem)), net.Gelu(branch), axis=1)
    larger = net.ConvTranspose(joined, net.weight(16, 4, 2, 2), strides=[2, 2], name="up")
    pooled = net.ReduceMean(larger, [2, 3], keepdims=0)
    hidden = net.Relu(net.MatMul(pooled, net.weight(4, 6), name="hidden"))
    return net.model(net.Gemm(hidden, net.weight(5, 6), transB=1, name="head", outputs=["y"]))


def build(model=None, **options):
    options = {"precision": "int8", "scheme": "tensorrt", "calib": SAMPLES, "device": "reference"} | options
    return halfstep.build(model or network(), **options)


def check_explicit_rules(model):
    """Returns how many weighted nodes are INT8. It shares no code with the exporter."""
    onnx.checker.check_model(model, full_check=True)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    makers = {name: node for node in model.graph.node for name in node.output}
    count = 0
    for node in model.graph.node:
        assert not node.op_type.startswith("QLinear")
        assert not node.op_type.endswith("Integer")
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = (constants[name] for name in node.input[1:])
            assert (scale.dtype, zero_point.dtype) == (np.float32, np.int8)
            assert (scale > 0).all()
            assert not zero_point.any()
        if node.op_type == "QuantizeLinear":
            assert constants[node.input[0]].dtype == np.float32 if node.input[0] in constants else scale.size == 1
        if node.op_type == "DequantizeLinear":
            quantiser = makers[node.input[0]]
            assert (quantiser.op_type, quantiser.input[1:]) == ("QuantizeLinear", node.input[1:])
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and node.input[1] in makers:
            source, weight = (makers[name] for name in node.input[:2])
            assert source.op_type == weight.op_type == "DequantizeLinear"
            first = node.op_type == "Conv" or any(each.name == "transB" and each.i for each in node.attribute)
            assert [each.i for each in weight.attribute if each.name == "axis"] == [0 if first else 1]
            assert all(constants[name].dtype == np.float32 for name in node.input[2:])
            count += 1
    return count


def test_a_qdq_model_keeps_the_rules_and_the_engines_outputs(tmp_path):
    engine = build(max_shapes={"x": (16, 3, 8, 8)})
    result = halfstep.export(engine, tmp_path / "qdq.onnx")
    model = onnx.load(result.output)
    assert check_explicit_rules(model) == 5
    assert (result.opset, model.ir_version, list(model.metadata_props)) == (17, 8, [])
    assert relative_error(run_onnxruntime(model, SAMPLES)["y"], engine.run(SAMPLES)["y"]) < 0.01
    assert {"--int8", "--maxShapes=x:16x3x8x8"} <= set(shlex.split(result.command))


@pytest.mark.parametrize("calibrator", [None, "entropy", "mse"])
def test_the_cache_gives_the_same_plan_back(tmp_path, calibrator):
    engine = build(calibrator=calibrator)
    result = halfstep.export(engine, tmp_path / "float.onnx", format="cache")
    exported = onnx.load(result.output)
    assert not any("Linear" in node.op_type for node in exported.graph.node)
    plan = file_of(engine).metadata.plan
    again = build(calib=None, calib_cache=result.calib_cache)
    assert file_of(again).metadata.plan == plan
    assert Path(result.calib_cache).read_text().startswith("TRT-8600-EntropyCalibration2\n")
    np.testing.assert_array_equal(again.run(SAMPLES)["y"], engine.run(SAMPLES)["y"])
    from_export = build(exported, calib=None, calib_cache=result.calib_cache)
    assert file_of(from_export).metadata.plan["tensors"] == plan["tensors"]
    assert relative_error(from_export.run(SAMPLES)["y"], engine.run(SAMPLES)["y"]) < 0.01


def test_the_trtexec_line_holds_the_layer_precisions(tmp_path):
    engine = build(layer_precision={"branch": "fp16", "head": "fp32"})
    result = halfstep.export(engine, tmp_path / "a b.onnx", calib_cache=tmp_path / "scales")
    wanted = {"stem": "int8", "branch": "fp16", "up": "int8", "hidden": "int8", "head": "fp32"}
    assert wanted.items() <= result.layer_precisions.items()
    rebuilt = halfstep.trtexec(*shlex.split(result.command)[1:], "--skipInference", "--device=reference").engine
    nodes = file_of(rebuilt).metadata.plan["nodes"]
    assert {name: nodes[name]["precision"] for name in wanted} == wanted
    assert [each.code for each in result.findings] == ["halves-by-flag"]


def test_an_operator_that_needs_a_newer_opset_is_named(tmp_path):
    net = Net()
    model = net.model(net.Mish(net.Conv(net.input("x", [8, 3, 8, 8]), net.weight(2, 3, 1, 1)), name="mish"))
    result = halfstep.export(build(model), tmp_path / "qdq.onnx")
    assert (result.opset, result.findings[0].nodes) == (18, ("mish",))


def test_other_schemes_are_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(halfstep.ModelError, match="--scheme tensorrt"):
        halfstep.export(build(scheme=None), tmp_path / "out.onnx")
    with pytest.raises(halfstep.ModelError, match="no calibrated INT8 scales"):
        halfstep.export(network(), tmp_path / "out.onnx", format="cache")
    net = Net()
    unsigned = net.QuantizeLinear(net.input("x", [2]), 0.1, np.uint8(3), name="q")
    with pytest.raises(halfstep.ModelError, match="'q' has a zero point"):
        halfstep.export(net.model(net.DequantizeLinear(unsigned, 0.1, np.uint8(3))), tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_the_command_prints_its_line_unbroken(tmp_path, monkeypatch, capsys):
    write_workspace(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    call(capsys, "build model.onnx -o e --precision int8 --scheme tensorrt --calib calib.npz --device reference")
    lines = call(capsys, "export e -o out.onnx --format cache").out.splitlines()
    assert shlex.split(next(line for line in lines if "trtexec --onnx" in line))[-1] == "--calib=out.cache"


def parsed(opset, text, **constants):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    return model


def operators(model):
    return {node.op_type for node in all_nodes(model.graph.node)}


def check_export(folder, model, x, tolerance=1e-5, **options):
    """Through an engine's file. The export must be valid, and compute what the model does."""
    halfstep.build(model, folder / "engine", device="reference", **options)
    result = halfstep.export(folder / "engine", folder / "out.onnx")
    exported = onnx.load(result.output)
    onnx.checker.check_model(exported, full_check=True)
    assert relative_error(*(run_onnxruntime(each, {"x": x})["y"] for each in (exported, model))) < tolerance
    return result, exported


def spelled_out_block(opset, dtype=np.float32):
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    body = """
        m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) q = Pow(c, two) v = ReduceMean<axes=[-1]>(q) e = Add(v, epsilon)
        d = Sqrt(e) n = Div(c, d) scaled = Mul(n, gamma) norm = Add(scaled, gamma) h = MatMul(norm, w)
        a = Div(h, root) erf = Erf(a) gate = Add(erf, one) p = Mul(h, gate) gelu = Mul(p, half)
        shifted = Add(gelu, three) clipped = Clip(shifted, zero, six) times = Mul(gelu, clipped) swish = Div(times, six)
        y = Reshape(swish, rows)"""
    random = np.random.default_rng(0)
    numbers = {"zero": 0, "half": 0.5, "one": 1, "root": 2**0.5, "two": 2, "three": 3, "six": 6, "epsilon": 1e-3}
    numbers |= {"gamma": random.uniform(0.5, 1, 8), "w": random.standard_normal((8, 8))}
    constants = {name: np.asarray(value, dtype) for name, value in numbers.items()}
    return parsed(opset, f"g({kind}[N,8] x) => ({kind}[?,4] y) {{{body}}}", rows=np.int64([-1, 4]), **constants)


@pytest.mark.parametrize(("opset", "dtype"), [(11, np.float32), (13, np.float32), (17, np.float32), (17, np.float16)])
def test_spelled_out_operators_do_not_come_back_fused(tmp_path, opset, dtype):
    model, x = spelled_out_block(opset, dtype), SAMPLES["x"][0, 0].astype(dtype)
    result, exported = check_export(tmp_path, model, x, 10 * np.finfo(dtype).eps)
    engine = onnx.load(tmp_path / "engine")
    assert {"LayerNormalization", "Gelu", "HardSwish"} <= operators(engine)
    assert (result.opset, operators(exported) - {"Cast"}) == (opset, operators(model))
    assert [each.name for each in exported.graph.node[-1].attribute] == ["allowzero"] * (opset >= 14)


def test_scales_by_channel_raise_the_opset_to_13_and_no_further(tmp_path):
    x = SAMPLES["x"].reshape(-1, 8)
    options = {"precision": "int8", "scheme": "tensorrt", "calib": {"x": x}}
    result, exported = check_export(tmp_path, spelled_out_block(11), x, 0.05, **options)
    assert (result.opset, check_explicit_rules(exported)) == (13, 1)


def test_a_spelled_out_norm_is_kept_in_fp32_by_the_flags(tmp_path):
    result, exported = check_export(tmp_path, spelled_out_block(13), SAMPLES["x"][0, 0], 0.01, precision="fp16")
    (square,) = (node.name for node in exported.graph.node if node.op_type == "Pow")
    assert f"{square}:fp32" in result.command


def test_a_fused_norm_stays_fused_but_hard_swish_does_not(tmp_path):
    text = "g(float[8,8] x) => (float[8,8] y) {n = LayerNormalization(x, scale) y = HardSwish(n)}"
    _, exported = check_export(tmp_path, parsed(17, text, scale=np.ones(8, np.float32)), SAMPLES["x"][0, 0])
    assert operators(exported) == {"LayerNormalization", "HardSigmoid", "Mul"}


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "a = Upsample<scales=[1.0, 1.0, 2.0, 2.0]>(x) y = Pad<pads=[0,0,1,0,0,0,0,1], value=2.0>(a)"),
        (9, "a = Clip<min=-1.0>(x) b = Slice<starts=[1], ends=[3], axes=[2]>(a) c, i = TopK<k=2>(b) y = Softmax(c)"),
        (10, 'y = Resize<mode="linear">(x, scales)'),
        (11, "a = Resize(x, none, scales) b, c = Split<axis=2>(a) d = ReduceSum<axes=[1]>(c) y = Softmax<axis=2>(d)"),
        (
            12,
            """s = ReduceMax<keepdims=0>(x) t = ReduceMin<keepdims=0>(x) is = Greater(s, t) y = If(is) <
            then_branch = a() => (float[?,?,?,?] u) {v = ReduceSum<axes=[0]>(x) u = Softmax(v)},
            else_branch = b() => (float[?,?,?,?] r) {r = Resize(x, none, scales)}>""",
        ),
    ],
)
def test_an_old_model_is_exported_at_its_own_opset(tmp_path, opset, body):
    text = f"g(float[8,3,8,8] x) => (float[?,?,?,?] y) {{{body}}}"
    model = parsed(opset, text, scales=np.float32([1, 1, 2, 2]), none=np.float32([]))
    assert check_export(tmp_path, model, SAMPLES["x"])[0].opset == opset


def test_what_needs_a_newer_opset_gets_the_oldest_that_will_do(tmp_path):
    uneven = parsed(21, "g(float[N] x) => (float[?] y) {a, b, y = Split<num_outputs=3>(x)}")
    assert check_export(tmp_path, uneven, np.arange(8, dtype=np.float32))[0].opset == 18
    body = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = DequantizeLinear(w, s, z) y = MatMul(d, v)"
    constants = {"s": np.float16(0.05), "z": np.int8(0), "w": np.eye(8, dtype=np.int8)}
    halves = parsed(21, f"g(float16[8,8] x) => (float16[8,8] y) {{{body}}}", **constants)
    result, _ = check_export(tmp_path, halves, SAMPLES["x"][0, 0].astype(np.float16), 1e-3)
    assert (result.opset, [each.code for each in result.findings]) == (19, ["newer-opset"])


def test_what_the_checker_refuses_is_not_written(tmp_path):
    model = parsed(17, 'g(float[2,8] x, float[2,8] z) => (int32[2,8] y) {y = BitShift<direction="LEFT">(x, z)}')
    with pytest.raises(halfstep.ModelError, match="checker would refuse"):
        halfstep.export(model, tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_an_input_of_unknown_rank_takes_that_of_the_builds_shapes(tmp_path):
    model = parsed(17, "g(float[] x) => (float[] y) {y = Relu(x)}")
    with pytest.raises(halfstep.ModelError, match=r"input 'x'.*--shapes"):
        halfstep.export(model, tmp_path / "out.onnx")
    _, exported = check_export(tmp_path, model, SAMPLES["x"][0], shapes={"x": SAMPLES["x"][0].shape})
    assert len(exported.graph.input[0].type.tensor_type.shape.dim) == 3


@pytest.mark.parametrize(
    "body",
    [
        "n = NonZero(x) c = Cast<to=1>(n) y = Squeeze(c)",
        """s = ReduceSum<keepdims=0>(x) is = Greater(s, s) y = If(is) <
        then_branch = a() => (float[] u) {u = Relu(x)}, else_branch = b() => (float[] v) {v = Neg(x)}>""",
    ],
)
def test_an_output_gets_its_rank_from_a_run_if_shapes_do_not_give_it(tmp_path, body):
    _, exported = check_export(tmp_path, parsed(17, f"g(float[8,8] x) => (float[] y) {{{body}}}"), SAMPLES["x"][0, 0])
    assert len(exported.graph.output[0].type.tensor_type.shape.dim) == 2


@pytest.mark.parametrize("name", ["fp32", "fp16", "imported-ranges", "dla"])
def test_an_engine_that_does_not_record_its_opset_is_exported(tmp_path, name):
    result = halfstep.export(Path(__file__).parents[1] / f"release/format1/{name}.onnx", tmp_path / "out.onnx")
    onnx.checker.check_model(result.output, full_check=True)
    assert result.opset <= 17


@pytest.mark.parametrize("name", ["ppocr_mobile_v2_cls", "selfie_segmentation", "ultraface_rfb_320"])
def test_real_models_keep_their_opset_operators_and_results(shared, tmp_path, name):
    path = shared / f"data/models/{name}.onnx"
    model, result = onnx.load(path), halfstep.export(path, tmp_path / "out.onnx")
    assert result.opset == next(each.version for each in model.opset_import if not each.domain)
    assert operators(onnx.load(result.output)) <= operators(model)
    graph = load_model(path)
    feed = synthetic_feed(graph, default_shapes(graph), 0)
    got = run_onnxruntime(result.output, feed)
    assert all(relative_error(got[key], value) < 1e-4 for key, value in run_onnxruntime(path, feed).items())


def test_another_tools_fp8_is_refused_for_what_it_is(tmp_path):
    net = Net()
    narrow = net.TRT_FP8QuantizeLinear(net.input("x", [2, 8]), 0.5, domain="trt")
    model = net.model(net.MatMul(net.TRT_FP8DequantizeLinear(narrow, 0.5, domain="trt"), net.weight(8, 4)))
    with pytest.raises(halfstep.ModelError, match="float8_e4m3fn values, which `export` cannot write"):
        halfstep.export(model, tmp_path / "out.onnx")
