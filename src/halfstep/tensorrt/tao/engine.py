"""Builds the engine that a TAO spec describes, with its shapes, its preprocessing and its calibration cache."""

import os
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from halfstep import progress
from halfstep.arguments.checks import claim_output
from halfstep.arguments.declaration import completed
from halfstep.arguments.engines import make_target
from halfstep.arguments.options import TaoOptions, TargetOptions
from halfstep.build.pipeline import Builder
from halfstep.data.batching import Batching
from halfstep.data.dataset import Dataset, Sample
from halfstep.data.folders import list_files, with_suffix
from halfstep.data.image_files import open_image
from halfstep.data.preprocessing import ImageInput, Recipe, to_tensor
from halfstep.errors import DataError, ModelError
from halfstep.findings import Finding
from halfstep.ir.graph import Graph, Shape, TensorSpec
from halfstep.overwrites import note_read
from halfstep.passes.load import load_model
from halfstep.quantize.formats.table import is_quantised
from halfstep.quantize.plan import Plan
from halfstep.quantize.planning.planner import Planner, make_plan
from halfstep.runtime.engine import Engine
from halfstep.runtime.file import EngineFile, Metadata
from halfstep.runtime.fingerprint import attach_fingerprint
from halfstep.runtime.introspect import attach_evidence
from halfstep.runtime.shape_ranges import with_ranges
from halfstep.tasks.detr import Dino
from halfstep.tasks.embedding import Embedder
from halfstep.tasks.task import Task
from halfstep.tensorrt.default_device import default_device
from halfstep.tensorrt.ranges.files import Ranges, read_ranges, write_cache
from halfstep.tensorrt.ranges.plans import plan_with_ranges, ranges_of
from halfstep.tensorrt.tao.spec import CALIBRATION, ROOT, TENSORRT, Spec

_CACHE = f"{CALIBRATION}.cal_cache_file"
_DATA_TYPE = f"{TENSORRT}.data_type"

NETWORKS = ("dino", "deformable_detr", "ml_recog")

_RECOGNITION_MARGIN = 1.14
_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp"})


@dataclass(frozen=True)
class Profile:
    input: TensorSpec
    image: Shape
    """Channels, height and width."""
    batches: tuple[int, int, int]
    """The least, the usual and the most."""

    def shapes(self, index: int) -> dict[str, Shape]:
        return {self.input.name: (self.batches[index], *self.image)}


class Built(NamedTuple):
    engine: Engine
    precision: str
    shapes: dict[str, Shape]
    cache: str | None
    calibration_samples: int


def build_from_spec(network: str, spec: Spec, options: TaoOptions) -> Built:
    if (precision := spec[_DATA_TYPE].lower()) not in ("fp32", "fp16", "bf16", "int8"):
        raise spec.error(_DATA_TYPE, f"must be fp32, fp16, bf16 or int8, not {spec[_DATA_TYPE]!r}")
    cache = _check_files(spec, precision)
    cached = read_ranges(cache) if cache and os.path.lexists(cache) else None
    images = _calibration_images(spec, options["seed"]) if cache and not cached else []
    device = options["device"] or default_device(spec[f"{ROOT}.gpu_id"])
    given = {"device": device, "threads": options["threads"], "timing_cache": spec[f"{ROOT}.timing_cache"]}
    target = make_target(completed(TargetOptions, given))
    with progress.step("Reading the model"):
        graph = load_model(spec[f"{ROOT}.onnx_file"])
    profile = profile_of(graph, spec)
    task = task_of(network, spec, profile)
    least, usual, most = map(profile.shapes, range(3))
    file = EngineFile(with_ranges(graph, least, most), Metadata(task=task.to_json()))
    builder = replace(Builder.of(file, target, usual, options["seed"]), overrides=_layer_precisions(spec))
    if not cache or is_quantised(graph):
        engine, cache, images = builder.tune(make_plan(graph, precision, overrides=builder.overrides)), None, []
    elif cached:
        engine = _build_by(builder, cached)
    else:
        engine = _build_calibrated(builder, calibration_data(images, task, profile), cache, not options["no_check"])
    attach_fingerprint(engine)
    engine.save(spec[f"{ROOT}.trt_engine"])
    return Built(engine, precision, usual, cache, len(images))


def _float_precision(builder: Builder) -> str:
    """For the layers of an INT8 engine that cannot be INT8."""
    return "fp32" if builder.target.device == "cpu" else "fp16"


def _build_by(builder: Builder, ranges: Ranges) -> Engine:
    planned = plan_with_ranges(builder.graph, ranges, overrides=builder.overrides, otherwise=_float_precision(builder))
    engine = builder.tune(planned.plan)
    attach_evidence(engine, planned.evidence)
    return engine


def _build_calibrated(builder: Builder, dataset: Dataset, cache: str, check: bool) -> Engine:
    """The engine is built from the cache's ranges, so that reading the cache gives the same engine again."""
    statistics = builder.calibrate(dataset)
    with progress.step("Finding the ranges"):
        calibrated = make_plan(builder.graph, "int8", statistics, "entropy", "tensorrt")
    if not calibrated.tensors:
        raise DataError("Calibration found no layer that can run in INT8. Set data_type to fp16 or fp32.")
    planner = Planner(builder.graph, statistics, "entropy", "tensorrt", builder.overrides)
    ranges = found = replace(ranges_of(calibrated), source=cache)

    def build(plan: Plan) -> Engine:
        """A cache widens a layer by having no range for its input."""
        nonlocal ranges
        dropped = {
            layer.source
            for node, layer in planner.structure.weighted.items()
            if plan.nodes[node.name].precision != plain.nodes[node.name].precision
        }
        scales = {**found.scales, **({} if plan is plain else ranges_of(plan).scales)}
        ranges = replace(found, scales={name: each for name, each in scales.items() if name not in dropped})
        return _build_by(builder, ranges)

    if check:
        plain = planner.plan("int8")
        engine = builder.build_checked(planner, plain, dataset, [_float_precision(builder)], build)
    else:
        engine = _build_by(builder, found)
    write_cache(ranges, cache)
    return engine


def _check_files(spec: Spec, precision: str) -> str | None:
    """Makes the outputs' folders, as TAO does, and returns the cache's path if one is needed."""
    needed = [f"{ROOT}.onnx_file", f"{ROOT}.trt_engine", *[_CACHE] * (precision == "int8")]
    if precision == "int8" and not os.path.lexists(spec[_CACHE] or ""):
        needed.append(f"{CALIBRATION}.cal_image_dir")
    spec.require(*needed)
    model, engine, cache = spec[needed[0]], spec[needed[1]], spec[_CACHE] if precision == "int8" else None
    if model.endswith(".etlt"):
        raise spec.error(needed[0], "is an encrypted .etlt file, which only TAO opens, and must be an ONNX file")
    for path in filter(None, (engine, cache)):
        with suppress(OSError):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
    claim_output(engine, "trt_engine")
    if cache and not os.path.lexists(cache):
        claim_output(cache, "cal_cache_file")
    return cache


def _layer_precisions(spec: Spec) -> dict[str, str]:
    key = f"{TENSORRT}.layers_precision"
    pairs = [str(each).rpartition(":") for each in spec[key]]
    if not all(name for name, _, _ in pairs):
        raise spec.error(key, "must be a list of NAME:PRECISION")
    return {name: precision.lower() for name, _, precision in pairs}


def spec_findings(spec: Spec) -> Iterator[Finding]:
    if unfilled := spec.unfilled():
        yield Finding("unfilled-keys", f"Still ???, but not needed here: {', '.join(unfilled)}.", "TAO may need them.")
    if not spec[_DATA_TYPE].islower() and spec[_DATA_TYPE].lower() != "fp32":
        message = f"data_type is {spec[_DATA_TYPE]}, for which TAO 5.1 builds FP32 without a word."
        yield Finding("tao-data-type", message, "Write it in lower case.")


def profile_of(graph: Graph, spec: Spec) -> Profile:
    """The model's own sizes come first."""
    if len(graph.inputs) != 1 or len(shape := graph.inputs[0].shape or ()) != 4:
        raise ModelError(
            f"{spec[f'{ROOT}.onnx_file']} does not take one batch of images, as TAO's models do. Use `halfstep build`."
        )
    image = tuple(
        size if isinstance(size, int) else spec.count(f"{ROOT}.input_{name}")
        for size, name in zip(shape[1:], ("channel", "height", "width"), strict=True)
    )
    if (fixed := shape[0] if isinstance(shape[0], int) else spec[f"{ROOT}.batch_size"]) > 0:
        return Profile(graph.inputs[0], image, (fixed, fixed, fixed))
    least, usual, most = (spec.count(f"{TENSORRT}.{name}_batch_size") for name in ("min", "opt", "max"))
    if not least <= usual <= most:
        raise spec.error(f"{TENSORRT}.opt_batch_size", f"is {usual}, outside the batch sizes {least} to {most}")
    return Profile(graph.inputs[0], image, (least, usual, most))


def task_of(network: str, spec: Spec, profile: Profile) -> Task:
    size = profile.image[1:]
    if network != "ml_recog":
        mean, std = (_numbers(spec, f"dataset.augmentation.input_{name}", profile.image[0]) for name in ("mean", "std"))
        return Dino("dino", Recipe(size, "stretch", interpolation="linear", mean=mean, std=std))
    larger = tuple(int(side * _RECOGNITION_MARGIN) for side in size)
    mean, std = (_numbers(spec, f"dataset.pixel_{name}", profile.image[0]) for name in ("mean", "std"))
    return Embedder(f"tao-{network}", Recipe(size, "crop", resize=larger, crop=size, mean=mean, std=std))


def _calibration_images(spec: Spec, seed: int) -> list[Path]:
    """A shuffled choice of whole batches, as in TAO, but the same one every time."""
    key, size = f"{CALIBRATION}.cal_image_dir", spec.count(f"{CALIBRATION}.cal_batch_size")
    images = []
    for folder in map(Path, map(str, spec[key])):
        if not folder.is_dir():
            raise spec.error(key, f"names {folder}, which is not a folder")
        images += [folder / name for name in sorted(with_suffix(list_files(folder), _SUFFIXES))]
    if len(images) < size:
        raise DataError(
            f"{key} holds {len(images)} images, fewer than one batch of {size}. Add images, or lower cal_batch_size."
        )
    note_read(*images)
    random.Random(seed).shuffle(images)
    return images[: size * min(spec.count(f"{CALIBRATION}.cal_batches"), len(images) // size)]


def calibration_data(images: Sequence[Path], task: Task, profile: Profile) -> Dataset:
    """The scales do not depend on the batching, so the smallest batch serves. The first images fill the last batch."""
    name, size = profile.input.name, profile.batches[0]
    target = ImageInput(profile.input, profile.image[0], False, *profile.image[1:])

    def read(index: int) -> Sample:
        path = images[index % len(images)]
        return Sample(
            str(path), {name: to_tensor(open_image(path, target.channels), task.recipe, target, str(path))[0]}
        )

    return Dataset(read, range(-(-len(images) // size) * size), Batching({name: 0}, fixed=size))


def _numbers(spec: Spec, key: str, channels: int) -> tuple[float, ...]:
    values = spec[key]
    are_numbers = all(type(value) in (int, float) and abs(value) <= sys.float_info.max for value in values)
    if len(values) not in (1, channels) or not are_numbers:
        raise spec.error(key, f"must be {channels} numbers, not {values!r}")
    if key.endswith("std") and 0 in values:
        raise spec.error(key, "cannot hold 0, as pixels are divided by it")
    return tuple(map(float, values))
