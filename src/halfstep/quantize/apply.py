"""Writes a plan into a graph, so that every rounding point is an ordinary ONNX node.

A plan may have been edited, or made for another model, so it is first checked against the graph.
"""

import hashlib
from dataclasses import replace

import numpy as np

from halfstep.errors import UsageError
from halfstep.ir.graph import Graph
from halfstep.ir.writer import GraphWriter
from halfstep.lowering.flow.open_bodies import bodies_of
from halfstep.ops.op import Role
from halfstep.ops.operators import op_of
from halfstep.quantize.formats.base import Rewrite
from halfstep.quantize.formats.table import FORMATS, format_of
from halfstep.quantize.gains import expecting_gains, write_gains
from halfstep.quantize.plan import Plan, did_you_mean
from halfstep.quantize.plan_migration import enters_bodies, migrated
from halfstep.quantize.planning.placement import place_rounding
from halfstep.quantize.planning.structure import Structure, role_of

_REMAKE = "Make the plan again from this model."


def apply_plan(graph: Graph, plan: Plan) -> Graph:
    """The user's nodes and tensors keep their names; readers are pointed at rounded copies."""
    structure, plan = Structure(expecting_gains(graph, plan.gains), plan.tensors), migrated(plan, graph)
    check_fit(structure, plan)
    scaled = plan.tensors.keys() | plan.channels.keys()
    placement = place_rounding(structure, plan.nodes, scaled.__contains__, plan.storage)
    rewrite = Rewrite(structure, plan, placement, GraphWriter(structure.graph), FORMATS)
    for node in structure.graph.nodes:
        format_of(plan.nodes[node.name]).write_node(rewrite, node)
        if node.outputs and (gains := plan.gains.get(node.outputs[0])):
            write_gains(rewrite.writer, gains)
    return structure.bodies.closed(rewrite.writer.finish())


def check_fit(structure: Structure, plan: Plan) -> None:
    graph = structure.graph
    nodes = [node.name for node in graph.nodes]
    tensors = [*(spec.name for spec in graph.inputs), *graph.producers]
    _check_known("node", [*plan.nodes, *plan.corrections, *plan.flips], nodes)
    _check_known("tensor", [*plan.tensors, *plan.channels, *plan.smoothing, *plan.fp8_scales], tensors)
    for name in nodes:
        if name not in plan.nodes:
            raise UsageError(f"The plan gives no precision for the node {name!r}. {_REMAKE}")
    if (plan.gains or plan.flips) and plan.scheme != "tensorrt":
        raise UsageError(f'Only a plan of the scheme "tensorrt" can have "gains" or "flips". {_REMAKE}')
    for tensor, encoding in plan.channels.items():
        layers = [structure.weighted[node] for node in graph.consumers.get(tensor, []) if node in structure.weighted]
        if (len(encoding.scales), encoding.axis) not in [(each.input_channels, each.channel_axis) for each in layers]:
            raise UsageError(f"The plan's channel scales for {tensor!r} fit no weighted layer that reads it. {_REMAKE}")
    for node, role in structure.roles.items():
        decision, problem = plan.nodes[node.name], ""
        format = format_of(decision)
        if layer := structure.weighted.get(node):
            problem = format.why_plan_misfits(layer, plan) or format.why_recurrence_stays_float(layer)
        elif role is Role.EMBEDDING:
            problem = format.why_lookup_misfits(graph.constants[node.inputs[0]], decision)
        if problem:
            raise UsageError(
                f"The plan puts {node.name!r} in {decision.precision}, but {problem}. Mend that, or make the node fp32."
            )


def tied_to_weights(plan: Plan, graph: Graph) -> Plan:
    """The plan with the digest of these weights, if it has scales. Scales that were found for others are refused."""
    if not plan.has_scales:
        return plan
    planned = bodies_of(graph).graph_of(graph) if enters_bodies(plan, graph) else graph
    digest = _digest_weights(planned)
    # The first release's digests lack the weights of recurrent layers.
    if migrated(plan, graph).weights not in (None, digest) and plan.weights != _digest_weights(
        planned, recurrent=False
    ):
        raise UsageError(
            "The plan's scales were found for other weights than this model's, and may clip or blur its values. "
            'Make the plan again from this model with --calib, or delete its "weights" entry to use it anyway.'
        )
    return replace(plan, weights=digest)


def _digest_weights(graph: Graph, recurrent: bool = True) -> str:
    """Other tables are left out: the last bits of folded sines and cosines can differ between machines."""
    weights: dict[str, np.ndarray] = {}
    for node in graph.nodes:
        is_learned = role_of(graph, node) in (Role.WEIGHTED, Role.EMBEDDING)
        is_learned &= recurrent or not op_of(node).has_recurrent_weights
        for name in node.inputs:
            value = graph.constants.get(name)
            if value is not None and value.dtype.kind == "f" and (is_learned or value.squeeze().ndim < 2):
                weights[name] = value
    digest = hashlib.sha256()
    for value in weights.values():
        digest.update(np.ascontiguousarray(value).data)
    return f"sha256:{digest.hexdigest()}"


def _check_known(kind: str, names: list[str], known: list[str]) -> None:
    if unknown := sorted(set(names).difference(known)):
        advice = did_you_mean(unknown[0], known) or f" {_REMAKE}"
        raise UsageError(f"The plan names the {kind} {unknown[0]!r}, which the model does not have.{advice}")
