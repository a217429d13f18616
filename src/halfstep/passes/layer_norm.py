"""Recognise LayerNorm where an exporter spelled it out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Node
from halfstep.passes.editor import Editor
from halfstep.passes.weights import stored_as


class _Statistics(NamedTuple):
    """A tensor's mean over its last `axes` axes, and the tensor less that mean."""

    source: str
    mean: str
    centred: str
    axes: int
    epsilon: float


def recognise_layer_norm(editor: Editor, node: Node) -> Sequence[Node] | None:
    """The bare norm is found first, and then takes in the scale and the bias as the sweep reaches them."""
    if node.op not in ("Mul", "Div", "Add") or editor.dtype(node.outputs[0]) not in (np.float32, np.float16):
        return None
    if node.op == "Add":
        return _with_bias(editor, node) or _tensorflow_form(editor, node)
    if found := _normalised(editor, node):
        return _layer_norm(editor, node, found)
    return _with_scale(editor, node) if node.op == "Mul" else None


def _either_order(node: Node | None) -> Iterator[tuple[str, ...]]:
    if node:
        yield from (node.inputs, node.inputs[::-1])


def _mean(editor: Editor, tensor: str) -> tuple[str, int] | None:
    """What a tensor is the mean of, and over how many last axes."""
    if not (node := editor.producer(tensor, "ReduceMean", "GlobalAveragePool")):
        return None
    rank = editor.rank(node.inputs[0])
    if node.op == "GlobalAveragePool":
        return (node.inputs[0], rank - 2) if rank else None
    axes = editor.constants.get(node.inputs[-1])
    if len(node.inputs) < 2 or axes is None or not axes.size or not node.attributes.get("keepdims", 1):
        return None
    from_end = sorted(axis - (rank or 0) if axis >= 0 else axis for axis in axes.ravel().tolist())
    return (node.inputs[0], axes.size) if from_end == list(range(-axes.size, 0)) else None


def _statistics(editor: Editor, tensor: str) -> _Statistics | None:
    """Matches mean((x - mean(x))²) + epsilon."""
    for variance, guard in _either_order(editor.producer(tensor, "Add")):
        epsilon, outer = editor.scalar(guard), _mean(editor, variance)
        if epsilon is None or epsilon < 0 or not outer or not (square := editor.producer(outer[0], "Pow", "Mul")):
            continue
        centred, other = square.inputs
        is_square = other == centred if square.op == "Mul" else editor.scalar(other) == 2
        if is_square and (difference := editor.producer(centred, "Sub")):
            source, mean = difference.inputs
            if _mean(editor, mean) == (source, outer[1]):
                return _Statistics(source, mean, centred, outer[1], epsilon)
    return None


def _deviation(editor: Editor, tensor: str) -> _Statistics | None:
    root = editor.producer(tensor, "Sqrt", "Pow")
    return (
        _statistics(editor, root.inputs[0])
        if root and (root.op == "Sqrt" or editor.scalar(root.inputs[1]) == 0.5)
        else None
    )


def _inverse_deviation(editor: Editor, tensor: str) -> _Statistics | None:
    node = editor.producer(tensor, "Reciprocal", "Div", "Pow")
    if node and node.op == "Pow":
        return _statistics(editor, node.inputs[0]) if editor.scalar(node.inputs[1]) == -0.5 else None
    if node and (node.op == "Reciprocal" or editor.scalar(node.inputs[0]) == 1):
        return _deviation(editor, node.inputs[-1])
    return None


def _normalised(editor: Editor, node: Node) -> _Statistics | None:
    """Matches (x - mean) / deviation."""
    if node.op == "Div":
        candidates = [(node.inputs[0], _deviation(editor, node.inputs[1]))]
    else:
        candidates = [(centred, _inverse_deviation(editor, other)) for centred, other in _either_order(node)]
    return next((found for centred, found in candidates if found and found.centred == centred), None)


def _with_scale(editor: Editor, node: Node) -> list[Node] | None:
    for normalised, operand in _either_order(node):
        inner = editor.sole_producer(normalised, "LayerNormalization", "Div", "Mul")
        if not inner or operand not in editor.constants:
            continue
        if inner.op != "LayerNormalization":  # Only now, from the scale, is the norm's size known.
            if found := _normalised(editor, inner):
                return _layer_norm(editor, node, found, editor.constants[operand])
        elif (scale := _parameter_for(editor, inner, node, operand)) is not None and not any(inner.inputs[2:]):
            product = stored_as(editor.constants[inner.inputs[1]] * scale.astype(np.float64), scale.dtype)
            if product is not None:
                inputs = inner.inputs[0], editor.new_constant(f"{inner.name}/scale", product)
                return [replace(inner, inputs=inputs, outputs=node.outputs)]
    return None


def _with_bias(editor: Editor, node: Node) -> list[Node] | None:
    for normalised, operand in _either_order(node):
        norm = editor.sole_producer(normalised, "LayerNormalization")
        if norm and not any(norm.inputs[2:]) and (bias := _parameter_for(editor, norm, node, operand)) is not None:
            inputs = (*norm.inputs[:2], editor.new_constant(f"{norm.name}/bias", bias))
            return [replace(norm, inputs=inputs, outputs=node.outputs)]
    return None


def _tensorflow_form(editor: Editor, node: Node) -> list[Node] | None:
    """Matches x * k + (bias - mean * k), where k is scale / deviation. Keras 3 writes -mean * k + bias."""
    for product, offset in _either_order(node):
        for source, factor in _either_order(editor.sole_producer(product, "Mul")):
            scalings: list[tuple[str, np.ndarray | None]] = [(factor, None)]
            pairs = _either_order(editor.producer(factor, "Mul"))
            scalings += [(inverse, editor.constants[name]) for inverse, name in pairs if name in editor.constants]
            for inverse, scale in scalings:
                found = _inverse_deviation(editor, inverse)
                if found and found.source == source and (bias := _bias_in(editor, offset, found.mean, factor)):
                    return _layer_norm(editor, node, found, scale, editor.constants[bias])
    return None


def _bias_in(editor: Editor, offset: str, mean: str, factor: str) -> str | None:
    if not (node := editor.producer(offset, "Sub", "Add")):
        return None
    for bias, product in _either_order(node) if node.op == "Add" else [node.inputs]:
        for term, other in _either_order(editor.producer(product, "Mul")):
            negation = editor.producer(term, "Neg")
            is_mean = term == mean if node.op == "Sub" else negation and negation.inputs[0] == mean
            if is_mean and other == factor and bias in editor.constants:
                return bias
    return None


def _parameter_for(editor: Editor, norm: Node, user: Node, operand: str) -> np.ndarray | None:
    """A constant as a scale or bias of an existing norm."""
    scale, value = editor.constants.get(norm.inputs[1]), editor.constants.get(operand)
    if scale is None or value is None or norm.outputs[0] not in user.inputs:
        return None
    return _broadcast(value, scale.shape) if editor.rank(user.outputs[0]) == editor.rank(norm.inputs[0]) else None


def _broadcast(value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """The value with one element for each normalised one, if it varies along no other axis."""
    try:
        return np.broadcast_to(value.reshape(value.shape[max(value.ndim - len(shape), 0) :]), shape)
    except ValueError:
        return None


def _layer_norm(
    editor: Editor, last: Node, found: _Statistics, scale: np.ndarray | None = None, bias: np.ndarray | None = None
) -> list[Node] | None:
    shape = (editor.known.shape(found.source) or (None,) * found.axes)[-found.axes :]
    if None in shape and scale is not None and scale.ndim >= found.axes and 1 not in scale.shape[-found.axes :]:
        shape = scale.shape[-found.axes :]
    if None in shape or editor.rank(last.outputs[0]) != editor.rank(found.source):
        return None
    sizes = tuple(size for size in shape if size is not None)
    given = {"scale": np.ones((), editor.dtype(found.source)) if scale is None else scale, "bias": bias}
    parameters = {key: _broadcast(value, sizes) for key, value in given.items() if value is not None}
    arrays = {key: value for key, value in parameters.items() if value is not None}
    if len(arrays) < len(parameters):
        return None
    inputs = (found.source, *(editor.new_constant(f"{last.name}/{key}", value) for key, value in arrays.items()))
    attributes = {"axis": -found.axes, "epsilon": found.epsilon}
    return [replace(last, op="LayerNormalization", inputs=inputs, attributes=attributes)]
