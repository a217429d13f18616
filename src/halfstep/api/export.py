import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from halfstep.api.checks import FilePath, check_output
from halfstep.api.options import TargetOptions
from halfstep.api.raw_input import folded_task, with_raw_input, without_raw_input
from halfstep.api.sources import EngineLike, read_sources
from halfstep.compat.export.files import layer_precisions, precision_flags, shape_flags, write_plain_model
from halfstep.compat.export.graphs import float_graph, qdq_graph
from halfstep.compat.export.opset import OLD_OPSET, lower_opset
from halfstep.compat.export.rules import broken_rules
from halfstep.compat.range_files import write_cache
from halfstep.compat.range_plans import ranges_of
from halfstep.engine.file import EngineFile
from halfstep.errors import ModelError, UsageError, check_choice
from halfstep.findings import Finding
from halfstep.model.graph import Graph, Node
from halfstep.precision.narrow_models import is_quantised
from halfstep.precision.plan import HALVES, Plan
from halfstep.report.results import ExportResult

FORMATS = ("qdq", "cache")

_REBUILD = "Build it from the float model with --precision int8 --scheme tensorrt."


def export(
    engine: EngineLike, output: FilePath, *, format: str | None = None, calib_cache: FilePath | None = None
) -> ExportResult:
    """Write an engine for TensorRT: as a Q/DQ model (`qdq`), or as a float model and a calibration cache (`cache`)."""
    if format is not None:
        check_choice("--format", format, FORMATS)
    format = format or ("qdq" if calib_cache is None else "cache")
    if format == "qdq" and calib_cache is not None:
        raise UsageError("A Q/DQ model holds its own scales. Leave out --calib-cache, or use --format cache.")
    cache = None if format == "qdq" else os.fspath(calib_cache or Path(output).parent / f"{Path(output).stem}.cache")
    check_output(output, engine)
    check_output(cache, engine, output)
    (source,) = read_sources([engine], None, None, {}, TargetOptions)
    metadata = source.file.metadata
    plan = Plan.from_json(metadata.plan) if metadata.plan else Plan("fp32", {})
    graph = _exported_graph(source.name, without_raw_input(source.file).graph, plan, format)
    if metadata.raw_input:
        raw = with_raw_input(EngineFile(graph), folded_task(source.file), casts_first=True)
        tensors = {raw.metadata.raw_input.get(name, name): encoding for name, encoding in plan.tensors.items()}
        graph, plan = raw.graph, replace(plan, tensors=tensors)
    precisions = layer_precisions(graph, plan)
    flags = [f"--onnx={os.fspath(output)}", *shape_flags(graph, metadata.shapes)]
    if is_quantised(graph):
        flags += ["--int8", *(f"--{half}" for half in HALVES if half in precisions.values())]
    else:
        flags += precision_flags(precisions if set(precisions.values()) != {"fp32"} else {})
    graph, obstacles = lower_opset(graph)
    if cache:
        write_cache(ranges_of(plan), cache)
        flags.append(f"--calib={cache}")
    write_plain_model(graph, output)
    return ExportResult(
        format=format,
        output=os.fspath(output),
        calib_cache=cache,
        opset=graph.opsets[""],
        command=shlex.join(["trtexec", *flags]),
        layer_precisions=precisions,
        findings=tuple(_findings(graph, set(precisions.values()), obstacles)),
    )


def _exported_graph(name: str, graph: Graph, plan: Plan, format: str) -> Graph:
    if plan.fp8_scales:
        raise ModelError(
            f"{name} is an FP8 engine, which `export` cannot write. "
            "Build it in fp16, or in int8 with --scheme tensorrt."
        )
    if plan.scheme != "tensorrt" and any(decision.precision == "int8" for decision in plan.nodes.values()):
        raise ModelError(f"{name} has INT8 scales of kinds that TensorRT does not take. {_REBUILD}")
    if format == "cache":
        if not plan.tensors:
            raise ModelError(f"{name} has no calibrated INT8 scales to put in a cache. {_REBUILD}")
        return float_graph(graph)
    graph = qdq_graph(graph)
    if problem := next(broken_rules(graph), None):
        raise ModelError(f"TensorRT would refuse {name}: {problem}. {_REBUILD}")
    return graph


def _findings(graph: Graph, precisions: set[str], obstacles: Sequence[Node]) -> Iterator[Finding]:
    if obstacles:
        ops = ", ".join(dict.fromkeys(node.op for node in obstacles))
        yield Finding(
            "newer-opset",
            f"The model stays at opset {graph.opsets['']}, as its {ops} nodes cannot be written at opset {OLD_OPSET}.",
            "Use TensorRT 10 or later.",
            tuple(node.name for node in obstacles),
        )
    if halves := " and ".join(half.upper() for half in HALVES if half in precisions):
        yield Finding(
            "halves-by-flag",
            f"The {halves} layers are FP32 in the file, and only the trtexec flags narrow them.",
            "TensorRT 11 has no such flags, and will run those layers in FP32.",
        )
