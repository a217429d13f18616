"""Writes an engine as a model for TensorRT, with the trtexec line that builds it."""

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from halfstep.arguments.engines import Source
from halfstep.export.tensorrt.decompose import decompose
from halfstep.export.tensorrt.files import layer_precisions, precision_flags, shape_flags, with_parts, write_plain_model
from halfstep.export.tensorrt.graphs import exported_graph
from halfstep.export.tensorrt.opset import OLD_OPSET, valid_at_oldest_opset, with_ranks
from halfstep.files import check_unnamed, write_text
from halfstep.findings import Finding
from halfstep.ir.default_inputs import without_stray_defaults
from halfstep.ir.graph import Graph, Node
from halfstep.overwrites import FilePath
from halfstep.quantize.formats.narrow_models import is_quantised
from halfstep.quantize.formats.table import HALVES
from halfstep.quantize.plan import Plan
from halfstep.quantize.plan_reader import plan_from_json
from halfstep.results import ExportResult
from halfstep.runtime.file import EngineFile
from halfstep.tasks.raw_input import folded_task, with_raw_input, without_raw_input
from halfstep.tensorrt.ranges.files import cache_text
from halfstep.tensorrt.ranges.plans import ranges_of


def export_model(source: Source, output: FilePath, cache: str | None, *, cache_is_named: bool) -> ExportResult:
    """With a `cache` the model is float, and without one it has Q/DQ nodes."""
    format = "qdq" if cache is None else "cache"
    metadata = source.file.metadata
    plan = plan_from_json(metadata.plan) if metadata.plan else Plan("fp32", {})
    graph = exported_graph(source.name, without_raw_input(source.file).graph, plan, format)
    if metadata.raw_input:
        raw = with_raw_input(EngineFile(graph), folded_task(source.file), casts_first=True)
        tensors = {raw.metadata.raw_input.get(name, name): encoding for name, encoding in plan.tensors.items()}
        graph, plan = raw.graph, replace(plan, tensors=tensors)
    precisions = layer_precisions(graph, plan)
    graph, parts = decompose(with_ranks(without_stray_defaults(graph), metadata.shapes))
    precisions = with_parts(precisions, parts)
    flags = [f"--onnx={os.fspath(output)}", *shape_flags(graph, metadata.shapes)]
    if is_quantised(graph):
        flags += ["--int8", *(f"--{half}" for half in HALVES if half in precisions.values())]
    else:
        flags += precision_flags(precisions if set(precisions.values()) != {"fp32"} else {})
    graph, obstacles = valid_at_oldest_opset(graph, source.name)
    scales = cache_text(ranges_of(plan)) if cache else ""
    if cache and not cache_is_named:
        check_unnamed(cache, scales.encode(), f"Add --calib-cache {cache} to replace it, or name another file.")
    write_plain_model(graph, output)
    if cache:
        write_text(cache, scales)
        flags.append(f"--calib={cache}")
    return ExportResult(
        format=format,
        output=os.fspath(output),
        calib_cache=cache,
        opset=graph.opsets[""],
        command=shlex.join(["trtexec", *flags]),
        layer_precisions=precisions,
        findings=tuple(_findings(graph, set(precisions.values()), obstacles)),
    )


def _findings(graph: Graph, precisions: set[str], obstacles: Sequence[Node]) -> Iterator[Finding]:
    if graph.opsets[""] > OLD_OPSET:
        ops = ", ".join(dict.fromkeys(node.op for node in obstacles))
        cause = f"its {ops} nodes" if obstacles else "its types"
        yield Finding(
            "newer-opset",
            f"The model is at opset {graph.opsets['']}, as {cause} cannot be written at opset {OLD_OPSET}.",
            "Use TensorRT 10 or later.",
            tuple(node.name for node in obstacles),
        )
    if halves := " and ".join(half.upper() for half in HALVES if half in precisions):
        yield Finding(
            "halves-by-flag",
            f"The {halves} layers are FP32 in the file, and only the trtexec flags narrow them.",
            "TensorRT 11 has no such flags, and will run those layers in FP32.",
        )
