"""Score INT8 as TensorRT takes it: our `tensorrt` scheme, its Q/DQ export, and NNCF's and ModelOpt's models."""

import argparse
import json
import logging
import resource
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

import halfstep
from benchmarks.accuracy import mean_average_precision, top1
from benchmarks.cases import YOLOV5, add_case_options, chosen_cases
from benchmarks.loaders import onnxruntime_runner
from benchmarks.peers import PER_CHANNEL_OPSET
from benchmarks.processes import run_jobs
from halfstep.arguments.data import open_data
from halfstep.runtime.file import read_engine_file
from halfstep.tasks.presets import resolve_task


def with_halfstep(path, feeds, target, threads, **options):
    engine = halfstep.build(path, precision="int8", scheme="tensorrt", calib=feeds, threads=threads, **options)
    halfstep.export(engine, target)
    return engine


def with_nncf(path, feeds, target, threads):
    """It makes a ReLU's output unsigned, which gains a bit but which TensorRT refuses. Its bias correction is on."""
    import nncf

    model = onnx.load(path)
    if model.opset_import[0].version < PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.DISABLE)
    ignored = nncf.IgnoredScope(names=_after_the_last_weights(model), validate=False)
    data = nncf.Dataset(feeds)
    onnx.save(
        nncf.quantize(model, data, subset_size=len(feeds), ignored_scope=ignored, advanced_parameters=advanced), target
    )


def with_modelopt(path, feeds, target, threads, method):
    from modelopt.onnx.quantization import quantize

    model = onnx.load(path)
    onnx.save(model, source := target.with_name("float.onnx"))  # It writes files beside its input.
    quantize(
        str(source),
        calibration_data={name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]},
        calibration_method=method,
        calibration_eps=["cpu"],
        nodes_to_exclude=[f"{name}$" for name in _after_the_last_weights(model)],
        high_precision_dtype="fp32",
        output_path=str(target),
        log_level="ERROR",
    )


def _after_the_last_weights(model):
    """A detector's decoding, which the peers are told to leave in float, as their users would."""
    needed, later = set(), []
    for node in reversed(model.graph.node):
        if node.op_type in ("Conv", "Gemm", "MatMul") or needed.intersection(node.output):
            needed.update(node.input)
        else:
            later.append(node.name)
    return later


QUANTISERS = {
    "unchecked": ("halfstep", partial(with_halfstep, no_check=True)),
    "halfstep": ("halfstep", with_halfstep),
    "nncf": ("nncf", with_nncf),
    "modelopt-entropy": ("modelopt", partial(with_modelopt, method="entropy")),
    "modelopt-max": ("modelopt", partial(with_modelopt, method="max")),
}


def samples_of(case, count):
    """The calibration feeds, the test set, and what scores a runner on that."""
    if case.name == YOLOV5:
        graph, coco = read_engine_file(case.path).graph, case.data / "coco"
        task = resolve_task("yolo", properties=graph.header.properties)
        truth = SimpleNamespace(task=task, labels=coco / "instances_val.json")
        test_set = open_data(coco / "val", graph, labels=truth.labels, task=task)
        feeds = list(open_data(coco / "calib", graph, task=task).feeds())[:count]
        return feeds, test_set, partial(mean_average_precision, truth)
    measure = top1 if case.task.decoder == "classes" else partial(mean_average_precision, case)
    return list(case.feeds(count)), case.test_set(), measure


def score(case, quantiser, options):
    """Each job has a process of its own, so the peak memory is this quantiser's."""
    logging.disable(logging.WARNING)
    feeds, test_set, measure = samples_of(case, options.calib)
    row = {"model": case.name, "quantiser": quantiser, "calibrated_on": len(feeds), "scored_on": len(test_set)}
    with tempfile.TemporaryDirectory() as scratch:
        path, engine = case.path, None
        if quantiser in QUANTISERS:
            path, start = Path(scratch, "quantised.onnx"), time.process_time()
            engine = QUANTISERS[quantiser][1](case.path, feeds, path, options.threads)
            row["cpu_seconds"] = round(time.process_time() - start)
            row["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        if engine:
            row["engine"] = round(measure(engine.run, test_set)[0], 2)
        row["onnxruntime"] = round(measure(onnxruntime_runner(path, options.threads), test_set)[0], 2)
    print(", ".join(f"{key} {value}" for key, value in row.items()), flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser, ["resnet50", YOLOV5])
    known = ["fp32", *QUANTISERS]
    parser.add_argument("--only", nargs="+", choices=known, default=known, help="the quantisers to run, if installed")
    parser.add_argument("--calib", type=int, default=100, metavar="N", help="samples to calibrate on")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    cases = chosen_cases(parser, options)
    if unscored := [case.name for case in cases if case.name != YOLOV5 and not (case.has_test_set and case.task)]:
        parser.error(f"{unscored[0]} has no labelled images to be scored on")
    names = [name for name in options.only if name == "fp32" or find_spec(QUANTISERS[name][0])]
    jobs = {f"{case.name} {name}": partial(score, case, name, options) for case in cases for name in names}
    rows = list(run_jobs(jobs, [None]))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    raise SystemExit(None in rows)


if __name__ == "__main__":
    main()
