from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import halfstep as package
from halfstep.passes.load import load_model
from halfstep.runtime.file import read_engine_file
from halfstep.tasks.presets import resolve_task
from halfstep.tensorrt.ranges.files import read_ranges
from halfstep.tensorrt.tao.engine import calibration_data, profile_of, task_of
from halfstep.tensorrt.tao.spec import Spec
from tests.models import Net

SPEC = """\
results_dir: out
dataset:
  num_classes: 4
gen_trt_engine:
  onnx_file: detr.onnx
  trt_engine: ${results_dir}/e.engine
  input_height: 16
  input_width: 24
  tensorrt:
    data_type: int8
    opt_batch_size: 2
    max_batch_size: 4
    calibration:
      cal_image_dir: [images]
      cal_cache_file: cal.bin
      cal_batch_size: 2
      cal_batches: 9
"""
COMMAND = "tao dino gen_trt_engine -e spec.yaml --device reference"
CALIBRATION = "gen_trt_engine.tensorrt.calibration"


def small_detr():
    """A backbone, attention, and sampling at computed places."""
    net = Net()
    x = net.input("inputs", ["batch", 3, "height", "width"])
    features = net.Relu(net.Conv(x, net.weight(8, 3, 2, 2), strides=[8, 8], name="backbone"))
    tokens = net.Transpose(net.Reshape(features, [0, 8, -1]), perm=[0, 2, 1])
    queries = net.Slice(net.MatMul(tokens, net.weight(8, 8)), [0], [4], [1])
    mixed = net.MatMul(net.Softmax(net.MatMul(queries, net.Transpose(tokens, perm=[0, 2, 1]))), tokens)
    places = net.Unsqueeze(net.Tanh(net.MatMul(mixed, net.weight(8, 2))), [1])
    sampled = net.Transpose(net.Squeeze(net.GridSample(features, places), [2]), perm=[0, 2, 1])
    boxes = net.Sigmoid(net.MatMul(sampled, net.weight(8, 4)), outputs=["pred_boxes"])
    return net.model(net.MatMul(sampled, net.weight(8, 5), outputs=["pred_logits"]), boxes)


@pytest.fixture
def project(halfstep):
    onnx.save(small_detr(), "detr.onnx")
    Path("spec.yaml").write_text(SPEC)
    Path("images/deeper").mkdir(parents=True)
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (5, 20, 30, 3), np.uint8)):
        Image.fromarray(pixels).save(f"images/{'deeper/' * (index % 2)}{index}.PNG")
    return halfstep


def test_it_calibrates_whole_batches_once_and_then_reads_the_cache(project):
    first = project(f"{COMMAND} --json -").json
    assert (first["calibration_samples"], first["shapes"]) == (4, {"inputs": [2, 3, 16, 24]})
    assert read_ranges("cal.bin").header.endswith("EntropyCalibration2")
    built = Path("out/e.engine").read_bytes()
    assert "no image was read" in project(f"{COMMAND} {CALIBRATION}.cal_image_dir=???").words
    assert Path("out/e.engine").read_bytes() == built
    assert package.load("out/e.engine", device="reference").inputs[0].max_shape == (4, 3, 16, 24)
    assert project("run out/e.engine --input images -o o.npz --device reference").status == 0


def test_the_engine_keeps_the_specs_statistics_and_its_decoder(project):
    statistics = "dataset.augmentation.input_mean=[0.1,0.2,0.3] dataset.augmentation.input_std=[0.5,0.25,1]"
    assert project(f"{COMMAND} {statistics}").status == 0
    stored = read_engine_file("out/e.engine").metadata.task
    for task in (resolve_task(name, None, stored) for name in (None, "dino")):
        assert (task.decoder, task.recipe.mean, task.recipe.std) == ("dino", (0.1, 0.2, 0.3), (0.5, 0.25, 1))
    assert "input_std cannot hold 0" in project(f"{COMMAND} dataset.augmentation.input_std=[0]").err


def test_references_see_taos_defaults_and_never_a_null(project):
    engine = "gen_trt_engine.trt_engine"
    spec = Spec("spec.yaml", ["gen_trt_engine.results_dir=null", f"{engine}=${{gen_trt_engine.results_dir}}/e"])
    assert spec[engine] == "out/gen_trt_engine/e"
    with pytest.raises(package.UsageError, match="has no value"):
        Spec("spec.yaml", ["results_dir=null"])[engine]


def test_a_reference_reads_only_keys_and_leaves_other_text_alone(project, monkeypatch):
    monkeypatch.setenv("FOLDER", "elsewhere")
    engine = "gen_trt_engine.trt_engine"
    with pytest.raises(package.UsageError, match="has no value"):
        Spec("spec.yaml", ["results_dir=${oc.env:FOLDER}"])[engine]
    assert Spec("spec.yaml", [rf"{engine}=C:\runs\${{results_dir}}"])[engine] == r"C:\runs\out"


def test_a_spec_copied_from_a_web_page(project):
    Path("spec.yaml").write_text(SPEC.replace("batches: 9", "batches: '9'").replace(" ", "\xa0"))
    assert Spec("spec.yaml", [])[f"{CALIBRATION}.cal_batches"] == 9


def test_the_launchers_word_deploy_is_passed_over(project):
    assert project(COMMAND.replace("tao", "tao deploy")).status == 0


def test_nvidias_spec_gives_a_cache_that_trtexec_builds_from(project, real):
    spec = real / "tao" / "dino.gen_trt_engine.yaml"
    outcome = project("tao dino gen_trt_engine -e", spec)
    assert outcome.status == 2
    assert f"{spec}, line 18: gen_trt_engine.onnx_file is still ???" in outcome.err
    assert "line 30: gen_trt_engine.tensorrt.calibration.cal_image_dir is still ???" in outcome.err
    overrides = ["onnx_file=detr.onnx", "trt_engine=e", "tensorrt.opt_batch_size=1"]
    overrides += [f"tensorrt.calibration.cal_{each}" for each in ("image_dir=[images]", "cache_file=c", "batch_size=3")]
    outcome = project(
        "tao dino gen_trt_engine --device reference --json - -e",
        spec,
        *(f"gen_trt_engine.{each}" for each in overrides),
    )
    assert outcome.json["shapes"] == {"inputs": [1, 3, 544, 960]}
    assert "unfilled-keys" in {each["code"] for each in outcome.json["findings"]}
    quick = "trtexec --device=reference --duration=0 --warmUp=0 --iterations=1"
    assert project(f"{quick} --onnx=detr.onnx --saveEngine=E --best --calib=c --skipInference").status == 0
    assert "Engine precision: INT8" in project(f"{quick} --loadEngine=E --shapes=inputs:1x3x544x960").out


@pytest.mark.parametrize(("network", "std"), [("deformable_detr", (0.229, 0.224, 0.225)), ("ml_recog", 0.226)])
def test_preprocessing(project, network, std):
    pixels = np.zeros((160, 240, 3), np.uint8)
    pixels[:, :8] = 255
    Image.fromarray(pixels).save("edge.png")
    spec = Spec("spec.yaml", [])
    profile = profile_of(load_model("detr.onnx"), spec)
    (feed,) = calibration_data([Path("edge.png")], task_of(network, spec, profile), profile).feeds()
    black = -np.array([0.485, 0.456, 0.406]) / std
    np.testing.assert_allclose(feed["inputs"][0, :, 8, 12], black, rtol=1e-5)
    assert (feed["inputs"][0, 0, 8, 0] > 2) == (network != "ml_recog")  # Its crop cuts the white edge off.


@pytest.mark.parametrize(
    ("change", "override", "message"),
    [
        (("cal.bin", "???"), "", "spec.yaml, line 15: gen_trt_engine.tensorrt.calibration.cal_cache_file is still ???"),
        (("data_type", "data_typ"), "", "line 10: there is no key gen_trt_engine.tensorrt.data_typ. Did you mean"),
        (("num_classes", "num_clases"), "", "line 3: there is no key dataset.num_clases"),
        (("  tensorrt:", "  tensorr:"), "", "line 9: there is no key gen_trt_engine.tensorr."),
        (("results_dir: out", "results_dir: ???"), "", "line 6: gen_trt_engine.trt_engine is still ???"),
        (("int8", "int9"), "", "line 10: gen_trt_engine.tensorrt.data_type must be"),
        (("size: 4", "size: four"), "", "line 12: gen_trt_engine.tensorrt.max_batch_size must be a whole number"),
        (
            ("size: 4", "size: 4\n    workspace_size: big"),
            "",
            "line 13: gen_trt_engine.tensorrt.workspace_size must be",
        ),
        (("size: 4", "size: 4\n    data_type: fp16"), "", "line 13: this is not valid YAML (data_type is given twice)"),
        (("[images]", "[images"), "", "this is not valid YAML"),
        (("out\n", "!!python/object/apply:print [1]\n"), "", "line 1: this is not valid YAML"),
        (("", ""), "gen_trt_engine.onnx_fil=m", "Did you mean gen_trt_engine.onnx_file?"),
        (("", ""), f"{CALIBRATION}.cal_batch_size=6", "fewer than one batch of 6"),
        (("", ""), "gen_trt_engine.trt_engine=null", "trt_engine is not set"),
    ],
)
def test_a_bad_spec_is_named_with_its_line_or_key(project, change, override, message):
    Path("spec.yaml").write_text(SPEC.replace(*change))
    outcome = project(f"{COMMAND} {override}")
    assert (outcome.status, message in outcome.err.splitlines()[-1]) == (2, True), outcome.err
