"""Time `torch.compile(backend="halfstep")` on the CPU against eager PyTorch and Inductor.

Inductor with freezing takes weights for constants, and so is also held against our `weight_check="versions"`.
"""

import argparse
import json
import sys
import time
import warnings
from functools import partial
from pathlib import Path

from benchmarks import models
from benchmarks.cases import relative_l2
from benchmarks.cpu import counts
from benchmarks.processes import disjoint_cpus, run_jobs
from benchmarks.race import FP32_TOLERANCE, OURS, time_in_turns
from halfstep.dynamo import backend
from halfstep.measure.speed.latency import compare_speed

NAMES = ("resnet50", "distilbert", "vit_b", "bert_base")
PAIRS = ((OURS, "eager"), (OURS, "inductor"), (OURS, "frozen"), ("versions", "frozen"))
SHAPES = {"fixed": [(1, 128)], "changing": [(2, 48), (4, 19), (1, 100), (3, 71)]}
"""The batch of each request, and its tokens if it is text. A timed call goes through all the requests."""


def request(recipe, batch, tokens):
    import torch

    if recipe.inputs != models.TEXT:
        return {recipe.inputs[0]: torch.randn(batch, *recipe.shape)}
    mask = torch.ones(batch, tokens, dtype=torch.int64)
    mask[-1, -3:] = 0
    return {"input_ids": torch.randint(1000, 20000, (batch, tokens)), "attention_mask": mask}


def race(name, shapes, threads, options):
    """The compilers are left to find the free sizes by themselves, and have met every request before the timing."""
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 32  # The compilers share it, and beyond it eager would run.
    warnings.filterwarnings("error", "Halfstep")
    recipe = models.RECIPES[name]
    module = recipe.make(not options.random_weights).eval()

    def serve(function, requests):
        results = [function(**each) for each in requests]
        return {(place, key): each[key].numpy() for place, each in enumerate(results) for key in recipe.outputs}

    functions = {
        OURS: torch.compile(module, backend=backend),
        "versions": torch.compile(module, backend=backend, options={"weight_check": "versions"}),
        "eager": module,
        "inductor": torch.compile(module),
        "frozen": torch._inductor.config.patch(freezing=True)(torch.compile(module, options={"freezing": True})),
    }
    sides = {side: partial(serve, function) for side, function in functions.items()}
    requests = [request(recipe, *each) for each in SHAPES[shapes]]
    expected, found = sides["eager"](requests), {}
    for side, run in sides.items():
        start = time.perf_counter()
        run(requests)
        found[side] = {"first_s": time.perf_counter() - start, "error": relative_l2(run(requests), expected)}
    with torch.compiler.set_stance("fail_on_recompile"):
        timings = time_in_turns(sides, requests, options.seconds)
    for side in sides:
        found[side]["median_ms"] = 1000 * timings[side].median / len(requests)
    comparisons = (compare_speed((peer, ours), timings[peer], timings[ours]) for ours, peer in PAIRS)
    speedups = {f"{each.name} over {each.baseline}": [each.speedup, *each.interval] for each in comparisons}
    is_wrong = not all(found[side]["error"] <= FP32_TOLERANCE for side in (OURS, "versions"))
    row = {"model": name, "shapes": shapes, "threads": threads}
    return row | {"wrong": is_wrong, "sides": found, "speedups": speedups}


def row_text(row):
    lines = ["{model} at {shapes} shapes on {threads} thread(s)".format(**row) + "  WRONG OUTPUT" * row["wrong"]]
    for side, figures in row["sides"].items():
        lines.append(
            "  {:9} {median_ms:8.4g} ms, error {error:.0e}, first pass {first_s:.0f} s".format(side, **figures)
        )
    lines += ["  {}: {:.2f} [{:.2f}, {:.2f}]".format(pair, *figures) for pair, figures in row["speedups"].items()]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", default=NAMES[:2], help=f"of {', '.join(NAMES)}; default: the first two")
    add("--threads", type=counts, default="1,2")
    add("--shapes", choices=SHAPES, help="default: both")
    add("--seconds", type=float, default=5, help="of timing for each row, if that gives enough rounds")
    add("--random-weights", action="store_true", help="build from configurations, with no network")
    add("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    rows = []
    for threads in options.threads:
        jobs = {
            f"{name} at {shapes} shapes on {threads} thread(s)": partial(race, name, shapes, threads, options)
            for name in options.names
            for shapes in ([options.shapes] if options.shapes else SHAPES)
        }
        for row in run_jobs(jobs, disjoint_cpus(threads, 1)):
            rows.append(row)
            if row:
                print(row_text(row), flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows))
    sys.exit(0 if all(row and not row["wrong"] for row in rows) else 1)


if __name__ == "__main__":
    main()
