"""One run of trtexec, from its flags to its last export."""

import json
import math
from collections.abc import Mapping

from halfstep.arguments.checks import claim_output
from halfstep.backends.cuda.tensors import has_torch
from halfstep.backends.dla.options import DEVICE as DLA
from halfstep.backends.overflow import overflow_ignored
from halfstep.errors import Fp16OverflowError
from halfstep.files import write_text
from halfstep.ir.graph import Feed, Shape
from halfstep.overwrites import note_read
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import describe_layers, file_of
from halfstep.runtime.target import Target
from halfstep.tensorrt.timings import PERCENTILES, Summary
from halfstep.tensorrt.trtexec import exports
from halfstep.tensorrt.trtexec.accuracy import AccuracyCheck
from halfstep.tensorrt.trtexec.engines import MODEL_FLAGS, model_flag, obtain_engine, permitted, target_for
from halfstep.tensorrt.trtexec.flags import Flags, check_flags
from halfstep.tensorrt.trtexec.inputs import by_input, make_feed, run_shapes, runs_batch
from halfstep.tensorrt.trtexec.log import Log
from halfstep.tensorrt.trtexec.timing import Schedule, log_summary, log_trace, time_queries

_READ = (*MODEL_FLAGS, "model", "calib", "refitFromOnnx")
_WRITTEN = ("saveEngine", "timingCacheFile", "exportTimes", "exportProfile", "exportLayerInfo", "exportOutput", "json")
_STOPS_AFTER_BUILD = ("buildOnly", "skipInference", "buildDLAStandalone")


class Session:
    """Making a session checks every flag, before any long work."""

    def __init__(self, flags: Flags, log: Log) -> None:
        self._flags, self._log = flags, log
        _check_outputs(flags)
        self._model = model_flag(flags)
        self._schedule = Schedule.of(flags)
        self._percentiles = flags.percentiles(PERCENTILES)
        self._group = flags.count("avgRuns", 10, least=1)
        verbosity = "nvtxMode" if "nvtxMode" in flags else "profilingVerbosity"  # Its name before 8.2.
        levels = ("layer_names_only", "none", "default", "detailed", "verbose")
        self._detailed = flags.choice(verbosity, *levels) in ("detailed", "verbose")
        flags.shapes("shapes")
        self._infers = not any(name in flags for name in _STOPS_AFTER_BUILD)
        self._accuracy = AccuracyCheck(flags, self._infers)
        check_flags(flags, log)
        self._target = target_for(flags, log)

    def run(self) -> tuple[Engine, dict[str, Shape], Summary | None]:
        """The engine, the shapes that it ran on, and its times if it was timed."""
        flags, log = self._flags, self._log
        self._log_options()
        engine = obtain_engine(flags, self._target, log)
        file = file_of(engine)
        if self._model == "loadEngine":
            log.info(f"Engine precision: {engine.precision.upper()}")
        shapes = run_shapes(flags, file.graph, file.metadata.shapes, log)
        self._report_layers(engine, shapes)
        return engine, shapes, self._infer(engine, shapes)

    def _infer(self, engine: Engine, shapes: Mapping[str, Shape]) -> Summary | None:
        flags, log = self._flags, self._log
        if not self._infers:
            log.info("Skipped inference phase since --skipInference is added.")
            return None
        feed = make_feed(flags.reference_pairs()[0], file_of(engine), shapes, log)
        outputs = self._first_outputs(engine, feed)
        dumps = exports.raw_bindings(feed, outputs) if "dumpRawBindingsToFile" in flags else {}
        for role, arrays in (("Input", feed), ("Output", outputs)):
            for name, value in arrays.items():
                size, kind = exports.dimensions(value), exports.type_name(value)
                log.info(f"{role} binding for {name} with dimensions {size} and type {kind} is created.")
        log.info("Starting inference")
        summary = None
        if self._target.device == DLA:
            message = "The DLA is simulated on the CPU, so no speed, times or profile are reported."
            log.warn("not-timed", message, "`halfstep eval` and `halfstep diff` show what it does to accuracy.")
        else:
            summary = self._time(engine, feed, shapes)
            self._report_profile(engine, feed)
        self._report_outputs(outputs)
        exports.write_raw_bindings(log, dumps)
        self._accuracy.run(engine, shapes, log)
        return summary

    def _first_outputs(self, engine: Engine, feed: Feed) -> Feed:
        """Random inputs are only for timing, so an overflow on them is no failure."""
        try:
            return engine.run(feed)
        except Fp16OverflowError as error:
            if by_input("loadInputs", self._flags.pairs("loadInputs"), file_of(engine).graph).keys() >= feed.keys():
                raise
            message = f"On the random inputs the times hold, but the outputs do not. {error}"
            self._log.warn("overflow-on-random-inputs", message, "Give real inputs with --loadInputs.")
        with overflow_ignored():
            return engine.run(feed)

    def _log_options(self) -> None:
        flags, schedule = self._flags, self._schedule
        seconds = schedule.duration_ms / 1000 if math.isfinite(schedule.duration_ms) else -1
        self._log.info(
            "This is Halfstep, not TensorRT: its times say nothing of TensorRT's.",
            "=== Model Options ===",
            f"Format: {MODEL_FLAGS[self._model]}",
            f"Model: {flags.text(self._model) if self._model != 'loadEngine' else ''}",
            "=== Build Options ===",
            f"Precision: {'+'.join(['fp32', *permitted(flags)]).upper()}",
            f"Calibration: {flags.text('calib') or ''}",
            f"Save engine: {flags.text('saveEngine') or ''}",
            f"Load engine: {flags.text('loadEngine') or ''}",
            "=== Inference Options ===",
            f"Iterations: {schedule.iterations}",
            f"Duration: {seconds:g}s (+ {schedule.warm_up_ms:g}ms warm up)",
            f"Inference Streams: {schedule.streams}",
            "",
            "=== Device Information ===",
            f"Selected Device: {_device_name(self._target)}",
            "",
        )

    def _report_layers(self, engine: Engine, shapes: Mapping[str, Shape]) -> None:
        flags, log = self._flags, self._log
        if self._target.device == DLA:
            layers = describe_layers(engine, shapes)
            for place, on_dla in (("DLA", True), ("GPU", False)):
                log.info(f"---------- Layers Running on {place} ----------")
                log.info(*(f"[{place.title()}Layer] {each.name}" for each in layers if (each.backend == DLA) == on_dla))
        if not any(name in flags for name in ("verbose", "dumpLayerInfo", "exportLayerInfo")):
            return
        records = list(exports.layer_records(engine, shapes))
        if "verbose" in flags or "dumpLayerInfo" in flags:
            log.say("V" if "verbose" in flags else "I", "Engine Layer Information:")
            for record in records:
                log.bare(exports.layer_line(record))
        if path := flags.text("exportLayerInfo"):
            listed = records if self._detailed else [record["Name"] for record in records]
            bindings = [spec.name for spec in engine.inputs + engine.outputs]
            write_text(path, json.dumps({"Layers": listed, "Bindings": bindings}, indent=2) + "\n")

    def _time(self, engine: Engine, feed: Feed, shapes: Mapping[str, Shape]) -> Summary:
        flags, log, schedule = self._flags, self._log, self._schedule
        if (gpu := self._target.gpu) is None:
            log.info("No GPU ran: GPU Compute Time is the time of the whole call, and nothing is queued or copied.")
        elif not has_torch():
            log.info("Without PyTorch for CUDA, GPU Compute Time is the time of the whole call, with its copies.")
            gpu = None
        warm_ups, queries = time_queries(engine, feed, schedule, gpu)
        log_trace(log, queries, warm_ups, schedule, self._group)
        if path := flags.text("exportTimes"):
            exports.write_records(path, exports.time_records(queries))
        batch = max(flags.count("batch", 1), 1)
        implicit_batch = batch if self._model != "onnx" and runs_batch(batch, shapes) else 1
        return log_summary(log, queries, self._percentiles, schedule.streams, implicit_batch)

    def _report_profile(self, engine: Engine, feed: Feed) -> None:
        path = self._flags.text("exportProfile")
        if not path and "dumpProfile" not in self._flags:
            return
        records = exports.profile_records(engine, feed, self._schedule.iterations)
        if "dumpProfile" in self._flags:
            exports.log_profile(self._log, records)
        if path:
            exports.write_records(path, records)

    def _report_outputs(self, outputs: Feed) -> None:
        if "dumpOutput" in self._flags:
            exports.log_outputs(self._log, outputs)
        if path := self._flags.text("exportOutput"):
            exports.write_records(path, exports.output_records(outputs))


def _device_name(target: Target) -> str:
    if target.device == "cpu":
        return f"cpu with {target.thread_count} thread{'s' * (target.thread_count > 1)}"
    if target.gpu is None:
        return target.device
    from halfstep.backends.cuda import driver

    return f"{driver.open_gpu(target.gpu).name} ({target.device})"


def _check_outputs(flags: Flags) -> None:
    """Some inputs are read only after the build, which is too late to refuse."""
    listed = (each.pairs(name) for each in flags.reference_pairs() for name in ("loadInputs", "loadRefOutputs"))
    note_read(*filter(None, map(flags.text, _READ)), *(path for files in listed for path in files.values()))
    for name in _WRITTEN:
        if (name, flags.text(name)) != ("json", "-"):
            claim_output(flags.text(name), name)
