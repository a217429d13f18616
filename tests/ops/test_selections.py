"""NonZero, Compress, NonMaxSuppression, and TensorRT's NMS plugins."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import halfstep
from benchmarks.efficient_nms import with_nms, yolo_detections
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.errors import HalfstepError, ModelError
from halfstep.ir.onnx.proto import from_proto, to_proto
from halfstep.lowering.flow.cutting import _dependence_of
from halfstep.passes.load import load_model
from tests.engines import engine_of
from tests.models import Net, run_onnxruntime
from tests.ops.selections import CASES, PLUGINS, STANDARD, assert_same, boxes_of, check_case, scores_of
from tests.runtime.node_cases import _check, node_cases

DATA = Path(os.environ.get("HALFSTEP_TEST_DATA", "missing"), "data")
needs_data = pytest.mark.skipif(not DATA.exists(), reason="needs HALFSTEP_TEST_DATA")


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("name", CASES)
def test_results_are_right_without_onnx_runtime(name, device):
    check_case(name, device)


@pytest.mark.parametrize("name", CASES)
def test_onnx_runtime_can_run_the_definitions(name):
    model, feeds, oracle = CASES[name]()
    graph = load_model(model)
    defined = to_proto(replace(_dependence_of(graph).graph, outputs=graph.outputs) if name in STANDARD else graph)

    assert defined.functions
    for feed in feeds:
        assert_same(run_onnxruntime(defined, feed), oracle(feed))


@pytest.mark.parametrize("name", ["non-zero", "nms-corners", "nms-unlimited", "efficient", "batched"])
def test_a_new_size_compiles_nothing(name, monkeypatch):
    model, (first, *_), oracle = CASES[name]()
    engine, networks, compile_ = engine_of(model, threads=2, fallback=False), [], CpuBackend.compile
    free = {spec.name: [isinstance(size, str) for size in spec.shape] for spec in load_model(model).inputs}
    feeds = [
        {key: np.tile(x, [times if each else 1 for each in free[key]]) for key, x in first.items()}
        for times in (2, 3, 4)
    ]
    for feed in feeds[:2]:
        engine.run(feed)
    monkeypatch.setattr(CpuBackend, "compile", lambda *given: networks.append(given[1]) or compile_(*given))

    assert_same(engine.run(feeds[2]), oracle(feeds[2]))
    assert networks == []


def test_onnx_node_cases_are_native():
    cases = [each for each in node_cases() if each.name.startswith(("test_nonzero", "test_compress", "test_nonmax"))]
    assert len(cases) >= 14
    for case in cases:
        _check(case, engine_of(case.model, "reference", fallback=False).run)


def test_non_zero_of_a_number():
    net = Net()
    model = net.model(net.NonZero(net.input("x", [], np.int32)))
    for feed in ({"x": np.array(number, np.int32)} for number in (0, 3)):
        assert_same(engine_of(model, fallback=False).run(feed), run_onnxruntime(model, feed))


def test_non_zero_runs_between_sequences():
    net = Net()
    first = net.SequenceAt(net.SequenceConstruct(net.input("x", [2, 3])), 0)
    model = net.model(net.SequenceAt(net.SequenceConstruct(net.NonZero(first)), 0))
    feed = {"x": np.float32([[0, 1, 0], [2, 0, 3]])}
    assert_same(engine_of(model).run(feed), run_onnxruntime(model, feed))


def test_a_constant_limit_bounds_the_picks():
    net = Net()
    kept = net.NonMaxSuppression(net.input("boxes", [1, 900, 4]), net.input("scores", [1, 80, 900]), [7], [0.5])
    graph = _dependence_of(load_model(net.model(kept))).graph
    (picks,) = (node.outputs[0] for node in graph.nodes if node.op == "BoundedNonMaxSuppression")
    assert _dependence_of(graph).types[picks].shape == (1, 80, 7)


def test_under_a_huge_limit_the_scores_that_pass_bound_the_picks():
    dependence = _dependence_of(load_model(CASES["nms-unlimited"]()[0]))
    (nms,) = (node for node in dependence.graph.nodes if node.op == "BoundedNonMaxSuppression")
    assert dependence.size_sources(nms)


def test_an_overlap_threshold_over_one_is_refused():
    net = Net()
    kept = net.NonMaxSuppression(net.input("boxes", [1, 9, 4]), net.input("scores", [1, 2, 9]), [7], [45.0])
    with pytest.raises(ModelError, match="from 0 to 1"):
        halfstep.build(net.model(kept), threads=1)


def two_plugins():
    net = Net()
    boxes, scores = net.input("boxes", [2, 20, 4]), net.MatMul(net.input("scores", [2, 20, 16]), net.weight(16, 3))
    first = net.EfficientNMS_TRT(boxes, scores, outputs=4, max_output_boxes=[5], score_threshold=[0.25])
    second = net.EfficientNMS_TRT(boxes, scores, outputs=4, domain="TRT", max_output_boxes=7, box_coding=1)
    return net.model(*first, *second), {
        "boxes": boxes_of(net.random, 2, 20),
        "scores": scores_of(net.random, 2, 20, 16),
    }


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_an_engine_is_portable_and_its_export_has_the_plugins(precision, tmp_path):
    (model, feed), path = two_plugins(), tmp_path / "engine.onnx"
    halfstep.build(model, path, precision=precision, calib=[feed], threads=1, no_fallback=True)
    results = halfstep.load(path, threads=1).run(feed)
    onnx.checker.check_model(path, full_check=True)
    for name, value in run_onnxruntime(path, feed).items():
        np.testing.assert_allclose(results[name], value, 2e-3, strict=True)

    halfstep.export(path, tmp_path / "exported.onnx")
    exported = onnx.load(tmp_path / "exported.onnx")
    plugins = [node for node in exported.graph.node if node.op_type == "EfficientNMS_TRT"]
    settings = [{each.name: onnx.helper.get_attribute_value(each) for each in node.attribute} for node in plugins]
    assert not exported.functions
    assert [(each["max_output_boxes"], each["box_coding"], each["plugin_version"]) for each in settings] == [
        (5, 0, b"1"),
        (7, 1, b"1"),
    ]


def test_a_plugin_in_a_float16_model_gives_float16():
    model, (feed, *_), oracle = PLUGINS["efficient"]()
    for value in model.graph.input:
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    expected = {name: x.astype(np.float16) if x.dtype.kind == "f" else x for name, x in oracle(feed).items()}
    assert_same(engine_of(model, fallback=False).run({key: x.astype(np.float16) for key, x in feed.items()}), expected)


@pytest.mark.parametrize(
    ("op", "scores", "settings", "message"),
    [
        ("EfficientNMS_TRT", [1, 9, 2], {"max_output_boxes": 0}, "must keep from 1"),
        ("EfficientNMS_TRT", [1, 9, 2], {"iou_threshold": "high"}, "one finite number"),
        ("EfficientNMS_TRT", [1, 9, 2], {"box_coding": 2}, "0 or 1"),
        ("EfficientNMS_TRT", [1, 2, 9], {}, r"scores \[batch, boxes, classes\]"),
        ("BatchedNMS_TRT", [1, 9, 2], {"topK": 4}, "lacks the attribute 'numClasses'"),
    ],
)
def test_a_bad_plugin_gets_a_clear_message(op, scores, settings, message):
    net = Net()
    outputs = net.node(op, net.input("boxes", [1, 9, 4]), net.input("scores", scores), outputs=4, **settings)
    with pytest.raises(HalfstepError, match=message):
        halfstep.build(net.model(*outputs), threads=1)


def test_a_plugin_comes_back_from_its_file_as_it_was():
    graph = load_model(two_plugins()[0])
    again = from_proto(to_proto(graph))
    assert [(n.op, n.domain, n.attributes) for n in again.nodes] == [
        (n.op, n.domain, n.attributes) for n in graph.nodes
    ]


@needs_data
def test_blazeface_agrees_with_onnx_runtime():
    path = DATA / "models/blazeface_nms.onnx"
    engine, counts = engine_of(path, fallback=False), []
    for least in (0.02, 0.1, 0.999):
        feed = {"input": np.random.default_rng(0).uniform(-1, 1, (1, 128, 128, 3)).astype(np.float32)}
        feed |= {"conf_threshold": np.float32([least]), "max_detections": np.array([25])}
        feed |= {"iou_threshold": np.float32([0.3])}
        results = engine.run(feed)
        for name, value in run_onnxruntime(path, feed).items():
            np.testing.assert_allclose(results[name], value, 1e-3, 1e-4, strict=True)
            counts.append(value.size)
    assert counts[0] and not counts[-1]


@needs_data
def test_yolo_with_the_plugin_agrees_with_numpy():
    from benchmarks.gpu_nms import images_of

    path = DATA / "models/yolov5n.onnx"
    engine = engine_of(with_nms(path), fallback=False)
    for image in images_of(DATA, 2):
        results = engine.run({"images": image})
        expected = yolo_detections(run_onnxruntime(path, {"images": image})["output0"])
        assert expected["num_dets"].item() > 0
        for name, value in expected.items():
            np.testing.assert_allclose(results[name], value, 1e-3, 1e-2, strict=True)
