"""The values that a model computes from its inputs' sizes, as terms: short lists of sizes, and ranges."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from halfstep.ir.graph import Node, Shape
from halfstep.ir.sizes.arithmetic import arange, choose, guard, in_float32, is_fixed, largest, smallest
from halfstep.ir.sizes.terms import Table, apply, is_real
from halfstep.layers.tensor import BOOL, F32, I32, I64
from halfstep.ops.op import BatchRule
from halfstep.ops.operators import op_of

_LONGEST_LIST = 64
_EXACT_IN_FLOAT32 = 2**24
_DTYPES = I64, I32, BOOL, F32, np.dtype(np.float64)
_MOVES = frozenset(("Concat", "Expand", "Gather", "Slice", "Split", "Tile", "Transpose"))
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "Clip": lambda x, low=None, high=None: smallest(*_given(largest(*_given(x, low)), high)),
    "Max": largest,
    "Min": smallest,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Relu": lambda x: largest(x, 0),
    "Sub": operator.sub,
}
_TOTALS: dict[str, Callable[..., Any]] = {
    "ReduceMax": largest,
    "ReduceMin": smallest,
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "And": smallest,
    "Ceil": math.ceil,
    "Equal": operator.eq,
    "Floor": math.floor,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Not": lambda x: 1 - x,
    "Or": largest,
    "Reciprocal": lambda x: _divided("divide", 1, x),
    "Sqrt": lambda x: apply("sqrt", x),
    "Where": choose,
}


def listed(sizes: Sequence[Any], shape: Shape) -> np.ndarray:
    array = np.empty(len(sizes), object)
    for place, size in enumerate(sizes):
        array[place] = size
    return array.reshape(shape)


def size_values(node: Node, operands: Sequence[Any], dtype: np.dtype, shapes: Sequence[Shape]) -> list[Any] | None:
    """Each output as an array of objects or as a table. None if the node is left to compute them in each call."""
    if node.domain or dtype not in _DTYPES or any(each is not None and not _is_usable(each) for each in operands):
        return None
    if node.op == "Range":
        return _range(_elements(operands[0])[0], _elements(operands[2])[0], shapes[0][0], dtype)
    if op_of(node).batch_rule is BatchRule.RESHAPE or node.op == "Identity":
        return [operands[0].reshape(shapes[0])]
    if not all(isinstance(each, np.ndarray | None) for each in operands):
        return _on_table(node, operands, dtype, shapes[0])
    if not all(is_fixed(*shape) and 0 < math.prod(shape) <= _LONGEST_LIST for shape in shapes):
        return None
    if node.op in _MOVES:
        return _moved(node, operands)
    if node.op in _TOTALS and dtype.kind == "i" and math.prod(shapes[0]) == 1 and operands[0].size:
        return [listed([_held(reduce(_TOTALS[node.op], _elements(operands[0])), dtype)], shapes[0])]
    if node.op == "CastLike":
        operands = operands[:1]
    if (function := _power(operands[1], dtype) if node.op == "Pow" else _function(node, dtype)) is None:
        return None
    columns = (_elements(np.broadcast_to(each, shapes[0])) for each in operands)
    return [listed([_held(function(*row), dtype) for row in zip(*columns, strict=True)], shapes[0])]


def _is_usable(operand: Any) -> bool:
    if isinstance(operand, Table) or operand.dtype == object:
        return True
    return operand.dtype in _DTYPES and operand.size <= _LONGEST_LIST and bool(np.isfinite(operand).all())


def _elements(array: np.ndarray) -> list[Any]:
    """Whole floats become integers, so that twice a size stays a polynomial."""
    return [int(each) if _is_small_and_whole(each) else each for each in array.ravel().tolist()]


def _is_small_and_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT_IN_FLOAT32


def _range(start: Any, step: Any, count: int, dtype: np.dtype) -> list[Any] | None:
    """ONNX adds the step again and again, which only for whole numbers is the same as multiplying it."""
    if is_real(start) or is_real(step) or not abs(start) + abs(step) * count < _limit(dtype):
        return None
    return [(arange(count) * step + start).astype(dtype)]


def _limit(dtype: np.dtype) -> int:
    return _EXACT_IN_FLOAT32 if dtype.kind == "f" else np.iinfo(dtype).max


def _moved(node: Node, operands: Sequence[Any]) -> list[Any] | None:
    compute, settings = op_of(node).compute, () if node.op == "Concat" else operands[1:]
    if compute is None or any(each is not None and each.dtype == object for each in settings):
        return None
    results = compute(*operands, **node.attributes)
    return results if isinstance(results, list) else [results]


def _on_table(node: Node, operands: Sequence[Any], dtype: np.dtype, shape: Shape) -> list[Any] | None:
    """Only what moves indices, whose bounds a guard can then check. Masks and floats are for kernels."""
    tables = [each for each in operands if isinstance(each, Table)]
    numbers = [each for each in operands if isinstance(each, np.ndarray) and each.size == 1]
    is_simple = len(tables) == 1 and len(numbers) == len(operands) - 1 and not tables[0].is_real
    function = _function(node, dtype) if node.op not in _OTHERS and dtype.kind == "i" else None
    if not is_simple or function is None:
        return None
    result = function(*(each.ravel() if isinstance(each, Table) else each.item() for each in operands))
    fits = dtype == I64 or abs(result) < _limit(dtype)
    return [result.astype(dtype).reshape(shape)] if fits else None


def _function(node: Node, dtype: np.dtype) -> Callable[..., Any] | None:
    if node.op in ("Cast", "CastLike"):
        return (lambda x: x != 0) if dtype == BOOL else _truncated if dtype.kind == "i" else lambda x: x
    if node.op == "Div":
        return _quotient if dtype.kind == "i" else partial(_divided, "divide")
    if node.op == "Mod" and dtype.kind == "i":
        is_truncated = node.attributes.get("fmod")
        return (lambda a, b: a - b * _quotient(a, b)) if is_truncated else partial(_divided, "remainder")
    return _ARITHMETIC.get(node.op) or _OTHERS.get(node.op)


def _power(exponent: np.ndarray, dtype: np.dtype) -> Callable[..., Any] | None:
    """A square, or the root that gives the side of a square grid of tokens."""
    exponents = set(_elements(exponent))
    if exponents == {2}:
        return lambda x, _: x * x
    return (lambda x, _: apply("sqrt", x)) if exponents == {0.5} and dtype.kind == "f" else None


def _given(*values: Any) -> list[Any]:
    return [value for value in values if value is not None]


def _truncated(x: Any) -> Any:
    return x if not is_real(x) else math.floor(x) if x >= 0 else math.ceil(x)


def _divided(op: str, a: Any, b: Any) -> Any:
    """A term that is divided by zero gives zero, which ONNX's operators do not."""
    guard(b != 0)
    return apply(op, a, b)


def _quotient(a: Any, b: Any) -> Any:
    """Rounded towards zero."""
    if a >= 0 and b > 0:
        return a // b
    return _divided("floor_divide", abs(a), abs(b)) * choose((a < 0) == (b < 0), 1, -1)


def _held(value: Any, dtype: np.dtype) -> Any:
    """As the type would hold it."""
    if dtype == F32 and (is_real(value) or not -_EXACT_IN_FLOAT32 <= value <= _EXACT_IN_FLOAT32):
        return in_float32(value)
    return value if dtype != I32 or -(2**31) <= value < 2**31 else (value + 2**31) % 2**32 - 2**31
