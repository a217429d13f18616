"""Made-up inputs to time an engine with."""

from collections.abc import Mapping

import numpy as np

from halfstep.errors import DataError
from halfstep.model.graph import Graph, Shape, TensorSpec

_KEEP_VALUES = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_WIDEN_WEIGHTS = {"Cast", "DequantizeLinear"}


def synthetic_feed(graph: Graph, shapes: Mapping[str, Shape], seed: int) -> dict[str, np.ndarray]:
    if unknown := [spec.name for spec in graph.inputs if spec.name not in shapes]:
        raise DataError(f"The model does not say what shape the input '{unknown[0]}' has. Give it with --shapes.")
    rng = np.random.default_rng(seed)
    return {spec.name: np.asarray(_values(graph, spec, shapes[spec.name], rng), spec.dtype) for spec in graph.inputs}


def _values(graph: Graph, spec: TensorSpec, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Floats are safe under a root or a logarithm. An integer of unknown use is 1: a valid mask, length or index."""
    if spec.dtype.kind in "OSU":
        return np.full(shape, "text")
    if spec.dtype.kind not in "biu":
        return rng.uniform(0.01, 1.0, shape)
    if spec.dtype.kind == "b":
        return np.ones(shape)
    limits = np.iinfo(spec.dtype)
    if sizes := _table_sizes(graph, spec.name):
        return rng.integers(0, min(*sizes, limits.max + 1), shape)
    is_image = spec.dtype.itemsize == 1 and len(shape) > 2
    return rng.integers(limits.min, limits.max + 1, shape) if is_image else np.ones(shape)


def _table_sizes(graph: Graph, tensor: str) -> list[int]:
    """The lengths of the constant tables that `tensor` indexes."""
    sizes = []
    for node in graph.consumers.get(tensor, ()):
        if node.op in _KEEP_VALUES and node.inputs[0] == tensor:
            sizes += _table_sizes(graph, node.outputs[0])
        elif node.op == "Gather" and node.inputs[1] == tensor:
            source = graph.producers.get(node.inputs[0])
            table = source.inputs[0] if source and source.op in _WIDEN_WEIGHTS else node.inputs[0]
            if table in graph.constants:
                sizes.append(graph.constants[table].shape[node.attributes.get("axis", 0)])
    return sizes
