"""Time FP16 engines with and without the watch for overflow, in interleaved rounds and with the same tactics."""

import argparse
import statistics
import sys
from dataclasses import replace
from functools import partial

import halfstep
from benchmarks.cases import add_case_options, chosen_cases
from halfstep.layers.kinds import Attention, Reduction
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.engine import Engine, compiler_of
from halfstep.timer import time_interleaved

MOST_COST = 0.02
CALLS_QUEUED = 10


def unwatched(network):
    def plain(formula):
        return replace(formula, steps=tuple(step._replace(number=0) if step.watch else step for step in formula.steps))

    def plain_core(core):
        if isinstance(core, Attention):
            return replace(core, scores=plain(core.scores))
        return replace(core, terms=plain(core.terms)) if isinstance(core, Reduction) else core

    layers = (replace(each, core=plain_core(each.core), epilogue=plain(each.epilogue)) for each in network.layers)
    return replace(network, layers=tuple(layers))


def queued(engine, feed):
    """Calls on CUDA tensors, back to back."""
    import torch

    tensors = {name: torch.from_numpy(array).cuda() for name, array in feed.items()}

    def call():
        for _ in range(CALLS_QUEUED):
            engine.run(tensors)
        torch.cuda.synchronize()

    return call


def measure(engine, feed, seconds):
    """The milliseconds without the watch, its cost as a share of that, and the quartiles of that cost by round."""
    compiler = compiler_of(engine)
    without = Engine(Compiler(compiler.file, compiler.target), unwatched(compiler.first_network()))
    is_gpu = compiler.backend.has_own_memory
    calls = [queued(each, feed) if is_gpu else partial(each.run, feed) for each in (engine, without)]
    ours, plain = time_interleaved(calls, seconds=seconds)
    costs = [a / b - 1 for a, b in zip(ours.round_medians, plain.round_medians, strict=True)]
    low, cost, high = statistics.quantiles(costs)
    return plain.median * 1e3 / (CALLS_QUEUED if is_gpu else 1), cost, low, high


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser, ["resnet50", "distilbert"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", default="1", help="sizes, with commas between")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each row")
    options, costs = parser.parse_args(), []
    for case in chosen_cases(parser, options):
        for batch in map(int, options.batch.split(",")):
            feed = next(case.feeds(1, batch))
            shapes = {name: array.shape for name, array in feed.items()}
            engine = halfstep.build(
                case.path, precision="fp16", shapes=shapes, device=options.device, threads=options.threads
            )
            ms, cost, low, high = measure(engine, feed, options.seconds)
            print(
                f"{case.name:20} batch {batch:<4} {ms:8.3f} ms {cost:+6.1%} (quartiles {low:+.1%} to {high:+.1%})",
                flush=True,
            )
            costs.append(cost)
    return int(max(costs) > MOST_COST)


if __name__ == "__main__":
    sys.exit(main())
