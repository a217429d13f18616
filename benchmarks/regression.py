"""Race this source against an earlier one at a fixed shape, to show that a change has cost nothing.

The earlier source builds each engine and both run it, so that the tuner's noise is left out.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import numpy as np

import halfstep
from benchmarks import regression_side
from benchmarks.cases import MNIST, add_case_options, chosen_cases, relative_l2
from benchmarks.gpu import MOST_ERROR
from benchmarks.processes import Side, disjoint_cpus
from halfstep.measure.speed.latency import compare_speed
from halfstep.timer import Timing, turns

SIDES = ("earlier", "this")
MOST_LOSS = 0.02
ROW = (
    "{model:10} {precision:5} batch {batch:<4} {threads} threads: {earlier_ms:9.4f} ms earlier, {this_ms:9.4f} now, "
    "{speedup:.3f}x [{interval[0]:.3f}, {interval[1]:.3f}] {verdict}"
)


def side_for(source):
    """A process that imports Halfstep from one source folder."""
    side = Side(regression_side, [str(source)])
    side.ask(regression_side.check_source, source)
    return side


def build(case, precision, batch, path, options):
    feed = next(case.feeds(1, batch))
    settings = {
        "precision": precision,
        "calib": list(case.feeds(4)) if precision in ("int8", "fp8") else None,
        "shapes": {name: array.shape for name, array in feed.items()},
        "device": options.device,
    }
    with ExitStack() as stack:
        stack.callback((side := side_for(options.earlier)).close)
        side.ask(regression_side.build, case.path, path, settings)
    return feed


def race(path, feed, threads, options):
    """Each load is in new processes, as where an engine's memory falls moves its speed by a few per cent."""
    timings, error, (cpus,) = [Timing([]), Timing([])], 0.0, disjoint_cpus(threads, 1)
    for _ in range(options.loads):
        with ExitStack() as stack:
            sides = [side_for(source) for source in (options.earlier, Path(halfstep.__file__).parents[1])]
            for side in sides:
                stack.callback(side.close)
            with ThreadPoolExecutor(2) as pool:
                loading = [
                    pool.submit(side.ask, regression_side.load, path, feed, options.device, threads, cpus)
                    for side in sides
                ]
            expected, outputs = (each.result() for each in loading)
            error = max(error, relative_l2(outputs, expected))
            for index in turns(options.rounds, len(sides)):
                timings[index].rounds.append(sides[index].ask(regression_side.turn))
    return timings, error


def row_of(timings, error, precision):
    comparison = compare_speed(SIDES, *timings)
    verdict = "WRONG" if error > MOST_ERROR[precision] else "met" if comparison.speedup >= 1 - MOST_LOSS else "missed"
    times = {f"{side}_ms": 1000 * np.median(each.round_medians) for side, each in zip(SIDES, timings, strict=True)}
    return times | {"speedup": comparison.speedup, "interval": comparison.interval, "verdict": verdict}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", type=lambda text: Path(text).resolve(), help="the `src` folder of another checkout")
    add_case_options(parser, ["resnet50", "vit_b", MNIST])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precisions", nargs="+", choices=MOST_ERROR, default=["fp32"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1])
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    parser.add_argument("--loads", type=int, default=3, help="pairs of fresh processes for each row (default: 3)")
    parser.add_argument("--rounds", type=int, default=16, help="for each load (default: 16)")
    parser.add_argument("--jobs", type=int, default=1, help="engines to build at once")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    options = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        engines = [
            (case, precision, batch, Path(scratch, f"{case.name}-{precision}-{batch}.onnx"))
            for case, precision, batch in product(chosen_cases(parser, options), options.precisions, options.batches)
            if batch == 1 or case.has_free_batch
        ]
        with ThreadPoolExecutor(options.jobs) as pool:
            feeds = list(pool.map(lambda engine: build(*engine, options), engines))
        for ((case, precision, batch, path), feed), threads in product(
            zip(engines, feeds, strict=True), options.threads
        ):
            row = {"model": case.name, "precision": precision, "batch": batch, "threads": threads}
            rows.append(row | row_of(*race(path, feed, threads, options), precision))
            print(ROW.format(**rows[-1]), flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    return int(any(row["verdict"] != "met" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
