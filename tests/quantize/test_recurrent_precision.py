"""Recurrent layers take a precision as other weighted layers do."""

from dataclasses import replace

import numpy as np
import pytest

import halfstep
from halfstep.errors import UsageError
from halfstep.quantize.apply import apply_plan
from halfstep.runtime.introspect import describe_layers
from tests.engines import engine_of
from tests.models import relative_error, run_onnxruntime
from tests.quantize.models import narrow, run
from tests.recurrent_models import BOTH, CASES, Recurrent, assert_close, narrow_model

LIMITS = {"int8": 0.03, "fp16": 0.002, "bf16": 0.015}


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("name", ["lstm-everything", "gru"])
def test_both_layers_are_narrow_and_agree_with_onnx_runtime(name, precision):
    model, feed = narrow_model(name, precision, 6, 4), CASES[name].feed(6, 4)
    expected, exact = run_onnxruntime(model, feed), run_onnxruntime(CASES[name].model(), feed)
    for device in ("reference", "cpu"):
        engine = engine_of(model, device)
        assert_close(engine.run(feed), expected)
        weighted = [(layer.kind, layer.precision) for layer in describe_layers(engine) if layer.macs]
        assert weighted == [("matmul", precision), ("recurrence", precision)]
    assert 0 < relative_error(expected["y"], exact["y"]) < LIMITS[precision]


def test_a_classifier_of_the_last_state_is_built_checked_and_compared(tmp_path):
    net = Recurrent("LSTM", 24, "b", BOTH, ("", "last")).net()
    scores = net.MatMul(net.Reshape(net.Transpose("last", perm=[1, 0, 2]), [0, -1]), net.weight(48, 4))
    model, feeds, path = net.model(scores), [net.feed(steps=7, batch=3) for _ in range(8)], tmp_path / "engine.onnx"
    engine = halfstep.build(model, path, precision="int8", calib=feeds, threads=1, no_fallback=True)

    assert [layer.precision for layer in describe_layers(engine) if layer.kind != "elementwise"] == ["int8"] * 3
    assert relative_error(engine.run(feeds[0])[scores], run_onnxruntime(path, feeds[0])[scores]) < 0.005
    assert relative_error(engine.run(feeds[0])[scores], run_onnxruntime(model, feeds[0])[scores]) < 0.03
    assert "cell" in str(halfstep.diff(model, path, data=feeds[:2], threads=1))


def test_uneven_inputs_get_a_scale_for_each_channel():
    net = Recurrent("GRU", 8, "", BOTH, ("y",)).net()
    units = np.float32([1, 300, 1, 1, 0.01])
    graph = net.graph("y")
    graph = replace(graph, constants=graph.constants | {"w": graph.constants["w"] / units})
    feed = {"x": net.feed(steps=64, batch=8)["x"] * units}
    plan, explicit = narrow(graph, feed=feed)

    assert plan.nodes["cell"].scaling == "channel"
    assert relative_error(run(explicit, feed)["y"], run(graph, feed)["y"]) < LIMITS["int8"]


@pytest.mark.parametrize(("precision", "weight"), [("fp16", 1e6), ("int8", np.inf)])
def test_recurrent_weights_that_do_not_fit_keep_the_layer_wide(precision, weight):
    case = CASES["rnn-relu"]
    graph, feed = case.net().graph("y"), case.feed(1, 2)
    wide = replace(graph, constants=graph.constants | {"r": np.full_like(graph.constants["r"], weight)})

    assert narrow(wide, precision, feed)[0].nodes["cell"].precision == "fp32"
    with pytest.raises(UsageError, match="weight"):
        apply_plan(wide, narrow(graph, precision, feed)[0])


def test_fp8_leaves_it_in_the_storage_type():
    case = CASES["gru"]
    decision = narrow(case.net().graph("y"), "fp8", case.feed(3, 2))[0].nodes["cell"]
    assert decision.precision in ("fp16", "fp32") and "no FP8 form" in decision.reason
