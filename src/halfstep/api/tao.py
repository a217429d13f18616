import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from halfstep import progress
from halfstep.arguments.checks import FilePath, check_count, claim_output, writes
from halfstep.arguments.options import make_target
from halfstep.arguments.ray import on_ray
from halfstep.errors import check_choice
from halfstep.findings import Finding, ranked
from halfstep.passes.load import load_model
from halfstep.quantize.formats.narrow_models import is_quantised
from halfstep.quantize.planning.planner import make_plan
from halfstep.results import TaoResult
from halfstep.runtime.engine import Engine
from halfstep.runtime.fingerprint import attach_fingerprint
from halfstep.runtime.introspect import attach_evidence, file_of
from halfstep.runtime.range_evidence import range_findings
from halfstep.runtime.tuning.tuned_engine import build_engine
from halfstep.tensorrt.default_device import default_device
from halfstep.tensorrt.ranges.files import Ranges, read_ranges, write_cache
from halfstep.tensorrt.ranges.plans import RangedPlan, plan_with_ranges
from halfstep.tensorrt.tao.calibration import Calibration
from halfstep.tensorrt.tao.inputs import (
    NETWORKS,
    CalibrationFeeds,
    calibration_images,
    profile_of,
    task_of,
)
from halfstep.tensorrt.tao.spec import CALIBRATION, ROOT, TENSORRT, Spec

_CACHE = f"{CALIBRATION}.cal_cache_file"
_DATA_TYPE = f"{TENSORRT}.data_type"


@writes()
@on_ray
def tao(
    network: str,
    action: str,
    *overrides: str,
    experiment_spec: FilePath,
    results_dir: FilePath | None = None,
    key: str | None = None,
    no_check: bool = False,
    device: str | None = None,
    threads: int | None = None,
    seed: int = 0,
    ray: str | None = None,
) -> TaoResult:
    """Build the engine that a TAO Deploy spec describes, and write its calibration cache if there is none yet."""
    check_choice("The network", network, NETWORKS)
    check_choice("The action", action, (ROOT,))
    check_count("--seed", seed, 0)
    options = {"results_dir": results_dir, "encryption_key": key}
    spec = Spec(experiment_spec, [*(f"{name}={value}" for name, value in options.items() if value), *overrides])
    if (precision := spec[_DATA_TYPE].lower()) not in ("fp32", "fp16", "bf16", "int8"):
        raise spec.error(_DATA_TYPE, f"must be fp32, fp16, bf16 or int8, not {spec[_DATA_TYPE]!r}")
    cache = _check_files(spec, precision)
    cached = read_ranges(cache) if cache and os.path.lexists(cache) else None
    images = calibration_images(spec, seed) if cache and not cached else []
    device = device or default_device(spec[f"{ROOT}.gpu_id"])
    target = make_target(device, threads, {"timing_cache": spec[f"{ROOT}.timing_cache"]})
    with progress.step("Reading the model"):
        graph = load_model(spec[f"{ROOT}.onnx_file"])
    profile = profile_of(graph, spec)
    task = task_of(network, spec, profile)
    overridden, otherwise = _layer_precisions(spec), "fp32" if device == "cpu" else "fp16"
    least, usual, most = map(profile.shapes, range(3))

    def build(planned: RangedPlan) -> Engine:
        with progress.step(f"Building {precision}"):
            engine = build_engine(
                graph,
                target,
                plan=planned.plan,
                shapes=usual,
                min_shapes=least,
                max_shapes=most,
                task=task.to_json(),
                seed=seed,
            )
        attach_evidence(engine, planned.evidence)
        return engine

    def build_by(ranges: Ranges) -> Engine:
        return build(plan_with_ranges(graph, ranges, overrides=overridden, otherwise=otherwise))

    if not cache or is_quantised(graph):
        engine, cache, images = build(RangedPlan(make_plan(graph, precision, overrides=overridden), {})), None, []
    elif cached:
        engine = build_by(cached)
    else:
        calibration = Calibration(graph, CalibrationFeeds(images, task, profile), target, overridden, cache)
        engine = build_by(calibration.ranges) if no_check else calibration.build_checked(build_by, otherwise, seed)
        write_cache(calibration.ranges, cache)
    attach_fingerprint(engine)
    engine.save(spec[f"{ROOT}.trt_engine"])
    findings = [*range_findings(file_of(engine).metadata.evidence), *engine.findings, *_spec_findings(spec)]
    return TaoResult(
        output=spec[f"{ROOT}.trt_engine"],
        precision=precision,
        device=engine.device,
        threads=engine.threads,
        shapes=usual,
        calib_cache=cache,
        calibration_samples=len(images),
        engine=engine,
        findings=ranked(findings),
    )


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


def _spec_findings(spec: Spec) -> Iterator[Finding]:
    if unfilled := spec.unfilled():
        yield Finding("unfilled-keys", f"Still ???, but not needed here: {', '.join(unfilled)}.", "TAO may need them.")
    if not spec[_DATA_TYPE].islower() and spec[_DATA_TYPE].lower() != "fp32":
        message = f"data_type is {spec[_DATA_TYPE]}, for which TAO 5.1 builds FP32 without a word."
        yield Finding("tao-data-type", message, "Write it in lower case.")
