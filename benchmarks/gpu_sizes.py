"""On an NVIDIA card, race an engine's program for any size against a program that is lowered for just one.

Both use the tactics of the tuned shape where they can. It also shows each visit's time as a new shape is repeated, and
so gets its CUDA graphs. `gpu_traffic --against-one-size` runs it.
"""

import statistics
from functools import partial

import numpy as np

import halfstep
from benchmarks import models
from benchmarks.cases import relative_l2
from benchmarks.gpu import CALLS_PER_TURN
from benchmarks.traffic import timed
from halfstep.runtime.engine import compiler_of
from halfstep.timer import time_interleaved

SIZES = {  # The least, the tuned and the most, and then those to time.
    "resnet50": [(batch, 3, 224, 224) for batch in (1, 32, 128, 1, 3, 8, 24, 48, 128)],
    "bert_base": [(1, 1), (16, 128), (32, 256), (1, 9), (1, 128), (4, 50), (8, 77), (17, 128), (12, 200), (32, 256)],
}
VISITS = 10


def feed_of(name, shape):
    rng = np.random.default_rng(0)
    if name == "resnet50":
        return {"pixel_values": rng.standard_normal(shape, np.float32)}
    return {"input_ids": rng.integers(1000, 20000, shape), "attention_mask": np.ones(shape, np.int64)}


def build(name, precision, options, path):
    limits = zip(("min_shapes", "shapes", "max_shapes"), SIZES[name], strict=False)
    shapes = {option: dict.fromkeys(models.RECIPES[name].inputs, shape) for option, shape in limits}
    calib = [feed_of(name, SIZES[name][1])] if precision == "int8" else None
    model = models.model_path(name, options.folder, options.random_weights)
    halfstep.build(model, path, precision=precision, calib=calib, no_check=True, device="cuda", **shapes)


def race(name, path):
    import torch

    def turn(program, inputs, calls):
        for _ in range(calls):
            program.run(inputs)
        torch.cuda.synchronize()

    compiler = compiler_of(halfstep.load(path, device="cuda"))
    networks = [compiler.lower(dict.fromkeys(feed_of(name, shape), shape)) for shape in SIZES[name][3:]]
    compiler.backend.precompile((network, compiler.tactics) for network in networks)
    for shape, network in zip(SIZES[name][3:], networks, strict=True):
        guarded, inputs = compiler.prepare({key: torch.from_numpy(x).cuda() for key, x in feed_of(name, shape).items()})
        exact = compiler.compile(network)
        turn(exact, inputs, 1)
        visits = [1000 * timed(turn, guarded, inputs, 1)[0] for _ in range(VISITS)]
        error = relative_l2(*({key: y.cpu() for key, y in each.run(inputs).items()} for each in (guarded, exact)))
        turns = [partial(turn, each, inputs, CALLS_PER_TURN) for each in (guarded, exact)]
        timings = time_interleaved(turns, seconds=0.2, min_rounds=6)
        any_ms, one_ms = (1000 * statistics.median(each.round_medians) / CALLS_PER_TURN for each in timings)
        yield (
            f"{path.stem} {'x'.join(map(str, shape)):14} any size {any_ms:.3f} ms, one size {one_ms:.3f} "
            f"({any_ms / one_ms:.2f} times), apart by {error:.0e}; visits {' '.join(f'{ms:.2f}' for ms in visits)}"
        )


def lines(options, folder, engines=(("bert_base", "fp16"), ("resnet50", "fp16"), ("resnet50", "int8"))):
    """An engine that is in the folder already is not built again."""
    for name, precision in engines:
        if not (path := folder / f"{name}-free-{precision}.onnx").exists():
            build(name, precision, options, path)
        yield from race(name, path)
