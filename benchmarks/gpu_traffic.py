"""Race BERT-base in FP16 at random shapes on an NVIDIA card, from a fresh load, against eager PyTorch that is warm.

Needs the `cuda` extra and transformers.
"""

import argparse
import json
import math
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np

import halfstep
from benchmarks import gpu_sizes, models
from benchmarks.gpu import MOST_ERROR, without_waste
from benchmarks.new_shapes import FEWEST_SHAPES, added_ms, added_text
from benchmarks.processes import in_fresh_process
from benchmarks.race import OURS
from benchmarks.traffic import timed
from halfstep.measure.speed.latency import compare_totals
from halfstep.timer import Timing

MODEL, OUTPUT, PEER = "bert_base", "last_hidden_state", "eager"
SMALLEST, TUNED, LARGEST = (1, 1), (16, 128), (32, 256)
VISITS = 4
"""Passes over the shapes. The second is shown too, as an engine may record a CUDA graph for a shape that recurs."""
TARGET_SPEEDUP, MOST_ADDED_MS = 1.5, 1.0


def build(options, path):
    """The seconds that it took."""
    model = models.model_path(MODEL, options.folder, options.random_weights)
    limits = {"min_shapes": SMALLEST, "shapes": TUNED, "max_shapes": LARGEST}
    shapes = {option: dict.fromkeys(models.TEXT, shape) for option, shape in limits.items()}
    return timed(partial(halfstep.build, model, path, precision="fp16", no_check=True, device="cuda", **shapes))[0]


def padded_requests(count):
    """No two have the same shape. Each is padded to its longest row."""
    rng = np.random.default_rng(0)
    shapes = list(product(*(range(least, most + 1) for least, most in zip(SMALLEST, LARGEST, strict=True))))
    for batch, length in rng.permutation(shapes)[:count]:
        lengths = rng.integers(1, length + 1, batch)
        lengths[rng.integers(batch)] = length
        mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
        yield {"input_ids": rng.integers(1000, 20000, mask.shape) * mask, "attention_mask": mask}


@contextmanager
def counting_compilations():
    """Gives a function that says how often kernels or a program have been compiled so far."""
    from halfstep.backends.cuda import backend, compiler

    places = ((compiler, "compile_kernels"), (backend, "compile_kernels"), (backend.CudaBackend, "compile"))
    with ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)))
            for owner, name in places
        ]
        yield lambda: sum(spy.call_count for spy in spies)


def error_of(output, expected):
    """Relative L2, worked out on the card: copying every output to the host would leave it idle between calls."""
    if output.shape != expected.shape:
        return math.inf
    return ((output.float() - expected).norm() / expected.norm()).nan_to_num(nan=math.inf, posinf=math.inf).item()


def visit_all(calls, feeds, expected, synchronize):
    """Each side's seconds as [visit, shape] and its worst error, and how many calls compiled."""

    def finished(call, feed):
        output = call(feed)[OUTPUT]
        synchronize()
        return output

    seconds = {name: np.zeros((VISITS, len(feeds))) for name in calls}
    errors, compiling = dict.fromkeys(calls, 0.0), 0
    with counting_compilations() as compilations:
        for visit, index in product(range(VISITS), range(len(feeds))):
            for name in list(calls)[:: -1 if index % 2 else 1]:
                before = compilations()
                synchronize()
                seconds[name][visit, index], output = timed(finished, calls[name], feeds[index])
                errors[name] = max(errors[name], error_of(output, expected[index]))
                compiling += compilations() > before
    return seconds, errors, compiling


def summary(seconds, errors, compiling):
    ours, later = seconds[OURS], np.median(seconds[OURS][1:], axis=0)
    comparison = compare_totals((PEER, OURS), *(Timing([], seconds[name][:1].tolist()) for name in (PEER, OURS)))
    first = added_ms(ours[0], later)
    is_met = not compiling and first["median"] <= MOST_ADDED_MS and comparison.speedup >= TARGET_SPEEDUP
    return {
        "shapes": len(later),
        "calls_that_compiled": compiling,
        "first_visit_adds": first,
        "second_visit_adds": added_ms(ours[1], ours[-1]),
        "slow_first_visits": int((1000 * (ours[0] - later) > MOST_ADDED_MS).sum()),
        "total_ms": {name: (1000 * each.sum(axis=1)).tolist() for name, each in seconds.items()},
        "speedup": comparison.speedup,
        "interval": comparison.interval,
        "errors": errors,
        "verdict": "WRONG" if errors[OURS] > MOST_ERROR["fp16"] else "met" if is_met else "missed",
    }


def contest(options, path):
    import torch

    torch.set_grad_enabled(False)
    recipe = models.RECIPES[MODEL]
    module = without_waste(recipe.make(not options.random_weights), recipe).eval().cuda()
    module.set_attn_implementation("sdpa")
    requests = padded_requests(options.shapes)
    feeds = [{name: torch.from_numpy(array).cuda() for name, array in request.items()} for request in requests]
    expected = [module(**feed)[OUTPUT] for feed in feeds]
    module.half()
    for feed in feeds:
        module(**feed)
    torch.cuda.synchronize()
    load_seconds, engine = timed(partial(halfstep.load, path, device="cuda"))
    calls = {OURS: engine.run, PEER: lambda feed: module(**feed)}
    row = summary(*visit_all(calls, feeds, expected, torch.cuda.synchronize))
    return {"card": torch.cuda.get_device_name(), "load_seconds": load_seconds} | row


def row_lines(row):
    ratio = "{:.2f}x [{:.2f}, {:.2f}]".format(row["speedup"], *row["interval"])
    yield f"{MODEL} at {row['shapes']} new shapes: {ratio} (target {TARGET_SPEEDUP}) {row['verdict']}, {row['card']}"
    yield f"  built in {row['build_seconds']:.0f} s and loaded in {row['load_seconds']:.1f} s"
    yield f"  {row['calls_that_compiled']} calls compiled"
    yield f"  first visit  {added_text(row['first_visit_adds'])}; {row['slow_first_visits']} over {MOST_ADDED_MS:g} ms"
    yield f"  second visit {added_text(row['second_visit_adds'])}"
    for name, totals in row["total_ms"].items():
        yield f"  {name:9} total ms by visit {' '.join(f'{ms:8.1f}' for ms in totals)}, error {row['errors'][name]:.1e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=200, metavar="N", help="how many (default: 200)")
    parser.add_argument("--engines", type=Path, help="keep the engine in this folder")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--against-one-size", action="store_true", help="also race programs that are for one size")
    models.add_folder_options(parser)
    options = parser.parse_args()
    if options.shapes < FEWEST_SHAPES:
        parser.error(f"--shapes must be at least {FEWEST_SHAPES}")

    with tempfile.TemporaryDirectory() as scratch:
        path = (options.engines or Path(scratch)) / f"{MODEL}-free-fp16.onnx"
        path.parent.mkdir(parents=True, exist_ok=True)
        row = {"build_seconds": in_fresh_process(partial(build, options, path))} | contest(options, path)
        print(*row_lines(row), sep="\n")
        for line in gpu_sizes.lines(options, path.parent) if options.against_one_size else ():
            print(line, flush=True)
    if options.json:
        options.json.write_text(json.dumps(row, indent=1))
    return int(row["verdict"] != "met")


if __name__ == "__main__":
    sys.exit(main())
