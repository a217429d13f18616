"""One node on known inputs: NumPy for the arithmetic of shapes, masks and weights, and ONNX Runtime for the rest."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto

from halfstep.errors import HalfstepError
from halfstep.ir.graph import Graph, Node, TensorSpec
from halfstep.ir.onnx.proto import untyped
from halfstep.ir.onnx.stored import all_nodes
from halfstep.ir.tensors import numpy_type
from halfstep.ops.onnxruntime.bare_session import BareSession
from halfstep.ops.onnxruntime.fragile_inputs import is_fatal

Array = np.ndarray
# The functions below read their axes from inputs, as operators have since this opset.
_OLDEST_OPSET = 18
_HALF_NAMES = ("float16", "bfloat16")
_FLOAT_NAMES = (*_HALF_NAMES, "float32", "float64")
_ACCUMULATING = ("CumSum", "LayerNormalization", "MatMul", "ReduceMean", "ReduceProd", "ReduceSum", "Softmax", "Sum")


def draws_noise(node: Node) -> bool:
    """Itself, or inside a branch or loop."""
    return _draws(node.op, node.inputs) or bool(inner_random_nodes(node))


def inner_random_nodes(node: Node) -> list[NodeProto]:
    bodies = (each for each in node.attributes.values() if isinstance(each, GraphProto))
    return [each for body in bodies for each in all_nodes(body.node) if _draws(each.op_type, each.input)]


def _draws(op: str, inputs: Sequence[str]) -> bool:
    is_training_dropout = op.endswith("Dropout") and any(inputs[2:])
    return is_training_dropout or op.startswith("Random") or op in ("Bernoulli", "Multinomial", "Sampling")


def is_repeatable(node: Node) -> bool:
    """Whether equal inputs surely give equal outputs. A subgraph may hold a random node, or never end."""
    return not node.domain and node.op not in ("If", "Loop", "Scan", "SequenceMap") and not draws_noise(node)


def evaluate(node: Node, inputs: Sequence[Array | None], opsets: Mapping[str, int]) -> list[Array] | None:
    """The node's outputs, or None if nothing can compute them. An index out of range raises IndexError."""
    function = _NUMPY.get(node.op) if opsets[""] >= _OLDEST_OPSET or node.op == "Constant" else None
    if function:
        try:
            with np.errstate(all="ignore"):
                result = (_in_fp32(function) if node.op in _ACCUMULATING else function)(*inputs, **node.attributes)
            parts = result if isinstance(result, list) else [result]
            if not any(node.outputs[len(parts) :]):
                return [np.asarray(part, order="C") for part in parts]
        except (NotImplementedError, TypeError, ValueError):
            pass
    if is_fatal(node, inputs):
        return None
    feed = {name: value for name, value in zip(node.inputs, inputs, strict=True) if value is not None}
    specs = tuple(TensorSpec(name, value.dtype, value.shape) for name, value in feed.items())
    graph = Graph((node,), specs, tuple(untyped(name) for name in node.outputs if name), {}, opsets)
    try:
        results = dict(zip(filter(None, node.outputs), BareSession(graph).run(feed), strict=True))
    except HalfstepError:
        return None
    return [results.get(name, np.empty(0)) for name in node.outputs]


def _in_fp32(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy would round a float16 or bfloat16 sum after every term."""

    def apply(*inputs: Any, **attributes: Any) -> Any:
        if (dtype := inputs[0].dtype).name not in _HALF_NAMES:
            return function(*inputs, **attributes)
        wide = (each.astype(np.float32) if each is not None and each.dtype == dtype else each for each in inputs)
        return function(*wide, **attributes).astype(dtype)

    return apply


def slice_along(start: int, end: int, step: int, size: int) -> slice:
    """ONNX clamps a backward slice's start to the first element, where Python would give nothing."""
    if step < 0 and end in (2**31 - 1, 2**63 - 1):  # ONNX Runtime reads these as "to the end", in either direction.
        end = -size - 1
    return slice(max(start, -size), end, step)


def _constant(**attributes: Any) -> Array:
    ((key, value),) = attributes.items()
    return np.asarray(value, {"f": np.float32, "i": np.int64, "s": object}.get(key.partition("_")[2][:1]))


def _fill(shape: Array, value: Array | None = None) -> Array:
    return np.zeros(shape.tolist(), np.float32) if value is None else np.full(shape.tolist(), value.reshape(()))


def _cast(x: Array, to: int, **_: Any) -> Array:
    dtype = numpy_type(to)
    if not all(side.kind in "iub" or side.type.__name__ in _FLOAT_NAMES for side in (x.dtype, dtype)):
        raise NotImplementedError
    return x.astype(dtype, copy=False)


def _divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return x.reshape(
        [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape.tolist())]
    )


def _slice(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        index[axis] = slice_along(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]), x.shape[axis])
    return x[tuple(index)]


def _split(x: Array, sizes: Array | None = None, *, axis: int = 0, num_outputs: int = 1) -> list[Array]:
    ends = np.arange(1, num_outputs + 1) * -(-x.shape[axis] // num_outputs) if sizes is None else np.cumsum(sizes)
    return np.split(x, ends[:-1], axis)


def _range(start: Array, limit: Array, delta: Array, **_: Any) -> Array:
    if start.dtype.itemsize < 4 or delta == 0:
        raise NotImplementedError
    count = max(int(np.ceil((limit.item() - start.item()) / delta.item())), 0)
    steps = np.full(count, delta.item(), start.dtype)
    steps[:1] = start.item()
    return np.cumsum(steps, dtype=start.dtype)  # Repeated addition, which is how ONNX defines it.


def _cumulative_sum(x: Array, axis: Array, exclusive: int = 0, reverse: int = 0) -> Array:
    if exclusive or reverse:
        raise NotImplementedError
    return np.cumsum(x, axis.item(), x.dtype)


def _scatter_nd(x: Array, indices: Array, updates: Array, reduction: str = "none") -> Array:
    if reduction != "none":
        raise NotImplementedError
    result = x.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


def _gather_elements(x: Array, indices: Array, axis: int = 0) -> Array:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return x[tuple(index)]


def _gather_nd(x: Array, indices: Array, batch_dims: int = 0) -> Array:
    if batch_dims:
        raise NotImplementedError
    return x[tuple(np.moveaxis(indices, -1, 0))]


def _clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else np.maximum(x, low.reshape(()))
    return x if high is None else np.minimum(x, high.reshape(()))


def _trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    return (np.triu if upper else np.tril)(x, 0 if k is None else k.item())


def _softmax(x: Array, axis: int = -1) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True), dtype=np.promote_types(x.dtype, np.float32))
    return (powers / powers.sum(axis, keepdims=True)).astype(x.dtype)


def _layer_norm(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5, **_: int
) -> Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    centred = x - x.mean(axes, np.float64, keepdims=True)
    scaled = centred / np.sqrt(np.mean(centred**2, axes, keepdims=True) + epsilon) * scale
    return (scaled if bias is None else scaled + bias).astype(x.dtype)


def _resize(
    x: Array, roi: Array | None, scales: Array | None = None, sizes: Array | None = None, **options: Any
) -> Array:
    """Only the form in which PyTorch shrinks a mask."""
    form = [options.get(key) for key in ("coordinate_transformation_mode", "nearest_mode", "axes")]
    is_stretched = options.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if (
        sizes is None
        or form != ["asymmetric", "floor", None]
        or options.get("mode", "nearest") != "nearest"
        or not is_stretched
    ):
        raise NotImplementedError
    return x[np.ix_(*(np.arange(new) * old // new for old, new in zip(x.shape, sizes.tolist(), strict=True)))]


def _reduction(function: Callable[..., Any]) -> Callable[..., Array]:
    def apply(x: Array, axes: Array | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        chosen = () if axes is None else tuple(axes.tolist())
        if not chosen and noop_with_empty_axes:
            return x
        return np.asarray(function(x, axis=chosen or None, keepdims=bool(keepdims))).astype(x.dtype)

    return apply


def _along(parameter: Array, x: Array, axis: int) -> Array:
    """A scale or zero point, shaped to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter.reshape([-1 if i == axis % x.ndim else 1 for i in range(x.ndim)])


def _dequantize(x: Array, scale: Array, zero: Array | None = None, *, axis: int = 1, **others: int) -> Array:
    if any(others.values()):
        raise NotImplementedError
    centred = x.astype(np.float32) - (0 if zero is None else _along(zero, x, axis).astype(np.float32))
    return (centred * _along(scale, x, axis).astype(np.float32)).astype(scale.dtype)


def _quantize(x: Array, scale: Array, zero: Array | None = None, *, axis: int = 1, saturate: int = 1) -> Array:
    zero = np.zeros((), np.uint8) if zero is None else zero
    if zero.dtype.kind not in "iu" or x.dtype != np.float32:
        raise NotImplementedError
    limits = np.iinfo(zero.dtype)
    steps = np.rint(x / _along(scale, x, axis)) + _along(zero, x, axis)
    return np.clip(steps, limits.min, limits.max).astype(zero.dtype)


def _multiply_integers(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    """Exact, where ONNX Runtime's sums can saturate."""
    if a_zero is not None and a_zero.size > 1:
        raise NotImplementedError
    left, right = (x.astype(np.float64) - (0 if zero is None else zero) for x, zero in ((a, a_zero), (b, b_zero)))
    return np.matmul(left, right).astype(np.int32)


# Each takes the node's inputs, and its attributes by name.
_NUMPY: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": _cast,
    "Ceil": np.ceil,
    "Clip": _clip,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Constant": _constant,
    "ConstantOfShape": _fill,
    "Cos": np.cos,
    "CumSum": _cumulative_sum,
    "DequantizeLinear": _dequantize,
    "Div": _divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.tolist()))),
    "Flatten": lambda x, axis=1: x.reshape(int(np.prod(x.shape[:axis])), int(np.prod(x.shape[axis:]))),
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: np.asarray(np.take(x, indices, axis), x.dtype),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Identity": lambda x: x,
    "IsNaN": np.isnan,
    "LayerNormalization": _layer_norm,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "MatMul": lambda a, b: np.matmul(a, b).astype(a.dtype),
    "MatMulInteger": _multiply_integers,
    "Max": lambda *parts: reduce(np.maximum, parts),
    "Min": lambda *parts: reduce(np.minimum, parts),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "NonZero": lambda x: np.array(np.nonzero(x), np.int64),
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": lambda a, b: np.power(a, b).astype(a.dtype),
    "QuantizeLinear": _quantize,
    "Range": _range,
    "Reciprocal": np.reciprocal,
    "ReduceMax": _reduction(np.max),
    "ReduceMean": _reduction(np.mean),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Relu": lambda x: np.maximum(x, x.dtype.type(0)),
    "Reshape": _reshape,
    "Resize": _resize,
    "Round": np.round,
    "ScatterND": _scatter_nd,
    "Sigmoid": lambda x: (1 / (1 + np.exp(-x.astype(np.float64)))).astype(x.dtype),
    "Sign": np.sign,
    "Sin": np.sin,
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": _split,
    "Sqrt": np.sqrt,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes.ravel().tolist()) or None),
    "Sub": np.subtract,
    "Sum": lambda *parts: reduce(np.add, parts),
    "Tanh": np.tanh,
    "Tile": lambda x, repeats: np.tile(x, repeats.tolist()),
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Trilu": _trilu,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes.ravel().tolist())),
    "Where": np.where,
    "Xor": np.logical_xor,
}
