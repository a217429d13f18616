import json

import numpy as np
import pytest
from PIL import Image

import halfstep
from tests.commands import classifier, samples
from tests.models import Net, relative_error, run_onnxruntime


def test_every_public_name_loads():
    assert all(getattr(halfstep, name).__name__ == name for name in halfstep.__all__)
    assert not hasattr(halfstep, "compile")


def test_build_save_and_load(tmp_path):
    x = samples(16)["x"]
    engine = halfstep.build(classifier(), precision="int8", calib=({"x": row[None]} for row in x), threads=2)
    engine.save(tmp_path / "engine.onnx")
    loaded = halfstep.load(tmp_path / "engine.onnx", threads=1)
    assert (engine.threads, loaded.threads, loaded.precision) == (2, 1, "int8")
    np.testing.assert_array_equal(loaded.run({"x": x})["scores"], engine.run({"x": x})["scores"])
    assert halfstep.load(engine) is engine
    assert halfstep.load(engine, device="reference").device == "reference"


def test_a_torch_module():
    torch = pytest.importorskip("torch")
    module, x = torch.nn.Linear(4, 3).eval(), torch.ones(2, 4)
    engine = halfstep.build(module, example_inputs=(x,))
    (found,) = engine.run({engine.inputs[0].name: x.numpy()}).values()
    assert relative_error(found, module(x).detach().numpy()) < 1e-5


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(halfstep.UsageError, match="precission"):
        halfstep.build(classifier(), precission="int8")


def test_run_stacks_samples_and_drops_padding():
    x = samples(11)["x"]
    result = halfstep.run(classifier(batch=4), {"x": x})
    assert relative_error(result.outputs["scores"], run_onnxruntime(classifier(), {"x": x})["scores"]) < 1e-5


def test_run_keeps_outputs_of_different_shapes_apart(tmp_path):
    net = Net()
    x = net.input("x", ["batch", "length"])
    model = net.model(net.Neg(x, outputs=["file"]), net.ReduceSum(x, keepdims=0, outputs=["total"]))
    result = halfstep.run(model, [{"x": np.ones((1, length), np.float32)} for length in (2, 5)], tmp_path / "out.npz")
    saved = {name: value.tolist() for name, value in np.load(tmp_path / "out.npz").items()}
    assert saved == {"file/0": [-1] * 2, "file/1": [-1] * 5, "total": [2, 5]}
    assert [finding.code for finding in result.findings] == ["ragged-output"]


def test_an_engine_remembers_its_preprocessing(tmp_path):
    Image.new("RGB", (20, 12), (255, 128, 0)).save(tmp_path / "orange.png")
    options = {"resize": "8x8", "channel_order": "bgr", "mean": 0.5, "std": 0.25}
    halfstep.build(classifier(), tmp_path / "engine.onnx", **options)
    found = halfstep.run(tmp_path / "engine.onnx", tmp_path / "orange.png").outputs["scores"]
    x = np.broadcast_to((np.float32([0, 128, 255])[:, None, None] / 255 - 0.5) / 0.25, (1, 3, 8, 8))
    assert relative_error(found, run_onnxruntime(classifier(), {"x": x.copy()})["scores"]) < 1e-5


def test_bench_makes_valid_indices_and_reports_fallbacks():
    net = Net()
    rows = net.Gather(net.weight(1, 8), net.input("ids", ["batch", "length"], np.int64))
    model = net.model(net.Det(net.MatMul(rows, net.weight(8, 5)), name="det"))
    (engine,) = halfstep.bench(model, shapes={"ids": (2, 5)}, rounds=6).engines
    assert (engine.shapes, engine.time_by_backend.keys()) == ({"ids": (2, 5)}, {"cpu", "onnxruntime"})
    with pytest.raises(halfstep.HalfstepError, match="det"):
        halfstep.bench(model, shapes="ids:2x5", no_fallback=True)


def test_bench_says_when_the_inputs_differ():
    result = halfstep.bench(classifier(batch=1), classifier(batch=4), rounds=6, device="reference")
    assert result.findings[0].code == "different-shapes"


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_plans_scales_are_refused_for_other_weights(tmp_path, precision):
    halfstep.build(classifier(), precision=precision, calib=samples(8), save_plan=tmp_path / "plan.json")
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert halfstep.build(classifier(batch=4), plan=plan).precision == precision
    with pytest.raises(halfstep.UsageError, match="found for other weights"):
        halfstep.build(classifier(seed=1), plan=plan)
    del plan["weights"]
    assert halfstep.build(classifier(seed=1), plan=plan).precision == precision
    assert halfstep.build(classifier(seed=1), plan=halfstep.build(classifier(), precision="fp16")).precision == "fp16"


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "'x' is all NaN"), (0, "all zeros")])
def test_calibration_data_that_gives_no_range_is_refused(value, cause):
    with pytest.raises(halfstep.DataError, match=cause):
        halfstep.build(classifier(), precision="int8", calib={"x": np.full((4, 3, 8, 8), value, np.float32)})


@pytest.mark.parametrize(("model_batch", "batch"), [("batch", 1), ("batch", 3), ("batch", 4), ("batch", 7), (2, None)])
def test_run_stacks_samples_first_wherever_the_model_has_its_batch(model_batch, batch):
    net = Net()
    model = net.model(net.Transpose(net.input("x", [model_batch, 3, 4]), perm=[1, 0, 2], outputs=["y"]))
    x = np.arange(7 * 12, dtype=np.float32).reshape(7, 3, 4)
    np.testing.assert_equal(halfstep.run(model, {"x": x}, batch=batch).outputs, {"y": x})


@pytest.mark.parametrize(("model_batch", "batch"), [("batch", 2), ("batch", 3), (2, None)])
def test_run_does_not_take_an_axis_for_the_batch_because_it_is_as_long(model_batch, batch):
    net, anchors = Net(), np.float32([[1, 2, 3], [4, 5, 6]])
    model = net.model(net.Neg(net.input("x", [model_batch, 4])), net.Identity(anchors, outputs=["anchors"]))
    outputs = halfstep.run(model, {"x": np.ones((5, 4), np.float32)}, batch=batch, device="reference").outputs
    np.testing.assert_array_equal(outputs["anchors"], [anchors] * 5)


def test_a_model_with_a_free_batch_can_be_held_against_one_with_a_fixed_batch():
    models, options = (classifier(), classifier(batch=4)), {"data": samples(10), "device": "reference"}
    assert [each.metrics["top1"] for each in halfstep.eval(*models, **options).engines] == [100, 100]
    assert halfstep.diff(*models, **options).outputs.agreement == 100
    assert [each.shapes for each in halfstep.bench(*models, rounds=6, **options).engines] == [{"x": (4, 3, 8, 8)}] * 2
    assert halfstep.repro(*models, check=True, **options).passed


def test_fp16_without_data_says_so_and_run_reports_the_overflow():
    def codes(result):
        return {finding.code for finding in result.findings} - {"no-native-precision", "float-fallback"}

    data = {"x": samples(4)["x"] * 1e5}
    blind = halfstep.build(classifier(), precision="fp16", device="reference")
    assert "unchecked-ranges" in codes(halfstep.inspect(blind))
    with pytest.raises(halfstep.DataError, match="FP16 overflow in the input of layer 'conv'"):
        halfstep.run(blind, data)
    checked = halfstep.build(classifier(), precision="fp16", calib=data, device="reference")
    assert "unchecked-ranges" not in codes(halfstep.inspect(checked))
    assert codes(halfstep.run(checked, data)) == set()
