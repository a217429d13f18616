"""Sets the precision of some layers in a plan or in a narrow engine, and keeps every other decision."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from halfstep.build.float_form import float_form
from halfstep.errors import UsageError
from halfstep.ir.graph import Graph
from halfstep.lowering.flow.open_bodies import bodies_of, throughout
from halfstep.ops.op import Role
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.formats.blocked import Blocked, stored_roundings
from halfstep.quantize.formats.table import format_named, format_of
from halfstep.quantize.plan import AS_IT_IS, Decision, Plan
from halfstep.quantize.plan_migration import migrated
from halfstep.quantize.planning.planner import match_overrides
from halfstep.quantize.planning.structure import Layer, Structure
from halfstep.runtime.file import EngineFile, Metadata
from halfstep.runtime.findings import FROM_THE_MODEL, lasting_evidence


def amended_plan(plan: Plan, model: Graph, overrides: Mapping[str, str]) -> Plan:
    structure, plan = Structure(model, plan.tensors), migrated(plan, model)
    nodes = dict(plan.nodes)
    for layer, pattern in _with_shared_tables(structure, plan, overrides).items():
        # A plan that lacks the layer is refused when it is applied.
        wanted, present = overrides[pattern], plan.nodes.get(layer.anchor.name)
        if not present or present.precision == wanted:
            continue
        reason = f"set by the layer pattern {pattern!r}" if wanted != plan.precision else ""
        if _stays_in_blocks(present, wanted):
            nodes |= {node.name: replace(nodes[node.name], precision=wanted, reason=reason) for node in layer.nodes}
        elif _changes(structure, layer, present, wanted, pattern):
            nodes |= {node.name: Decision(wanted, reason) for node in layer.nodes}
    changed = {name for name, decision in plan.nodes.items() if nodes[name] != decision}
    corrections = {name: vector for name, vector in plan.corrections.items() if name not in changed}
    flips = {name: bits for name, bits in plan.flips.items() if name not in changed}
    return replace(plan, nodes=nodes, corrections=corrections, flips=flips)


def _stays_in_blocks(present: Decision, wanted: str) -> bool:
    return all(isinstance(format_of(each), Blocked) for each in (present, replace(present, precision=wanted)))


def _with_shared_tables(structure: Structure, plan: Plan, overrides: Mapping[str, str]) -> dict[Layer, str]:
    """The pattern for each layer. A table in blocks follows the head that shares it, and so is still stored once."""
    patterns = match_overrides(structure, overrides)
    for layer, pattern in list(patterns.items()):
        present = plan.nodes.get(layer.anchor.name)
        if present and _stays_in_blocks(present, overrides[pattern]) and layer.anchor in structure.matrices:
            for lookup in structure.matrices[layer.anchor].lookups:
                patterns.setdefault(structure.layer_of[lookup], pattern)
    return patterns


def amended_engine(file: EngineFile, plan: Plan, overrides: Mapping[str, str]) -> EngineFile:
    """`plan` is the engine's. The new one is still a plan for the original model, and keeps its digest."""
    model, metadata = float_form(file.graph, plan), file.metadata
    plan = replace(plan, rounded=stored_roundings(file.graph, plan))
    new = amended_plan(plan, model, overrides)
    for name, decision in new.nodes.items():
        if decision.block and decision != plan.nodes[name]:
            raise UsageError(f"Making {name!r} {decision.precision} takes its weights as they were. {FROM_THE_MODEL}")
    graph = _with_stored_constants(apply_plan(model, new), apply_plan(model, plan), file.graph)
    rounded = [
        node.name
        for node, role in Structure(model).roles.items()
        if role in (Role.WEIGHTED, Role.EMBEDDING) and (before := plan.nodes.get(node.name))
        if format_named(before.precision).is_narrow and new.nodes[node.name].precision != before.precision
    ]
    return EngineFile(
        graph,
        Metadata(
            precision=metadata.precision,
            plan=new.to_json(),
            reasons=new.reasons,
            shapes=metadata.shapes,
            task=metadata.task,
            evidence=lasting_evidence(metadata, rounded),
        ),
    )


def _changes(structure: Structure, layer: Layer, present: Decision, wanted: str, pattern: str) -> bool:
    """False for a layer that has no such form, as it would stay float in any build."""
    format, refusal = format_named(wanted), f"The layer pattern {pattern!r} cannot make {layer.anchor.name!r} {wanted}"
    if present.precision == AS_IT_IS:
        if present.reason:
            raise UsageError(f"{refusal}: {present.reason}. Start from the float model.")
        return False
    if format.has_scales and layer.role is Role.WEIGHTED and not format.why_no_form(structure, layer):
        raise UsageError(
            f"{refusal}, as that takes {'calibration' if format.needs_calibration else 'a new plan'}. "
            "Build from the original model, "
            "with this --layer-precision, the engine's --precision and --calib, and without --plan."
        )
    if layer.role is Role.EMBEDDING and format.why_weights_stay_float(
        structure.graph.constants[layer.anchor.inputs[0]]
    ):
        return False
    return not format.has_scales


def _with_stored_constants(graph: Graph, rewritten: Graph, stored: Graph) -> Graph:
    """Rounding weights a second time need not give the same bytes, so the layers that stay get their own back.

    `rewritten` is the stored graph as its own plan writes it from the float form, and `graph` as the new plan does.
    """
    rewritten, stored = (bodies_of(each).graph_of(each) for each in (rewritten, stored))
    if _outline(rewritten) != _outline(stored):
        raise UsageError(f"This engine's layers cannot be taken apart to change their precision. {FROM_THE_MODEL}")
    values = {
        name: stored.constants[own]
        for node, original in zip(rewritten.nodes, stored.nodes, strict=True)
        for name, own in zip(node.inputs, original.inputs, strict=True)
        if name in rewritten.constants
    }

    def restored(opened: Graph) -> Graph:
        kept = {
            name: values[name]
            for name, value in opened.constants.items()
            if name in values and _is_same(value, rewritten.constants[name])
        }
        return replace(opened, constants={**opened.constants, **kept})

    return throughout(graph, restored)


def _outline(graph: Graph) -> list[object]:
    """Each node's operator, with the type and shape of its constants and the places of its other inputs."""
    sources: dict[str, object] = {spec.name: spec.name for spec in graph.inputs}
    sources |= {name: (value.dtype, value.shape) for name, value in graph.constants.items()}
    sources |= {name: (at, node.outputs.index(name)) for at, node in enumerate(graph.nodes) for name in node.outputs}
    return [(node.op, [sources.get(name) for name in node.inputs if name]) for node in graph.nodes]


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    return a is b or ((a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes())
