"""A damaged file, or one past a limit, is refused under a memory cap of 2 GB. `-s` prints the times."""

import gzip
import io
import json
import os
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper

import halfstep
from halfstep.data.arrays import MAX_ARRAYS
from halfstep.ir.limits import MAX_NESTING, MAX_NODES, MAX_RANK, MAX_WINDOW
from tests.commands import classifier
from tests.frontend.wire import message
from tests.models import Net
from tests.untrusted.damage import as_engine

CAPPED = """
import contextlib, io, json, resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
from halfstep.cli import main

outcomes = {}
for name, command in json.loads(sys.argv[1]).items():
    start = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()) as message:
        try:
            main(command)
        except SystemExit as stop:
            outcomes[name] = stop.code, message.getvalue(), time.perf_counter() - start
print(json.dumps(outcomes))
"""
MODEL, DATA = "inspect file", "run engine.onnx -o out.npz --input file"
SPEC = "tao dino gen_trt_engine -e file"


def parsed(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21, "f": 1]>' + text).SerializeToString()


def flipped_weight(engine):
    at = engine.index(onnx.load_from_string(engine).graph.initializer[0].raw_data) + 5
    return engine[:at] + bytes([engine[at] ^ 1]) + engine[at + 1 :]


def newer(engine):
    return as_engine(onnx.load_from_string(engine), version=2).SerializeToString()


def pickled(_):
    np.savez(file := io.BytesIO(), x=np.array([{}]))
    return file.getvalue()


def many_nodes(_):
    return message((1, 10), (7, message((1, message((4, "Relu")))) * (MAX_NODES + 1)))


def multiplying_functions(_):
    def function(level):
        op = f"f.F{level + 1}" if level < 19 else "Relu"
        return f'<domain: "f", opset_import: ["": 21, "f": 1]> F{level} (x) => (y) {{ t = {op} (x) y = {op} (t) }}'

    return parsed("main (float[1] x) => (float[1] y) { y = f.F0 (x) }" + "".join(map(function, range(20))))


def nested(_):
    model = classifier()
    node = model.graph.node[0]
    for _ in range(MAX_NESTING + 1):
        node = node.attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g.node.add()
    return model.SerializeToString()


def large_weight(_):
    model = classifier()
    model.graph.initializer[0].dims[:] = [2**17, 2**17]
    return model.SerializeToString()


def one_node(op, shape, *constants, **attributes):
    net = Net()
    net.node(op, net.input("x", shape), *constants, outputs=["y"], **attributes)
    model = net.model()
    model.graph.output.append(helper.make_empty_tensor_value_info("y"))
    return lambda _: model.SerializeToString()


def large_image(_):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">2I5B", 13_000, 13_000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(bytes(1 << 20))) + chunk(b"IEND")


def archive(count, shape):
    """Headers alone: nothing is unpacked before they are checked."""
    fields, file = {"descr": "<f4", "fortran_order": False, "shape": shape}, io.BytesIO()
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as members:
        for number in range(count):
            members.writestr(f"x{number or ''}.npy", header.getvalue())
    return file.getvalue()


def aliases(_):
    rows = [f"  k{level + 1}: &k{level + 1} [{', '.join([f'*k{level}'] * 10)}]" for level in range(12)]
    return "\n".join(["model:", "  k0: &k0 x", *rows, "results_dir: *k12"]).encode()


def references(_):
    rows = [f"  k{level + 1}: {f'${{model.k{level}}}' * 10}" for level in range(10)]
    return "\n".join(["model:", "  k0: x", *rows, "results_dir: ${model.k10}"]).encode()


CASES = {
    "cut engine": (MODEL, lambda engine: engine[: len(engine) // 2], "cut short"),
    "flipped weight": (MODEL, flipped_weight, "checksum does not match"),
    "newer format": (MODEL, newer, "format version 2"),
    "pickled array": (DATA, pickled, "pickled"),
    "cycle": (MODEL, lambda _: parsed("g (float[1] x) => (float[1] y) { t = Add (x, y) y = Neg (t) }"), "a cycle"),
    "nodes": (MODEL, many_nodes, "limit of 500,000 nodes"),
    "inlined nodes": (MODEL, multiplying_functions, "limit of 500,000 nodes"),
    "nesting": (MODEL, nested, "limit of 24 levels"),
    "weight": (MODEL, large_weight, "limit of 32 GiB"),
    "result": (MODEL, one_node("Expand", [1, 1], [2**17, 2**17]), "limit of 32 GiB"),
    "rank": (MODEL, one_node("Relu", [1] * (MAX_RANK + 1)), "limit is 32"),
    "window": (MODEL, one_node("MaxPool", [1, 1, 4], kernel_shape=[1], strides=[MAX_WINDOW + 1]), "limit is 1,048,576"),
    "image": (f"{DATA}.png", large_image, "150 million pixels"),
    "npz expansion": (DATA, lambda _: archive(1, (2**22, 3, 8, 8)), "limit of 200 times"),
    "idx expansion": (DATA, lambda _: gzip.compress(struct.pack(">4B3I", 0, 0, 8, 3, 2**26, 8, 8)), "limit of 200"),
    "arrays": (DATA, lambda _: archive(MAX_ARRAYS + 1, (0,)), "10,000 arrays"),
    "aliases": (SPEC, aliases, "100,000 values"),
    "references": (SPEC, references, "references that multiply"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    halfstep.build(classifier(), folder / "engine.onnx", device="reference")
    commands = {}
    for number, (name, (command, make, _)) in enumerate(CASES.items()):
        commands[name] = command.replace("file", f"file{number}").split()
        (folder / commands[name][-1]).write_bytes(make((folder / "engine.onnx").read_bytes()))
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Each of its threads reserves address space.
    arguments = [sys.executable, "-c", CAPPED, json.dumps(commands)]
    return json.loads(subprocess.check_output(arguments, cwd=folder, env=environment))


@pytest.mark.parametrize("name", CASES)
def test_it_exits_2_with_the_cause(outcomes, name):
    status, message, seconds = outcomes[name]
    print(f"{name}: {seconds:.1f} s")
    assert (status, message.count("\n"), CASES[name][2] in message) == (2, 1, True), message
