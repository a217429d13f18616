"""What a shape not met before costs on the CPU: the time that it adds to a call, the arena, and resident memory."""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import halfstep
from benchmarks import models
from benchmarks.cases import relative_l2
from benchmarks.cpu import counts
from benchmarks.loaders import onnxruntime_runner
from benchmarks.processes import disjoint_cpus, in_fresh_process
from benchmarks.race import FP32_TOLERANCE
from benchmarks.resident import memory_mb
from benchmarks.traffic import timed
from benchmarks.workloads import blank_cache, decoder_request, empty_cache
from halfstep.ir.feeds import shapes_of
from halfstep.runtime.engine import compiler_of

TIME, ARENA, MEMORY = PARTS = ("time", "arena", "memory")
TIMED_SHAPES, GROUP_SHAPES, FEWEST_SHAPES = 100, 4, 8
EARLY_SHAPES, ALL_SHAPES, LONGEST = 300, 30_000, 128


@dataclass(frozen=True)
class Subject:
    """A model, and sizes for it: a batch and a length, or a decoder's new tokens and past length."""

    model: Path
    feed: partial
    tuned: tuple
    small: list
    """So small that a call's noise does not hide the cost of its shape."""
    large: list


def encoder_feed(names, batch, length):
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {name: feed[name] for name in names}


def decoder_feed(cache, tokens, past):
    rng = np.random.default_rng(0)
    filled = {name: rng.standard_normal(x.shape, x.dtype) for name, x in blank_cache(cache, past).items()}
    return decoder_request(rng.integers(1000, 20000, tokens), past) | filled


def fewest_tokens(count, lengths):
    """That many pairs of a batch and a length, from the smallest up."""
    tokens = np.outer(np.arange(1, count + 1), lengths)
    rows, columns = np.unravel_index(np.argsort(tokens, axis=None, kind="stable")[:count], tokens.shape)
    return [(row + 1, lengths[column]) for row, column in zip(rows.tolist(), columns.tolist(), strict=True)]


def minilm(options):
    model, feed = (
        models.model_path(models.MINILM, options.folder),
        partial(encoder_feed, (*models.TEXT, "token_type_ids")),
    )
    return Subject(model, feed, (2, 24), fewest_tokens(TIMED_SHAPES, range(2, LONGEST)), [(1, 100), (8, 50), (32, 64)])


def smollm2(options):
    model = models.model_path(models.SMOLLM2, options.folder, options.random_weights)
    small = [(1, past) for past in range(1, TIMED_SHAPES + 1)]
    return Subject(model, partial(decoder_feed, empty_cache(model)), (1, 128), small, [(1, 600), (100, 16)])


SUBJECTS = {models.MINILM: minilm, models.SMOLLM2: smollm2}


def build(model, shapes, threads, path):
    halfstep.build(model, path, threads=threads, shapes=shapes)


def added_ms(first, later):
    """From the seconds of each shape's first call and of a later one: the median, its 95% interval and the worst."""
    from scipy.stats import quantile_test

    added = 1000 * (np.asarray(first) - np.asarray(later))
    interval = [*map(float, quantile_test(added).confidence_interval())]
    return {"median": float(np.median(added)), "interval": interval, "worst": float(added.max())}


def added_text(added):
    return "{:+.3f} ms [{:+.3f}, {:+.3f}], at worst {:+.2f}".format(added["median"], *added["interval"], added["worst"])


def time_rows(subject, path, threads, most):
    """A later visit follows another shape, as the first did. A repeat follows the same one, so it has warmer caches."""
    sizes = [subject.small[index] for index in np.random.default_rng(0).permutation(len(subject.small))[:most]]
    run, tuned = halfstep.load(path, threads=threads).run, subject.feed(*subject.tuned)
    first, later, repeat = [], [], []
    for start in range(0, len(sizes), GROUP_SHAPES):
        feeds = [subject.feed(*size) for size in sizes[start : start + GROUP_SHAPES]]
        run(tuned)  # This wakes the threads, and brings the weights back into cache.
        first += [timed(run, feed)[0] for feed in feeds]
        for feed in feeds:
            later.append(timed(run, feed)[0])
            repeat.append(timed(run, feed)[0])
    row = {"part": TIME, "shapes": len(sizes), "call_ms": 1000 * float(np.median(repeat))}
    row |= {"over_later": added_ms(first, later), "over_repeat": added_ms(first, repeat)}
    return [row | {"wrong": is_wrong(run, subject.model, feeds)}]


def is_wrong(run, model, feeds):
    reference = onnxruntime_runner(model, 1)
    return any(relative_l2(run(feed), reference(feed)) > FP32_TOLERANCE for feed in feeds)


def arena_bytes(engine, feed):
    """After one call."""
    engine.run(feed)
    return compiler_of(engine).backend._arenas.borrow().nbytes


def with_fixed_inputs(path, shapes):
    model = onnx.load(path)
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True):
            dim.dim_value = size
    return model


def arena_rows(subject, path, threads, most):
    """Both engines are freshly loaded, as tuning grows an arena."""
    rows, fixed_path = [], path.with_stem("fixed")
    for size in subject.large[:most]:
        feed = subject.feed(*size)
        halfstep.build(with_fixed_inputs(subject.model, shapes_of(feed)), fixed_path, threads=threads)
        free, fixed = (arena_bytes(halfstep.load(each, threads=threads), feed) for each in (path, fixed_path))
        rows.append({"part": ARENA, "size": size, "free_bytes": free, "fixed_bytes": fixed, "ratio": free / fixed})
    return rows


def export_tiny_bert(path):
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=1)
    recipe = replace(models.RECIPES["bert_base"], make=lambda _: models.randomised(BertModel, config))
    onnx.save(models.export(recipe, pretrained=False, dynamo=False), path)


def memory_rows(model, path, threads, count):
    """Each length's largest batch comes first, so that the arena has its full size by the first reading."""
    sizes = fewest_tokens(count, range(1, LONGEST + 1))
    largest = {length: (batch, length) for batch, length in sizes}.values()
    sizes = list(dict.fromkeys([*largest, *(sizes[index] for index in np.random.default_rng(0).permutation(count))]))
    run, feed, resident = halfstep.load(path, threads=threads).run, partial(encoder_feed, models.TEXT), {}
    for visited, size in enumerate(sizes, 1):
        run(feed(*size))
        if visited in (EARLY_SHAPES, count // 10, count):
            resident[visited] = memory_mb("VmRSS")
    wrong = is_wrong(run, model, [feed(*size) for size in sizes[-GROUP_SHAPES:]])
    return [{"part": MEMORY, "resident_mb": resident, "wrong": wrong}]


def measure(options, scratch):
    engine = scratch / "engine.onnx"

    def rows_of(name, model, shapes, jobs):
        for threads in options.threads:
            (cpus,) = disjoint_cpus(threads, 1)
            in_fresh_process(partial(build, model, shapes, threads, engine), cpus)
            for job, given, most in jobs:
                for row in in_fresh_process(partial(job, given, engine, threads, most), cpus):
                    yield {"model": name, "threads": threads} | row

    if jobs := [job for part, job in ((TIME, time_rows), (ARENA, arena_rows)) if part in options.parts]:
        for name in options.models:
            subject = SUBJECTS[name](options)
            shapes = shapes_of(subject.feed(*subject.tuned))
            yield from rows_of(name, subject.model, shapes, [(job, subject, options.shapes) for job in jobs])
    if MEMORY in options.parts:
        model, shapes = scratch / "tiny_bert.onnx", dict.fromkeys(models.TEXT, (8, 32))
        in_fresh_process(partial(export_tiny_bert, model))
        yield from rows_of(model.stem, model, shapes, [(memory_rows, model, options.shapes or ALL_SHAPES)])


def row_text(row):
    if row["part"] == TIME:
        text = (
            f"first calls at {row['shapes']} shapes, where a call takes {row['call_ms']:.1f} ms\n"
            f"  over a later visit {added_text(row['over_later'])}\n"
            f"  over a repeat      {added_text(row['over_repeat'])}"
        )
    elif row["part"] == ARENA:
        text = f"at {row['size']} the arena has {row['free_bytes']:,} bytes, {row['ratio']:.2f}x a fixed shape's"
    else:
        text = "resident " + ", ".join(
            f"{mb:.1f} MB after {count:,} shapes" for count, mb in row["resident_mb"].items()
        )
    return f"{row['model']}, {row['threads']} thread(s): {text}{'  WRONG OUTPUT' * row.get('wrong', False)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(SUBJECTS), help=f"default: {', '.join(SUBJECTS)}")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="`memory` has a model of its own")
    parser.add_argument("--threads", type=counts, default="1,2")
    parser.add_argument("--shapes", type=int, metavar="N", help="visit at most N shapes in each part")
    parser.add_argument("--json", type=Path, metavar="FILE")
    models.add_folder_options(parser)
    options = parser.parse_args()
    if unknown := set(options.models) - set(SUBJECTS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    if options.shapes is not None and options.shapes < FEWEST_SHAPES:
        parser.error(f"--shapes must be at least {FEWEST_SHAPES}")
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in measure(options, Path(scratch)):
            rows.append(row)
            print(row_text(row), flush=True)
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1))
    sys.exit(any(row.get("wrong") for row in rows))


if __name__ == "__main__":
    main()
