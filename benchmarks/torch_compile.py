"""Time `torch.compile(backend="halfstep")` on the CPU against eager PyTorch and Inductor with freezing."""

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
PEERS = ("eager", "inductor")
SHAPES = {"fixed": [(1, 128)], "changing": [(2, 48), (4, 19), (1, 100), (3, 71)]}
"""The batch of each request, and its tokens if it is text. A timed call goes through all the requests."""
HEADER = (
    f"{'model':11} {'shapes':8} thr {'ours ms':>8} {'eager':>8} {'inductor':>8}  {'over eager':17}  "
    f"{'over inductor':17}  {'our err':>7}  compile s: ours, inductor"
)


def request(recipe, batch, tokens):
    import torch

    if recipe.inputs != models.TEXT:
        return {recipe.inputs[0]: torch.randn(batch, *recipe.shape)}
    mask = torch.ones(batch, tokens, dtype=torch.int64)
    mask[-1, -3:] = 0
    return {"input_ids": torch.randint(1000, 20000, (batch, tokens)), "attention_mask": mask}


def race(name, shapes, threads, options):
    """Both compilers are left to find the free sizes by themselves, and have met every request before the timing."""
    import torch
    from torch._inductor import config

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    config.freezing = True
    torch._dynamo.config.recompile_limit = 32  # The two compilers share it, and beyond it eager would run.
    warnings.filterwarnings("error", "Halfstep")
    recipe = models.RECIPES[name]
    module = recipe.make(not options.random_weights).eval()

    def serve(function, requests):
        results = [function(**each) for each in requests]
        return {(place, key): each[key].numpy() for place, each in enumerate(results) for key in recipe.outputs}

    functions = {OURS: torch.compile(module, backend=backend), "eager": module, "inductor": torch.compile(module)}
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
    for peer in PEERS:
        comparison = compare_speed((peer, OURS), timings[peer], timings[OURS])
        found[peer]["speedup"] = [comparison.speedup, *comparison.interval]
    is_wrong = not found[OURS]["error"] <= FP32_TOLERANCE
    return {"model": name, "shapes": shapes, "threads": threads, "wrong": is_wrong, "sides": found}


def row_line(row):
    sides = row["sides"]
    times = " ".join(f"{sides[side]['median_ms']:8.4g}" for side in (OURS, *PEERS))
    speedups = "  ".join("{:.2f} [{:.2f}, {:.2f}]".format(*sides[peer]["speedup"]) for peer in PEERS)
    return (
        f"{row['model']:11} {row['shapes']:8} {row['threads']:3} {times}  {speedups}  {sides[OURS]['error']:7.0e}  "
        f"{sides[OURS]['first_s']:.0f}, {sides['inductor']['first_s']:.0f}{'  WRONG OUTPUT' * row['wrong']}"
    )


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
    print(HEADER, flush=True)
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
                print(row_line(row), flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows))
    sys.exit(0 if all(row and not row["wrong"] for row in rows) else 1)


if __name__ == "__main__":
    main()
