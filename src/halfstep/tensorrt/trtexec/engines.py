"""Loads the engine that the flags name, or builds it by the precision plan that they ask for."""

import glob
import os
import time
from collections.abc import Mapping
from dataclasses import replace

from halfstep.arguments.hub import local_model
from halfstep.backends.dla.options import DEVICE as DLA
from halfstep.backends.dla.options import DlaOptions
from halfstep.build.pipeline import Builder
from halfstep.errors import DataError, DeviceError, UsageError
from halfstep.frontend.detect import with_import_options
from halfstep.ir.graph import Graph
from halfstep.passes.load import load_model
from halfstep.quantize.formats.table import is_quantised
from halfstep.quantize.plan import Plan
from halfstep.quantize.plan_reader import plan_from_json
from halfstep.quantize.planning.planner import make_plan
from halfstep.quantize.planning.structure import Structure
from halfstep.runtime.engine import Engine, open_engine
from halfstep.runtime.file import EngineFile, Metadata, read_engine_file
from halfstep.runtime.findings import IMPORTED, INVENTED, UNCHECKED, range_findings
from halfstep.runtime.fingerprint import attach_fingerprint
from halfstep.runtime.introspect import attach_evidence, file_of, target_of
from halfstep.runtime.shape_ranges import with_ranges
from halfstep.runtime.target import Target
from halfstep.runtime.timing_cache import is_foreign
from halfstep.tensorrt.default_device import default_device
from halfstep.tensorrt.ranges.files import read_ranges
from halfstep.tensorrt.ranges.plans import RangedPlan, plan_with_invented_ranges, plan_with_ranges
from halfstep.tensorrt.trtexec.flags import Flags, matches
from halfstep.tensorrt.trtexec.inputs import SHAPE_FLAGS, build_profile
from halfstep.tensorrt.trtexec.log import Log
from halfstep.tensorrt.trtexec.shape_tensors import with_value_ranges

MODEL_FLAGS = {"onnx": "ONNX", "uff": "UFF", "deploy": "Caffe", "loadEngine": "*"}
"""With the format that trtexec logs for each."""

_DLA_CORES = 2
_DLA_FLAGS = ("allowGPUFallback", "buildDLAStandalone", "dla")

_NARROW = ("fp16", "bf16", "int8", "fp8", "int4")
_MODELS_OWN_TYPES = ("int32", "int64", "uint8", "bool", "fp8", "int4")
_LAYER_TYPES = ("fp32", "fp16", "bf16", "int8", *_MODELS_OWN_TYPES)


def model_flag(flags: Flags) -> str:
    given = [name for name in MODEL_FLAGS if name in flags]
    if not given:
        raise UsageError("Model missing or format not recognized. Give --onnx=FILE or --loadEngine=FILE.")
    if "loadEngine" in given and "saveEngine" in flags:
        raise UsageError("--loadEngine and --saveEngine exclude each other. Give one of them.")
    if len(set(given) - {"loadEngine"}) > 1:
        raise UsageError(f"--{given[0]} and --{given[1]} each name a model. Give one of them.")
    return given[-1]


def target_for(flags: Flags, log: Log) -> Target:
    """--device is a CUDA device's number, or one of Halfstep's own device names."""
    cache = flags.text("timingCacheFile")
    if cache and is_foreign(cache):
        message = f"{cache} is not a Halfstep timing cache, so it is neither read nor written."
        log.warn("flag-ignored", message, "TensorRT's timings say nothing of Halfstep's kernels. Name another file.")
        cache = None
    if "useDLACore" not in flags:
        log.info(*(f"Note: --{name} has no effect without --useDLACore." for name in _DLA_FLAGS if name in flags))
        device = flags.text("device") or "0"
        return Target(default_device(int(device)) if device.isdecimal() else device, timing_cache=cache)
    if (core := flags.count("useDLACore", 0)) >= _DLA_CORES:
        raise DeviceError(f"There is no DLA core {core}: Xavier and Orin have {_DLA_CORES} at most. Use core 0.")
    fallback = "allowGPUFallback" in flags and "buildDLAStandalone" not in flags
    return Target(DLA, dla=DlaOptions(flags.text("dla") or DlaOptions.chip, gpu_fallback=fallback))


def obtain_engine(flags: Flags, target: Target, log: Log) -> Engine:
    start = time.perf_counter()
    if path := flags.text("loadEngine"):
        engine = _load(path, target, flags)
        log.info(f"Engine deserialized in {time.perf_counter() - start:g} sec.")
    else:
        engine = _build(flags, target, log)
        log.info(f"Engine built in {time.perf_counter() - start:g} sec.")
    if path := flags.text("refitFromOnnx"):
        engine = _refitted(engine, path, target)
        log.info(f"Engine refitted from {path}.")
    for finding in range_findings(file_of(engine).metadata.evidence):
        log.report(finding, "W" if finding.nodes or finding.code == "invented-ranges" else "I")
        if finding.nodes:
            log.say("W", f"These stay float: {', '.join(finding.nodes)}")
    for finding in engine.findings:
        log.report(finding)
    if path := flags.text("saveEngine"):
        attach_fingerprint(engine)
        engine.save(path)
        log.info(f"Saved the engine to {path}. It is a Halfstep engine, which TensorRT cannot load.")
    return engine


def _load(path: str, target: Target, flags: Flags) -> Engine:
    file = read_engine_file(local_model(path))
    if built := file.metadata.dla:
        fallback = built.gpu_fallback or target.dla.gpu_fallback
        target = replace(target, dla=replace(built, chip=flags.text("dla") or built.chip, gpu_fallback=fallback))
    return open_engine(file, target)


def _refitted(engine: Engine, path: str, target: Target) -> Engine:
    """Built again from the model's weights, with the same precisions, scales and shapes."""
    old, graph = file_of(engine), load_model(local_model(path))
    inputs = [[(spec.name, spec.dtype, spec.shape) for spec in each.inputs] for each in (old.graph, graph)]
    if inputs[0] != inputs[1]:
        raise UsageError(f"{path} has other inputs than the engine, so it cannot refit it. Give it to --onnx.")
    plan = plan_from_json(old.metadata.plan) if old.metadata.plan else None
    graph, target = replace(graph, inputs=old.graph.inputs), replace(target, dla=target_of(engine).dla)
    builder = Builder.of(EngineFile(graph, Metadata(task=old.metadata.task)), target, old.metadata.shapes)
    try:
        refitted = builder.tune(plan)
    except UsageError as error:
        raise UsageError(
            f"{path} cannot refit the engine, whose precisions or scales are for other layers or weights. "
            "Give it to --onnx."
        ) from error
    evidence = old.metadata.evidence
    kept = (IMPORTED, INVENTED, UNCHECKED)
    attach_evidence(refitted, {key: evidence[key] for key in kept if key in evidence})
    return refitted


def _build(flags: Flags, target: Target, log: Log) -> Engine:
    path = flags.text(model_flag(flags))
    log.info("Start parsing network model.")
    outputs = tuple(name for text in flags.all("output") for name in text.split(","))
    shapes = [flags.shapes(flag) for flag in SHAPE_FLAGS]
    file = read_engine_file(*with_import_options([local_model(path)], outputs, flags.text("model"), shapes))
    if file.metadata.precision != Metadata().precision:
        raise UsageError(f"{path} is already an {file.metadata.precision} engine. Give it to --loadEngine.")
    log.info("Finished parsing network model.")
    least, usual, most, values = build_profile(flags, file.graph, log)
    planned = _plan_for(flags, file.graph, target.device, log)
    graph = with_value_ranges(with_ranges(file.graph, least, most), values)
    engine = Builder.of(EngineFile(graph), target, usual).tune(planned.plan)
    attach_evidence(engine, planned.evidence)
    return engine


def permitted(flags: Flags) -> list[str]:
    """The narrow precisions, widest first. The DLA has no FP32."""
    implied = {"fp16", "int8"} if "best" in flags else {"fp16"} if "useDLACore" in flags else set()
    return [name for name in _NARROW if name in flags or name in implied]


def _plan_for(flags: Flags, graph: Graph, device: str, log: Log) -> RangedPlan:
    """trtexec only permits a precision, and may not use it. Here the narrowest that is permitted is used."""
    allowed = permitted(flags)
    if "stronglyTyped" in flags and allowed:
        raise UsageError(f"--stronglyTyped takes every type from the model. Leave it out, or leave out --{allowed[0]}.")
    for name in {"fp8", "int4"}.intersection(allowed):
        log.info(f"Note: --{name} has no effect here: as in TensorRT, only a model's own Q/DQ nodes choose it.")
    half = next((name for name in allowed if name in ("fp16", "bf16")), "fp32")
    overrides = _overrides(flags, graph, "int8" in allowed, log)
    if "calib" in flags and (is_quantised(graph) or "int8" not in allowed):
        cause = "the model has its own Q/DQ scales" if is_quantised(graph) else "neither --int8 nor --best is given"
        log.warn("flag-ignored", f"--calib is not used, as {cause}.", "Check the command.")
    if is_quantised(graph):
        planned = RangedPlan(make_plan(graph, "int8", overrides=overrides), {})
    elif "int8" in allowed:
        planned = _int8_plan(flags, graph, overrides, "fp32" if device == "cpu" else half)
    else:
        planned = RangedPlan(make_plan(graph, half, overrides=overrides), {})
    if flags.text("precisionConstraints") == "obey":
        _check_obeyed(graph, planned.plan, flags.pairs("layerPrecisions"))
    return planned


def _int8_plan(flags: Flags, graph: Graph, overrides: Mapping[str, str], otherwise: str) -> RangedPlan:
    if (cache := flags.text("calib")) is None:
        return plan_with_invented_ranges(graph, overrides, otherwise)
    if not os.path.lexists(cache):
        raise DataError(
            f"The calibration cache {cache} does not exist. TensorRT's trtexec would calibrate on noise without a "
            "word, and write no cache. Check the path, or make one with `halfstep tao` or `halfstep export`."
        )
    return plan_with_ranges(graph, read_ranges(cache), overrides=overrides, otherwise=otherwise)


def _overrides(flags: Flags, graph: Graph, has_int8: bool, log: Log) -> dict[str, str]:
    """As Halfstep's patterns, of which the last wins: a lone `*`, then other patterns, then exact names."""
    given = flags.pairs("layerPrecisions")
    for pattern, kind in given.items():
        if kind not in _LAYER_TYPES:
            raise UsageError(f"--layerPrecisions makes {pattern!r} {kind!r}. Choose from {', '.join(_LAYER_TYPES)}.")
    if flags.choice("precisionConstraints", "none", "prefer", "obey") == "none" and "useDLACore" not in flags:
        if given:
            message = "--layerPrecisions is ignored, as it is by TensorRT, without --precisionConstraints."
            log.warn("flag-ignored", message, "Add --precisionConstraints=prefer or obey.")
        return {}
    if "int8" in given.values() and not has_int8:
        raise UsageError("--layerPrecisions asks for int8, which is not permitted. Add --int8.")
    names = {name for node in graph.nodes for name in (node.name, *node.user_names)}
    overrides = {}
    for pattern in sorted(given, key=lambda each: (each in names, each != "*")):
        if pattern not in names and not any(matches(pattern, name) for name in names):
            log.warn("flag-ignored", f"--layerPrecisions names {pattern!r}, which matches no layer.", "Check the name.")
        elif given[pattern] in _MODELS_OWN_TYPES:
            log.info(f"Note: --layerPrecisions has no effect on {pattern!r}: only the model chooses {given[pattern]}.")
        else:
            escaped = pattern if pattern in names else "*".join(map(glob.escape, pattern.split("*", 1)))
            overrides[escaped] = given[pattern]
    return overrides


def _check_obeyed(graph: Graph, plan: Plan, given: Mapping[str, str]) -> None:
    for node in Structure(graph).weighted:
        wanted = given.get(node.name) or next(
            (given[each] for each in sorted(given, key="*".__ne__)[::-1] if matches(each, node.name)), None
        )
        decision = plan.nodes[node.name]
        if wanted not in (None, *_MODELS_OWN_TYPES, decision.precision) and "layer pattern" not in decision.reason:
            raise UsageError(
                f"--precisionConstraints=obey cannot make {node.name!r} {wanted}: {decision.reason or 'it is fused'}. "
                "Use prefer, or change --layerPrecisions."
            )
