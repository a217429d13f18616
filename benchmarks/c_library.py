"""An exported C library against its own engine in Python: time a call, time to the first result, and peak memory."""

import argparse
import json
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import halfstep
from benchmarks import models
from benchmarks.c_driver import Driver
from benchmarks.cases import Case, add_case_options

_PYTHON_SIDE = """
import pickle, statistics, sys, time
import halfstep
path, calls, threads, seconds, has_state = sys.argv[1:]
engine, feeds = halfstep.load(path, threads=int(threads)), pickle.load(open(calls, "rb"))
runner = engine.context() if int(has_state) else engine
runner.run(feeds[0])
first, passes = time.monotonic(), []
while time.monotonic() < first + float(seconds):
    start = time.monotonic()
    if int(has_state):
        runner.reset()
    for feed in feeds:
        runner.run(feed)
    passes.append(time.monotonic() - start)
print(first, statistics.median(passes), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def resnet50(case):
    feeds = [*case("resnet50").feeds(8)]
    return case("resnet50").path, feeds[:1], {"precision": "int8", "calib": feeds}


def minilm(case):
    random, names = np.random.default_rng(0), ("input_ids", "attention_mask", "token_type_ids")
    ids = [random.integers(1000, 20000, (1, length)) for length in random.integers(4, 65, 32)]
    feeds = [dict(zip(names, (each, np.ones_like(each), np.zeros_like(each)), strict=True)) for each in ids]
    limits = {"shapes": (1, 32), "min_shapes": (1, 1), "max_shapes": (8, 256)}
    return case(models.MINILM).path, feeds, {key: dict.fromkeys(names, shape) for key, shape in limits.items()}


def yolov5n_nms(case):
    feeds, model = [*case("yolov5n").feeds(4)], onnx.load(case("yolov5n").path)
    numbers = {"0": [0], "4": [4], "5": [5], "85": [85], "last": [2], "box": 2, "most": [100]}
    constants = {name: np.array(value, np.int64) for name, value in numbers.items()}
    constants |= {"overlap": np.float32([0.45]), "least": np.float32([0.25])}
    graph, rows = model.graph, model.graph.output[0].name
    graph.initializer.extend(numpy_helper.from_array(value, f"nms/{name}") for name, value in constants.items())
    for op, inputs, output, attributes in [
        ("Slice", "0 4 last", "boxes", {}),
        ("Slice", "4 5 last", "objectness", {}),
        ("Slice", "5 85 last", "classes", {}),
        ("Mul", "objectness classes", "product", {}),
        ("Transpose", "product", "scores", {"perm": [0, 2, 1]}),
        ("NonMaxSuppression", "boxes scores most overlap least", "kept", {"center_point_box": 1}),
        ("Gather", "kept box", "indices", {"axis": 1}),
        ("Gather", "boxes indices", "found", {"axis": 1}),
    ]:
        names = [rows] * (op == "Slice") + [f"nms/{name}" for name in inputs.split()]
        graph.node.append(helper.make_node(op, names, [f"nms/{output}"], **attributes))
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=f"nms/{name}") for name in ("kept", "found"))
    return model, feeds, {"shapes": {name: each.shape for name, each in feeds[0].items()}}


def silero_vad(case):
    random = np.random.default_rng(0)
    feeds = [{"input": random.standard_normal((1, 576), np.float32) / 9, "sr": np.array(16000)} for _ in range(50)]
    return case("silero_vad").path, feeds, {"state": "stateN=state", "shapes": "input:1x576,state:2x1x128"}


WORKLOADS = {each.__name__: each for each in (resnet50, minilm, yolov5n_nms, silero_vad)}


def prepare(name, options, folder):
    """The engine, its library and the calls. The library must give the engine's results."""
    model, feeds, settings = WORKLOADS[name](
        lambda each: Case(each, options.folder, options.data, options.random_weights)
    )
    halfstep.build(model, threads=options.threads, **settings).save(path := folder / f"{name}.onnx")
    engine, has_state = halfstep.load(path, threads=options.threads), "state" in settings
    halfstep.export(engine, folder / name, format="c")
    driver, runner = Driver(folder / name), engine.context() if has_state else engine
    calls = [[feed[spec.name] for spec in runner.inputs] for feed in feeds]
    for feed, found in zip(feeds, driver.run(calls, options.threads), strict=True):
        for array, expected in zip(found, runner.run(feed).values(), strict=True):
            np.testing.assert_array_equal(array, expected)
    (folder / f"{name}.calls").write_bytes(pickle.dumps(feeds))
    arguments = [path, folder / f"{name}.calls", options.threads, options.seconds, int(has_state)]
    c_side = [driver.program, options.threads, folder / name / "calls", folder / name / "results", options.seconds]
    sides = {"C": c_side, "Python": [sys.executable, "-c", _PYTHON_SIDE, *arguments]}
    return {"calls": len(feeds), "sides": {side: [*map(str, command)] for side, command in sides.items()}}


def race(name, prepared, rounds):
    """The sides take turns, each in a new process. Each figure is the median of the rounds."""
    figures = {side: [] for side in prepared["sides"]}
    for _ in range(rounds):
        for side, command in prepared["sides"].items():
            started = time.monotonic()
            first, seconds, peak_kib = map(float, subprocess.check_output(command).split())
            figures[side].append((1000 * seconds / prepared["calls"], 1000 * (first - started), peak_kib / 1024))
    for side, rows in figures.items():
        call, first, peak = map(statistics.median, zip(*rows, strict=True))
        print(f"{name:12} {side:6} {call:9.3f} ms a call {first:7.0f} ms to the first result {peak:5.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser, [*WORKLOADS], ", ".join(WORKLOADS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each side in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a folder in which the engines and libraries stay for another run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        for name in options.models:
            if not (record := folder / f"{name}.json").exists():
                record.write_text(json.dumps(prepare(name, options, folder)))
            if options.rounds:
                race(name, json.loads(record.read_text()), options.rounds)


if __name__ == "__main__":
    main()
