"""An exported GPU library, called from C on its own stream and buffers, against `engine.run` on CUDA tensors.

The engines and libraries are made side by side. Then, with the GPU otherwise idle, the two sides take turns. Each
queues ten calls and waits for them. It needs PyTorch with CUDA, and transformers.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from itertools import product
from pathlib import Path

import numpy as np

import halfstep
from benchmarks import gpu, models
from benchmarks.c_driver import Driver, installed_libcuda
from benchmarks.cases import Case, relative_l2

PRECISIONS = {"resnet50": "int8", "bert_base": "fp16"}
MOST_SLOWDOWN = 1.03
OTHER_BATCH = 3
"""With --other-shape. No engine is tuned for it, so the program for all other shapes runs."""
MOST_ERROR = 1e-2
"""Where a library has its own kernel in the place of cuBLASLt's. Otherwise the bytes must be equal."""


def prepare(race):
    """The messages of the export's findings."""
    (precision,) = race.precisions
    gpu.build(race, precision)
    result = halfstep.export(race.engine_path(precision), library_of(race), format="c")
    return [finding.message for finding in result.findings]


def library_of(race):
    return race.folder / f"{race.case.name}_{race.batch}"


def python_side(engine, feed):
    """Its outputs, and a function that makes one turn."""
    import torch

    inputs = {name: torch.from_numpy(array).cuda() for name, array in feed.items()}
    outputs = engine.run(inputs)

    def turn():
        for _ in range(gpu.CALLS_PER_TURN):
            engine.run(inputs, out=outputs)
        torch.cuda.synchronize()

    return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}, turn


def seconds_of_a_call(turn, seconds):
    """As c_driver.c finds it."""
    turns, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        turn()
        turns.append(time.perf_counter() - start)
    return statistics.median(turns) / gpu.CALLS_PER_TURN


def compare(label, engine, driver, feed, most_error, options):
    """Whether C has Python's results and speed."""
    expected, turn = python_side(engine, feed)
    (found,) = driver.run([[feed[spec.name] for spec in engine.inputs]])
    if isinstance(found, int):
        raise RuntimeError(f"The call failed with {found}: {driver.process.stderr}")
    is_equal = all(map(np.array_equal, found, expected.values()))
    error = relative_l2(dict(zip(expected, found, strict=True)), expected)
    rounds = []
    for _ in range(options.rounds):
        started, process = time.monotonic(), driver.start(seconds=options.seconds)
        if process.returncode:
            raise RuntimeError(f"The program ended with {process.returncode}: {process.stderr}")
        first, in_c, _ = map(float, process.stdout.split()[:3])
        rounds.append((in_c, seconds_of_a_call(turn, options.seconds), first - started))
    in_c, in_python, first = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
    is_right = is_equal or error < most_error
    verdict = "WRONG" if not is_right else "met" if in_c <= MOST_SLOWDOWN * in_python else "missed"
    print(
        f"{label:40} C {in_c:7.3f} ms, Python {in_python:7.3f} ms, {in_python / in_c:4.2f}x {verdict:6} "
        f"{'the same bytes' if is_equal else f'error {error:.1e}'}; first result after {first:.0f} ms",
        flush=True,
    )
    return verdict == "met"


def judge(race, findings, options):
    (precision,) = race.precisions
    engine = halfstep.load(race.engine_path(precision), device="cuda")
    driver, label = Driver(library_of(race), libcuda=installed_libcuda()), f"{race.case.name} {precision} batch"
    feeds = {f"{label} {race.batch}": race.feed}
    if options.other_shape:
        feeds[f"{label} {OTHER_BATCH}, tuned for {race.batch}"] = next(race.case.feeds(1, OTHER_BATCH))
    print(*(f"{label} {race.batch}: {each}\n" for each in findings), sep="", end="")
    return [compare(name, engine, driver, feed, MOST_ERROR * bool(findings), options) for name, feed in feeds.items()]


def run_races(races, options):
    """One that fails still lets the others go on."""
    with ProcessPoolExecutor(len(races), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(gpu.export, dict.fromkeys(race.case for race in races)))
        prepared = {race: pool.submit(prepare, race) for race in races}
        wait(prepared.values())
    for race, future in prepared.items():
        try:
            yield from judge(race, future.result(), options)
        except Exception as error:
            print(f"FAILED {race.case.name} at batch {race.batch}", str(error.__cause__ or error)[-1500:], flush=True)
            yield False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*PRECISIONS], help=f"default: {', '.join(PRECISIONS)}")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--other-shape", action="store_true", help=f"also run each engine at batch {OTHER_BATCH}")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each side in each round")
    parser.add_argument("--rounds", type=int, default=3)
    models.add_folder_options(parser)
    options = parser.parse_args()
    if unknown := set(options.models) - set(PRECISIONS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        races = [
            gpu.Race(
                Case(name, options.folder, folder, options.random_weights), batch, folder, (PRECISIONS[name],), False
            )
            for name, batch in product(options.models, options.batches)
        ]
        return int(not all([*run_races(races, options)]))


if __name__ == "__main__":
    sys.exit(main())
