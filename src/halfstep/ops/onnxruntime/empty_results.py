"""What ONNX defines as a node's results when an input is empty."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from halfstep.ir.graph import Node
from halfstep.ops.evaluate import output_types
from halfstep.ops.types import InvalidNodeError, MisfitError, PartialType

Inputs = Sequence[Any]
"""Arrays, with None for an absent one."""

_KEEP_SHAPE = ("Inverse", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


def results_on_empty(node: Node, inputs: Inputs, opsets: Mapping[str, int]) -> Sequence[np.ndarray | None] | None:
    """None if they are not defined, or the inputs do not fit each other."""
    if not all(value is None or isinstance(value, np.ndarray) for value in inputs):
        return None
    try:
        if node.domain == "com.microsoft":
            return _of_microsoft_operator(node, inputs)
        if node.op in _WHOLE_RULES:
            return _WHOLE_RULES[node.op](node, inputs)[: len(node.outputs)]
        given = [None if value is None else PartialType(value.dtype, value.shape) for value in inputs]
        types = output_types(node, given, inputs, opsets)
        return [
            _filled(node, inputs, at, found) if name else None
            for at, (name, found) in enumerate(zip(node.outputs, types, strict=True))
        ]
    except (MisfitError, InvalidNodeError, ValueError, NotImplementedError):
        return None


def _filled(node: Node, inputs: Inputs, position: int, found: PartialType | None) -> np.ndarray:
    if found is None or found.shape is None or None in found.shape:
        raise NotImplementedError
    result = np.empty([size for size in found.shape if size is not None], found.dtype)
    if result.size:
        if position or node.op not in _FILLS:
            raise NotImplementedError
        result[...] = _FILLS[node.op](node, [*inputs, None, None], result)
    return result


def _of_microsoft_operator(node: Node, inputs: Inputs) -> Sequence[np.ndarray | None] | None:
    x = inputs[0]
    if x is None or x.size:
        return None
    if node.op == "MultiHeadAttention" and len(node.outputs) == 1 and x.ndim == 3 and 0 in x.shape[:2]:
        value = (*inputs, None, None)[2]
        return None if value is None or value.ndim != 3 else [np.empty((*x.shape[:2], value.shape[2]), x.dtype)]
    return [x.copy() for _ in node.outputs] if node.op in _KEEP_SHAPE and not any(node.outputs[1:3]) else None


def _recurrent(node: Node, inputs: Inputs) -> list[np.ndarray]:
    """With no steps to take, the last states are the first."""
    x, weights, recurrences = inputs[:3]
    initial = (*inputs[5:], None, None)[:2]
    is_batch_first = node.attributes.get("layout", 0)
    (steps, batch, features), (directions, _, hidden) = x.shape, recurrences.shape
    if is_batch_first:
        steps, batch = batch, steps
    state = (batch, directions, hidden) if is_batch_first else (directions, batch, hidden)
    if steps * batch or weights.shape[-1] != features or any(s is not None and s.shape != state for s in initial):
        raise NotImplementedError
    every_step = np.empty((batch, steps, directions, hidden) if is_batch_first else (steps, *state), x.dtype)
    return [every_step, *(np.zeros(state, x.dtype) if first is None else first.copy() for first in initial)]


def _einsum(node: Node, inputs: Inputs) -> list[np.ndarray]:
    return [np.array(np.einsum(node.attributes["equation"], *inputs), inputs[0].dtype)]


def _unique(node: Node, inputs: Inputs) -> list[np.ndarray]:
    """Empty slices are all equal."""
    x, axis = (inputs[0], node.attributes["axis"]) if "axis" in node.attributes else (inputs[0].ravel(), 0)
    if not -x.ndim <= axis < x.ndim:
        raise NotImplementedError
    count = x.shape[axis]
    first = np.zeros(min(count, 1), np.int64)
    return [x.take(first, axis), first, np.zeros(count, np.int64), first + count]


def _bias(node: Node, inputs: Inputs, result: np.ndarray) -> ArrayLike:
    return 0 if inputs[2] is None else inputs[2].reshape(-1, *[1] * (result.ndim - 2))


def _addend(node: Node, inputs: Inputs, result: np.ndarray) -> ArrayLike:
    return 0 if inputs[2] is None else inputs[2] * node.attributes.get("beta", 1.0)


def _without_keys(node: Node, inputs: Inputs, result: np.ndarray) -> ArrayLike:
    if inputs[1].shape[-2] or any(node.inputs[4:6]):
        raise NotImplementedError
    return 0


def _extreme(node: Node, inputs: Inputs, result: np.ndarray) -> ArrayLike:
    is_least = node.op != "ReduceMin"
    if result.dtype.kind in "iu":
        return np.iinfo(result.dtype).min if is_least else np.iinfo(result.dtype).max
    return not is_least if result.dtype.kind == "b" else -np.inf if is_least else np.inf


_WHOLE_RULES: dict[str, Callable[[Node, Inputs], list[np.ndarray]]] = {
    "Einsum": _einsum,
    "GRU": _recurrent,
    "LSTM": _recurrent,
    "RNN": _recurrent,
    "Unique": _unique,
}
_ZERO_WITH_NO_TERMS = ("ConvInteger", "MatMul", "MatMulInteger", "ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")
# What fills a result that is not empty itself. ONNX leaves the mean of nothing open, and ONNX Runtime gives 0.
_FILLS: dict[str, Callable[[Node, Inputs, np.ndarray], ArrayLike]] = {
    **dict.fromkeys((*_ZERO_WITH_NO_TERMS, "ReduceMean"), lambda *_: 0),
    **dict.fromkeys(("ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMin"), _extreme),
    "Attention": _without_keys,
    "Conv": _bias,
    "ConvTranspose": _bias,
    "Gemm": _addend,
    "QLinearMatMul": lambda _, inputs, __: inputs[7],
    "ReduceProd": lambda *_: 1,
}
