"""Writes an engine as a model for TensorRT, with the trtexec line that builds it."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from halfstep.arguments.engines import Source
from halfstep.errors import OutputError
from halfstep.export.tensorrt.decompose import decompose
from halfstep.export.tensorrt.graphs import exported_graph
from halfstep.export.tensorrt.opset import OLD_OPSET, plain_model, valid_at_oldest_opset, with_ranks
from halfstep.files import atomic_write, check_unnamed, write_text
from halfstep.findings import Finding
from halfstep.ir.default_inputs import without_stray_defaults
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.nibbles import NIBBLE_TYPES
from halfstep.ir.onnx.wire import write_model
from halfstep.lowering.flow.open_bodies import bodies_of, throughout
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import default_shapes
from halfstep.overwrites import FilePath
from halfstep.quantize.formats.table import FORMATS, HALVES, is_quantised
from halfstep.quantize.plan import Plan
from halfstep.quantize.plan_reader import plan_from_json
from halfstep.results import ExportResult
from halfstep.runtime.file import EngineFile
from halfstep.tasks.raw_input import folded_task, with_raw_input, without_raw_input
from halfstep.tensorrt.ranges.files import cache_text
from halfstep.tensorrt.ranges.plans import ranges_of

_MOST_BYTES = 2**31 - 2**24


def export_model(source: Source, output: FilePath, cache: str | None, *, cache_is_named: bool) -> ExportResult:
    """With a `cache` the model is float, and without one it has Q/DQ nodes."""
    format = "qdq" if cache is None else "cache"
    metadata = source.file.metadata
    plan = plan_from_json(metadata.plan) if metadata.plan else Plan("fp32", {})
    graph = without_raw_input(source.file).graph
    graph = throughout(graph, partial(exported_graph, source.name, plan=plan, format=format))
    if metadata.raw_input:
        raw = with_raw_input(EngineFile(graph), folded_task(source.file), casts_first=True)
        tensors = {raw.metadata.raw_input.get(name, name): encoding for name, encoding in plan.tensors.items()}
        graph, plan = raw.graph, replace(plan, tensors=tensors)
    opened = bodies_of(graph).graph_of(graph)
    precisions = _layer_precisions(opened, plan)
    bodies = bodies_of(ranked := with_ranks(without_stray_defaults(graph), metadata.shapes))
    decomposed, parts = decompose(bodies.graph_of(ranked))
    graph, precisions = bodies.closed(decomposed), _with_parts(precisions, parts)
    flags = [f"--onnx={os.fspath(output)}", *_shape_flags(graph, metadata.shapes)]
    if is_quantised(opened):
        flags += ["--int8", *(f"--{half}" for half in HALVES if half in precisions.values())]
    else:
        flags += _precision_flags(precisions if set(precisions.values()) != {"fp32"} else {})
    if any(value.dtype in NIBBLE_TYPES for value in graph.constants.values()):
        flags += (flag for flag in ("--int4", *["--fp16"] * (plan.storage == "fp16")) if flag not in flags)
    graph, obstacles = valid_at_oldest_opset(graph, source.name)
    scales = cache_text(ranges_of(plan)) if cache else ""
    if cache and not cache_is_named:
        check_unnamed(cache, scales.encode(), f"Add --calib-cache {cache} to replace it, or name another file.")
    _write_plain_model(graph, output)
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


def _write_plain_model(graph: Graph, path: FilePath) -> None:
    if sum(value.nbytes for value in graph.constants.values()) > _MOST_BYTES:
        raise OutputError(f"Cannot write {path}: its float weights exceed the 2 GB of one ONNX file. Split the model.")
    with atomic_write(path) as file:
        write_model(file, *plain_model(graph))


def _shape_flags(graph: Graph, tuned: Mapping[str, Shape]) -> Iterator[str]:
    """TensorRT needs limits, so a dimension that has none is held at the size that was tuned for."""
    usual = default_shapes(graph, tuned)
    profiles: dict[str, tuple[Shape, Shape, Shape]] = {}
    for spec in graph.inputs:
        if spec.value_range:
            profiles[spec.name] = spec.value_range
        elif spec.name in usual and (shape := usual[spec.name]) != spec.shape:
            profiles[spec.name] = spec.min_shape or shape, shape, spec.max_shape or shape
    for place, flag in enumerate(("minShapes", "optShapes", "maxShapes") if profiles else ()):
        yield f"--{flag}=" + ",".join(f"{name}:{format_shape(each[place])}" for name, each in profiles.items())


def _layer_precisions(graph: Graph, plan: Plan) -> dict[str, str]:
    """Of the convolutions and GEMMs, and of whatever the user set. TensorRT fuses the rest into those."""
    precisions = {}
    for node in graph.nodes:
        decision = plan.nodes.get(node.name)
        if decision and (op_of(node).has_weights or "layer pattern" in decision.reason):
            is_widened = decision.block and decision.precision == "int8"
            precision = FORMATS.get(plan.storage if is_widened else decision.precision)
            if precision and precision.tensorrt_type:
                precisions[node.name] = precision.tensorrt_type
    return precisions


def _with_parts(precisions: Mapping[str, str], parts: Mapping[Node, Sequence[str]]) -> dict[str, str]:
    """A decomposed node's parts have its precision. A norm's are FP32 beside FP16 layers, or its squares overflow."""
    extended = dict(precisions)
    for node, names in parts.items():
        if node.op == "LayerNormalization" and "fp16" in precisions.values():
            extended |= dict.fromkeys(names, "fp32")
        elif node.name in precisions:
            extended |= dict.fromkeys(names, precisions[node.name])
    return extended


def _precision_flags(precisions: Mapping[str, str]) -> Iterator[str]:
    """A flag cannot hold a comma in a name, but its one wildcard can stand for it."""
    if not precisions:
        return
    yield from (f"--{name}" for name, each in FORMATS.items() if each.is_narrow and name in precisions.values())
    # INT4 is a type of weights alone, which no layer computes in.
    if not (precisions := {name: each for name, each in precisions.items() if each != "int4"}):
        return
    yield "--precisionConstraints=prefer"
    patterns = (f"{name.split(',')[0]}*{name.split(',')[-1]}" if "," in name else name for name in precisions)
    yield "--layerPrecisions=" + ",".join(map(":".join, zip(patterns, precisions.values(), strict=True)))
