"""Overrides, plan files, and models that are already narrow."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halfstep.errors import UsageError
from halfstep.ir.onnx.proto import to_proto
from halfstep.passes.load import load_model
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.formats.table import PRECISIONS
from halfstep.quantize.plan_reader import plan_from_json
from halfstep.quantize.planning.planner import make_plan
from tests.quantize.models import error_of, feed_for, narrow, parse, residual_cnn, rounded_tensors, transformer


def test_an_override_takes_the_whole_fused_layer():
    plan, explicit = narrow(residual_cnn(), overrides={"to_bl*": "fp32"})

    assert {name for name, reason in plan.reasons.items() if "to_bl*" in reason} == {"to_c", "to_d", "to_block"}
    assert explicit.producers["c"].inputs == ("inner", "w3")


def test_a_later_pattern_wins():
    plan = narrow(residual_cnn(), overrides={"*": "fp16", "to_a": "int8"})[0]
    assert [plan.nodes[name].precision for name in ("to_a", "to_stem", "to_b")] == ["int8", "int8", "fp16"]


def test_a_pattern_finds_a_node_that_was_folded_away():
    graph = parse(
        "(float[N,2,4,4] x) => (float[N,2,4,4] y) { a = Conv(x, w) y = BatchNormalization(a, b, b, b, variance) }",
        w=(2, 2, 1, 1),
        b=(2,),
        variance=np.ones(2, "f"),
    )
    plan = make_plan(graph, "fp32", overrides={"to_y": "bf16"})
    assert [decision.precision for decision in plan.nodes.values()] == ["bf16"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"to_blok": "fp32"}}, "matches no node.*to_block"),
        ({"overrides": {"to_a": "int2"}}, "'int2'. Choose from"),
        ({"calibrator": "best"}, "minmax, percentile, entropy, mse"),
        ({"scheme": "other"}, "tensorrt"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        make_plan(residual_cnn(), "fp16", **options)


@pytest.fixture(scope="module", params=[residual_cnn, transformer])
def calibrated(request):
    graph = request.param()
    return graph, calibrate(graph, [feed_for(graph)])


@given(data=st.data())
def test_any_mix_of_precisions_runs_and_survives_json(calibrated, data):
    graph, statistics = calibrated
    precisions, names = st.sampled_from(PRECISIONS), st.sampled_from([node.name for node in graph.nodes])
    precision = data.draw(precisions)
    plan = make_plan(graph, precision, statistics, overrides=data.draw(st.dictionaries(names, precisions)))
    explicit = apply_plan(graph, plan)

    assert plan_from_json(json.loads(json.dumps(plan.to_json(), allow_nan=False))) == plan
    assert set(plan.tensors) <= rounded_tensors(explicit)
    assert all(name in plan.reasons for name, decision in plan.nodes.items() if decision.precision != precision)
    has_4_bits = any(decision.precision == "int4" for decision in plan.nodes.values())
    assert error_of(graph, explicit, axis=-1) < (0.25 if has_4_bits else 0.1 if plan.fp8_scales else 0.03)


def test_a_node_edited_to_fp32_reads_floats():
    graph = residual_cnn()
    data = narrow(graph)[0].to_json()
    data["nodes"]["to_b"] = {"precision": "fp32"}

    explicit = apply_plan(graph, plan_from_json(data))

    assert explicit.producers["b"].inputs == ("pooled", "w2")
    assert error_of(graph, explicit) < 0.01


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["version"], 2, "version"),
        (["nodes"], [], "'nodes' of the plan is .*an object"),
        (["tensor"], {}, "unknown key 'tensor'"),
        (["nodes", "to_a", "precision"], "half", "'precision' of 'to_a'"),
        (["nodes", "to_a", "precision"], None, "has no 'precision'"),
        (["nodes", "to_a", "scaling"], "row", "only Gemm and MatMul"),
        (["nodes", "to_a", "scaling"], "channel", "needs 3 scales"),
        (["nodes", "to_stemm"], {"precision": "fp32"}, "'to_stemm'.*Did you mean 'to_stem'"),
        (["nodes", "to_a"], ..., "no precision for the node 'to_a'"),
        (["tensors", "x"], ..., "'x' has no scale"),
        (["tensors", "x", "scale"], 0, "positive"),
        (["tensors", "x", "scale"], float("nan"), "finite"),
        (["tensors", "x", "scale"], "1", "number"),
        (["tensors", "x", "zero_point"], 256, "0 to 255"),
        (["scheme"], "tensorrt", "'zero_point' of 'x'"),
        (["corrections", "to_a"], [0.5], "8 values"),
        (["smoothing", "flat"], [1, -1], "item 1 of 'flat'"),
        (["channels", "block"], {"scales": [1, 1], "zero_point": 0, "axis": -3}, "'block'"),
    ],
)
def test_a_bad_edit_is_named(path, value, message):
    graph = residual_cnn()
    data = parent = narrow(graph)[0].to_json()
    for key in path[:-1]:
        parent = parent[key]
    if value is ...:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value

    with pytest.raises(UsageError, match=message):
        apply_plan(graph, plan_from_json(data))


@pytest.mark.parametrize("model", [residual_cnn, transformer])
@pytest.mark.parametrize("first", ["int8", "fp16"])
@pytest.mark.parametrize("second", ["int8", "fp16", "fp32"])
def test_a_narrow_model_is_not_narrowed_again(model, first, second):
    graph = load_model(to_proto(narrow(model(), first)[1]))
    plan = make_plan(graph, second)

    assert [node.inputs for node in apply_plan(graph, plan).nodes] == [node.inputs for node in graph.nodes]
    assert any(f"already stores it in {first}" in reason for reason in plan.reasons.values()) == (first != second)


def test_a_pattern_cannot_change_a_layer_that_the_model_narrowed():
    with pytest.raises(UsageError, match="float model"):
        make_plan(narrow(residual_cnn())[1], "int8", overrides={"to_a": "fp32"})


@pytest.mark.parametrize("name", ["mobilenetv2_qdq", "squeezenet_fp16"])
def test_other_tools_narrow_models_keep_their_scales(shared, name):
    graph = load_model(shared / "data" / "models" / f"{name}.onnx")
    explicit = apply_plan(graph, make_plan(graph, "int8"))
    assert [node.inputs for node in explicit.nodes] == [node.inputs for node in graph.nodes]
