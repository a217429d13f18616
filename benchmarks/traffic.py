"""Time requests of changing shapes against ONNX Runtime and OpenVINO, from a fresh load and counting every call."""

import argparse
import csv
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from itertools import cycle, product
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import halfstep
from benchmarks import models
from benchmarks.cases import YOLOV5, add_case_options, relative_l2, speech_feed
from benchmarks.cpu import counts
from benchmarks.loaders import onnxruntime_runner, openvino_runner
from benchmarks.processes import disjoint_cpus, in_fresh_process
from benchmarks.race import FP32_TOLERANCE, OURS, wait_until_idle
from halfstep.ir.feeds import shapes_of
from halfstep.measure.speed.latency import compare_totals, total_ms
from halfstep.timer import Timing

TEXT_REQUESTS, CALIBRATION_SENTENCES, IMAGE_SIZES = 150, 100, 50
SIDES = range(224, 641, 32)
TURN_REQUESTS, FEWEST_TURNS = 5, 6
NEW_SHAPES = 20
INT8_TOLERANCE = 0.2
HEADER = f"  {'':9} {'total ms':>9} {'p50':>8} {'p90':>8} {'p99':>8} {'max':>8} {'new shape':>9} {'error':>7}"


@dataclass(frozen=True)
class Traffic:
    model: Path
    requests: list
    calibration: list | None = None
    """With it, Halfstep's engine is INT8."""
    quantised: Path | None = None
    """What the peers then run."""


def sentences(most, int8, options, scratch):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokeniser = Tokenizer.from_file(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json"))
    tokeniser.enable_padding()  # To the longest of a request, where the file says 128.

    def read(name):
        with (options.data / "sst2" / name).open(encoding="utf-8-sig", newline="") as file:
            return [row["sentence"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]

    def feed(texts):
        rows = tokeniser.encode_batch(texts)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        return {name: np.array([getattr(row, field) for row in rows], np.int64) for name, field in fields.items()}

    rng, texts = np.random.default_rng(0), read("dev.tsv")
    requests = [feed(rng.choice(texts, rng.integers(1, most + 1)).tolist()) for _ in range(TEXT_REQUESTS)]
    model = models.model_path(models.MINILM, options.folder)
    if not int8:
        return Traffic(model, requests)
    calibration = [feed([text]) for text in read("calib.tsv")[:CALIBRATION_SENTENCES]]
    quantised = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    return Traffic(model, requests, calibration, quantised)


def clips(options, scratch):
    requests = [speech_feed(path) for path in sorted((options.data / "speech").glob("*/*.wav"))]
    return Traffic(models.model_path("wav2vec2", options.folder, options.random_weights), requests)


def photos(options, scratch):
    def feed(path, size):
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB").resize(size), np.float32) / 255
        return {"images": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])}

    sizes = np.random.default_rng(0).permutation(list(product(SIDES, SIDES)))[:IMAGE_SIZES].tolist()
    files = cycle(sorted((options.data / "coco/val").glob("*.jpg")))
    onnx.save(without_grids(onnx.load(options.data / "models" / f"{YOLOV5}.onnx")), scratch / "free.onnx")
    return Traffic(scratch / "free.onnx", [feed(path, size) for path, size in zip(files, sizes, strict=False)])


def without_grids(model):
    """A YOLO up to its last convolutions, with a free height and width."""
    reshaped = {node.input[0] for node in model.graph.node if node.op_type == "Reshape"}
    heads = [node.output[0] for node in model.graph.node if node.op_type == "Conv" and node.output[0] in reshaped]
    model = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(model)).extract_model(["images"], heads)
    del model.graph.value_info[:]
    for number, value in enumerate([*model.graph.input, *model.graph.output]):
        height, width = value.type.tensor_type.shape.dim[2:]
        height.dim_param, width.dim_param = f"height{number}", f"width{number}"
    return model


WORKLOADS = {
    "minilm-2": partial(sentences, 2, False),
    "minilm-32": partial(sentences, 32, False),
    "minilm-2-int8": partial(sentences, 2, True),
    "minilm-32-int8": partial(sentences, 32, True),
    "wav2vec2": clips,
    YOLOV5: photos,
}


def build(traffic, threads, path):
    by_size = sorted(traffic.requests, key=lambda feed: sum(value.size for value in feed.values()))
    narrow = {"precision": "int8", "calib": traffic.calibration} if traffic.calibration else {}
    halfstep.build(traffic.model, threads=threads, shapes=shapes_of(by_size[len(by_size) // 2]), **narrow).save(path)


def race(traffic, threads, path, rounds):
    theirs = traffic.quantised or traffic.model
    loaders = {
        OURS: lambda: halfstep.load(path, threads=threads).run,
        "ort": partial(onnxruntime_runner, theirs, threads),
    }
    if importlib.util.find_spec("openvino"):
        loaders["openvino"] = partial(openvino_runner, theirs, threads, None, "f32")
    calls, turns = time_from_fresh_loads(loaders, traffic.requests, rounds)
    reference, sides = onnxruntime_runner(traffic.model, threads), {}
    for name, load in loaders.items():
        percentiles = np.percentile(calls[name], [50, 90, 99, 100]) * 1000
        run = load()
        sides[name] = {
            "total_ms": total_ms(turns[name]),
            "percentiles_ms": dict(zip(("p50", "p90", "p99", "max"), percentiles.tolist(), strict=True)),
            "new_shape_ms": new_shape_ms(run, traffic.requests),
            "error": max(relative_l2(run(feed), reference(feed)) for feed in traffic.requests),
        }
    peer = min(list(loaders)[1:], key=lambda name: sides[name]["total_ms"])
    comparison = compare_totals((peer, OURS), turns[peer], turns[OURS])
    tolerance = INT8_TOLERANCE if traffic.quantised else FP32_TOLERANCE
    row = {"threads": threads, "requests": len(traffic.requests), "shapes": len(by_shape(traffic.requests))}
    row |= {"sides": sides, "peer": peer, "speedup": comparison.speedup, "interval": comparison.interval}
    return row | {"wrong": sides[OURS]["error"] > tolerance}


def time_from_fresh_loads(loaders, requests, rounds):
    """Each side's calls, and its turns. Unlike `bench --replay`, this waits for the peers' workers to stop spinning."""
    names, length = list(loaders), max(1, min(TURN_REQUESTS, len(requests) // FEWEST_TURNS))
    calls, turns = {name: [] for name in names}, {name: Timing([], [[] for _ in range(rounds)]) for name in names}
    for index in range(rounds):
        runs = {name: load() for name, load in loaders.items()}
        for turn, start in enumerate(range(0, len(requests), length)):
            for place in range(len(names)):
                name = names[(index + turn + place) % len(names)]
                wait_until_idle()
                times = [seconds(runs[name], feed) for feed in requests[start : start + length]]
                calls[name] += times
                turns[name].rounds[index].append(sum(times))
        runs.clear()
    return calls, turns


def new_shape_ms(run, requests):
    """`run` is freshly loaded. Its very first call also starts threads and touches the weights, so it is left out."""
    first, *others = by_shape(requests)[: NEW_SHAPES + 1]
    run(first)
    return 1000 * statistics.median(seconds(run, feed) - min(seconds(run, feed) for _ in range(3)) for feed in others)


def by_shape(requests):
    """One request for each set of shapes."""
    return list({tuple(shapes_of(feed).values()): feed for feed in requests}.values())


def seconds(run, feed):
    start = time.perf_counter()
    run(feed)
    return time.perf_counter() - start


def row_lines(row):
    ratio = "{:.2f} [{:.2f}, {:.2f}]".format(row["speedup"], *row["interval"])
    yield (
        f"{row['workload']}, {row['threads']} thread(s), {row['requests']} requests in {row['shapes']} shapes: "
        f"{ratio} over {row['peer']}{'  WRONG OUTPUT' * row['wrong']}"
    )
    yield HEADER
    for name, side in row["sides"].items():
        percentiles = " ".join(f"{ms:8.2f}" for ms in side["percentiles_ms"].values())
        yield f"  {name:9} {side['total_ms']:9.1f} {percentiles} {side['new_shape_ms']:9.2f} {side['error']:7.0e}"


def time_rows(options):
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            traffic, path = WORKLOADS[name](options, Path(scratch)), Path(scratch, "model.engine.onnx")
            if not traffic.requests:
                sys.exit(f"{options.data} lacks the samples for {name}.")
            del traffic.requests[options.requests or len(traffic.requests) :]
            for threads in options.threads:
                (cpus,) = disjoint_cpus(threads, 1)
                in_fresh_process(partial(build, traffic, threads, path), cpus)
                yield {"workload": name} | in_fresh_process(partial(race, traffic, threads, path, options.rounds), cpus)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser, list(WORKLOADS), f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--threads", type=counts, default="1,2")
    parser.add_argument("--rounds", type=int, default=3, help="passes over the requests, each from a fresh load")
    parser.add_argument("--requests", type=int, metavar="N", help="only the first N of each workload")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if options.rounds < 1 or (options.requests is not None and options.requests < FEWEST_TURNS):
        parser.error(f"--rounds must be at least 1, and --requests at least {FEWEST_TURNS}")
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    rows = []
    for row in time_rows(options):
        rows.append(row)
        print(*row_lines(row), sep="\n", flush=True)
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1))
    sys.exit(any(row["wrong"] for row in rows))


if __name__ == "__main__":
    main()
