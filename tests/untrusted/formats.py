"""For each format that we parse: a small file of it, a way to damage that, and its reader."""

import gzip
import io
import json
import struct
import zipfile
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import onnx
from PIL import Image

import halfstep
from halfstep.build.plan_files import read_plan
from halfstep.data.saved import read_saved
from halfstep.report.json import json_text
from halfstep.report.terminal import terminal_text
from halfstep.runtime.timing_cache import TimingCache
from halfstep.tensorrt.ranges.files import read_ranges
from halfstep.tensorrt.tao.spec import Spec
from tests.commands import classifier, samples
from tests.data.helpers import open_for, spec
from tests.frontend import test_caffe, test_uff
from tests.models import Net
from tests.tensorrt.test_explain_pasted import both
from tests.tensorrt.test_ranges import flatbuffer
from tests.tensorrt.test_tao import SPEC
from tests.untrusted.damage import as_engine, damaged_bytes, damaged_text, damaged_value, metadata_of

X = np.arange(36, dtype=np.float32).reshape(3, 3, 2, 2)
INPUTS = [spec("x", "n", 3, 2, 2)]


class Format(NamedTuple):
    """`write` takes a folder and a `random.Random`, or None for no damage, and gives the file's path."""

    write: Callable
    read: Callable


def _writer(name, content, damage):
    def write(folder, random):
        whole = content(folder) if callable(content) else content
        (folder / name).write_bytes(damage(whole, random) if random else whole)
        return folder / name

    return write


def binary(name, content, read):
    return Format(_writer(name, content, damaged_bytes), read)


def text(name, content, read):
    return Format(_writer(name, content.encode(), damaged_text), read)


def structured(value, read):
    def damage(content, random):
        is_textual = random.random() < 0.2
        return damaged_text(content, random) if is_textual else json.dumps(damaged_value(value, random)).encode()

    return Format(_writer("file.json", json.dumps(value).encode(), damage), read)


def _saved(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


def _zipped(content, random):
    """The damage is inside, where the archive's own checksum does not see it."""
    buffer = io.BytesIO()
    method = random.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    with zipfile.ZipFile(buffer, "w", method) as archive, zipfile.ZipFile(io.BytesIO(content)) as whole:
        for name in whole.namelist():
            archive.writestr(name, _npy(whole.read(name), random) if random.random() < 0.6 else whole.read(name))
    return buffer.getvalue()


def _npy(content, random):
    end = content.index(b"\n") + 1
    header = damaged_text(content[10:end].strip(), random)[:60000]
    return content[:8] + struct.pack("<H", len(header)) + header + content[end:]


def read_data(path, labels=None):
    dataset = open_for(path, INPUTS, labels=labels)
    return [dataset.read(index) for index in range(min(len(dataset), 3))]


def read_labels(path):
    (folder := path.parent / "images").mkdir(exist_ok=True)
    for name in "abc":
        if not (folder / f"{name}.png").exists():
            Image.new("RGB", (2, 2)).save(folder / f"{name}.png")
    return read_data(folder, path)


def read_spec(path):
    found = Spec(path, [])
    return found.unfilled(), found["gen_trt_engine.trt_engine"], found["gen_trt_engine.tensorrt.data_type"]


def shown(result):
    return terminal_text(result), json_text(result)


def explain(path):
    return shown(halfstep.explain(path, path))


def open_model(path):
    return halfstep.load(path, device="reference")


def _small_model(folder):
    net = Net(opset=13)
    y = net.Conv(net.input("x", ["n", 1, 3, 3]), net.weight(2, 1, 1, 1), pads=[1] * 4, strides=[2, 2])
    y = net.Reshape(net.BatchNormalization(y, *[np.ones(2, np.float32)] * 4), [0, -1])
    branch = onnx.parser.parse_graph(f"branch () => (float[n, m] z) {{ z = Relu ({y}) }}")
    return net.model(net.If(net.input("c", [], bool), then_branch=branch, else_branch=branch)).SerializeToString()


def _uff(folder):
    net = test_uff.Uff()
    net.conv(net.x, np.ones((1, 1, 4, 1)), strides=[2, 2], implicit_padding="same")
    return net.save(folder, test_uff.flattened(net)).read_bytes()


def _caffe(damaged):
    def write(folder, random):
        name = random.choice(list(test_caffe.CASES)) if random else "convolution"
        layers, blobs, _ = test_caffe.CASES[name]
        path = test_caffe.write(folder, layers, l=blobs)
        if random:
            target = path.with_suffix(damaged)
            target.write_bytes((damaged_text if target == path else damaged_bytes)(target.read_bytes(), random))
        return path

    return Format(write, open_model)


@cache
def _engine(folder):
    path, shapes = folder / "whole.onnx", {"min_shapes": "x:1x3x8x8", "max_shapes": "x:4x3x8x8"}
    options = {"precision": "int8", "scheme": "tensorrt", "device": "reference", "task": "imagenet"}
    halfstep.build(classifier(), path, calib=samples(4), ranges={"x": 3.0}, **options, **shapes)
    return path


def _write_engine(folder, random):
    model = onnx.load(_engine(folder))
    metadata = metadata_of(model)
    onnx.save(as_engine(model, damaged_value(metadata, random) if random else metadata), folder / "engine.onnx")
    return folder / "engine.onnx"


def use_engine(path):
    halfstep.run(path, np.zeros((1, 9, 9, 3), np.uint8), device="reference")
    shown(halfstep.inspect(path, device="reference"))
    shown(halfstep.verify(path, device="reference"))
    shown(halfstep.export(path, path.with_name("exported.onnx"), format="cache"))


_NPZ = _saved(lambda file: np.savez_compressed(file, x=X, labels=np.arange(3)))
_IDX = struct.pack(">4B3I", 0, 0, 8, 3, 3, 2, 2) + bytes(12)
_COCO = {
    "images": [{"id": number, "file_name": f"{name}.png"} for number, name in enumerate("abc")],
    "annotations": [{"image_id": 1, "category_id": 3, "bbox": [1, 1, 2, 3], "iscrowd": 0, "area": 6}],
    "categories": [{"id": 3}],
}
_PLAN = {
    "version": 1,
    "precision": "int8",
    "nodes": {"conv": {"precision": "int8", "scaling": "tensor", "reason": ""}},
    "tensors": {"x": {"scale": 0.5, "zero_point": 3}},
    "channels": {"y": {"scales": [0.5], "zero_point": 0, "axis": -3}},
    "smoothing": {"head": [1.5]},
}
_RANGES = {"a": [-1, 2], "b": {"scale": 0.5}, "c": {"lowest": {"data": [0]}, "highest": {"data": [1]}}}
_LAYER = {"Name": "a", "LayerType": "Conv", "Inputs": [{"Format/Datatype": "Half"}], "Weights": {"Type": "Half"}}
_QUERY = {"startEnqMs": 1, "endEnqMs": 2, "startH2dMs": 1, "endD2hMs": 5, "computeMs": 2, "latencyMs": 3}
_LOG = f"""&&&& RUNNING TensorRT.trtexec [TensorRT v8502] # trtexec --fp16 --useDLACore=0
[I] Timing trace has 20 queries over 3 s
[I] Average on 10 runs - GPU latency: 0.5 ms
{both()}[I] Layer Time (ms) Avg. Time (ms) Time %
[I] conv 10.5 0.5 100.0
[DlaLayer] CONVOLUTION: conv
INT8 run:400 batches of size 100 starting at 100
Top1: 0.99, Top5: 1
Processing 40000 images averaged 0.002 ms/image
"""


def _image(kind, name):
    return binary(name, _saved(lambda file: Image.new("RGB", (2, 2)).save(file, kind)), read_data)


FORMATS = {
    "onnx": binary("model.onnx", _small_model, open_model),
    "engine metadata": Format(_write_engine, use_engine),
    "uff": binary("net.uff", _uff, open_model),
    "prototxt": _caffe(".prototxt"),
    "caffemodel": _caffe(".caffemodel"),
    "npy": Format(_writer("x.npy", _saved(lambda file: np.save(file, X)), _npy), read_data),
    "npz": binary("x.npz", _NPZ, read_data),
    "npz members": Format(_writer("x.npz", _NPZ, _zipped), read_data),
    "idx": binary("x.idx", _IDX, read_data),
    "idx.gz": binary("x.gz", gzip.compress(_IDX, mtime=0), read_data),
    "png": _image("PNG", "x.png"),
    "jpeg": _image("JPEG", "x.jpg"),
    "tiff": _image("TIFF", "x.tif"),
    "label list": text("labels.csv", "Title\nid,file,label\n0,a.png,7\n1,b.png,0\n2,c.png,5\n", read_labels),
    "ordered labels": text("labels.txt", "id label\n0 7\n1 0\n2 5\n", read_labels),
    "label records": structured([{"file": name, "label": 1} for name in "abc"], read_labels),
    "coco": structured(_COCO, read_labels),
    "spec": text("spec.yaml", f"{SPEC}model: &m {{backbone: 2020-01-01}}\ntrain: {{<<: *m, n: !!int 3}}\n", read_spec),
    "cache": text("x.cache", "TRT-8600-EntropyCalibration2\nx: 3c010204\ny:0: 3f000000\n", read_ranges),
    "range list": text("x.txt", "tensor,range\nx,1.5\ny:0 2e1\n", read_ranges),
    "range json": structured(_RANGES, read_ranges),
    "flatbuffer": binary("x.flatbuffers", flatbuffer({"x": "1.5", "y": "2"}), read_ranges),
    "plan": structured(_PLAN, read_plan),
    "timing cache": structured({"format_version": 1, "targets": {"t": {"a": "b"}}}, partial(TimingCache, target="t")),
    "saved outputs": structured(
        [{"name": "y", "values": [1, 2, 3]}], lambda path: read_saved(path, "saved", {"y": X[:1, :, 0, 0]}, 1, None)
    ),
    "log": text("x.log", _LOG, explain),
    "times": text("x.csv", 'run;FP16;FP32\n1;0,62;"1.050,5"\n2;0,53;0,55\n3;0,63;0,46\n', explain),
    "figures": text("x.txt", "FP16: 19.5 qps, compute 50.7 ms, top-1 99% on 1,000 images", explain),
    "layer export": structured({"Layers": [_LAYER | {"Metadata": "[ONNX Layer: a]"}]}, explain),
    "profile export": structured([{"count": 2}, {"name": "a", "averageMs": 2}], explain),
    "times export": structured([_QUERY, _QUERY, _QUERY | {"computeMs": 3}], explain),
}
