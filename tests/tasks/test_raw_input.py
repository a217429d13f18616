import numpy as np
import onnx
import pytest
from PIL import Image

import halfstep
from halfstep.errors import DataError, ModelError, UsageError
from halfstep.report.terminal import terminal_text
from halfstep.runtime.introspect import backend_of, describe_layers, layers_of
from tests.commands import call
from tests.models import Net, relative_error, run_onnxruntime

TASK = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.25, 0.3), "channel_order": "bgr"}
PIXELS = np.random.default_rng(0).integers(0, 256, (24, 8, 10, 3), np.uint8)


def model(layout="nchw", channels=3, pad=1, dtype=np.float32):
    net = Net()
    x = net.input("x", ["batch", channels, 8, 10] if layout == "nchw" else ["batch", 8, 10, channels], dtype)
    x = x if dtype == np.float32 else net.Cast(x, to=onnx.TensorProto.FLOAT)
    x = x if layout == "nchw" else net.Transpose(x, perm=[0, 3, 1, 2])
    x = net.Relu(net.Conv(x, net.weight(8, channels, 3, 3), pads=[pad] * 4, name="stem"))
    return net.model(net.Flatten(net.Conv(x, net.weight(5, 8, 6 + 2 * pad, 8 + 2 * pad), name="head"), outputs=["y"]))


def floats(pixels=PIXELS):
    normalised = (pixels[..., ::-1] / 255 - TASK["mean"]) / TASK["std"]
    return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)


def build(precision="fp32", **options):
    options = {"calib": {"x": PIXELS}, "threads": 1, **TASK, **options}
    return halfstep.build(model(), precision=precision, raw_input=True, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    (folder / "images").mkdir()
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(folder / "images" / f"{index:02}.png")
    np.savez(folder / "pixels.npz", x=PIXELS)
    onnx.save(model(), folder / "model.onnx")
    build("int8", scheme="tensorrt").save(folder / "raw.onnx")
    return folder


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-6), ("fp16", 2e-3), ("int8", 3e-2)])
def test_pixels_give_what_the_floats_do_in_no_more_layers(precision, error, tmp_path):
    raw = build(precision, output=tmp_path / "raw.onnx")
    plain = halfstep.build(model(), precision=precision, calib={"x": floats()}, threads=1)
    assert (raw.inputs[0].name, raw.inputs[0].dtype, raw.inputs[0].shape) == ("x", np.uint8, ("batch", 8, 10, 3))
    assert len(layers_of(raw)) == len(layers_of(plain))

    onnx.checker.check_model(tmp_path / "raw.onnx", full_check=True)
    expected, feed = run_onnxruntime(model(), {"x": floats()})["y"], {"x": PIXELS}
    results = [halfstep.load(tmp_path / "raw.onnx", device=each).run(feed) for each in ("cpu", "reference")]
    results += [run_onnxruntime(tmp_path / "raw.onnx", feed, optimize) for optimize in (False, True)]
    assert max(relative_error(each["y"], expected) for each in results) < error


@pytest.mark.parametrize(
    ("layout", "channels", "dtype"), [("nhwc", 3, "f4"), ("nchw", 1, "f4"), ("nchw", 4, "f4"), ("nchw", 3, "f2")]
)
def test_any_layout_channels_and_type(layout, channels, dtype):
    source, pixels = model(layout, channels, dtype=dtype), np.resize(PIXELS, (2, 8, 10, channels))
    given = ((pixels[..., [2, 1, 0, 3][:channels] if channels > 1 else [0]] - 100.0) / 50).astype(dtype)
    expected = run_onnxruntime(source, {"x": given if layout == "nhwc" else given.transpose(0, 3, 1, 2).copy()})
    engine = halfstep.build(source, raw_input=True, mean=100, std=50, channel_order="bgr", threads=1)
    assert len(layers_of(engine)) == 3 + (channels == 4)
    for each in (engine, halfstep.build(engine, threads=2)):
        assert relative_error(each.run({"x": pixels})["y"], expected["y"]) < (1e-6 if dtype == "f4" else 1e-3)


def test_a_model_that_begins_by_cutting_the_image_up_gets_no_more_layers():
    net = Net()
    x = net.input("x", [1, 3, 8, 10])
    corners = [net.Slice(x, [row, column], [8, 10], [2, 3], [2, 2]) for row in (0, 1) for column in (0, 1)]
    source = net.model(net.Conv(net.Concat(*corners, axis=1), net.weight(8, 12, 3, 3), pads=[1] * 4, outputs=["y"]))
    raw, plain = (halfstep.build(source, task="yolox", raw_input=each, threads=1) for each in (True, False))
    expected = plain.run({"x": PIXELS[:1, ..., ::-1].transpose(0, 3, 1, 2).astype(np.float32)})["y"]
    assert relative_error(raw.run({"x": PIXELS[:1]})["y"], expected) < 1e-6
    assert len(layers_of(raw)) == len(layers_of(plain))


def test_pixels_are_the_first_layers_bytes_where_that_is_exact():
    options = {"precision": "int8", "calibrator": "minmax", "threads": 1}
    raw = halfstep.build(model(pad=0), raw_input=True, mean=127, std=128, calib={"x": PIXELS}, **options)
    given = {"x": (PIXELS.transpose(0, 3, 1, 2) - np.float32(127)) / 128}
    plain = halfstep.build(model(pad=0), calib=given, **options)
    np.testing.assert_array_equal(raw.run({"x": PIXELS})["y"], plain.run(given)["y"])
    if backend_of(raw).byte_dtype == np.uint8:
        assert describe_layers(raw)[0].name == "stem"
    assert halfstep.diff(model(pad=0), raw, data={"x": PIXELS}).layers


def test_every_form_of_calibration_data_gives_one_plan(folder):
    forms = [{"x": PIXELS}, folder / "images", ({"x": each[None]} for each in PIXELS), iter([{"x": floats()}])]
    results = [build("int8", calib=each).run({"x": PIXELS})["y"] for each in forms]
    assert max(relative_error(each, results[0]) for each in results[1:3]) == 0
    assert relative_error(results[3], results[0]) < 1e-2


@pytest.mark.parametrize("data", ["images", "pixels.npz"])
def test_commands_hold_it_against_the_float_model(folder, data):
    pair, data = (folder / "model.onnx", folder / "raw.onnx"), folder / data
    expected = halfstep.load(pair[1]).run({"x": PIXELS})["y"]
    np.testing.assert_array_equal(halfstep.run(pair[1], data).outputs["y"], expected)
    for engines in (pair, pair[::-1]):
        assert 0 < halfstep.eval(*engines, data=data).comparisons[0].divergence < 5
    assert {"stem", "head"} <= {layer.name for layer in halfstep.diff(*pair, data=data).layers if layer.own}
    timed = halfstep.bench(*pair, data=data, rounds=6, batch=2, threads=1)
    assert [each.shapes["x"] for each in timed.engines] == [(2, 3, 8, 10), (2, 8, 10, 3)]
    assert "different-shapes" not in [finding.code for finding in timed.findings]


def test_verify_inspect_and_bench_on_made_up_pixels(folder):
    assert halfstep.verify(folder / "raw.onnx").passed
    assert "uint8 RGB pixels" in terminal_text(halfstep.inspect(folder / "raw.onnx"))
    timed = halfstep.bench(folder / "model.onnx", folder / "raw.onnx", shapes="x:3x3x8x10", rounds=6, threads=1)
    assert [each.shapes["x"] for each in timed.engines] == [(3, 3, 8, 10), (3, 8, 10, 3)]


def test_the_dla_runs_it(folder):
    sides = {"device_a": "cpu", "device_b": "dla-sim", "fp32_model": folder / "model.onnx"}
    result = halfstep.diff(
        folder / "raw.onnx", folder / "raw.onnx", data=folder / "images", allow_gpu_fallback=True, **sides
    )
    assert result.outputs.divergence < 5 and result.drift


@pytest.mark.parametrize("format", ["qdq", "cache"])
def test_an_export_casts_first_as_tensorrt_demands(folder, format, tmp_path):
    result = halfstep.export(folder / "raw.onnx", tmp_path / "out.onnx", format=format)
    assert onnx.load(result.output).graph.node[0].op_type == "Cast"
    expected = run_onnxruntime(model(), {"x": floats()})["y"]
    assert relative_error(run_onnxruntime(result.output, {"x": PIXELS})["y"], expected) < 3e-2
    assert format == "qdq" or "\nx/normalized: " in (tmp_path / "out.cache").read_text()


def test_plans_are_the_float_models(folder):
    plain = halfstep.build(model(), plan=folder / "raw.onnx", threads=1).run({"x": floats()})["y"]
    assert relative_error(plain, halfstep.load(folder / "raw.onnx").run({"x": PIXELS})["y"]) < 1e-2


def test_optimize(folder, capsys, tmp_path):
    command = "optimize --raw-input --mean 0.5 --std 0.5 --threads 1 --time-limit 5 --data"
    assert call(capsys, command, folder / "images", folder / "model.onnx", "-o", tmp_path / "best.onnx").status == 0
    expected = run_onnxruntime(model(), {"x": PIXELS.transpose(0, 3, 1, 2) / np.float32(127.5) - 1})["y"]
    assert relative_error(halfstep.load(tmp_path / "best.onnx").run({"x": PIXELS})["y"], expected) < 3e-2


def test_mistakes_are_named(folder, tmp_path):
    with pytest.raises(UsageError, match="--mean is built in"):
        halfstep.run(folder / "raw.onnx", folder / "images", mean=0.1)
    with pytest.raises(DataError, match=r"has type uint8.*before any normalising"):
        halfstep.run(folder / "raw.onnx", {"x": floats()})
    with pytest.raises(DataError, match="normalises them itself"):
        halfstep.load(folder / "raw.onnx", threads=1).run({"x": floats()})
    with pytest.raises(UsageError, match="allow-gpu-fallback"):
        build("int8", device="dla-sim")
    net = Net()
    with pytest.raises(ModelError, match="exactly one input"):
        halfstep.build(net.model(net.Relu(net.input("x", [1, 4]))), raw_input=True)
    (tmp_path / "task.py").write_text("def read(path): ...")
    with pytest.raises(UsageError, match="cannot put the code"):
        halfstep.build(model(), raw_input=True, task=f"{tmp_path / 'task.py'}:read")
