"""Measure how CPU time and peak memory grow with ten times the samples, and with ten times the layers."""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import halfstep
from benchmarks.processes import in_fresh_process
from benchmarks.resident import memory_mb
from tests.deep_models import SHAPES

EXAMPLE = Path(__file__).parents[1] / "examples" / "mnist"
MODEL = EXAMPLE / "lenet.onnx"
MOST_TIME, MOST_MEMORY = 15, 1.15


def write_samples(path, count):
    """The example's digits with noise, so that none repeats."""
    (spec,) = halfstep.load(MODEL).inputs
    digits, rng = np.load(EXAMPLE / "digits.npz"), np.random.default_rng(0)
    rows = rng.integers(len(digits["labels"]), size=count)
    images = digits[spec.name][rows].astype(np.float32)
    images += rng.standard_normal(images.shape, np.float32) * images.std() / 20
    np.savez(path, **{spec.name: images, "labels": digits["labels"][rows]})


def calibrate(data):
    halfstep.build(MODEL, precision="int8", calib=data, threads=1)


def evaluate(data):
    int8 = halfstep.build(MODEL, precision="int8", calib=data.with_name("few.npz"), threads=1)
    halfstep.eval(MODEL, int8, data=data, threads=1)


def run(data):
    halfstep.run(MODEL, data, data.with_name("outputs.npz"), threads=1)


def optimize(data):
    halfstep.optimize(MODEL, data, threads=1)


COMMANDS = {each.__name__: each for each in (calibrate, evaluate, run, optimize)}


def cost_of_samples(command, few, data):
    command(few)  # Imports and kernels are not what is measured.
    start = time.process_time()
    command(data)
    return time.process_time() - start, memory_mb("VmHWM")


def cost_of_layers(shape, layers, precision, folder):
    for depth in (30, layers):
        net, output = SHAPES[shape](depth)
        model, calib = net.model(output), [net.feed(batch=1) for _ in range(8)]
        (timings := folder / "timing.json").unlink(missing_ok=True)
        start = time.process_time()
        halfstep.build(model, folder / "deep.onnx", precision=precision, calib=calib, threads=1, timing_cache=timings)
    return time.process_time() - start, memory_mb("VmHWM")


def compare(name, small, large, same_memory):
    (seconds, megabytes), (more_seconds, more_megabytes) = in_fresh_process(small), in_fresh_process(large)
    passed = more_seconds < MOST_TIME * seconds and (not same_memory or more_megabytes < MOST_MEMORY * megabytes)
    times = f"{seconds:7.1f} s {more_seconds:7.1f} s {more_seconds / seconds:5.1f}x"
    print(f"{name:18}{times}{megabytes:7.0f} MB{more_megabytes:7.0f} MB  {'' if passed else 'FAILED'}", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=6000, help="the smaller count; 0 leaves these out")
    parser.add_argument("--layers", type=int, default=200, help="the smaller count; 0 leaves these out")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--precision", default="int8")
    options, passed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["HALFSTEP_CACHE"] = str(folder / "cache")
        if options.samples:
            few, *sets = paths = [folder / f"{name}.npz" for name in ("few", "small", "large")]
            for path, count in zip(paths, (100, options.samples, 10 * options.samples), strict=True):
                in_fresh_process(partial(write_samples, path, count))
            for command in map(COMMANDS.get, options.commands):
                in_fresh_process(partial(command, few))  # Or the first to compile the kernels would use more memory.
                jobs = [partial(cost_of_samples, command, few, data) for data in sets]
                passed.append(compare(command.__name__, *jobs, same_memory=True))
        for shape in options.shapes if options.layers else ():
            jobs = [partial(cost_of_layers, shape, options.layers * by, options.precision, folder) for by in (1, 10)]
            passed.append(compare(f"build {shape}", *jobs, same_memory=False))
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
