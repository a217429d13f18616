"""The tensors that Triton's clients see, and how the server may gather their requests."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfstep.arguments.engines import Source
from halfstep.errors import ModelError, UsageError
from halfstep.export.triton.joining import keeps_rows_apart, sample_shapes, shares_a_scale
from halfstep.findings import Finding
from halfstep.ir.graph import Graph, Shape, TensorSpec
from halfstep.ir.state import state_pairs
from halfstep.lowering.state.groups import StatePlan
from halfstep.ops.shapes import declared_shapes, default_shapes
from halfstep.runtime.synthetic_inputs import accepted_feed

DEFAULT_BATCH = 32
TYPES = {
    **{f"{sign}int{bits}": f"TYPE_{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"TYPE_FP{bits}" for bits in (16, 32, 64)},
    "bool": "TYPE_BOOL",
}
"""Those that NumPy passes by DLPack."""


@dataclass(frozen=True)
class Interface:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    max_batch: int
    """0 if the tensors have no batch axis that Triton can use."""
    streams: int = 0
    """How many sequences an instance holds at once, if the engine has state."""
    findings: tuple[Finding, ...] = ()


def interface_of(source: Source, max_batch: int | None) -> Interface:
    graph = source.file.graph
    plan = StatePlan(graph, (), appends_in_place=False) if state_pairs(graph) else None
    inputs, outputs = (plan.inputs, plan.outputs) if plan else (graph.inputs, graph.outputs)
    _check_tensors(source.name, inputs, outputs)
    shapes = default_shapes(graph, source.file.metadata.shapes)
    outputs = _with_shapes(source, outputs, shapes)
    if plan:
        streams = max_batch or DEFAULT_BATCH
        is_first = plan.tokens is not None and plan.tokens.batch_axis == 0
        firsts = {(spec.shape or (None,))[0] for spec in (*inputs, *plan.outputs)}
        is_gathered = is_first and len(firsts) == 1 and all(each == 1 or isinstance(each, str) for each in firsts)
        return Interface(inputs, outputs, streams if is_gathered else 0, streams)
    if obstacle := _obstacle_to_batching(graph, shapes):
        if max_batch is not None:
            raise UsageError(f"Requests to {source.name} cannot be joined, as {obstacle}. Leave out --max-batch.")
        finding = Finding(
            "requests-not-joined",
            f"Triton will run each request by itself, as {obstacle}.",
            "To serve several requests at once, add --instances.",
        )
        return Interface(inputs, outputs, 0, findings=(finding,))
    limit = min((spec.max_shape[0] for spec in inputs if spec.max_shape), default=None)
    if max_batch and limit and max_batch > limit:
        raise UsageError(
            f"{source.name} takes batches of up to {limit}. Lower --max-batch, or build with larger --max-shapes."
        )
    return Interface(inputs, outputs, max_batch or limit or DEFAULT_BATCH)


def _check_tensors(name: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
    if not inputs or not outputs:
        raise ModelError(f"Triton needs a model with an input and an output besides its state, which {name} lacks.")
    for spec in (*inputs, *outputs):
        if np.dtype(spec.dtype).name not in TYPES:
            raise ModelError(
                f"{spec.name!r} of {name} has type {spec.dtype}, which cannot be passed through Triton. "
                "Give the model inputs and outputs that are tensors of booleans, integers, FP16, FP32 or FP64."
            )
    if unranked := next((spec for spec in inputs if spec.shape is None), None):
        raise ModelError(f"Triton needs the rank of input {unranked.name!r}. Export the model with a shape for it.")


def _with_shapes(source: Source, outputs: Sequence[TensorSpec], shapes: dict[str, Shape]) -> tuple[TensorSpec, ...]:
    """What inference shows comes before what the model declares, which may be only the size that it was traced at."""
    inferred = declared_shapes(source.file.graph)
    if any(spec.shape is None and inferred.get(spec.name) is None for spec in outputs):
        _, results = accepted_feed(source.open(), shapes, seed=0)
        inferred = {name: inferred.get(name) or (None,) * np.ndim(value) for name, value in results.items()}

    def shape_of(spec: TensorSpec) -> tuple[int | str, ...]:
        if (known := inferred.get(spec.name)) is None:
            return spec.shape or ()
        declared = spec.shape if spec.shape and len(spec.shape) == len(known) else ("?",) * len(known)
        return tuple(theirs if ours is None else ours for ours, theirs in zip(known, declared, strict=True))

    return tuple(replace(spec, shape=shape_of(spec)) for spec in outputs)


def _obstacle_to_batching(graph: Graph, shapes: dict[str, Shape]) -> str | None:
    for spec in graph.inputs:
        if not spec.shape or not isinstance(spec.shape[0], str):
            return f"input {spec.name!r} has no free first axis"
        if spec.min_shape and spec.min_shape[0] > 1:
            return f"input {spec.name!r} takes no fewer than {spec.min_shape[0]} rows"
    if shares_a_scale(graph):
        return "the model takes a quantisation scale from the whole batch"
    if not keeps_rows_apart(graph, sample_shapes(shapes)):
        return "the shapes do not prove that each row of the outputs comes from one row of the inputs"
    return None
