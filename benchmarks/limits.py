"""Measure building, loading and a new sequence length: time, memory and file size. Each runs in a fresh process."""

import argparse
import json
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import halfstep
from benchmarks.cases import TOKENS, add_case_options, chosen_cases
from benchmarks.processes import in_fresh_process
from benchmarks.resident import memory_mb

CALIBRATION_SAMPLES = 100
NEW_LENGTHS = range(5, TOKENS, 7)


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def build(case, feed, options, path):
    settings = {"precision": options.precision, "threads": options.threads}
    settings["shapes"] = {name: value.shape for name, value in feed.items()}
    if options.precision == "int8":
        settings["calib"] = case.feeds(CALIBRATION_SAMPLES)
    elapsed = seconds(lambda: halfstep.build(case.path, **settings).save(path))
    return {"build_s": elapsed, "build_peak_mb": memory_mb("VmHWM"), "file_mb": path.stat().st_size / 1e6}


def load(feed, options, path):
    """Up to the first result, with the imports that `load` needs, so that nothing lazy is left out."""
    return seconds(lambda: halfstep.load(path, threads=options.threads).run(feed))


def new_lengths(feed, options, path):
    engine = halfstep.load(path, threads=options.threads)
    engine.run(feed)
    before, added = memory_mb("VmRSS"), []
    for length in NEW_LENGTHS:
        run = partial(engine.run, {name: value[:, :length].copy() for name, value in feed.items()})
        added.append(1000 * (seconds(run) - min(seconds(run) for _ in range(3))))
    return {
        "new_length_median_ms": statistics.median(added),
        "new_length_worst_ms": max(added),
        "new_length_mb": (memory_mb("VmRSS") - before) / len(added),
    }


def measure(case, options, scratch):
    def fresh(cache, step, *arguments):
        os.environ["HALFSTEP_CACHE"] = str(scratch / cache)
        return in_fresh_process(partial(step, *arguments, options, scratch / "model.engine.onnx"))

    feed = next(case.feeds(1))
    figures = fresh("warm", build, case, feed)
    figures |= {"load_warm_s": fresh("warm", load, feed), "load_empty_cache_s": fresh("empty", load, feed)}
    return figures | (fresh("warm", new_lengths, feed) if "input_ids" in feed else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser, ["resnet50", "distilbert"])
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    rows = {}
    for case in chosen_cases(parser, options):
        print(f"{case.path.name}, {options.precision}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            rows[case.name] = measure(case, options, Path(scratch))
        print(*(f"  {name:22} {value:8.2f}" for name, value in rows[case.name].items()), sep="\n")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
