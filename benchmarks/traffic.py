"""Time requests of changing shapes against ONNX Runtime and OpenVINO, from a fresh load and counting every call."""

import argparse
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

import halfstep
from benchmarks.cases import add_case_options, relative_l2
from benchmarks.cpu import counts
from benchmarks.loaders import onnxruntime_runner, openvino_runner
from benchmarks.processes import disjoint_cpus, in_fresh_process
from benchmarks.race import FP32_TOLERANCE, OURS, wait_until_idle
from benchmarks.workloads import WORKLOADS, feeding_back
from halfstep.ir.feeds import shapes_of
from halfstep.measure.speed.latency import compare_totals, total_ms
from halfstep.timer import Timing

ORT = "ort"
TURN_REQUESTS, FEWEST_TURNS = 5, 6
INT8_TOLERANCE = 0.2
HEADER = (
    f"  {'':9} {'total ms':>9} {'p50':>8} {'p90':>8} {'p99':>8} {'max':>8} {'load ms':>8} {'error':>7}  our speed-up"
)


@dataclass
class Side:
    """What was measured of one runtime. Times are in seconds."""

    turns: Timing = field(default_factory=lambda: Timing([]))
    calls: list = field(default_factory=list)
    loads: list = field(default_factory=list)
    error: float = 0.0

    def start_round(self, load):
        seconds, run = timed(load)
        self.loads.append(seconds)
        self.turns.rounds.append([])
        return run

    def take_turn(self, run, requests, names):
        """Gives copies of the outputs, so that the runtime gets its own memory back before its next call."""
        wait_until_idle()
        answers = []
        for request in requests:
            seconds, outputs = timed(run, request)
            self.calls.append(seconds)
            answers.append({name: np.array(outputs[name]) for name in names})
            del outputs
        self.turns.rounds[-1].append(sum(self.calls[-len(requests) :]))
        return answers

    def figures(self):
        percentiles = np.percentile(self.calls, [50, 90, 99, 100]) * 1000
        return {
            "total_ms": total_ms(self.turns),
            "percentiles_ms": dict(zip(("p50", "p90", "p99", "max"), percentiles.tolist(), strict=True)),
            "load_ms": 1000 * statistics.median(self.loads),
            "error": self.error,
        }


def timed(call, *arguments):
    """The seconds that it took, and its result."""
    start = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - start, result


def build(traffic, threads, path):
    narrow = {"precision": "int8", "calib": traffic.calibration} if traffic.calibration else {}
    halfstep.build(traffic.model, threads=threads, shapes=traffic.median_shapes, **narrow).save(path)


def race(traffic, threads, path, rounds):
    theirs = traffic.quantised or traffic.model
    loaders = {
        OURS: lambda: halfstep.load(path, threads=threads).run,
        ORT: partial(onnxruntime_runner, theirs, threads),
    }
    if importlib.util.find_spec("openvino"):
        importlib.import_module("openvino")  # Or its first load would include the import.
        loaders["openvino"] = partial(openvino_runner, theirs, threads, None, "f32")
    sides = time_from_fresh_loads(loaders, traffic, rounds, threads)
    figures, peers = {name: side.figures() for name, side in sides.items()}, list(sides)[1:]
    for name in peers:
        comparison = compare_totals((name, OURS), sides[name].turns, sides[OURS].turns)
        figures[name] |= {"speedup": comparison.speedup, "interval": comparison.interval}
    peer = min(peers, key=lambda name: figures[name]["total_ms"])
    shapes = {tuple(shapes_of(request).values()) for request in traffic.requests}
    row = {"threads": threads, "requests": len(traffic.requests), "shapes": len(shapes), "rounds": rounds}
    row |= {"sides": figures, "peer": peer, "speedup": figures[peer]["speedup"], "interval": figures[peer]["interval"]}
    return row | {"wrong": sides[OURS].error > (INT8_TOLERANCE if traffic.quantised else FP32_TOLERANCE)}


def time_from_fresh_loads(loaders, traffic, rounds, threads):
    """Unlike `bench --replay`, this waits for the peers' workers to stop spinning."""
    requests, names, sides = traffic.requests, list(loaders), {name: Side() for name in loaders}
    length = max(1, min(TURN_REQUESTS, len(requests) // FEWEST_TURNS))
    fp32 = onnxruntime_runner(traffic.model, threads)
    outputs = list(feeding_back(fp32, traffic.cache)(requests[0]))
    fp32 = fp32 if traffic.quantised else None  # Otherwise a side runs this very model, and is the reference.
    for index in range(rounds):
        runs = {name: feeding_back(sides[name].start_round(loaders[name]), traffic.cache) for name in names}
        for turn, start in enumerate(range(0, len(requests), length)):
            group, first = requests[start : start + length], (index + turn) % len(names)
            answers = {
                name: sides[name].take_turn(runs[name], group, outputs) for name in names[first:] + names[:first]
            }
            expected = [*map(fp32, group)] if fp32 else answers[ORT]
            for name, side in sides.items():
                pairs = (map(unpadded, group, each) for each in (answers[name], expected))
                side.error = max(side.error, *map(relative_l2, *pairs))
        runs.clear()
    return sides


def unpadded(request, outputs):
    """An encoder's results for padding mean nothing, and calibration on whole sentences has never seen any."""
    mask = request.get("attention_mask", np.zeros(0)) > 0
    return {name: each[mask] if each.shape[:2] == mask.shape else each for name, each in outputs.items()}


def row_lines(row):
    def ratio(figures):
        return "{:.2f} [{:.2f}, {:.2f}]".format(figures["speedup"], *figures["interval"])

    yield (
        f"{row['workload']}, {row['threads']} thread(s), {row['requests']} requests in {row['shapes']} shapes: "
        f"{ratio(row)} over {row['peer']}{'  WRONG OUTPUT' * row['wrong']}"
    )
    yield HEADER
    for name, side in row["sides"].items():
        percentiles = " ".join(f"{ms:8.2f}" for ms in side["percentiles_ms"].values())
        line = f"  {name:9} {side['total_ms']:9.1f} {percentiles} {side['load_ms']:8.0f} {side['error']:7.0e}"
        yield line if name == OURS else f"{line}  {ratio(side)}"


def time_rows(options):
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            traffic = in_fresh_process(partial(WORKLOADS[name], options, Path(scratch)))
            path, rounds = Path(scratch, "model.engine.onnx"), options.rounds or traffic.rounds
            if not traffic.requests:
                sys.exit(f"{options.data} lacks the samples for {name}.")
            del traffic.requests[options.requests or len(traffic.requests) :]
            for threads in options.threads:
                (cpus,) = disjoint_cpus(threads, 1)
                in_fresh_process(partial(build, traffic, threads, path), cpus)
                yield {"workload": name} | in_fresh_process(partial(race, traffic, threads, path, rounds), cpus)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser, list(WORKLOADS), f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--threads", type=counts, default="1,2")
    parser.add_argument("--rounds", type=int, help="passes, each from a fresh load (default: 3, or 1 for a long one)")
    parser.add_argument("--requests", type=int, metavar="N", help="only the first N of each workload")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if any(
        given is not None and given < least for given, least in ((options.rounds, 1), (options.requests, FEWEST_TURNS))
    ):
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
