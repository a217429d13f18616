"""Check that `diff` names the nodes at fault in a model that ONNX Runtime quantised.

Each round quantises with the nodes named so far excluded, and scores the result in ONNX Runtime. `diff` sees only
calibration samples. The check passes once 80% of the loss is gone, within three rounds and a third of the nodes.
"""

import argparse
import inspect
import json
import logging
import resource
import tempfile
import time
from pathlib import Path

import onnx
from onnxruntime import quantization

import halfstep
from benchmarks.cases import add_case_options, chosen_cases
from benchmarks.loaders import onnxruntime_runner
from benchmarks.peers import preprocessed
from halfstep.data.dataset import run_dataset
from halfstep.measure.accuracy.classification import Classification
from halfstep.measure.accuracy.detection import Detection

ROUNDS = 3
RECOVERED = 0.8
MOST_EXCLUDED = 1 / 3
CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")


def quantise(case, source, excluded, samples):
    feeds = case.feeds(samples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    settings = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    if "calibration_cache_path" in inspect.signature(quantization.quantize_static).parameters:
        settings["calibration_cache_path"] = source.with_name("ranges.json")
    target = source.with_name("quantised.onnx")
    quantization.quantize_static(source, target, Reader(), nodes_to_exclude=sorted(excluded), **settings)
    return target


def quantised_nodes(path):
    """Those that read a DequantizeLinear and are read by a QuantizeLinear."""
    nodes = onnx.load(path).graph.node
    dequantised = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    quantised = {node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    return sum(
        node.op_type not in CONVERSIONS and bool(dequantised & set(node.input)) and bool(quantised & set(node.output))
        for node in nodes
    )


def score(case, path, options):
    data = case.test_set()
    data = data.subset(range(0, len(data), -(-len(data) // (options.test_samples or len(data)))))
    metric = Detection() if case.labels.suffix == ".json" else Classification()
    for batch, outputs in run_dataset(onnxruntime_runner(path, options.threads), data):
        for decoded, label in zip(case.task.decode(outputs, batch), batch.labels, strict=True):
            metric.add(decoded, label)
    return metric.values()[metric.name]


def check(case, options, scratch):
    source, excluded = preprocessed(case, scratch), set()
    quantised = quantise(case, source, excluded, options.samples)
    count, right, naive = quantised_nodes(quantised), score(case, source, options), score(case, quantised, options)
    print(f"{case.name}: FP32 {right:.1f}, and {naive:.1f} with {count} nodes quantised", flush=True)
    rounds = []
    for _ in range(ROUNDS):
        start, cpu_start = time.perf_counter(), time.process_time()
        result = halfstep.diff(source, quantised, data=case.feeds(options.diff_samples), threads=options.threads)
        figures = {"diff_wall_s": time.perf_counter() - start, "diff_cpu_s": time.process_time() - cpu_start}
        excluded |= {node for finding in result.findings for node in finding.nodes}
        quantised = quantise(case, source, excluded, options.samples)
        found = score(case, quantised, options)
        rounds.append({"excluded": len(excluded), "score": found, "recovered": (found - naive) / (right - naive)})
        rounds[-1] |= figures | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6}
        print("  " + ", ".join(f"{name} {value:.4g}" for name, value in rounds[-1].items()), flush=True)
        if rounds[-1]["recovered"] >= RECOVERED:
            break
    passed = rounds[-1]["recovered"] >= RECOVERED and len(excluded) <= MOST_EXCLUDED * count
    print("  passed" if passed else "  FAILED", flush=True)
    return {"fp32": right, "naive": naive, "quantised_nodes": count, "rounds": rounds, "passed": passed}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser, ["yolox_nano", "vit_b"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--samples", type=int, default=100, help="for ONNX Runtime's calibration")
    parser.add_argument("--diff-samples", type=int, default=16)
    parser.add_argument("--test-samples", type=int, help="default: all")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = {}
    for case in chosen_cases(parser, options):
        if not (case.has_test_set and case.labels):
            parser.error(f"{case.name} has no labelled images")
        with tempfile.TemporaryDirectory() as scratch:
            rows[case.name] = check(case, options, Path(scratch))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    raise SystemExit(not all(row["passed"] for row in rows.values()))


if __name__ == "__main__":
    main()
