"""What is known of a body's inputs before a model runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from halfstep.errors import ModelError
from halfstep.ir.graph import Graph, Node, TensorSpec
from halfstep.ir.onnx.bodies import closed_body, own_inputs
from halfstep.ir.onnx.nodes import describe
from halfstep.ir.onnx.proto import free_dimension, untyped
from halfstep.ops.types import PartialType

CONTROL_OPS = ("If", "Loop", "Scan")


def is_control(node: Node) -> bool:
    return node.op in CONTROL_OPS and not node.domain


def spec_of(name: str, known: PartialType | None) -> TensorSpec:
    if known is None:
        return untyped(name)
    sizes = (free_dimension(name, axis) if size is None else size for axis, size in enumerate(known.shape or ()))
    return TensorSpec(name, known.dtype, None if known.shape is None else tuple(sizes))


def typed_bodies(outer: Graph, node: Node, types: Mapping[str, PartialType]) -> dict[str, Graph]:
    """Each body as a graph that stands alone, by attribute. `types` are those of the outer tensors."""
    containers = {spec.name: spec for spec in outer.inputs if spec.onnx_type}
    bodies = {}
    for key in node.bodies:
        body = closed_body(outer, node, key, lambda name: containers.get(name) or spec_of(name, types.get(name)))
        _check_counts(node, len(own_inputs(node.attributes[key])), len(body.outputs))
        own = _own_types(node, [types.get(name) for name in node.inputs])
        specs = (spec_of(spec.name, known) for spec, known in zip(body.inputs, own, strict=False))
        bodies[key] = replace(body, inputs=(*specs, *body.inputs[len(own) :]))
    return bodies


def counter_shapes(loop: Node) -> list[tuple[int, ...]]:
    """Of the step's number and the condition, which a body may declare as vectors of one element."""
    return [(1,) * (len(value.type.tensor_type.shape.dim) == 1) for value in own_inputs(loop.attributes["body"])[:2]]


def scan_axes(scan: Node) -> Sequence[int]:
    return scan.attributes.get("scan_input_axes") or [0] * scan.attributes["num_scan_inputs"]


def _check_counts(node: Node, inputs: int, outputs: int) -> None:
    if node.op == "If":
        fits = inputs == 0 and outputs == len(node.outputs)
    elif node.op == "Loop":
        fits = inputs == len(node.inputs) and outputs == 1 + len(node.outputs) >= inputs - 1
    else:
        scanned = node.attributes["num_scan_inputs"]
        fits = 0 < scanned <= inputs == len(node.inputs) and outputs == len(node.outputs) >= inputs - scanned
        fits &= len(scan_axes(node)) == scanned
    if not fits:
        raise ModelError(
            f"Node {describe(node)} is not valid: a body with {inputs} inputs and {outputs} outputs does not fit its "
            f"{len(node.inputs)} inputs and {len(node.outputs)} outputs. Export the model again."
        )


def _own_types(node: Node, given: Sequence[PartialType | None]) -> list[PartialType | None]:
    """What a loop carries may change its shape from step to step, and even its rank."""
    if node.op == "If":
        return []
    if node.op == "Loop":
        counters = map(PartialType, (np.dtype(np.int64), np.dtype(np.bool_)), counter_shapes(node))
        return [*counters, *(known and PartialType(known.dtype, None) for known in given[2:])]
    states = len(given) - len(axes := scan_axes(node))
    carried = (known and PartialType(known.dtype, None) for known in given[:states])
    return [*carried, *map(_slice_of, given[states:], axes)]


def _slice_of(known: PartialType | None, axis: int) -> PartialType | None:
    if known is None or not known.shape:
        return known and PartialType(known.dtype, None)
    axis %= len(known.shape)
    return PartialType(known.dtype, known.shape[:axis] + known.shape[axis + 1 :])
