"""What a checked build does to an engine of the `tensorrt` scheme, and what must still hold of it afterwards."""

import copy
import math
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.arguments.data import open_data
from halfstep.build.pipeline import Builder
from halfstep.build.repair.steering import Steering
from halfstep.diagnose.diff.alignment import Pair
from halfstep.errors import UsageError
from halfstep.measure.named_engines import NamedEngine
from halfstep.passes.load import load_model
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.calibration.statistics import Samples
from halfstep.quantize.plan import Adjustments, Treatment
from halfstep.quantize.planning.planner import Planner
from halfstep.runtime.introspect import file_of, target_of
from halfstep.search.ladder import Ladder
from halfstep.tensorrt.ranges.files import read_ranges
from tests.export.test_tensorrt_export import check_explicit_rules
from tests.models import Net, relative_error, run_onnxruntime
from tests.quantize.uneven_models import MODELS, OTHERS, SAMPLES

each_model = pytest.mark.parametrize("name", MODELS)


def build(model, calib=SAMPLES, **options):
    options = {"precision": "int8", "scheme": "tensorrt", "device": "reference", "threads": 1} | options
    return halfstep.build(model, calib=calib, **options)


def fully_refined(model):
    """With gains and compensation wherever they can go. A checked build would take longer to choose them."""
    graph, feeds = load_model(model), [{"x": each[None]} for each in SAMPLES["x"]]
    statistics = replace(calibrate(graph, feeds, 1), source=Samples(feeds, 1))
    treatments = dict.fromkeys(statistics.tensors, Treatment(balanced=True, compensated=True))
    plan = Planner(graph, statistics, scheme="tensorrt").plan("int8", Adjustments(treatments))
    return halfstep.build(model, plan=plan.to_json(), device="reference")


@cache
def refined(name):
    return fully_refined(MODELS[name]())


def plan_of(engine):
    return file_of(engine).metadata.plan


def error(engine, model, feed=OTHERS):
    return relative_error(engine.run(feed)["y"], run_onnxruntime(model, feed)["y"])


@each_model
def test_uneven_channels_are_mended_with_every_layer_left_in_int8(name):
    model, engine = MODELS[name](), refined(name)
    plain = build(model, no_check=True)
    assert error(engine, model) < error(plain, model) / 3
    assert plan_of(engine)["nodes"] == plan_of(plain)["nodes"]
    assert not plan_of(plain).keys() & {"gains", "flips"}


def test_a_build_equalises_before_it_widens_and_says_so():
    model = MODELS["mobile"]()
    engine = build(model)
    assert error(engine, model) < error(build(model, no_check=True), model) / 3
    assert {each["precision"] for each in plan_of(engine)["nodes"].values()} == {"int8"}
    assert "channels rescaled" in next(each.message for each in engine.findings if each.code == "repaired")
    assert "gains" not in plan_of(build(model, scheme="halfstep"))


@each_model
def test_the_plan_alone_gives_the_same_engine(name, tmp_path):
    refined(name).save(tmp_path / "engine.onnx")
    again = halfstep.build(MODELS[name](), plan=tmp_path / "engine.onnx", device="reference")
    ours, theirs = (file_of(each).graph.constants for each in (again, refined(name)))
    assert {key: value.tobytes() for key, value in ours.items()} == {
        key: value.tobytes() for key, value in theirs.items()
    }


@each_model
def test_exports_hold_the_gains_in_their_weights_wherever_that_is_exact(name, tmp_path):
    engine, own = refined(name), [node.op_type for node in MODELS[name]().graph.node]
    expected = engine.run(OTHERS)["y"]
    model = onnx.load(halfstep.export(engine, tmp_path / "qdq.onnx").output)
    assert check_explicit_rules(model) == sum(map(own.count, ("Conv", "ConvTranspose", "Gemm", "MatMul")))
    assert relative_error(run_onnxruntime(model, OTHERS)["y"], expected) < 0.002
    added = [node.op_type for node in model.graph.node].count("Mul") - own.count("Mul")
    assert added == (2 if name == "cross_stage" else 0)

    result = halfstep.export(engine, tmp_path / "float.onnx", format="cache")
    imported = halfstep.build(result.output, precision="int8", calib_cache=result.calib_cache, device="reference")
    assert relative_error(imported.run(OTHERS)["y"], expected) < 0.002
    original = build(MODELS[name](), None, calib_cache=result.calib_cache)
    assert plan_of(original)["tensors"] == plan_of(engine)["tensors"]
    assert read_ranges(result.calib_cache).scales.keys() == plan_of(engine)["tensors"].keys()


@each_model
@pytest.mark.parametrize("format", [None, "qdq", "cache"])
def test_diff_compares_equalised_tensors_in_the_models_units(name, format, tmp_path):
    engine, baseline = refined(name), halfstep.build(MODELS[name](), device="reference")
    if format:
        engine = halfstep.load(halfstep.export(engine, tmp_path / "m.onnx", format=format).output, device="reference")
    pair = Pair(baseline, engine).at(SAMPLES)
    ours, theirs = pair.a.run(SAMPLES), pair.b.run(SAMPLES)
    assert any(link.b.factor is not None for link in pair.links.values())
    for link in pair.links.values():
        found, expected = link.b.real(theirs), link.expected(ours)
        assert np.vdot(found, expected) / np.vdot(expected, expected) == pytest.approx(1, abs=0.02), link.original
        assert np.linalg.norm(found) / np.linalg.norm(expected) == pytest.approx(1, abs=0.02), link.original


@each_model
@pytest.mark.parametrize("wide", ["fp32", "fp16"])
def test_a_layer_of_an_equalised_engine_can_be_widened(name, wide, tmp_path):
    model, engine = MODELS[name](), refined(name)
    widened = halfstep.build(engine, layer_precision={"inner": wide}, device="reference")
    assert plan_of(widened)["nodes"]["inner"]["precision"] == wide
    assert plan_of(widened)["gains"] == plan_of(engine)["gains"]
    assert error(widened, model) < 1.2 * error(engine, model)
    exported = halfstep.export(widened, tmp_path / "qdq.onnx").output
    assert relative_error(run_onnxruntime(exported, OTHERS)["y"], widened.run(OTHERS)["y"]) < 0.01


def test_gains_that_would_clip_every_new_sample_are_dropped():
    """Each sample fires a channel of its own, so the channels that none fired look small."""
    net, rng = Net(), np.random.default_rng(0)
    hidden = net.Relu(net.MatMul(net.input("x", ["batch", 200, 32]), np.eye(32, dtype=np.float32)))
    weight = rng.standard_normal((32, 20), np.float32)
    model = net.model(net.MatMul(hidden, weight, outputs=["y"]))
    rows = rng.uniform(0, 1, (16, 200, 32)).astype(np.float32)
    rows[np.arange(16), 0, np.arange(16)] = 15
    data, others = {"x": rows[:8]}, {"x": rows[8:]}
    engine = build(model, data, layer_precision={"matmul_0": "fp32"})
    assert "gains" not in plan_of(engine)
    assert error(engine, model, others) < 0.1


def test_gains_along_rows_are_not_folded_into_a_stack_of_matrices(tmp_path):
    net = Net()
    x = net.MatMul(net.MatMul(net.input("x", [2, 8, 8]), net.weight(8, 8)), net.weight(2, 8, 8))
    x = net.Add(x, net.weight(8, 1))
    model, feed = net.model(net.Conv(net.Relu(x), net.weight(4, 8, 1), outputs=["y"])), net.feed()
    gains = {x: {"factors": np.linspace(1, 0.3, 8).tolist(), "axis": -2}}
    plan = plan_of(build(model, feed, no_check=True)) | {"gains": gains}
    engine = halfstep.build(model, plan=plan, device="reference")
    assert error(engine, halfstep.export(engine, tmp_path / "qdq.onnx").output, feed) < 0.002


@pytest.mark.parametrize("name", ["cross_stage", "transformer"])
def test_an_exported_model_can_be_refined_amended_and_compared_again(name, tmp_path):
    model, first = MODELS[name](), halfstep.export(refined(name), tmp_path / "float.onnx", format="cache").output
    engine = halfstep.build(fully_refined(onnx.load(first)), layer_precision={"head": "fp32"}, device="reference")
    assert error(engine, model) < error(refined(name), model)
    second = halfstep.export(engine, tmp_path / "qdq.onnx").output
    assert max(each.own or 0 for each in halfstep.diff(model, second, data=SAMPLES, device="reference").layers) < 5


def test_the_cpu_gives_the_references_bits():
    engine = halfstep.build(MODELS["mobile"](), plan=refined("mobile"), threads=1)
    np.testing.assert_array_equal(engine.run(OTHERS)["y"], refined("mobile").run(OTHERS)["y"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: plan["gains"]["stem_out"]["factors"].pop(), "gains for 'stem_out' fit no tensor"),
        (lambda plan: plan["gains"].update(nowhere=plan["gains"]["stem_out"]), "gains for 'nowhere' fit no tensor"),
        (lambda plan: plan["gains"]["stem_out"].update(factors=[-1] * 8), "must be positive"),
        (lambda plan: plan.update(flips={"inner": "?"}), "must be Base64"),
        (lambda plan: plan.update(flips={"inner": "AAAA"}), "a bit for each of its 576 weights"),
        (lambda plan: plan.update(flips={"nowhere": "AAAA"}), "names the node 'nowhere'"),
        (lambda plan: plan.update(scheme="halfstep"), 'Only a plan of the scheme "tensorrt"'),
    ],
)
def test_an_edited_plan_that_misfits_is_refused(edit, message):
    edit(plan := copy.deepcopy(plan_of(refined("residual"))))
    with pytest.raises(UsageError, match=message):
        halfstep.build(MODELS["residual"](), plan=plan, device="reference")


def detector_of_spikes():
    """Its first output saturates, so it loses nothing if spikes are clipped. Its second reads them."""
    net = Net()
    x = net.input("x", ["batch", 16])
    hidden = net.Gemm(x, np.eye(16, dtype=np.float32), name="reader")
    return net, net.Tanh(hidden, outputs=["y"]), net.Relu(net.Sub(hidden, 10.0), outputs=["spikes"])


def test_a_range_is_clipped_only_where_the_outputs_do_not_need_it():
    data = {"x": np.random.default_rng(0).standard_normal((64, 16), np.float32)}
    data["x"][::4, 0] = 24
    net, saturated, spikes = detector_of_spikes()

    def covered(*outputs, **options):
        return 127 * plan_of(build(net.model(*outputs), data, **options))["tensors"]["x"]["scale"]

    assert covered(saturated) < 12
    assert covered(saturated, spikes) == pytest.approx(24)
    assert covered(saturated, calibrator="minmax") == pytest.approx(24)


def test_weights_whose_errors_add_up_are_rounded_to_cancel_and_their_plan_keeps_that():
    net, rng = Net(), np.random.default_rng(0)
    weight = rng.standard_normal((64, 20)).astype(np.float32)
    weight[0], weight[1] = 40, -40
    model = net.model(net.MatMul(net.input("x", ["batch", 64]), weight, outputs=["y"]))
    data, others = ({"x": np.repeat(each, 64, axis=1)} for each in rng.uniform(-1, 1, (2, 256, 1)).astype(np.float32))
    engine = build(model, data)
    assert error(engine, model, others) < error(build(model, data, no_check=True), model, others) / 3
    again = halfstep.build(model, plan=plan_of(engine), device="reference")
    np.testing.assert_array_equal(again.run(others)["y"], engine.run(others)["y"])


def test_a_search_refines_too_and_leaves_each_layer_measured():
    baseline = halfstep.build(MODELS["mobile"](), device="reference")
    builder = Builder.of(file_of(baseline), target_of(baseline), {})
    builder = replace(builder, options=builder.options | {"scheme": "tensorrt"})
    planner = builder.planner(builder.calibrate(dataset := open_data({"x": SAMPLES["x"][:8]}, builder.graph)))
    ladder = Ladder("int8", planner, Steering(NamedEngine("fp32", baseline), planner.structure, dataset), None)
    ladder.repair(False, 0.1, math.inf)
    assert ladder.top.repairs[0].kind == "equalisation"
    assert len(ladder.top.noise) == len(planner.structure.weighted)
