import numpy as np
import pytest

import halfstep
from halfstep.passes.load import load_model
from tests.commands import call
from tests.frontend.wire import message
from tests.models import Net, run_onnxruntime

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 4, 6, 6), np.float32)
W, V, B = (RANDOM.uniform(0.5, 1.5, shape).astype(np.float32) for shape in ((4, 2, 3, 3), 4, 4))
V4, B4 = V[:, None, None], B[:, None, None]


def write(folder, layers, **weights):
    (folder / "net.prototxt").write_text(f'input: "x"  # a comment\ninput_dim: [8, 4, 6, 6]\n{layers}')
    trained = [
        (100, message((1, name), *((7, message((5, np.float32(blob).tobytes()))) for blob in blobs)))
        for name, blobs in weights.items()
    ]
    (folder / "net.caffemodel").write_bytes(message(*trained))
    return folder / "net.prototxt"


def layer(kind, settings="", bottoms="x", tops="y", name="l"):
    ends = [f'bottom: "{each}"' for each in bottoms.split()] + [f'top: "{each}"' for each in tops.split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(ends)} {settings} }}\n'


def onnx_op(op, *constants, **attributes):
    net = Net()
    (result,) = run_onnxruntime(
        net.model(net.node(op, net.input("x", X.shape), *constants, **attributes)), {"x": X}
    ).values()
    return result


def pooled(reduce, padding):
    """Windows of 3 at stride 2 with a padding of 1. The size rounds up, so the last window holds only 2."""
    padded = np.pad(X, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=padding)
    windows = [[reduce(padded[..., i : i + 3, j : j + 3], axis=(2, 3)) for j in (0, 2, 4, 6)] for i in (0, 2, 4, 6)]
    return np.transpose(windows, (2, 3, 0, 1))


CASES = {
    "convolution": (
        layer("Convolution", "convolution_param { num_output: 4 kernel_size: 3 pad_h: 2 group: 2 dilation: 2 }"),
        [W, B],
        lambda: onnx_op("Conv", W, B, group=2, dilations=[2, 2], pads=[2, 0, 2, 0]),
    ),
    "deconvolution": (
        layer("Deconvolution", "convolution_param { num_output: 2 kernel_size: 3 stride: 2 bias_term: false }"),
        [W],
        lambda: onnx_op("ConvTranspose", W, strides=[2, 2]),
    ),
    "max": (layer("Pooling", "pooling_param { kernel_size: 3 stride: 2 pad: 1 }"), [], lambda: pooled(np.max, -np.inf)),
    "average": (
        layer("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
        [],
        lambda: pooled(np.mean, 0),
    ),
    "batch norm": (layer("BatchNorm"), [B, V, [2]], lambda: (X - B4 / 2) / np.sqrt(V4 / 2 + 1e-5)),
    "scale": (layer("Scale", "scale_param { bias_term: true }"), [V, B], lambda: X * V4 + B4),
    "excitation": (
        layer("Pooling", "pooling_param { pool: AVE global_pooling: true }", tops="p", name="p")
        + layer("Flatten", bottoms="p", tops="f", name="f")
        + layer("Scale", "scale_param { axis: 0 }", "x f"),
        [],
        lambda: X * X.mean((2, 3), keepdims=True),
    ),
    "eltwise": (layer("Eltwise", "eltwise_param { coeff: 1 coeff: -3 coeff: 0.5 }", "x x x"), [], lambda: -1.5 * X),
    "in place": (
        layer("Power", "power_param { scale: 2 shift: 1 }", name="a")
        + layer("ReLU", "relu_param { negative_slope: 0.1 }", "y")
        + layer("Dropout", bottoms="y", name="b")
        + layer("Accuracy", "include { phase: TRAIN }", "y", "z", "c"),
        [],
        lambda: np.maximum(2 * X + 1, 0.1 * (2 * X + 1)),
    ),
    "prelu": (layer("PReLU"), [V], lambda: np.where(X > 0, X, X * V4)),
    "slice": (layer("Slice", tops="a b", name="s") + layer("Concat", bottoms="b a"), [], lambda: np.roll(X, 2, 1)),
    "crop": (
        layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", tops="p", name="p")
        + layer("Crop", "crop_param { offset: 1 }", "x p"),
        [],
        lambda: X[..., 1:4, 1:4],
    ),
    "reshape": (
        layer("Permute", "permute_param { order: 0 order: 2 order: 3 }", tops="p", name="p")
        + layer("Reshape", "reshape_param { shape { dim: 8 dim: -1 dim: 2 } }", "p"),
        [],
        lambda: X.transpose(0, 2, 3, 1).reshape(2, -1, 2),
    ),
    "normalize": (
        layer("Normalize", "norm_param { across_spatial: false }"),
        [V],
        lambda: X / np.linalg.norm(X, axis=1, keepdims=True) * V4,
    ),
    "upsample": (layer("Upsample", "upsample_param { scale: 2 }"), [], lambda: X.repeat(2, 2).repeat(2, 3)),
    "form of 2014": (
        'layers { name: "l" type: INNER_PRODUCT bottom: "x" top: "y" inner_product_param: { num_output: 4 } }',
        [np.eye(4, 144), B],
        lambda: X.reshape(2, -1)[:, :4] + B,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_layers(tmp_path, case):
    layers, weights, expected = CASES[case]
    outputs = halfstep.load(write(tmp_path, layers, l=weights), device="reference").run({"x": X})
    assert list(outputs) == ["y"]
    np.testing.assert_allclose(outputs["y"], expected(), rtol=1e-4, atol=1e-5)


def test_an_unsupported_layer_is_named_and_outputs_cut_it_off(tmp_path):
    path = write(tmp_path, layer("ReLU") + layer("DetectionOutput", bottoms="y", tops="boxes", name="detect"))
    with pytest.raises(halfstep.ModelError, match=r"'detect' \(DetectionOutput\) is not supported"):
        halfstep.load(path)
    assert halfstep.load(path, outputs="y", device="reference").outputs[0].name == "y"
    with pytest.raises(halfstep.UsageError, match="'z', which"):
        halfstep.load(path, outputs="z")


def test_weights_that_are_elsewhere_missing_or_wrong(tmp_path, capsys):
    path = write(tmp_path, layer("Scale"), l=[V])
    moved = (tmp_path / "net.caffemodel").rename(tmp_path / "other.bin")
    assert "--weights" in call(capsys, "inspect", path).err
    assert call(capsys, "inspect --device reference", path, "--weights", moved).status == 0
    moved.write_bytes(moved.read_bytes()[:-3])
    assert "not a whole .caffemodel" in call(capsys, "inspect", path, "--weights", moved).err
    assert "lacks weights for the layer 'l'" in call(capsys, "inspect", write(tmp_path, layer("Scale"))).err
    assert "ends before a closing }" in call(capsys, "inspect", write(tmp_path, "layer {")).err


def test_blobs_keep_the_names_that_a_cache_has(shared, tmp_path):
    path = shared / "data" / "mnist" / "lenet.prototxt"
    assert load_model(path).producers["ip1"].name == "relu1"
    ranges = dict.fromkeys(["data", "conv1", "pool1", "conv2", "pool2", "ip1"], 8)
    engine = halfstep.build(path, precision="int8", ranges=ranges, device="reference")
    assert "float-fallback" not in [finding.code for finding in engine.findings]


@pytest.mark.parametrize(("file", "top1"), [("lenet.prototxt", 99.14), ("lenet5.uff", 98.78)])
def test_lenets_score_as_published(shared, file, top1):
    folder = shared / "data" / "mnist"
    data = {"data": folder / "t10k-images-idx3-ubyte.gz", "labels": folder / "t10k-labels-idx1-ubyte.gz"}
    assert halfstep.eval(folder / file, **data, batch=50, threads=1).engines[0].metrics["top1"] == pytest.approx(top1)


def test_a_shape_option_frees_the_image_size(tmp_path):
    path = write(tmp_path, layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }"))
    assert halfstep.build(path, shapes="x:3x4x6x6", device="reference").inputs[0].shape == ("batch", 4, 6, 6)
    x = RANDOM.random((1, 4, 7, 10), np.float32)
    expected = np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]).reshape(1, 4, 4, 2, 5, 2).max((3, 5))
    for engine in (
        halfstep.build(path, shapes="x:1x4x8x6", device="reference"),
        halfstep.build(path, shapes="x:1x4x6x6", max_shapes="x:1x4x12x12", device="reference"),
        halfstep.trtexec(f"--deploy={path}", "--shapes=*:1x4x7x10", "--device=reference", "--skipInference").engine,
    ):
        np.testing.assert_array_equal(engine.run({"x": x})["y"], expected)
    assert halfstep.inspect(path, shapes="x:1x4x7x10", device="reference").layers


def test_an_inner_product_holds_the_image_size(tmp_path):
    path = write(tmp_path, layer("InnerProduct", "inner_product_param { num_output: 4 }"), l=[np.eye(4, 144), B])
    with pytest.raises(halfstep.DataError, match=r"x 1x4x8x8.*do not fit.*'l'"):
        halfstep.build(path, shapes="x:1x4x8x8", device="reference")
