"""Check FP32 engines against ONNX Runtime, and score narrow engines against FP32."""

import argparse
import contextlib
import io
import json
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import halfstep
from benchmarks import models
from benchmarks.cases import add_case_options, chosen_cases
from benchmarks.loaders import onnxruntime_runner
from benchmarks.processes import run_jobs
from halfstep.arguments.data import open_data
from halfstep.build.pipeline import Builder
from halfstep.data.dataset import run_dataset
from halfstep.quantize.formats.table import FORMATS
from halfstep.runtime.file import read_engine_file
from halfstep.runtime.introspect import file_of, profile_layers
from halfstep.runtime.target import Target


def match(case, options):
    feed = next(case.feeds(1))
    engine = halfstep.build(case.path, threads=options.threads, shapes={name: x.shape for name, x in feed.items()})
    error = case.error(engine.run(feed), onnxruntime_runner(case.path, options.threads)(feed))
    layers = profile_layers(engine, feed, repeats=3)
    share = 100 * sum(ms for layer, ms in layers if layer.backend != "onnxruntime") / sum(ms for _, ms in layers)
    print(f"{case.name:24} relative L2 {error:.1e}, {share:5.1f}% of the time in our kernels", flush=True)
    return {"model": case.name, "relative_l2": error, "native_share": share}


def score(case, options):
    """The FP32 side is ONNX Runtime, so that the baseline owes nothing to the engines under test."""
    samples = case.test_set()
    samples = samples.subset(range(min(options.limit or len(samples), len(samples))))
    detects = case.task is not None and case.task.decoder != "classes"
    measure = partial(mean_average_precision, case) if detects else top1
    baseline, answers = measure(onnxruntime_runner(case.path, options.threads), samples)
    row = {"model": case.name, "metric": "map" if detects else "top1", "samples": len(samples), "baseline": baseline}
    line = f"{case.name:24} {row['metric']} of {len(samples)}: ONNX Runtime {baseline:.2f}"
    for precision in options.precision:
        engine = narrow_engine(case, precision, samples.shapes, options)
        row[precision], narrow_answers = measure(engine.run, samples)
        line += f", {precision} {row[precision]:.2f}"
        if not detects:
            row[f"{precision}_agreement"] = 100 * float(np.mean(narrow_answers == answers))
            line += f" (agrees on {row[f'{precision}_agreement']:.2f}%)"
    print(line, flush=True)
    return row


def narrow_engine(case, precision, shapes, options):
    calib = list(case.feeds(options.calib)) if FORMATS[precision].needs_calibration else None
    if not (options.gpu_batch and calib):
        return halfstep.build(case.path, precision=precision, calib=calib, threads=options.threads, shapes=shapes)
    # Planning never touches the device, so a GPU's plan can be made, checked and run here.
    cpu = Builder.of(read_engine_file(case.path), Target(threads=options.threads), shapes)
    batch = options.gpu_batch if case.has_free_batch else 1
    gpu = replace(cpu, target=Target("cuda"), shapes={name: (batch, *shape[1:]) for name, shape in shapes.items()})
    dataset = open_data(calib, cpu.graph)
    planner = gpu.planner(cpu.calibrate(dataset))
    engine = cpu.build_checked(
        planner, planner.plan(precision), dataset, gpu.target.backend.widths(precision), cpu.build
    )
    decisions = [file_of(engine).metadata.plan["nodes"][node.name] for node in planner.structure.weighted]
    kinds = Counter(each.get("scaling", each["precision"]) for each in decisions)
    print(f"{case.name:24} weighted layers in a GPU's {precision} plan: {dict(kinds)}", flush=True)
    return engine


def top1(run, samples):
    pairs = [
        (next(iter(outputs.values())).argmax(axis=1), batch.labels) for batch, outputs in run_dataset(run, samples)
    ]
    answers, labels = np.concatenate(pairs, axis=1)
    return 100 * float(np.mean(answers == labels)), answers


def mean_average_precision(case, run, samples):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    images, results = [], []
    for batch, outputs in run_dataset(run, samples):
        for truth, found in zip(batch.labels, case.task.decode(outputs, batch), strict=True):
            images.append(truth.image_id)
            boxes = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]])
            results += [
                {"image_id": truth.image_id, "bbox": box.tolist(), "score": float(value), "category_id": int(category)}
                for box, value, category in zip(boxes, found.scores, found.categories, strict=True)
            ]
    if not results:
        return 0.0, None
    with contextlib.redirect_stdout(io.StringIO()):
        truths = COCO(case.labels)
        evaluation = COCOeval(truths, truths.loadRes(results), "bbox")
        evaluation.params.imgIds = images
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * float(evaluation.stats[0]), None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser, ["all", "dynamo", models.MINILM])
    parser.add_argument("--only", choices=["match", "score"], help="the check against ONNX Runtime, or the scores")
    parser.add_argument("--precision", type=lambda text: text.split(","), default="int8", help="to score: int8,bf16")
    parser.add_argument("--limit", type=int, help="score only the first samples")
    parser.add_argument("--calib", type=int, default=200, metavar="N", help="samples to calibrate on")
    parser.add_argument("--gpu-batch", type=int, metavar="N", help="score, on the CPU, a GPU's plan for this batch")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=1, help="models at once")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    cases = chosen_cases(parser, options)
    scored = [case for case in cases if case.has_test_set and (case.name == case.family or case.name in options.models)]
    rows = {}
    for step, subjects in ((match, cases), (score, scored)):
        if options.only in (None, step.__name__):
            jobs = {case.name: partial(step, case, options) for case in subjects}
            rows[step.__name__] = list(run_jobs(jobs, [None] * options.jobs))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    sys.exit(any(None in results for results in rows.values()))


if __name__ == "__main__":
    main()
