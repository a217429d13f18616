"""Race engines on an NVIDIA GPU against torch.compile in FP16, and each other. Needs transformers and timm.

Models are exported, built and compiled side by side. Then, with the card otherwise idle, each is checked against
PyTorch in FP32 and timed with its peer in interleaved rounds.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import halfstep
from benchmarks import models
from benchmarks.cases import Case
from halfstep.timer import time_interleaved

PEER = "torch.compile"
OWN_FP16 = "fp16"
MOBILE = ("convnext_t", "swin_t", "efficientnet_b0", "mobilenetv3_l")
TRANSFORMERS = ("vit_b", "bert_base")
OVER_PEER = {  # By model and batch, the speed-up wanted of each precision.
    ("resnet50", 1): {"fp16": 1.1, "int8": 1.7},
    ("resnet50", 128): {"fp16": 1.1, "int8": 2.0},
    **{(name, 1): {"fp16": 1.0, "int8": 1.0, "fp8": 1.0} for name in TRANSFORMERS},
    **{(name, 128): {"fp16": 1.25, "int8": 1.3, "fp8": 1.3} for name in TRANSFORMERS},
    **{(name, 1): {"fp16": 1.0, "int8": 1.0} for name in MOBILE},
    **{(name, 32): {"fp16": 1.4, "int8": 1.4} for name in MOBILE},
    **{("yolov5n_640", batch): {"fp16": 1.4, "int8": 1.4} for batch in (1, 32)},
    ("deformable_detr", 1): {"fp16": None, "int8": None},  # It is raced without the peer.
}
INT8_OVER_FP16 = {  # No other INT8 or FP8 engine may be slower than its FP16 engine.
    **{(name, 32): 1.15 for name in MOBILE},
    **{(name, 128): 1.35 for name in TRANSFORMERS},
    ("yolov5n_640", 32): 1.25,
    ("deformable_detr", 1): 1.15,
}
MODELS = tuple(dict.fromkeys(name for name, _ in OVER_PEER))
MOST_ERROR = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 1e-1, "fp8": 2e-1, "int8": 5e-2}
UNPAIRED = 0.1
"""Of Deformable DETR's queries. See `Case.error`."""
CALLS_PER_TURN = 10
"""Calls are queued back to back, and the card is waited for after this many."""


@dataclass(frozen=True)
class Race:
    case: Case
    batch: int
    folder: Path
    precisions: tuple[str, ...]
    has_peer: bool

    def engine_path(self, precision):
        return self.folder / f"{self.case.name}-{self.batch}-{precision}.onnx"

    @property
    def feed(self):
        return next(self.case.feeds(1, self.batch))


def export(case):
    return case.path


def build(race, precision):
    """The seconds that it took."""
    shapes, started = {name: array.shape for name, array in race.feed.items()}, time.perf_counter()
    calib = list(race.case.feeds(4)) if precision in ("int8", "fp8") else None
    halfstep.build(
        race.case.path,
        race.engine_path(precision),
        precision=precision,
        calib=calib,
        no_check=True,
        shapes=shapes,
        device="cuda",
    )
    return time.perf_counter() - started


def without_waste(module, recipe):
    """The peer is spared what the exported model does not do.

    When it is compiled, transformers gives an image model a mask that hides nothing, and PyTorch's attention then
    falls back to FP32 and takes twice as long over ViT-B. An attention under a name of our own gets no mask.
    """
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if "attention_mask" not in recipe.inputs and hasattr(module, "config"):
        AttentionInterface.register("unmasked", sdpa_attention_forward)
        module.config._attn_implementation = "unmasked"
    if hasattr(module, "pooler") and "pooler_output" not in recipe.outputs:
        module.pooler = None
    return module


def compiled_peer(module, recipe, inputs, wait_for_idle_card):
    """A call of the module in FP16 and channels-last, with frozen weights, as a CUDA graph whose input is in place.

    cuDNN and Inductor time their kernels in the first call, and choose badly on a busy card.
    """
    import torch
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    def inductor(graph, example):
        compiled = compile_fx(graph, example)
        wait_for_idle_card()
        return compiled

    config.freezing = True  # As an option of `torch.compile`, it comes too late for the weights to be constants.
    module = module.half().to(memory_format=torch.channels_last)
    inputs = {
        name: x.half().contiguous(memory_format=torch.channels_last) if x.is_floating_point() else x
        for name, x in inputs.items()
    }
    torch.backends.cudnn.benchmark = True
    compiled, graph = torch.compile(module, backend=inductor), torch.cuda.CUDAGraph()
    for _ in range(3):
        compiled(**inputs)
    with torch.cuda.graph(graph):
        result = compiled(**inputs)

    def call():
        graph.replay()
        return outputs

    outputs, call.keeps = {name: result[name] for name in recipe.outputs}, (compiled, inputs)
    return call


@contextmanager
def arriving_at(barrier):
    """Gives a function that waits at the barrier, once. It is called at the end in any case."""
    arrive = cache(barrier.wait)
    try:
        yield arrive
    finally:
        arrive()


def contest(race, all_built, all_loaded, card_to_itself):
    """The card's name, and each entrant's error and median milliseconds. One that fails still lets the others go on."""
    import torch

    with arriving_at(all_loaded):
        with arriving_at(all_built) as wait_for_builds, ExitStack() as held:

            @cache
            def wait_for_idle_card():
                wait_for_builds()
                held.enter_context(card_to_itself)

            torch.set_grad_enabled(False)
            torch.backends.cudnn.allow_tf32 = False
            recipe = models.RECIPES[race.case.name]
            module = without_waste(recipe.make(not race.case.random_weights), recipe).eval().cuda()
            inputs = {name: torch.from_numpy(array).cuda() for name, array in race.feed.items()}
            expected = {name: module(**inputs)[name].cpu().numpy() for name in recipe.outputs}
            calls = {PEER: compiled_peer(module, recipe, inputs, wait_for_idle_card)} if race.has_peer else {}
        for precision in race.precisions:
            calls[precision] = partial(halfstep.load(race.engine_path(precision), device="cuda").run, inputs)
        errors = [
            race.case.error({name: y.cpu().numpy() for name, y in call().items()}, expected, UNPAIRED)
            for call in calls.values()
        ]

    def turn(call):
        for _ in range(CALLS_PER_TURN):
            call()
        torch.cuda.synchronize()

    with card_to_itself:
        timings = time_interleaved([partial(turn, call) for call in calls.values()], seconds=0.5, min_rounds=6)
    milliseconds = [1000 * statistics.median(timing.round_medians) / CALLS_PER_TURN for timing in timings]
    return torch.cuda.get_device_name(), dict(zip(calls, zip(errors, milliseconds, strict=True), strict=True))


def rows_of(race, card, results, build_seconds):
    key = race.case.name, race.batch
    for precision in race.precisions:
        (error, ms), rivals = results[precision], {}
        if PEER in results:
            rivals[PEER] = OVER_PEER.get(key, {}).get(precision)
        if precision in ("int8", "fp8") and OWN_FP16 in results:
            rivals[OWN_FP16] = INT8_OVER_FP16.get(key, 1.0) if precision == "int8" else 1.0
        against = {
            name: {
                "error": results[name][0],
                "ms": results[name][1],
                "speedup": results[name][1] / ms,
                "target": target,
            }
            for name, target in rivals.items()
        }
        is_met = all(each["speedup"] >= (each["target"] or 0) for each in against.values())
        yield {
            "card": card,
            "model": race.case.name,
            "batch": race.batch,
            "precision": precision,
            "error": error,
            "ms": ms,
            "against": against,
            "samples_per_second": 1000 * race.batch / ms,
            "build_seconds": build_seconds[race, precision].result(),
            "verdict": "WRONG" if error > MOST_ERROR[precision] else "met" if is_met else "missed",
        }


def line_of(row):
    against = "".join(
        "{speedup:4.2f}x {name} ({ms:.3f} ms, error {error:.1e}, target {target}); ".format(name=name, **each)
        for name, each in row["against"].items()
    )
    return (
        "{model:15} batch {batch:<4} {precision:5} {ms:7.3f} ms {verdict:6} error {error:.1e}; {rivals}"
        "{samples_per_second:.0f}/s, built in {build_seconds:.0f} s, {card}"
    ).format(rivals=against, **row)


def races_of(case, options, folder):
    """With no batches or precisions given, those that have a target."""
    targets = {batch: wanted for (name, batch), wanted in OVER_PEER.items() if name == case.name}
    batches = (options.batches or list(targets)) if case.has_free_batch else [1]
    for batch in [max(batches)] if options.largest_batch else batches:
        wanted = targets.get(batch, targets[1])
        has_peer = all(wanted.values()) and not options.no_peer
        yield Race(case, batch, folder, tuple(options.precisions or wanted), has_peer)


def run_races(races):
    """Yields a row for each engine, and None for each race that failed."""
    context = multiprocessing.get_context("spawn")
    with (
        context.Manager() as manager,
        ProcessPoolExecutor(sum(len(race.precisions) + 1 for race in races), context) as pool,
    ):
        barriers, lock = (manager.Barrier(len(races) + 1), manager.Barrier(len(races))), manager.Lock()
        exports = {pool.submit(export, case): case for case in dict.fromkeys(race.case for race in races)}
        contests = {pool.submit(contest, race, *barriers, lock): race for race in races}
        with arriving_at(barriers[0]):
            builds = {
                (race, precision): pool.submit(build, race, precision)
                for exported in as_completed(exports)
                for race in races
                if race.case == exports[exported]
                for precision in race.precisions
            }
            wait(builds.values())
        for future in as_completed(contests):
            race = contests[future]
            outcomes = [*(builds[race, precision] for precision in race.precisions), future]
            if error := next(filter(None, (each.exception() for each in outcomes)), None):
                print(
                    f"FAILED {race.case.name} at batch {race.batch}", str(error.__cause__ or error)[-1500:], flush=True
                )
                yield None
            else:
                yield from rows_of(race, *future.result(), builds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--batches", nargs="+", type=int, help="default: those that have a target")
    parser.add_argument("--largest-batch", action="store_true", help="of each model's batches, only the largest")
    parser.add_argument("--no-peer", action="store_true", help="race our own precisions alone")
    parser.add_argument("--precisions", nargs="+", choices=MOST_ERROR, help="default: those that have a target")
    parser.add_argument("--engines", type=Path, help="keep the engines in this folder")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    models.add_folder_options(parser)
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.engines or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        cases = [Case(name, options.folder, Path(scratch), options.random_weights) for name in options.models]
        rows = []
        races = [race for case in cases for race in races_of(case, options, folder)]
        for row in run_races(races):
            rows.append(row)
            if row:
                print(line_of(row), flush=True)
    if options.json:
        options.json.write_text(json.dumps([*filter(None, rows)], indent=1))
    return int(not all(row and row["verdict"] == "met" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
