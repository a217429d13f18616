"""Slice and Split, whose results are views of a part of their input."""

import itertools

import numpy as np

from halfstep.ir.graph import Node, Shape
from halfstep.ir.sizes.arithmetic import clamped, divide_up, indices
from halfstep.ir.sizes.terms import is_one
from halfstep.layers.value import Value
from halfstep.ops.builder import Builder, require
from halfstep.ops.op import Op, Role
from halfstep.ops.types import MaybeShape, MisfitError, Shapes, Sizing, Values, require_equal

_TO_THE_END = 2**31 - 1, 2**63 - 1  # ONNX Runtime reads these so in either direction.


def slice_(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    starts, axes, steps = (b.sizes_input(position) for position in (1, 3, 4))
    tensor = x.tensor
    for index, start in enumerate(starts):
        axis = (axes[index] if axes else index) % len(x.shape)
        size, count = x.shape[axis], b.shape[axis]
        step = int(steps[index]) if steps and not is_one(count) else 1
        first = _bound(start, size, 0, size - (step < 0 or is_one(count)))
        require(0 <= first + (count - 1) * step < size, "its bounds do not fit its input")
        tensor = tensor.slice(axis, indices(first, count, step))
    return x.over(tensor)


def _bound(index: int, size: int, low: int, high: int) -> int:
    return clamped(index + size if index < 0 else index, low, high)


def split(b: Builder) -> list[Value]:
    x = b.uniform(b.input(0))
    require(all(b.node.outputs), "an output is left out")
    axis = b.attribute("axis", 0) % len(x.shape)
    ends = list(itertools.accumulate((b.inferred.types[name].shape[axis] for name in b.node.outputs), initial=0))
    require(ends[-1] == x.shape[axis], "its sizes do not add up to its input's")
    return [x.over(x.tensor.slice(axis, indices(start, end - start))) for start, end in itertools.pairwise(ends)]


def _slice_along(start: int, end: int, step: int, size: int) -> slice:
    """ONNX clamps a backward slice's start to the first element, where Python would give nothing."""
    if step < 0 and end in _TO_THE_END:
        end = -size - 1
    return slice(max(start, -size), end, step)


def _compute_slice(
    x: np.ndarray, starts: np.ndarray, ends: np.ndarray, axes: np.ndarray | None = None, steps: np.ndarray | None = None
) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        index[axis] = _slice_along(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]), x.shape[axis])
    return x[tuple(index)]


def _compute_split(
    x: np.ndarray, sizes: np.ndarray | None = None, *, axis: int = 0, num_outputs: int = 1
) -> list[np.ndarray]:
    ends = np.arange(1, num_outputs + 1) * -(-x.shape[axis] // num_outputs) if sizes is None else np.cumsum(sizes)
    return np.split(x, ends[:-1], axis)


def _slice_shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    starts, ends, axes, steps = (*values, None, None)[1:5]
    known = [value is not None or not name for name, value in zip(node.inputs, values, strict=True)] + [True, True]
    if axes is None and starts is not None and known[3]:
        axes = np.arange(starts.size)
    if axes is None:
        return (None,) * len(shapes[0])
    shape = list(shapes[0])
    for i, axis in enumerate(axes.ravel().tolist()):
        if not -len(shape) <= axis < len(shape):
            raise MisfitError(f"it has no axis {axis}")
        if starts is not None and ends is not None and known[4] and (size := shape[axis]) is not None:
            step = 1 if steps is None else steps.item(i)
            shape[axis] = len(range(size)[_slice_along(starts.item(i), ends.item(i), step, size)])
        else:
            shape[axis] = None
    return tuple(shape)


def _slice_sizes(s: Sizing) -> Shape:
    shape, (starts, ends, axes, steps) = list(s.shapes[0]), map(s.numbers, range(1, 5))
    for start, end, axis, step in zip(
        starts, ends, axes or itertools.count(), steps or itertools.repeat(1), strict=False
    ):
        size, is_backward = shape[axis], int(step) < 0
        end = -size - 1 if is_backward and end in _TO_THE_END else end
        first, last = _bound(start, size, 0, size - is_backward), _bound(end, size, -is_backward, size - is_backward)
        shape[axis] = count if (count := divide_up(last - first, int(step))) > 0 else 0
    return tuple(shape)


def _split_sizes(s: Sizing) -> list[Shape]:
    x, axis, parts = s.shapes[0], s.attribute("axis", 0) % len(s.shapes[0]), len(s.node.outputs)
    each = divide_up(x[axis], parts)
    sizes = s.numbers(1) or [*[each] * (parts - 1), x[axis] - each * (parts - 1)]
    require_equal(sum(sizes), x[axis])
    return [(*x[:axis], size, *x[axis + 1 :]) for size in sizes]


OPS = [
    Op(
        "Slice",
        slice_,
        _compute_slice,
        shape_rule=_slice_shape,
        size_rule=_slice_sizes,
        size_inputs=(1, 2, 3, 4),
        role=Role.MOVE,
        is_view=True,
        takes_sizes=True,
    ),
    Op("Split", split, _compute_split, size_rule=_split_sizes, size_inputs=(1,), role=Role.MOVE, default_axis=0),
]
