"""Sums, extremes, orderings and normalisations along axes."""

import math
from collections.abc import Sequence
from functools import partial

import sympy
import torch

from halfstep.frontend.aten.translation import Translation, translates, widened
from halfstep.frontend.aten.values import Number, Size, Tensor, fixed

Axes = int | Sequence[int] | None
_REDUCTIONS = {
    "ReduceSum": ("sum",),
    "ReduceProd": ("prod",),
    "ReduceMax": ("amax", "max.default"),
    "ReduceMin": ("amin", "min.default"),
}


def _axes(x: Tensor, axes: Axes) -> list[int]:
    """None, or no axes, stands for all."""
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return [axis % x.rank for axis in listed] if x.rank else []


def _reduced(t: Translation, op: str, name: str, axes: Sequence[int], keeps_axes: bool) -> str:
    return t.add(op, name, t.integers(axes), keepdims=int(keeps_axes)) if axes else name


def _reduce(op: str, t: Translation, x: Tensor, axes: Axes = None, keeps_axes: bool = False, **_: object) -> str:
    return _reduced(t, op, t.read(x), _axes(x, axes), keeps_axes)


def _count(x: Tensor, axes: Axes) -> Size:
    return math.prod(x.shape[axis] for axis in _axes(x, axes))


@translates("mean", widens=True)
def _mean(t: Translation, x: Tensor, axes: Axes = None, keeps_axes: bool = False, **_: object) -> str:
    """That of no elements is NaN, which ONNX leaves open."""
    mean, count = _reduce("ReduceMean", t, x, axes, keeps_axes), _count(x, axes)
    if sympy.sympify(count).is_positive:
        return mean
    return t.add("Mul", mean, t.add("Div", t.read(count), t.read(count)))


def _place_of_extreme(op: str, t: Translation, x: Tensor, axis: int | None = None, keeps_axes: bool = False) -> str:
    values = t.read(x, widened(x.dtype))
    if axis is None or not x.rank:
        return t.reshape(t.add(op, t.reshape(values, [math.prod(x.shape)])), t.shape)
    return t.add(op, values, axis=axis, keepdims=int(keeps_axes))


def _extreme_and_place(kind: str, t: Translation, x: Tensor, axis: int, keeps_axes: bool) -> tuple[str, str]:
    return _reduce(f"Reduce{kind}", t, x, axis, keeps_axes), _place_of_extreme(f"Arg{kind}", t, x, axis, keeps_axes)


for _op, _names in _REDUCTIONS.items():
    translates(*_names, widens=True)(partial(_reduce, _op))
for _kind in ("Max", "Min"):
    translates(f"arg{_kind.lower()}")(partial(_place_of_extreme, f"Arg{_kind}"))
    translates(f"{_kind.lower()}.dim", widens=True)(partial(_extreme_and_place, _kind))


@translates("any", widens=True)
def _any(t: Translation, x: Tensor, axes: Axes = None, keeps_axes: bool = False) -> str:
    """Here no axes means none. The largest of no flags is negative."""
    flags = t.cast(t.read(x, torch.bool), t.dtype)
    return t.add("Max", _reduced(t, "ReduceMax", flags, [] if axes == [] else _axes(x, axes), keeps_axes), t.read(0))


@translates("var.correction", widens=True)
def _variance(t: Translation, x: Tensor, axes: Axes, correction: Number | None, keepdim: bool) -> str:
    deviations = t.add("Sub", t.read(x), _reduce("ReduceMean", t, x, axes, True))
    total = _reduced(t, "ReduceSum", t.add("Mul", deviations, deviations), _axes(x, axes), keepdim)
    count = t.read(_count(x, axes))
    freedom = t.add("Sub", count, t.read(1 if correction is None else correction))
    return t.add("Div", total, t.add("Max", freedom, t.read(0)))


@translates("cumsum", widens=True)
def _running_sum(t: Translation, x: Tensor, axis: int, **_: object) -> str:
    return t.add("CumSum", t.read(x), t.read(axis, torch.int64)) if x.rank else t.read(x)


@translates("topk", widens=True)
def _top(t: Translation, x: Tensor, count: Size, axis: int, largest: bool, *_: object) -> Sequence[str]:
    if not x.rank:
        return t.read(x), t.read(0, torch.int64)
    return t.add_several("TopK", 2, t.read(x), t.integers([count]), axis=axis, largest=int(largest))


@translates("sort", widens=True)
def _sort(t: Translation, x: Tensor, dim: int, descending: bool, **_: object) -> Sequence[str]:
    return _top(t, x, x.shape[dim] if x.rank else 1, dim, descending)


def _softmax(op: str, t: Translation, x: Tensor, axis: int, *_: object) -> str:
    if not x.rank:
        return t.reshape(t.add(op, t.reshape(t.read(x), [1])), ())
    return t.add(op, t.read(x), axis=axis)


translates("_softmax", widens=True)(partial(_softmax, "Softmax"))
translates("_log_softmax", widens=True)(partial(_softmax, "LogSoftmax"))


def _affine(t: Translation, weight: Tensor | None, bias: Tensor | None, shape: Sequence[Size]) -> list[str]:
    return [t.read(each) if each else t.expand(t.read(idle), shape) for each, idle in ((weight, 1), (bias, 0))]


@translates("native_layer_norm", widens=True)
def _layer_norm(
    t: Translation, x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> str:
    operands = t.read(x), *_affine(t, weight, bias, shape)
    return t.add("LayerNormalization", *operands, axis=-len(shape), epsilon=float(epsilon))


@translates("native_group_norm", widens=True)
def _group_norm(t: Translation, x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Number) -> str:
    *_, groups, epsilon = settings
    operands = t.read(x), *_affine(t, weight, bias, x.shape[1:2])
    return t.add("GroupNormalization", *operands, num_groups=fixed(groups), epsilon=float(epsilon))


@translates("_native_batch_norm_legit_no_training", widens=True)
def _batch_norm(
    t: Translation, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, *rest: float
) -> str:
    _, epsilon = rest
    operands = t.read(x), *_affine(t, weight, bias, x.shape[1:2]), t.read(mean), t.read(variance)
    return t.add("BatchNormalization", *operands, epsilon=float(epsilon))
