"""Recognise GELU and hard swish where an exporter spelled them out.

Exporters order the same factors in many ways, so these rules compare arithmetic, not node patterns.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from halfstep.ir.graph import Node
from halfstep.passes.editor import Editor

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
