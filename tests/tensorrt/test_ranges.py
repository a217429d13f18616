import json
import struct
from pathlib import Path

import flatbuffers
import numpy as np
import pytest

import halfstep as package
from halfstep.errors import DataError, UsageError
from halfstep.runtime.introspect import file_of
from halfstep.tensorrt.ranges.files import read_ranges, write_cache

HEADER = "TRT-8600-EntropyCalibration2\n"


def bits(digits):
    return struct.unpack(">f", bytes.fromhex(digits))[0]


@pytest.mark.parametrize(
    ("file", "tensor", "digits"),
    [
        ("yolov3-tiny.header1.table", "(Unnamed ITensor* 5)", "3dc2e41b"),
        ("resnet50.trt5101.cache", "(Unnamed Layer* 0) [Convolution]_output", "40d0f64f"),
        ("rnnt.trt7200.minmax.cache", "one_constant", "3c010204"),
        ("yolov5.trt8600.cache", "/model.0/act/Mul_output_0", "3e6c9314"),
        ("plugin.trt100001.cache", "outputT0", "3ec3d80a"),
    ],
)
def test_real_caches_round_trip_bit_for_bit(real, tmp_path, file, tensor, digits):
    ranges = read_ranges(real / "calib" / file)
    assert ranges.scales[tensor] == bits(digits)
    write_cache(ranges, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (real / "calib" / file).read_bytes()


def test_onnx_runtimes_real_table(real, tmp_path):
    path = real / "calib" / "crestereo.ort.cache"
    ranges = read_ranges(path)
    assert len(ranges.scales) == len(path.read_text().splitlines())
    assert ranges.scales["init_K"] == np.float32(6.9101080894470215 / 127)
    assert any("::" in name for name in ranges.scales)
    write_cache(ranges, tmp_path / "again")
    assert read_ranges(tmp_path / "again").scales == ranges.scales


def flatbuffer(pairs):
    builder, tables = flatbuffers.Builder(), []
    for pair in pairs.items():
        strings = [builder.CreateString(text) for text in pair]
        builder.StartObject(2)
        for slot, string in enumerate(strings):
            builder.PrependUOffsetTRelativeSlot(slot, string, 0)
        tables.append(builder.EndObject())
    builder.StartVector(4, len(tables), 4)
    for table in tables:
        builder.PrependUOffsetTRelative(table)
    vector = builder.EndVector()
    builder.StartObject(1)
    builder.PrependUOffsetTRelativeSlot(0, vector, 0)
    builder.Finish(builder.EndObject())
    return bytes(builder.Output())


def wrapped(value):
    return {"data": [value], "dtype": "float32", "CLS": "numpy.array"}


@pytest.mark.parametrize(
    "content",
    [
        HEADER + "a b:0: 3f000000\n",
        (HEADER + "a b:0: 3F000000").replace("\n", "\r\n").encode("utf-16"),
        (HEADER + "a b:0: 3f000000\n").encode("utf-32-le").join([b"\xff\xfe\0\0", b""]),
        "0 3ff0000000000000 3fefffeb074a771d\na b:0: 3f000000\n",
        "a b:0: 3f000000\n",
        "a b:0: 3F000000\n",
        "a b:0 63.5\n",
        "a b:0:63.5\n",
        f"Cache of my model\n\n{HEADER.lower()}# on 500 images\na b:0: 3f000000\n",
        'sep=;\nTensor;Range\n"a b:0";"63.5";\n;;\n',
        "```csv\ntensor,range\na b:0,63.5\n```\n",
        flatbuffer({"a b:0": "63.5"}),
        {"a b:0": [-63.5, 1]},
        {"a b:0": {"CLS": "TensorData", "lowest": wrapped(-63.5), "highest": wrapped(1)}},
        {"CLS": "TensorsData", "data": {"a b:0": {"lowest": wrapped(0), "highest": wrapped(63.5)}}},
        {"tensorrt": {"blob_range": {"a b:0": 63.5}}},
        {"a b:0": {"scale": 0.5, "min": 0, "max": 0, "offset": 0}},
    ],
    ids=lambda _: "",
)
def test_every_form(tmp_path, content):
    content = json.dumps(content) if isinstance(content, dict) else content
    (tmp_path / "ranges").write_bytes(content.encode() if isinstance(content, str) else content)
    assert read_ranges(tmp_path / "ranges").scales == {"a b:0": 0.5}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "x: 3c010204\ny: 3c01g204\n", r"bad.cache, line 3: '3c01g204'"),
        (HEADER + "x: 3c01", "line 2"),
        (HEADER + "x: bc010204", "line 2.*positive"),
        ("TRT-86 00\nx: 3c010204\n", "line 1"),
        (HEADER, "holds no ranges"),
        ("x 1.5\ny -2\n", "line 2"),
        ("nonsense\n", "line 1"),
        ("x: 1.5\ny: 1,200.5\n", "line 2.*comma"),
        ("x;1,5\n", "line 1.*comma"),
        (HEADER + "x: 3c010204\nx: 3c010205\n", "two different ranges for 'x'"),
        ('{"x": 1, "x": 2}', "'x' twice"),
        ('{"x": [2, 1]}', "key 'x'"),
        ('{"x": ', "not valid JSON"),
    ],
)
def test_a_bad_file_is_named_with_the_place(tmp_path, content, message):
    (tmp_path / "bad.cache").write_text(content)
    with pytest.raises(DataError, match=message):
        read_ranges(tmp_path / "bad.cache")


def test_a_cache_gives_its_own_scales_and_says_what_stays_float(halfstep):
    Path("c").write_text(HEADER + "x: 3d010a14\nother: 3c010204\nconv_out: 7f800000\n")
    outcome = halfstep("build model.onnx -o e --precision int8 --calib-cache c --device reference --json -")
    finding = next(each for each in outcome.json["findings"] if each["code"] == "imported-ranges")
    assert finding["message"].startswith("2 of the 3 tensors in c matched")
    assert finding["nodes"] == ["head"]
    layers = {layer["name"]: layer for layer in outcome.json["layers"]}
    assert (layers["conv"]["precision"], layers["head"]["precision"]) == ("int8", "fp32")
    assert "no usable range" in layers["head"]["reason"]
    plan = file_of(package.load("e", device="reference")).metadata.plan
    assert np.float32(plan["tensors"]["x"]["scale"]) == bits("3d010a14")


@pytest.mark.parametrize(
    ("cache", "options", "message"),
    [
        ("other: 3c010204", "--precision int8", "None of the 1 tensors in c matches the model"),
        ("scores: 3c010204", "--precision int8", "nothing could run in INT8"),
        ("x: 3c010204", "", "Add --precision int8"),
        ("x: 3c010204", "--precision int8 --calib calib.npz", "Give one of them"),
    ],
)
def test_a_cache_that_cannot_be_used_is_an_error(halfstep, cache, options, message):
    Path("c").write_text(HEADER + cache)
    outcome = halfstep(f"build model.onnx -o e --calib-cache c {options}")
    assert outcome.status == 2
    assert message in outcome.err
    assert not Path("e").exists()


def test_ranges_from_python_override_calibration(halfstep):
    build = {"precision": "int8", "calib": "calib.npz", "device": "reference"}
    tensors = file_of(package.build("model.onnx", ranges={"x": (-63.5, 2)}, **build)).metadata.plan["tensors"]
    assert tensors.pop("x") == {"scale": 0.5, "zero_point": 0}
    assert tensors
    with pytest.raises(DataError, match="key 'x'"):
        package.build("model.onnx", ranges={"x": (0, np.inf)}, **build)
    with pytest.raises(UsageError, match="at least one"):
        package.build("model.onnx", ranges={}, **build)
