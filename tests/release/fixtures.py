"""Writes the files in format1/ that are not there yet. Those that are there stand for users' files: never replace one.

Run it as `python -m tests.release.fixtures`.
"""

import os
import shutil
import tempfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.backends.base import SCHEDULE
from halfstep.runtime.file import read_engine_file, write_engine_file
from tests.commands import pretend_speeds
from tests.four_bit_models import language_model, texts
from tests.models import Net

FOLDER = Path(__file__).with_name("format1")
PROCESSOR = "fixture"


def pretend_target(monkeypatch):
    """A target that every machine can be, so that stored tactics are put to use."""
    monkeypatch.setattr("halfstep.backends.cpu.backend.processor_name", lambda: PROCESSOR)
    monkeypatch.setenv("HALFSTEP_ISA", "generic")


def cnn():
    net = Net()
    x = net.input("x", ["batch", 3, 8, 8])
    stem = net.Relu(net.Conv(x, net.weight(16, 3, 3, 3), net.weight(16), pads=[1] * 4, name="stem"))
    depthwise = net.Relu(net.Conv(stem, net.weight(16, 1, 3, 3), group=16, pads=[1] * 4, name="depthwise"))
    residual = net.Add(net.Conv(depthwise, net.weight(16, 16, 1, 1), net.weight(16), name="pointwise"), stem)
    pooled = net.MaxPool(residual, kernel_shape=[4, 4], strides=[4, 4])
    return net.model(net.Gemm(net.Flatten(pooled), net.weight(10, 64), transB=1, name="head", outputs=["y"]))


def transformer():
    """One channel is huge, so that it is smoothed, and the last node has no native layer."""
    net = Net()
    x = net.input("x", ["batch", "length", 16])
    normal = net.LayerNormalization(x, np.float32([40, *[1] * 15]), net.weight(16))
    weights = net.random.standard_normal((3, 16, 16), np.float32) / np.float32([160, *[4] * 15])[:, None]
    query, key, value = (net.MatMul(normal, each) for each in weights)
    shares = net.Softmax(net.Mul(net.MatMul(query, net.Transpose(key, perm=[0, 2, 1])), 0.25))
    stream = net.Add(net.MatMul(shares, value), x)
    up = net.Gelu(net.MatMul(stream, net.weight(16, 32)))
    return net.model(net.CumSum(net.MatMul(up, net.weight(32, 16)), 1, outputs=["y"]))


def streaming():
    """It has a cache that pairs by its name, and a running sum that pairs by --state."""
    net = Net()
    x, past = net.input("x", ["batch", "length", 16]), net.input("past_key_values.0", ["batch", "past", 16])
    cache = net.Concat(past, net.MatMul(x, net.weight(16, 16)), axis=1, outputs=["present.0"])
    shares = net.Softmax(net.MatMul(net.MatMul(x, net.weight(16, 16)), net.Transpose(cache, perm=[0, 2, 1])))
    attended = net.MatMul(shares, cache)
    total = net.Add(net.input("sum", ["batch", 1, 16]), net.ReduceSum(attended, [1]), outputs=["next_sum"])
    return net.model(net.Add(attended, total, outputs=["y"]), cache, total)


def streamed(engine):
    """The outputs of a context for some chunks, end to end."""
    context, x = engine.context(), np.sin(np.arange(2 * 6 * 16, dtype=np.float32)).reshape(2, 6, 16)
    return np.concatenate([context.run({"x": chunk})["y"] for chunk in np.split(x, [3, 4], axis=1)], axis=1)


def write_everything(monkeypatch):
    random = np.random.default_rng(0)
    images, tokens = ({"x": random.standard_normal(shape, np.float32)} for shape in [(64, 3, 8, 8), (64, 5, 16)])
    pixels = {"x": random.integers(0, 256, (64, 8, 8, 3), np.uint8)}
    onnx.save(cnn(), "float-model.onnx")

    def keep(name, engine, samples=images):
        engine.save(f"{name}.onnx")
        x = samples["x"][:3]
        np.savez(f"{name}.npz", x=x, **engine.run({"x": x}))

    def build(name, model="float-model.onnx", samples=images, **options):
        calib = None if "calib_cache" in options else samples
        keep(name, engine := halfstep.build(model, calib=calib, threads=1, **options), samples)
        return engine

    build("fp32", shapes="x:2x3x8x8", min_shapes="x:1x3x8x8", max_shapes="x:4x3x8x8", timing_cache="timing.json")
    for precision in ("tf32", "fp16", "bf16", "fp8"):
        build(precision, precision=precision)
    build("int8", precision="int8", save_plan="plan.json")
    build("int8-mixed", precision="int8", layer_precision="head=fp32")
    build("int8-per-row", transformer(), tokens, precision="int8")
    for half in ("fp16", "bf16"):  # As it is built on a GPU, and on a processor with BF16.
        with monkeypatch.context() as patch:
            patch.setattr("halfstep.backends.cpu.backend.CpuBackend.fast_half", lambda *_, half=half: half)
            build(f"int8-per-row-{half}", transformer(), tokens, precision="int8")
    build("int4", language_model(input_name="x"), {"x": texts(256, length=4)["input_ids"]}, precision="int4")
    build("raw-input", samples=pixels, precision="int8", task="imagenet", channel_order="bgr", raw_input=True)
    dla = {"dla": "xavier", "dla_arithmetic": "fp16-rescale", "dla_max_batch": 2, "allow_gpu_fallback": True}
    symmetric = build("dla", precision="int8", device="dla-sim", **dla)
    halfstep.export(symmetric, os.devnull, format="cache", calib_cache="calibration.cache")
    build("imported-ranges", precision="int8", calib_cache="calibration.cache")

    stateful = halfstep.build(streaming(), "state.onnx", state="next_sum=sum", precision="fp16", threads=1)
    np.save("state.npy", streamed(stateful))

    pretend_speeds(monkeypatch, fp32=2, int8=1)
    keep("optimized", halfstep.optimize("float-model.onnx", images, max_drop=20, threads=1).engine)

    file = read_engine_file("fp32.onnx")
    unknown = {target: dict.fromkeys([*each, SCHEDULE], "retired") for target, each in file.metadata.tactics.items()}
    write_engine_file(replace(file, metadata=replace(file.metadata, tactics=unknown)), "unknown-tactics.onnx")
    shutil.copy("fp32.npz", "unknown-tactics.npz")

    monkeypatch.setattr("halfstep.runtime.file._MAX_MESSAGE_BYTES", 0)
    monkeypatch.setattr("halfstep.runtime.file._MIN_EXTERNAL_BYTES", 2000)
    build("external-weights")


def main():
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), pytest.MonkeyPatch.context() as monkeypatch:
        pretend_target(monkeypatch)
        write_everything(monkeypatch)
        known = {path.name.partition(".")[0] for path in FOLDER.iterdir()}
        for path in Path().iterdir():
            if path.name.partition(".")[0] not in known:
                print(shutil.copy(path, FOLDER))


if __name__ == "__main__":
    main()
