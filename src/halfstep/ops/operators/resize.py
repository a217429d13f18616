"""Resize, as a table of taps for each axis. Coordinates are exact fractions, so ties fall as the standard says."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Graph, Node
from halfstep.layers.expression import load
from halfstep.layers.kinds import Resample
from halfstep.layers.tensor import F32, I64, constant
from halfstep.layers.value import Value
from halfstep.ops.builder import Builder, require
from halfstep.ops.op import BatchRule, Op, Role
from halfstep.ops.types import MaybeShape, Shapes, Values

_HALF = Fraction(1, 2)
_LARGEST_DENOMINATOR = 4096
_IDLE_WEIGHT = 2.0**-28  # Lost in FP32's rounding. Zero would turn an infinity into NaN.


class Taps(NamedTuple):
    indices: np.ndarray
    weights: np.ndarray

    @staticmethod
    def nearest(indices: np.ndarray) -> "Taps":
        return Taps(indices[:, None], np.ones((len(indices), 1)))


def resampled(b: Builder, x: Value, taps: dict[int, Taps]) -> Value:
    if not taps:
        return x
    nearest = all(each.indices.shape[1] == 1 for each in taps.values())
    source = x.tensor if nearest else b.floats(x)
    shape = tuple(len(taps[axis].indices) if axis in taps else size for axis, size in enumerate(x.shape))
    spare = (1,) if len(taps) == len(shape) else ()
    inputs = [source.reshape(source.shape + spare)]
    for axis in sorted(taps):
        inputs += [constant(taps[axis].indices.astype(I64)), constant(taps[axis].weights.astype(F32))]
    core = Resample(tuple(sorted(taps)), nearest)
    result = b.layer(core, inputs, shape + spare, source.dtype if nearest else F32).reshape(shape)
    return x.over(result) if nearest else b.result(load(result))


def resize(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    require(not b.attribute("antialias"), "it is antialiased")
    require(b.attribute("keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps the aspect ratio")
    axes = [axis % len(x.shape) for axis in b.attribute("axes", range(len(x.shape)))]
    given = b.constant_input(2)
    taps = {}
    for index, axis in enumerate(axes):
        size, new_size = x.shape[axis], b.shape[axis]
        scale = _meant(given[index]) if given is not None and given.size else Fraction(new_size, size)
        slope, start = _line(b.attribute("coordinate_transformation_mode", "half_pixel"), size, new_size, scale)
        if scale != 1:
            taps[axis] = _taps(b, slope, start, size, new_size)
    return resampled(b, x, taps)


def _meant(scale: np.float32) -> Fraction:
    """The simple fraction that was rounded to give a scale. Taken as it is, 0.6 would tip every tie."""
    exact = Fraction(float(scale))
    simple = exact.limit_denominator(_LARGEST_DENOMINATOR)
    return simple if np.float32(simple) == scale else exact


def _line(mode: str, size: int, new_size: int, scale: Fraction) -> tuple[Fraction, Fraction]:
    """Output position i reads input coordinate slope * i + start."""
    centred = _HALF / scale - _HALF
    lines = {
        "half_pixel": (1 / scale, centred),
        "half_pixel_symmetric": (1 / scale, centred + size * _HALF * (1 - new_size / (scale * size))),
        "pytorch_half_pixel": (1 / scale, centred if new_size > 1 else Fraction(0)),
        "align_corners": (Fraction(size - 1, max(new_size - 1, 1)), Fraction(0)),
        "asymmetric": (1 / scale, Fraction(0)),
        "tf_half_pixel_for_nn": (1 / scale, _HALF / scale),
    }
    require(mode in lines, f"its coordinates are {mode}")
    return lines[mode]


_ROUNDS_UP: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "round_prefer_floor": lambda rest, whole: 2 * rest > whole,
    "round_prefer_ceil": lambda rest, whole: 2 * rest >= whole,
    "floor": lambda rest, whole: rest < 0,
    "ceil": lambda rest, whole: rest > 0,
}


def _taps(b: Builder, slope: Fraction, start: Fraction, size: int, new_size: int) -> Taps:
    whole = slope.denominator * start.denominator
    positions = np.arange(new_size).astype(object) * int(slope * whole) + int(start * whole)
    below, rest = (positions // whole).astype(I64), positions % whole
    mode = b.attribute("mode", "nearest")
    rounding = b.attribute("nearest_mode", "round_prefer_floor")
    require(mode in ("nearest", "linear", "cubic") and rounding in _ROUNDS_UP, f"its mode is {mode}, {rounding}")
    if mode == "nearest":
        up = _ROUNDS_UP[rounding](rest, whole)
        return Taps.nearest(np.clip(below + up.astype(I64), 0, size - 1))

    offsets = np.arange(2) if mode == "linear" else np.arange(-1, 3)
    distance = np.abs((rest / whole).astype(np.float64)[:, None] - offsets)
    weights = 1 - distance if mode == "linear" else _cubic(distance, b.attribute("cubic_coeff_a", -0.75))
    indices = below[:, None] + offsets
    if b.attribute("exclude_outside"):
        weights = weights * ((indices >= 0) & (indices < size))
        weights /= weights.sum(axis=1, keepdims=True)
    return _without_idle_taps(np.clip(indices, 0, size - 1), weights)


def _without_idle_taps(indices: np.ndarray, weights: np.ndarray) -> Taps:
    """A tap with no weight reads the heaviest tap's pixel, as zero would not cancel a NaN in its own."""
    is_idle = np.abs(weights) < _IDLE_WEIGHT
    heaviest = np.take_along_axis(indices, weights.argmax(axis=1)[:, None], axis=1)
    return Taps(np.where(is_idle, heaviest, indices), np.where(is_idle, _IDLE_WEIGHT, weights))


def _cubic(d: np.ndarray, a: float) -> np.ndarray:
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


def _compute_resize(
    x: np.ndarray,
    roi: np.ndarray | None,
    scales: np.ndarray | None = None,
    sizes: np.ndarray | None = None,
    **options: object,
) -> np.ndarray:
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


def _resize_shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    """Runtimes multiply by a scale in FP32, where 10 x 0.7 is 7. In FP64 it is a little less."""
    scales = values[2] if len(values) > 2 else None
    if scales is None or not scales.size or result is None:
        return result or (None,) * len(shapes[0])
    shape = list(shapes[0])
    for axis, scale in zip(node.attributes.get("axes") or range(len(shape)), scales, strict=False):
        shape[axis] = shape[axis] and int(np.float32(shape[axis]) * scale)
    return tuple(shape)


def _resize_role(graph: Graph, node: Node) -> Role:
    return Role.MOVE if node.attributes.get("mode", "nearest") == "nearest" else Role.AVERAGE


OPS = [
    Op(
        "Resize",
        resize,
        _compute_resize,
        shape_rule=_resize_shape,
        sized_by="numbers",
        role=_resize_role,
        batch_rule=BatchRule.FIRST_AXIS,
        takes_sizes=True,
    ),
    Op("Upsample", sized_by="numbers"),
]
