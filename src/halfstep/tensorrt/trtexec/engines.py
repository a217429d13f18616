"""Builds or loads the engine that the flags name."""

import time
from dataclasses import replace

from halfstep.backends.dla.options import DEVICE as DLA
from halfstep.backends.dla.options import DlaOptions
from halfstep.build.pipeline import Builder
from halfstep.errors import DeviceError, UsageError
from halfstep.frontend.detect import with_import_options
from halfstep.passes.load import load_model
from halfstep.quantize.plan_reader import plan_from_json
from halfstep.runtime.engine import Engine, open_engine
from halfstep.runtime.file import EngineFile, Metadata, read_engine_file
from halfstep.runtime.findings import IMPORTED, INVENTED, UNCHECKED, range_findings
from halfstep.runtime.fingerprint import attach_fingerprint
from halfstep.runtime.introspect import attach_evidence, file_of, target_of
from halfstep.runtime.shape_ranges import with_ranges
from halfstep.runtime.target import Target
from halfstep.runtime.timing_cache import is_foreign
from halfstep.tensorrt.default_device import default_device
from halfstep.tensorrt.trtexec.flags import Flags
from halfstep.tensorrt.trtexec.inputs import build_profile
from halfstep.tensorrt.trtexec.log import Log
from halfstep.tensorrt.trtexec.plans import plan_for

MODEL_FLAGS = ("onnx", "uff", "deploy", "loadEngine")

_DLA_CORES = 2
_DLA_FLAGS = ("allowGPUFallback", "buildDLAStandalone", "dla")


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
    file = read_engine_file(path)
    if built := file.metadata.dla:
        fallback = built.gpu_fallback or target.dla.gpu_fallback
        target = replace(target, dla=replace(built, chip=flags.text("dla") or built.chip, gpu_fallback=fallback))
    return open_engine(file, target)


def _refitted(engine: Engine, path: str, target: Target) -> Engine:
    """Built again from the model's weights, with the same precisions, scales and shapes."""
    old, graph = file_of(engine), load_model(path)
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
    attach_evidence(refitted, {key: evidence[key] for key in (IMPORTED, INVENTED, UNCHECKED) if key in evidence})
    return refitted


def _build(flags: Flags, target: Target, log: Log) -> Engine:
    path = flags.text(model_flag(flags))
    outputs = tuple(name for text in flags.all("output") for name in text.split(","))
    log.info("Start parsing network model.")
    file = read_engine_file(*with_import_options([path], outputs, flags.text("model")))
    if file.metadata.precision != Metadata().precision:
        raise UsageError(f"{path} is already an {file.metadata.precision} engine. Give it to --loadEngine.")
    log.info("Finished parsing network model.")
    least, usual, most = build_profile(flags, file.graph, log)
    planned = plan_for(flags, file.graph, target.device, log)
    engine = Builder.of(EngineFile(with_ranges(file.graph, least, most)), target, usual).tune(planned.plan)
    attach_evidence(engine, planned.evidence)
    return engine
