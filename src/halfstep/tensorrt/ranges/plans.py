"""INT8 plans and engines from ranges that were found elsewhere."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from halfstep import progress
from halfstep.arguments.checks import parse_layer_precision
from halfstep.arguments.options import BuildOptions
from halfstep.build.pipeline import Builder
from halfstep.data.dataset import Dataset
from halfstep.errors import DataError, UsageError
from halfstep.ir.graph import Graph
from halfstep.ops.op import Role
from halfstep.ops.operators import op_of
from halfstep.quantize.calibration.statistics import Statistics, TensorStatistics
from halfstep.quantize.formats.table import is_quantised
from halfstep.quantize.plan import Encoding, Plan, as_vector
from halfstep.quantize.planning.planner import make_plan
from halfstep.quantize.planning.structure import Structure
from halfstep.runtime.engine import Engine
from halfstep.runtime.findings import IMPORTED, INVENTED
from halfstep.runtime.introspect import attach_evidence
from halfstep.tensorrt.ranges.files import LEVELS, Ranges, given_ranges, read_ranges

_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")


def gather_ranges(options: BuildOptions) -> Ranges | None:
    """`ranges` come before the cache's."""
    cache, ranges = options["calib_cache"], options["ranges"]
    if cache is None and ranges is None:
        return None
    option = "`ranges`" if cache is None else "--calib-cache"
    clashes = {
        "--plan": options["plan"] is not None,
        "--calib": cache and options["calib"] is not None,
        "--scheme": options["scheme"] == "halfstep",
    }
    if clash := next((name for name, given in clashes.items() if given), None):
        raise UsageError(f"{option} gives symmetric per-tensor scales, which {clash} would replace. Give one of them.")
    if "int8" not in (options["precision"], *parse_layer_precision(options["layer_precision"]).values()):
        raise UsageError(f"{option} holds INT8 ranges, and nothing is INT8. Add --precision int8.")
    if cache is None:
        return given_ranges(ranges or {})
    return read_ranges(cache) if ranges is None else read_ranges(cache).overridden(given_ranges(ranges))


def build_with_ranges(builder: Builder, precision: str, ranges: Ranges, dataset: Dataset | None) -> Engine:
    statistics = None if dataset is None else builder.calibrate(dataset)
    with progress.step(f"Planning {precision}"):
        planned = plan_with_ranges(
            builder.graph,
            ranges,
            precision,
            builder.overrides,
            otherwise=builder.target.backend.widest,
            statistics=statistics,
            calibrator=builder.options["calibrator"],
        )
    engine = builder.build(planned.plan)
    attach_evidence(engine, planned.evidence)
    return engine


@dataclass(frozen=True)
class RangedPlan:
    plan: Plan
    evidence: dict[str, object]
    """To be stored in the engine."""


def plan_with_ranges(
    graph: Graph,
    ranges: Ranges,
    precision: str = "int8",
    overrides: Mapping[str, str] | None = None,
    *,
    otherwise: str = "fp32",
    statistics: Statistics | None = None,
    calibrator: str | None = None,
) -> RangedPlan:
    """The ranges are used as they are, and come before `statistics`. GEMMs that cannot be INT8 are `otherwise`."""
    if is_quantised(graph):
        raise UsageError(f"The model has its own Q/DQ scales, so {ranges.source} cannot be used. Leave it out.")
    structure, matched = Structure(graph), _matched(graph, ranges)
    scales = _through_added_reshapes(graph, {name: scale for name, scale in matched.items() if 0 < scale < np.inf})
    observed = dict(statistics.tensors if statistics else {})
    observed |= {name: TensorStatistics(-LEVELS * float(each), LEVELS * float(each)) for name, each in scales.items()}
    reasons = {
        node.name: f"there is no usable range for its input {layer.source!r} in {ranges.short_source}"
        for node, layer in structure.weighted.items()
        if layer.source not in observed
    }
    if precision == "int8" and structure.weighted and len(reasons) == len(structure.weighted):
        raise DataError(
            f"{ranges.source} matches {len(matched)} of the model's tensors, but none that a convolution or linear "
            "layer reads, so nothing could run in INT8. Use ranges made from this model, or calibrate with --calib."
        )
    attention = {layer.anchor.name: "attention stays float" for layer in structure.layers if layer.role is Role.PRODUCT}
    widened = {} if otherwise == "fp32" or precision != "int8" else dict.fromkeys(reasons | attention, otherwise)
    plan = make_plan(graph, precision, Statistics(observed), calibrator, "tensorrt", widened | dict(overrides or {}))
    nodes = dict(plan.nodes)
    for layer in structure.layers:
        reason, decided = (reasons | attention).get(name := layer.anchor.name), nodes[layer.anchor.name].reason
        if reason and (decided.startswith("calibration") or (name in widened and repr(name) in decided)):
            nodes |= {node.name: replace(nodes[node.name], reason=reason) for node in layer.nodes}
    exact = {name: Encoding(as_vector(np.array([scales[name]]))[0], 0) for name in plan.tensors if name in scales}
    report = {
        "source": ranges.short_source,
        "entries": len(ranges.scales),
        "matched": len(matched),
        "layers": len(structure.weighted),
        "float_layers": [name for name in reasons if nodes[name].precision != "int8"],
    }
    found_by = plan.calibrator if statistics else ranges.calibrator
    plan = replace(plan, nodes=nodes, tensors={**plan.tensors, **exact}, calibrator=found_by)
    return RangedPlan(plan, {IMPORTED: report})


def plan_with_invented_ranges(graph: Graph, overrides: Mapping[str, str], otherwise: str) -> RangedPlan:
    """What trtexec assumes when it has no cache: 2 for inputs and pooled tensors, and 4 for the others."""
    limits = {name: 2 if node.op in _POOLS else 4 for name, node in graph.producers.items()}
    for spec in graph.inputs:
        limits[spec.name] = 4 if any(node.op == "Concat" for node in graph.consumers.get(spec.name, ())) else 2
    ranges = Ranges("the invented ranges", {name: np.float32(limit / LEVELS) for name, limit in limits.items()})
    plan = plan_with_ranges(graph, ranges, overrides=overrides, otherwise=otherwise).plan
    return RangedPlan(plan, {INVENTED: True} if plan.tensors else {})


def ranges_of(plan: Plan) -> Ranges:
    scales = {name: np.float32(encoding.scale) for name, encoding in plan.tensors.items()}
    return Ranges("the plan", scales, calibrator=plan.calibrator)


def _matched(graph: Graph, ranges: Ranges) -> dict[str, np.float32]:
    """TensorFlow's names may have or lack the suffix of a node's first output."""
    tensors = [*(spec.name for spec in graph.inputs), *graph.producers]
    matched = {}
    for tensor in tensors:
        spellings = (tensor, f"{tensor}:0", tensor.removesuffix(":0"))
        if (found := next((name for name in spellings if name in ranges.scales), None)) is not None:
            matched[tensor] = ranges.scales[found]
    if not matched:
        raise DataError(
            f"None of the {len(ranges.scales)} tensors in {ranges.source} matches the model: it names "
            f"{_some(list(ranges.scales))}, and the model has {_some(tensors)}. Use ranges made from this export of "
            "the model, or calibrate with --calib."
        )
    return matched


def _through_added_reshapes(graph: Graph, scales: dict[str, np.float32]) -> dict[str, np.float32]:
    """No cache can name a tensor that an importer made, but a reshaped tensor keeps its range."""
    for node in graph.nodes:
        if op_of(node).rearranges and node.origins is not None and node.inputs[0] in scales:
            scales.setdefault(node.outputs[0], scales[node.inputs[0]])
    return scales


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (" and more" if len(names) > 3 else "")
