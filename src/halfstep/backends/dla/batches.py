"""A batch above the DLA's limit runs in pieces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from halfstep.backends.base import Program
from halfstep.layers.kinds import Network
from halfstep.model.graph import Graph, Node, Shape
from halfstep.model.shapes import Inferred, infer

_DEFAULT_AXES = dict.fromkeys(("Gather", "GatherElements", "ScatterElements", "Concat", "Split"), 0)
_DEFAULT_AXES |= dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "LayerNormalization"), -1)
_DEFAULT_AXES |= {"TopK": -1}
_RESHAPES = ("Reshape", "Flatten")
_TAKE_SIZES = ("Reshape", "Expand", "Resize", "Slice", "Tile")
_MAY_MIX = (
    *("If", "Loop", "Scan", "RNN", "GRU", "LSTM", "ReverseSequence", "GatherND", "ScatterND"),
    *("MeanVarianceNormalization", "Trilu", "DFT"),
)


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
    """Whether samples stay on every tensor's first axis, and no node works along it or computes with its size."""
    few = 3 if batch == 2 else 2  # A size of 1 would broadcast where it does not belong.
    whole, part = infer(graph, shapes), infer(graph, with_batch(shapes, batch, few))

    def has_rows(name: str) -> bool:
        large, small = (each.types[name].shape for each in (whole, part))
        return bool(large) and large[1:] == small[1:] and large[0] * few == small[0] * batch

    def is_same_for_all(name: str) -> bool:
        large, small = (each.values[name] for each in (whole, part))
        if large.shape != small.shape:
            return has_rows(name) and bool((large == small[:1]).all())
        return large is small or large.tobytes() == small.tobytes()

    for node in graph.nodes:
        made = [name for name in node.outputs if name and name not in whole.values]
        if not all(name in each.types for name in (*node.reads, *made) for each in (whole, part)):
            return False
        data = node.reads[:1] if node.op in _TAKE_SIZES else node.reads
        if made and not all(is_same_for_all(name) for name in data if name in whole.values and name in part.values):
            return False
        is_batched = any(whole.types[name] != part.types[name] for name in (*node.reads, *made))
        if made and is_batched and not all(map(has_rows, made)):
            return False
        if made and node.reads and has_rows(node.reads[0]) and _works_along_rows(node, whole):
            return False
    return True


def _works_along_rows(node: Node, inferred: Inferred) -> bool:
    shape, result = (inferred.types[name].shape for name in (node.reads[0], next(filter(None, node.outputs))))
    settings = [inferred.values.get(name) for name in node.inputs]
    if node.op in _DEFAULT_AXES:
        return bool(node.attributes.get("axis", _DEFAULT_AXES[node.op]) % len(shape) == 0)
    if node.op == "CumSum":
        return settings[1] is None or settings[1].item() % len(shape) == 0
    if node.op == "Slice" and len(settings) == 5 and settings[4] is not None:
        axes = np.arange(settings[4].size) if settings[3] is None else settings[3]
        return bool((settings[4][axes % len(shape) == 0] != 1).any())
    return node.op in _MAY_MIX or (result[0] != shape[0] and node.op not in _RESHAPES)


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
