"""A batch above the DLA's limit runs in pieces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from halfstep.backends.base import Program
from halfstep.ir.graph import Graph, Shape
from halfstep.layers.kinds import Network
from halfstep.ops.batch_axes import trace_batch


@dataclass(frozen=True, eq=False)
class SplitNetwork(Network):
    batch: int
    pieces: dict[int, Network]
    """By their batch: a full piece, and then the remainder if there is one."""


def batch_of(graph: Graph, shapes: Mapping[str, Shape]) -> int:
    """The first size of the input that has most axes."""
    lead = max((shapes[spec.name] for spec in graph.inputs if spec.name in shapes), key=len, default=())
    return lead[0] if len(lead) > 1 else 1


def with_batch(shapes: Mapping[str, Shape], batch: int, size: int) -> dict[str, Shape]:
    return {name: (size, *shape[1:]) if shape[:1] == (batch,) else shape for name, shape in shapes.items()}


def keeps_samples_apart(graph: Graph, shapes: Mapping[str, Shape], batch: int) -> bool:
    """Whether pieces surely give the very results of the whole, which a scale taken from the whole batch prevents."""
    if any(node.op == "DynamicQuantizeLinear" for node in graph.nodes):
        return False
    axes = {name: 0 if shape[:1] == (batch,) else None for name, shape in shapes.items()}
    outputs = trace_batch(graph, shapes, axes, batch).outputs
    return outputs is not None and set(outputs.values()) == {0}


def are_rows_of(piece: Network, size: int, whole: Network, batch: int) -> bool:
    """Whether each output of the piece is so many rows of the whole's."""
    return all(
        not tensor.opaque and tensor.shape[:1] == (batch,) and piece.outputs[name].shape == (size, *tensor.shape[1:])
        for name, tensor in whole.outputs.items()
    )


def run_in_pieces(programs: Mapping[int, Program], batch: int, inputs: Sequence[Any]) -> dict[str, np.ndarray]:
    step, results = max(programs), []
    for start in range(0, batch, step):
        rows = [each[start : start + step] if np.shape(each)[:1] == (batch,) else each for each in inputs]
        results.append(programs[min(step, batch - start)].run(rows))
    return {name: np.concatenate([each[name] for each in results]) for name in results[0]}
