"""Check that threads sharing an engine get the right answers in flat memory, and that killed builds spoil nothing."""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import halfstep
from benchmarks.processes import in_fresh_process
from benchmarks.resident import memory_mb
from halfstep.runtime import file as engine_file
from tests.models import Net, relative_error, run_onnxruntime

EXAMPLE = Path(__file__).parents[1] / "examples" / "mnist"
THREADS, PARTS, MOST_GROWTH_MB = 8, 10, 5
BATCHES = (1, 1, 1, 2, 3, 5, 8, 32)


def share_an_engine(precision, calls):
    digits = EXAMPLE / "digits.npz"
    engine = halfstep.build(EXAMPLE / "lenet.onnx", precision=precision, calib=digits, threads=2)
    name = engine.inputs[0].name
    images = np.load(digits)[name].astype(np.float32)
    feeds = [{name: images[start : start + size]} for start, size in enumerate(BATCHES * 8)]
    expected = [engine.run(feed) for feed in feeds]

    def count_wrong(seed):
        picks = np.random.default_rng(seed).integers(len(feeds), size=calls // PARTS // THREADS)
        results = ((engine.run(feeds[pick]), expected[pick]) for pick in picks)
        return sum(not np.array_equal(got[key], right[key]) for got, right in results for key in right)

    wrong, memory = 0, []
    with ThreadPoolExecutor(THREADS) as pool:
        for part in range(PARTS):
            wrong += sum(pool.map(count_wrong, range(part * THREADS, (part + 1) * THREADS)))
            memory.append(memory_mb("VmRSS"))
    print(f"{precision}: {wrong} wrong in {calls:,} calls; MB after each tenth:", *(f"{each:.1f}" for each in memory))
    return not wrong and max(memory) - memory[0] < MOST_GROWTH_MB


def write_model(path, seed):
    net = Net(seed=seed)
    hidden = net.Relu(net.MatMul(net.input("x", [1, 512]), net.weight(512, 1024)))
    onnx.save(net.model(net.MatMul(hidden, net.weight(1024, 256), outputs=["y"])), path)


def build(model, output, external):
    if external:  # As if the weights were over 2 GB.
        engine_file._MAX_MESSAGE_BYTES = 0
    halfstep.build(model, output, threads=1)


def exit_with_version(output, models):
    """Status 10 and up says which model the engine computes."""
    feed = {"x": np.ones((1, 512), np.float32)}
    got = halfstep.load(output, threads=1).run(feed)["y"]
    errors = [relative_error(got, run_onnxruntime(model, feed)["y"]) for model in models]
    raise SystemExit(10 + int(np.argmin(errors)) if min(errors) < 1e-4 else 1)


def start(work, *arguments):
    """Forked, to save the imports. This process has compiled nothing, so each child reads the cache itself."""
    child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    child.start()
    return child


def finish(child):
    child.join()
    return child.exitcode


def kill_builds(kills, folder):
    """A third die at a random time, a third while writing the cache, and a third while writing the engine."""
    import halfstep.api.build  # noqa: F401

    os.environ["HALFSTEP_CACHE"] = str(cache := folder / "cache")
    (output := folder / "out" / "engine.onnx").parent.mkdir()
    models, rng = [folder / f"{seed}.onnx" for seed in range(3)], random.Random(0)
    for seed, path in enumerate(models):
        write_model(path, seed)
    present, seconds, outcomes, most_files = 0, 0.0, Counter(), 0
    finish(start(build, models[0], output, False))
    while outcomes.total() < kills:
        for path in rng.sample(sorted(cache.glob("code/*.o")), 2):
            path.unlink()
        if rng.random() < 0.3:
            (cache / "timing.json").unlink(missing_ok=True)
        aim = [None, cache / "code", output.parent][outcomes.total() % 3]
        new, before = (present + rng.choice([1, 2])) % 3, set(aim.iterdir()) if aim else set()
        child, began = start(build, models[new], output, rng.random() < 0.5), time.monotonic()
        while aim and child.is_alive() and before.issuperset(aim.iterdir()):
            time.sleep(0.0002)
        child.join(rng.uniform(0, 0.03 if aim == output.parent else 0 if aim else seconds))
        child.kill()
        seconds = time.monotonic() - began if aim == output.parent else seconds
        was_killed, found = finish(child) < 0, finish(start(exit_with_version, output, models)) - 10
        if was_killed or found != new:
            outcomes[{present: "old", new: "new"}.get(found, "broken") if was_killed else "broken"] += 1
        present = found if found in range(3) else present
        most_files = max(most_files, len(list(output.parent.iterdir())) + len(list(cache.rglob(".*"))))
    (cache / "timing.json").unlink(missing_ok=True)
    next(cache.glob("code/*.o")).unlink()
    works = finish(start(build, models[0], output, False)) == 0
    works &= finish(start(exit_with_version, output, models)) == 10
    litter = [path.name for path in [*output.parent.iterdir(), *cache.rglob(".*")] if path != output]
    print(f"{kills} kills left {dict(outcomes)}, and at most {most_files} engine and temporary files.")
    print(f"The next build {'works' if works else 'FAILS'}, and leaves {litter or 'no other file'}.")
    return works and not outcomes["broken"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=100)
    options = parser.parse_args()
    precisions = ("fp32", "int8") if options.calls else ()
    passed = [in_fresh_process(partial(share_an_engine, precision, options.calls)) for precision in precisions]
    if options.kills:
        with tempfile.TemporaryDirectory() as scratch:
            passed.append(kill_builds(options.kills, Path(scratch)))
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
