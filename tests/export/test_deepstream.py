"""No DeepStream runs here. Its files are parsed, and applied to a frame by the rules in NVIDIA's manual."""

import shlex
from configparser import ConfigParser
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from PIL import Image

import halfstep
from halfstep import ModelError
from halfstep.runtime.introspect import file_of
from halfstep.tasks.presets import resolve_task
from tests.export.configs import NVINFERSERVER, TRITON, parsed
from tests.models import Net, run_onnxruntime

HEIGHT, WIDTH = 8, 12
SIZE = f"{HEIGHT}x{WIDTH}"
NAME = 'in"put\n}'
CALIB = {NAME: np.random.default_rng(0).random((8, 3, HEIGHT, WIDTH), np.float32)}
INT8 = {"std": "1", "precision": "int8", "calib": CALIB, "no_check": True}


def classifier(shape=("batch", 3, HEIGHT, WIDTH), softmax=True, names=None, layer="conv"):
    net = Net()
    x = net.input(NAME, list(shape))
    x, channels = (net.Transpose(x, perm=[0, 3, 1, 2]), 3) if shape[3] == 3 else (x, shape[1])
    scores = net.Flatten(net.GlobalMaxPool(net.Conv(x, net.weight(3, channels, 3, 3), name=layer)))
    scores = net.MatMul(scores, net.weight(3, 3))
    model = net.model(net.Softmax(scores) if softmax else scores)
    onnx.helper.set_model_props(model, {"names": repr(names)} if names else {})
    return model


class Settings(NamedTuple):
    sides: tuple[int, int]
    color: str
    channels_last: bool
    keeps_aspect: bool
    symmetric: bool
    scale: float
    offsets: list[float]

    def applied(self, frame):
        """For a frame that needs no interpolation. Padding is black, and then y = scale * (x - offsets[c])."""
        pixels = np.atleast_3d(frame.convert("L" if self.color == "GRAY" else "RGB"))
        spare = [side - size for side, size in zip(self.sides, pixels.shape, strict=False)]
        assert min(spare) == 0 and (self.keeps_aspect or max(spare) == 0)
        pads = [(each // 2, each - each // 2) if self.symmetric else (0, each) for each in spare]
        pixels = np.pad(pixels, [*pads, (0, 0)])[..., :: -1 if self.color == "BGR" else 1]
        assert len(self.offsets) == pixels.shape[2]
        tensor = np.float32(self.scale) * (pixels - np.float32(self.offsets))
        return (tensor if self.channels_last else tensor.transpose(2, 0, 1))[None]


def of_nvinferserver(folder):
    config = parsed(folder / "nvinferserver.txt", NVINFERSERVER).infer_config
    triton = parsed(folder / "triton" / config.backend.triton.model_name / "config.pbtxt", TRITON)
    steps, (tensor,) = config.preprocess, triton.input
    assert steps.tensor_name == tensor.name == NAME and config.max_batch_size == max(triton.max_batch_size, 1)
    dims, is_last = (config.backend.inputs or [tensor])[0].dims[-3:], steps.tensor_order == 2
    return Settings(
        tuple(dims[:2] if is_last else dims[1:]),
        ("", "RGB", "BGR", "GRAY")[steps.network_format],
        is_last,
        steps.maintain_aspect_ratio,
        steps.symmetric_padding,
        steps.normalize.scale_factor,
        list(steps.normalize.channel_offsets),
    )


def nvinfer_keys(folder):
    parser = ConfigParser()
    parser.read_string((folder / "nvinfer.txt").read_text())
    return parser["property"]


def of_nvinfer(folder):
    keys = nvinfer_keys(folder)
    return Settings(
        tuple(map(int, keys["infer-dims"].split(";")))[1:],
        ("RGB", "BGR", "GRAY")[keys.getint("model-color-format")],
        *map(keys.getboolean, ("network-input-order", "maintain-aspect-ratio", "symmetric-padding")),
        keys.getfloat("net-scale-factor"),
        list(map(float, keys["offsets"].split(";"))),
    )


def frame(height=HEIGHT):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, WIDTH, 3), np.uint8))


def tasks_tensor(engine, image, model):
    """What the task gives the float model."""
    task, inputs = resolve_task(None, None, file_of(engine).metadata.task), halfstep.load(model, threads=1).inputs
    feed, _ = task.preprocess_image(lambda channels: image.convert("L" if channels == 1 else "RGB"), inputs, "frame")
    return feed[NAME]


def exported(model, folder, **options):
    engine = halfstep.build(model, threads=1, **options)
    return engine, halfstep.export(engine, folder / "out", format="deepstream")


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (("batch", 3, HEIGHT, WIDTH), {"mean": "0.4,0.5,0.6", "std": "0.25"}),
        ((1, 3, HEIGHT, WIDTH), {"mean": "103,116,123", "std": "58", "channel_order": "bgr"}),
        (("batch", HEIGHT, WIDTH, 3), {"mean": "0.5", "std": "0.5", "resize": SIZE}),
        (("batch", 1, HEIGHT, WIDTH), {"mean": "0.13", "std": "0.3"}),
        (("batch", 3, "height", "width"), {"resize": SIZE}),
        (("batch", 3, "height", "width"), {"std": "0.5", "shapes": {NAME: (2, 3, HEIGHT, WIDTH)}}),
    ],
)
def test_both_plugins_make_the_tasks_tensor(tmp_path, shape, options):
    engine, result = exported(model := classifier(shape), tmp_path, **options)
    assert "deepstream-framing" not in [each.code for each in result.findings]
    for settings in (of_nvinferserver(tmp_path / "out"), of_nvinfer(tmp_path / "out")):
        np.testing.assert_allclose(settings.applied(frame()), tasks_tensor(engine, frame(), model), atol=1e-6)


@pytest.mark.parametrize(("task", "rows"), [("yolo", slice(2, 6)), ("yolox", slice(0, 4))])
def test_a_letterbox_differs_only_in_its_padding_and_says_so(tmp_path, task, rows):
    model = classifier(names={0: "cat", 1: "a;b\n\ud800c", 2: ""})
    engine, result = exported(model, tmp_path, task=task)
    found, expected = of_nvinferserver(tmp_path / "out").applied(frame(4)), tasks_tensor(engine, frame(4), model)
    np.testing.assert_allclose(found[:, :, rows], expected[:, :, rows], rtol=1e-6)
    assert [each.code for each in result.findings] == ["deepstream-framing"]
    assert (tmp_path / "out/labels.txt").read_text() == "cat\na b c\n2\n"
    assert of_nvinfer(tmp_path / "out")[:5] == of_nvinferserver(tmp_path / "out")[:5]


@pytest.mark.parametrize(
    ("layer", "mode", "wide"), [("/stem/Conv", "2", "/stem/Conv:fp32:gpu"), ("/stem\nx=;", "0", None)]
)
def test_a_layer_kept_in_fp32_stays_so_in_tensorrt(tmp_path, layer, mode, wide):
    _, result = exported(
        classifier(layer=layer), tmp_path, std="1", precision="fp16", layer_precision={"/stem*": "fp32"}
    )
    keys, flags = nvinfer_keys(tmp_path / "out"), shlex.split(result.command.partition("\n")[2])
    assert (keys["network-mode"], keys.get("layer-device-precision")) == (mode, wide) and "x" not in keys
    assert {"--fp16", f"--minShapes={NAME}:1x3x{SIZE}", f"--maxShapes={NAME}:{keys['batch-size']}x3x{SIZE}"} < {*flags}
    assert flags[-1] == f"--saveEngine={tmp_path / 'out' / keys['model-engine-file']}"


def test_int8_in_another_scheme_is_for_triton_alone(tmp_path):
    _, result = exported(classifier(), tmp_path, **INT8)
    assert [(each.code, "--scheme tensorrt" in each.message) for each in result.findings] == [("not-exportable", True)]
    assert [name for name in result.files if "/" not in name] == ["labels.txt", "nvinferserver.txt"]


def test_a_raw_engine_takes_what_deepstream_cannot_normalise(tmp_path):
    options = {"task": "imagenet", "resize": SIZE, "channel_order": "bgr"}
    with pytest.raises(ModelError, match=r"its own std.*--raw-input"):
        exported(model := classifier(), tmp_path, **options)
    engine, _ = exported(model, tmp_path, raw_input=True, **options)
    (expected,) = run_onnxruntime(model, {NAME: tasks_tensor(engine, frame(), model)}).values()
    pixels = of_nvinferserver(tmp_path / "out").applied(frame()).astype(np.uint8)
    floats = of_nvinfer(tmp_path / "out").applied(frame())
    for outputs in (engine.run({NAME: pixels}), run_onnxruntime(tmp_path / "out/model.onnx", {NAME: floats})):
        np.testing.assert_allclose(*outputs.values(), expected, rtol=1e-4)


@pytest.mark.parametrize(("softmax", "names", "line"), [(True, ["a", "b;", "c"], "a;b;c\n"), (False, None, "0;1;2\n")])
def test_deepstream_picks_the_class_only_from_probabilities(tmp_path, softmax, names, line):
    exported(classifier(softmax=softmax, names=names), tmp_path, scheme="tensorrt", **INT8)
    after = parsed(tmp_path / "out/nvinferserver.txt", NVINFERSERVER).infer_config.postprocess
    keys = nvinfer_keys(tmp_path / "out")
    assert (after.HasField("classification"), after.HasField("other")) == (softmax, not softmax)
    assert (keys["network-type"], keys["network-mode"]) == ("1" if softmax else "100", "1")
    assert (tmp_path / "out" / after.labelfile_path).read_text() == line
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "out" / keys["onnx-file"]).graph.node}


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        (("batch", 3, HEIGHT, WIDTH), {}, "does not say how an image"),
        (("batch", 3, HEIGHT, WIDTH), {"resize": 16, "crop": SIZE}, f"crops an image.*--resize {SIZE}"),
        (("batch", 3, "height", "width"), {"std": "0.5"}, "one size of image"),
        ((2, 3, HEIGHT, WIDTH), {"std": "0.5"}, "a batch that is free or 1"),
        (("batch", 4, HEIGHT, WIDTH), {"std": "0.5"}, "grey or colour"),
    ],
)
def test_what_deepstream_cannot_feed_is_refused(tmp_path, shape, options, cause):
    with pytest.raises(ModelError, match=cause):
        exported(classifier(shape), tmp_path, **options)
    assert not any(tmp_path.iterdir())
