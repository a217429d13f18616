"""Loads and runs one file with one runtime, and prints what the process used. `benchmarks.memory` starts it."""

import json
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.loaders import onnxruntime_runner, openvino_runner

_RUNS = 5


def memory_mb(key):
    """Linux's count for this process: VmRSS now, or VmHWM at its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e6


def cpu_ms_asleep(seconds):
    before = time.process_time()
    time.sleep(seconds)
    return 1000 * (time.process_time() - before)


def load(runtime, path, threads, feed):
    if runtime == "halfstep":
        import halfstep

        return halfstep.load(path, threads=threads).run
    if runtime == "ort":
        return onnxruntime_runner(path, threads)
    return openvino_runner(path, threads, {name: value.shape for name, value in feed.items()}, "f32")


def main(runtime, path, feed_path, threads):
    feed = dict(np.load(feed_path))
    run = load(runtime, path, int(threads), feed)
    for _ in range(_RUNS):
        run(feed)
    idle = {"settling_cpu_ms": cpu_ms_asleep(0.5), "idle_cpu_ms": cpu_ms_asleep(1)}
    print(json.dumps({"peak_mb": memory_mb("VmHWM"), "held_mb": memory_mb("VmRSS"), **idle}))


if __name__ == "__main__":
    main(*sys.argv[1:])
