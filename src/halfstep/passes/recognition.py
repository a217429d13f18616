"""Recognise GELU, hard swish and LayerNorm where an exporter spelled them out.

Exporters order the same factors in many ways, so the rules for activations compare arithmetic, not node patterns.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Node
from halfstep.passes.editor import Editor
from halfstep.passes.weights import stored_as

# How far a stored constant may be from the exact one: a few units in its last printed or stored place.
_TOLERANCES = {np.dtype(np.float32): 1e-5, np.dtype(np.float16): 1e-3}
_MAX_DEPTH = 6
_TANH_SLOPE = math.sqrt(2 / math.pi)

Polynomial = np.ndarray
"""Coefficients from the constant up to the cube."""


def recognise_activation(editor: Editor, node: Node) -> Sequence[Node] | None:
    """Each is a constant, times x, times a gate that depends only on x."""
    dtype = editor.dtype(node.outputs[0]) if node.op in ("Mul", "Div") else None
    if dtype is None or dtype not in _TOLERANCES:
        return None
    coefficient, factors = _factors(editor, node, depth=2)
    if len(factors) != 2:
        return None
    for x, gate in (factors, factors[::-1]):
        matcher = _Matcher(editor, x, _TOLERANCES[dtype])
        if matcher.keeps_shape(node.outputs[0]):
            if form := matcher.gelu(gate, coefficient):
                return [replace(node, op="Gelu", inputs=(x,), attributes={"approximate": form})]
            if matcher.is_hard_swish(gate, coefficient):
                return [replace(node, op="HardSwish", inputs=(x,))]
    return None


def _factors(editor: Editor, node: Node, depth: int) -> tuple[float, list[str]]:
    """A Mul or Div as a constant times tensors, looking through products that nothing else reads."""
    coefficient, factors = 1.0, []
    for index, name in enumerate(node.inputs):
        number = editor.scalar(name)
        if node.op == "Div" and index == 1:
            if not number:
                return 1.0, list(node.outputs)
            coefficient /= number
        elif number is not None:
            coefficient *= number
        elif depth and (inner := editor.sole_producer(name, "Mul", "Div")):
            inner_coefficient, inner_factors = _factors(editor, inner, depth - 1)
            coefficient *= inner_coefficient
            factors += inner_factors
        else:
            factors.append(name)
    return coefficient, factors


class _Matcher:
    def __init__(self, editor: Editor, x: str, tolerance: float) -> None:
        self._editor, self._x, self._tolerance = editor, x, tolerance

    def keeps_shape(self, result: str) -> bool:
        """A constant of one element can still add axes."""
        return self._editor.rank(result) == self._editor.rank(self._x)

    def gelu(self, gate: str, coefficient: float) -> str | None:
        """The `approximate` attribute, if the gate is (1 + erf(...)) / 2 or (1 + tanh(...)) / 2."""
        if not (curve := self._find(gate, ("Erf", "Tanh"), depth=3)):
            return None
        outer, inner = self._polynomial(gate, curve.outputs[0]), self._polynomial(curve.inputs[0], self._x)
        if outer is None or inner is None:
            return None
        wanted = [0, math.sqrt(0.5), 0, 0] if curve.op == "Erf" else [0, _TANH_SLOPE, 0, 0.044715 * _TANH_SLOPE]
        sign = np.sign(inner[1])  # Both curves are odd, and erfc is exported as 1 - erf(-x).
        if self._is_close(sign * inner, wanted) and self._is_close(coefficient * outer, [0.5, sign * 0.5, 0, 0]):
            return "none" if curve.op == "Erf" else "tanh"
        return None

    def is_hard_swish(self, gate: str, coefficient: float) -> bool:
        if not (clip := self._editor.sole_producer(gate, "HardSigmoid", "Clip")):
            return False
        if (line := self._polynomial(clip.inputs[0], self._x)) is None:
            return False
        bounds: list[float | None] = [0, 1]
        if clip.op == "HardSigmoid":
            line = line * clip.attributes.get("alpha", 0.2) + [clip.attributes.get("beta", 0.5), 0, 0, 0]
        else:
            bounds = [self._editor.scalar(name) for name in (*clip.inputs, "", "")[1:3]]
        low, high = bounds
        if low != 0 or high is None or high <= 0:
            return False
        return self._is_close(coefficient * np.array([*line, high]), [1 / 2, 1 / 6, 0, 0, 1])

    def _is_close(self, actual: np.ndarray, wanted: Sequence[float]) -> bool:
        return bool(np.allclose(actual, wanted, rtol=self._tolerance, atol=0))

    def _find(self, tensor: str, ops: tuple[str, ...], depth: int) -> Node | None:
        """The nearest such node above a tensor, through arithmetic."""
        node = self._editor.sole_producer(tensor, "Add", "Sub", "Mul", *ops)
        if node is None or node.op in ops:
            return node
        return next(filter(None, (self._find(name, ops, depth - 1) for name in node.inputs)), None) if depth else None

    def _polynomial(self, tensor: str, variable: str, depth: int = _MAX_DEPTH) -> Polynomial | None:
        if tensor == variable:
            return np.array([0.0, 1, 0, 0])
        if (number := self._editor.scalar(tensor)) is not None:
            return np.array([number, 0, 0, 0]) if math.isfinite(number) else None
        if not depth or not (node := self._editor.producer(tensor, "Add", "Sub", "Mul", "Div", "Pow", "Neg")):
            return None
        terms = [term for name in node.inputs if (term := self._polynomial(name, variable, depth - 1)) is not None]
        return _combine(node.op, terms[0], terms[-1]) if len(terms) == len(node.inputs) else None


def _combine(op: str, a: Polynomial, b: Polynomial) -> Polynomial | None:
    is_constant = not b[1:].any()
    if op in ("Add", "Sub", "Neg"):
        return {"Add": a + b, "Sub": a - b, "Neg": -a}[op]
    if op == "Div":
        return a / b[0] if is_constant and b[0] else None
    if op == "Mul":
        product = np.convolve(a, b)
    elif is_constant and b[0] in (2, 3):
        product = np.convolve(a, a if b[0] == 2 else np.convolve(a, a))
    else:
        return None
    return None if product[4:].any() else product[:4]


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
