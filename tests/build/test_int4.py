"""INT4 through the public functions."""

import json
import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import halfstep
from halfstep.build.plan_files import plan_of
from halfstep.errors import DataError, ModelError, UsageError
from halfstep.ir.blocks import blocked_weights_of
from halfstep.lowering.state.appending import rounding_of
from halfstep.passes.load import load_model
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.planning.planner import Planner
from halfstep.runtime.introspect import file_of
from tests.bodies import branch
from tests.commands import pretend_speeds
from tests.four_bit_models import VOCABULARY, WIDTH, language_model, perceptron, rows, texts
from tests.models import Net, relative_error, run_onnxruntime

REFERENCE = {"device": "reference", "threads": 1}
UNSEEN = texts(4, seed=2)


def build(model, **options):
    return halfstep.build(model, **{"precision": "int4", **REFERENCE, **options})


def error_of(engine, model, feed):
    return relative_error(engine.run(feed)["y"], run_onnxruntime(model, feed)["y"])


def precisions(engine, *names):
    nodes = plan_of(file_of(engine)).nodes
    return [nodes[name].precision for name in names]


def codes(engine):
    return [finding.code for finding in engine.findings]


def tables_in(engine):
    return [each.dtype.name for each in file_of(engine).graph.constants.values() if each.size == VOCABULARY * WIDTH]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    build(language_model(), output=folder / "engine.onnx", calib=texts(16), save_plan=folder / "plan.json")
    return folder


@pytest.fixture(scope="module")
def engine(saved):
    return halfstep.load(saved / "engine.onnx", **REFERENCE)


def test_calibration_lowers_the_error_and_keeps_the_worst_layer_in_8_bits(engine):
    plain, reasons = build(language_model()), plan_of(file_of(engine)).reasons
    assert error_of(engine, language_model(), UNSEEN) < error_of(plain, language_model(), UNSEEN) / 2
    assert precisions(engine, "embed", "up0", "down1", "loud", "head") == ["int4"] * 3 + ["int8", "int4"]
    assert "of the outputs' error" in reasons["loud"]
    assert "uncalibrated-weights" in codes(plain) and precisions(plain, "embed", "head") == ["int8"] * 2
    assert not {"uncalibrated-weights", "float-fallback", "repaired", "unused-options"} & set(codes(engine))


def test_the_file_is_standard_onnx_with_the_same_result_everywhere(saved, engine):
    onnx.checker.check_model(saved / "engine.onnx", full_check=True)
    expected = engine.run(UNSEEN)["y"]
    native = halfstep.load(saved / "engine.onnx", threads=1)
    for found in (native.run(UNSEEN), *(run_onnxruntime(saved / "engine.onnx", UNSEEN, each) for each in (0, 1))):
        assert relative_error(found["y"], expected) < 2e-3
    layers = {layer.name: layer for layer in halfstep.inspect(native).layers}
    assert (layers["up0"].precision, layers["loud"].precision) == ("int4", "int8")
    assert "of the outputs' error" in layers["loud"].reason
    assert halfstep.verify(saved / "engine.onnx", threads=1).passed


def test_a_shared_table_is_stored_once_in_either_width(saved, engine):
    assert tables_in(engine) == ["uint4"]
    assert tables_in(build(language_model())) == ["uint8"]
    assert tables_in(build(language_model(), layer_precision="head=int4")) == ["uint4"]
    assert tables_in(build(language_model(), plan=saved / "engine.onnx", layer_precision="head=int8")) == ["uint8"]


@pytest.mark.parametrize("wide", ["int8", "fp32"])
def test_shared_weights_are_compensated_though_their_first_reader_is_wider(wide, tmp_path):
    net = Net()
    x, weight = net.input("x", ["batch", WIDTH]), net.weight(WIDTH, WIDTH)
    model = net.model(net.MatMul(x, weight, name="first"), net.MatMul(net.Neg(x), weight, outputs=["y"]))
    plain, unseen = build(model, layer_precision=f"first={wide}"), rows(64, seed=2)
    engine = build(model, layer_precision=f"first={wide}", calib=rows(256), output=tmp_path / "engine.onnx")
    assert error_of(engine, model, unseen) < 0.7 * error_of(plain, model, unseen)
    np.testing.assert_equal(build(model, plan=tmp_path / "engine.onnx").run(unseen), engine.run(unseen))


def test_a_table_with_no_head_has_8_bits_and_a_small_one_stays_float():
    net = Net()
    ids = net.input("input_ids", ["batch", "length"], np.int64)
    words = net.Gather(net.weight(VOCABULARY, WIDTH), ids, name="words")
    kinds = net.Gather(net.weight(2, WIDTH), net.Mod(ids, 2), name="kinds")
    model = net.model(net.MatMul(net.Add(words, kinds), net.weight(WIDTH, WIDTH), name="linear", outputs=["y"]))
    engine = build(model)
    assert precisions(engine, "words", "kinds", "linear") == ["int8", "fp32", "int4"]
    assert error_of(engine, model, UNSEEN) < 0.1


def test_layers_with_no_form_stay_float_and_say_why():
    net = Net()
    features = net.Flatten(net.Conv(net.input("x", ["batch", 3, 4, 4]), net.weight(3, 3, 1, 1), name="conv"))
    odd = net.MatMul(features, net.weight(48, 40), name="sixteens")
    huge = net.MatMul(net.MatMul(odd, net.weight(40, 32), name="ragged"), np.eye(32, dtype="f") * 1e9, name="huge")
    nodes = plan_of(file_of(build(net.model(net.MatMul(huge, net.weight(32, 4), name="small"))))).nodes

    assert (nodes["sixteens"].precision, nodes["sixteens"].block) == ("int4", 16)
    for name, words in {"conv": "only linear", "ragged": "40 inputs", "huge": "largest", "small": "4 outputs"}.items():
        assert nodes[name].precision == "fp32" and words in nodes[name].reason


def test_a_convolution_can_be_int8_beside_blocks():
    net = Net()
    features = net.Conv(net.input("x", ["batch", 3, 4, 4]), net.weight(4, 3, 1, 1), name="conv")
    model = net.model(net.MatMul(net.Flatten(net.Relu(features)), net.weight(64, 32), name="linear", outputs=["y"]))
    engine = build(model, calib=net.feed(batch=64), layer_precision="conv=int8")
    assert precisions(engine, "conv", "linear") == ["int8", "int4"] and error_of(engine, model, net.feed()) < 0.12


def test_gemms_with_factors_and_biases_are_compensated():
    model, unseen = perceptron(), rows(256, seed=2)
    assert error_of(build(model, calib=rows(512)), model, unseen) < 0.6 * error_of(build(model), model, unseen)


def test_samples_that_are_all_zeros_are_refused():
    with pytest.raises(DataError, match="all zeros"):
        build(perceptron(), calib={"x": np.zeros((8, WIDTH), np.float32)})


def test_two_samples_do_no_harm():
    model, unseen = perceptron(), rows(256, seed=2)
    assert error_of(build(model, calib=rows(2)), model, unseen) < 1.05 * error_of(build(model), model, unseen)


def test_a_layer_in_a_branch_is_compensated():
    net = Net()
    x, weight = net.input("x", ["batch", WIDTH]), net.weight(WIDTH, WIDTH)
    is_usual = net.Less(net.ReduceMin(x, keepdims=0), 0.0)
    model = net.model(branch(net, is_usual, lambda body: body.MatMul(x, weight), lambda body: body.Neg(x), ["y"]))
    unseen = rows(64, seed=2)
    plain, calibrated = (error_of(build(model, **each), model, unseen) for each in ({}, {"calib": rows(128)}))
    assert 0 < calibrated < 0.7 * plain


@pytest.mark.parametrize("is_read_outside", [False, True])
def test_weights_that_branches_share_are_stored_once_and_known_to_every_command(is_read_outside, tmp_path):
    """Optimum's merged decoders share all their weights in this way."""
    net = Net()
    x, weight = net.input("x", ["batch", WIDTH]), net.weight(WIDTH, WIDTH)
    first = net.MatMul(x, weight, name="outer") if is_read_outside else x
    bodies = (
        lambda body: body.MatMul(first, weight, name="usual"),
        lambda body: body.MatMul(body.Neg(first), weight, name="rare"),
    )
    model = net.model(branch(net, net.Less(net.ReduceMin(x, keepdims=0), 0.0), *bodies, ["y"]))
    engine, feed = build(model, calib=rows(128), scheme="tensorrt", output=tmp_path / "engine.onnx"), rows(8, seed=2)
    expected = engine.run(feed)["y"]

    np.testing.assert_array_equal(build(model, plan=tmp_path / "engine.onnx").run(feed)["y"], expected)
    amended = halfstep.build(engine, layer_precision="usual=fp32", **REFERENCE)
    assert precisions(amended, "usual", "rare") == ["fp32", "int4"]
    np.testing.assert_allclose(amended.run(feed)["y"], expected, atol=1e-5)

    halfstep.export(engine, tmp_path / "out.onnx")
    exported = onnx.load(tmp_path / "out.onnx")
    np.testing.assert_allclose(run_onnxruntime(exported, feed)["y"], expected, atol=1e-5)
    (choice,) = (node for node in exported.graph.node if node.op_type == "If")
    assert all("Transpose" not in [node.op_type for node in each.g.node] for each in choice.attribute)
    for file in (exported, onnx.load(tmp_path / "engine.onnx")):
        assert [each.data_type for each in file.graph.initializer].count(TensorProto.INT4) == 1


@pytest.mark.parametrize("use", ["index", "angle", "code"])
def test_a_table_whose_exact_values_matter_stays_float(use):
    net = Net()
    table = net.random.integers(0, VOCABULARY, (VOCABULARY, 32)).astype(np.float32)
    found = net.Identity(net.Gather(table, net.input("input_ids", ["batch", "length"], np.int64), name="table"))
    if use == "index":
        y = net.Gather(net.weight(VOCABULARY), net.Cast(found, to=TensorProto.INT64), outputs=["y"])
    elif use == "angle":
        y = net.Cos(net.Concat(found, found, axis=-1), outputs=["y"])
    else:
        y = net.Where(net.Equal(found, 7.0), 1.0, 0.0, outputs=["y"])
    engine = build(model := net.model(y))
    assert precisions(engine, "table") == ["fp32"] and error_of(engine, model, UNSEEN) < 1e-5


def test_on_a_gpu_tensors_are_fp16_and_inputs_are_not_rounded():
    graph = load_model(language_model())
    plan = Planner(graph, fast_half="fp16").plan("int4")
    explicit = apply_plan(graph, plan)
    assert plan.storage == "fp16" and "Round" not in {node.op for node in explicit.nodes}
    for node in (each for each in explicit.nodes if each.op == "MatMul"):
        assert explicit.producers[node.inputs[0]].op == "Cast" and blocked_weights_of(explicit, node.inputs[1])


def test_a_head_of_the_last_position_is_calibrated_on_all(engine):
    last = build(language_model(last_only=True), calib=texts(16))
    np.testing.assert_allclose(last.run(UNSEEN)["y"], engine.run(UNSEEN)["y"][:, -1:], atol=1e-4)


def test_a_cache_is_held_in_fp16():
    net = Net()
    x, caches = net.input("x", ["batch", "length", WIDTH]), []
    for part in ("key", "value"):
        past, new = net.input(f"past_key_values.0.{part}", ["batch", "past", WIDTH]), net.weight(WIDTH, WIDTH)
        caches.append(net.Concat(past, net.MatMul(x, new), axis=1, outputs=[f"present.0.{part}"]))
    keys = net.Mul(net.Transpose(caches[0], perm=[0, 2, 1]), 0.125)
    mixed = net.MatMul(net.Softmax(net.MatMul(net.MatMul(x, net.weight(WIDTH, WIDTH)), keys)), caches[1])
    model = net.model(net.MatMul(mixed, net.weight(WIDTH, WIDTH), outputs=["y"]), *caches)
    engine = build(model)
    graph = file_of(engine).graph
    assert [rounding_of(graph, *each) for each in zip(graph.inputs[1:], caches, strict=True)] == [np.float16] * 2
    assert error_of(engine, model, net.feed()) < 0.2
    assert "--fp16" not in halfstep.export(build(model, scheme="tensorrt"), os.devnull).command


def test_the_check_widens_a_layer_that_4_bits_ruin():
    """The layer's large weights meet inputs that are nearly zero, and leave the others no levels."""
    net = Net()
    sizes = np.where(np.arange(WIDTH) % 16, 1, 25).astype(np.float32)
    weight = net.random.standard_normal((WIDTH, WIDTH), np.float32) * sizes[:, None]
    model = net.model(net.MatMul(net.input("x", ["batch", WIDTH]), weight, name="only", outputs=["y"]))
    samples = {"x": net.random.standard_normal((256, WIDTH), np.float32) / sizes}

    checked, unchecked = (build(model, calib=samples, no_check=each) for each in (False, True))
    assert error_of(unchecked, model, samples) > 0.4 and error_of(checked, model, samples) < 0.1
    assert precisions(checked, "only") == ["int8"] and "repaired" in codes(checked)
    found = halfstep.diff(model, unchecked, data=samples, **REFERENCE)
    assert [(each.nodes, each.precision) for each in found.culprits] == [(("only",), "int4")]
    assert found.culprits[0].code == "mixed-ranges"
    assert any("only=int8" in finding.advice for finding in found.findings)


def test_diff_blames_the_layer_whose_blocks_mix_sizes():
    found = halfstep.diff(language_model(), build(language_model()), data=UNSEEN, **REFERENCE)
    assert "loud" in found.culprits[0].nodes
    assert {layer.precision for layer in found.layers if "up0" in layer.nodes} == {"int4"}


def test_a_plan_builds_the_same_engine_from_an_engine_or_with_the_samples(saved, engine):
    expected = engine.run(UNSEEN)["y"]
    for options in ({"plan": saved / "engine.onnx"}, {"plan": saved / "plan.json", "calib": texts(16)}):
        again = build(language_model(), **options)
        np.testing.assert_array_equal(again.run(UNSEEN)["y"], expected)
        assert not {"unused-options", "uncalibrated-weights"} & set(codes(again))


def test_a_plan_never_loses_its_compensation_in_silence(saved):
    with pytest.raises(UsageError, match="Add --calib"):
        build(language_model(), plan=saved / "plan.json")
    with pytest.raises(UsageError, match="Add --calib"):
        build(language_model(), plan=saved / "engine.onnx", layer_precision="loud=int4")
    with pytest.raises(UsageError, match="other weights"):
        build(language_model(seed=1), plan=saved / "engine.onnx")
    plan = json.loads((saved / "plan.json").read_text())
    del plan["compensated"]
    assert "uncalibrated-weights" in codes(build(language_model(), plan=plan))


@pytest.mark.parametrize(
    ("node", "change", "message"),
    [
        ("up0", {"block": 48}, "divides its 64 inputs"),
        ("up0", {"block": None}, 'needs a "block"'),
        ("embed", {"block": 128}, "divides its 64 inputs"),
        ("up0", {"block": 10}, "a multiple of 16"),
        ("up0", {"scaling": "row"}, "cannot be scaled by row"),
        ("loud", {"block": None}, "scaled by block"),
    ],
)
def test_a_bad_edit_is_named(saved, node, change, message):
    plan = json.loads((saved / "plan.json").read_text()) | {"compensated": False}
    plan["nodes"][node] |= change
    with pytest.raises(UsageError, match=message):
        build(language_model(), plan=plan)


def test_an_edited_block_and_width_take_effect(saved):
    plan = json.loads((saved / "plan.json").read_text())
    plan["nodes"]["down0"]["block"], plan["nodes"]["up1"]["precision"] = 128, "int8"
    graph = file_of(build(language_model(), plan=plan, calib=texts(4))).graph
    found = {node.name: blocked_weights_of(graph, node.inputs[1]) for node in graph.nodes if node.op == "MatMul"}
    assert (found["down0"].block, found["down0"].bits, found["up1"].bits) == (128, 4, 8)


def test_an_engines_layer_is_widened_and_the_others_keep_their_bytes(engine):
    amended = halfstep.build(engine, layer_precision=["up0=fp32", "head=fp32"], **REFERENCE)
    assert precisions(amended, "up0", "up1", "embed") == ["fp32", "int4", "int4"] and "rounded-weights" in codes(
        amended
    )
    assert relative_error(amended.run(UNSEEN)["y"], engine.run(UNSEEN)["y"]) < 0.02
    with pytest.raises(UsageError, match="original model"):
        halfstep.build(engine, layer_precision="up0=int8", **REFERENCE)


def test_the_export_has_weight_only_blocks_as_tensorrt_takes_them(tmp_path):
    engine = build(language_model(), scheme="tensorrt", calib=texts(4))
    result = halfstep.export(engine, tmp_path / "out.onnx")
    model = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(model, full_check=True)
    stored, made = {each.name: each for each in model.graph.initializer}, {n.output[0]: n for n in model.graph.node}

    widened = [made[node.input[1]] for node in model.graph.node if node.op_type == "MatMul" and node.name != "loud"]
    assert len(widened) == 5 and "--int4" in result.command and ":int4" not in result.command
    for node in widened:
        levels, scales = (stored[name] for name in node.input)
        assert (node.op_type, levels.data_type) == ("DequantizeLinear", TensorProto.INT4)
        assert {each.name: each.i for each in node.attribute} == {"axis": 0, "block_size": 64}
        assert (onnx.numpy_helper.to_array(scales) > 0).all()
    assert relative_error(run_onnxruntime(model, UNSEEN)["y"], engine.run(UNSEEN)["y"]) < 1e-5
    with pytest.raises(ModelError, match="--format qdq"):
        halfstep.export(engine, tmp_path / "out.onnx", format="cache")


def test_the_export_refuses_zero_points(engine, tmp_path):
    with pytest.raises(ModelError, match="int4 --scheme tensorrt"):
        halfstep.export(engine, tmp_path / "out.onnx")


@pytest.mark.parametrize(("fewest_weights", "chosen"), [(1, "int4"), (1 << 22, "int8")])
def test_optimize_tries_int4_where_a_call_waits_for_its_weights(monkeypatch, fewest_weights, chosen):
    monkeypatch.setattr("halfstep.search.by_speed._FEWEST_WEIGHTS_FOR_INT4", fewest_weights)
    pretend_speeds(monkeypatch, fp32=4, int8=2, int4=1)
    result = halfstep.optimize(perceptron(), rows(64, seed=2), calib=rows(64), max_drop=40, threads=1)
    assert result.chosen == chosen
    assert ("int4" in [each.name for each in result.candidates]) == (chosen == "int4")
