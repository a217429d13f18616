"""Resize, as a table of taps for each axis. Coordinates are exact fractions, so ties fall as the standard says."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.sizes.arithmetic import arange, choose, clamped, in_float32, largest, stacked, typical
from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import load
from halfstep.layers.kinds import Resample
from halfstep.layers.tensor import F32, FLOATS, I64, constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require
from halfstep.ops.op import BatchRule, Op, Role
from halfstep.ops.types import MaybeShape, Shapes, Sizing, Values

_LARGEST_DENOMINATOR = 4096
_FEW_CHANNELS = 4
_MOST_LAST_NODES = 16
_IDLE_WEIGHT = 2.0**-28  # Lost in FP32's rounding. Zero would turn an infinity into NaN.


class _Line(NamedTuple):
    """Output position i reads input coordinate (slope * i + start) / whole."""

    slope: int
    start: int
    whole: int


class Taps(NamedTuple):
    indices: np.ndarray
    weights: np.ndarray

    @staticmethod
    def nearest(indices: np.ndarray) -> "Taps":
        return Taps(indices[:, None], indices[:, None] * 0 + 1.0)


def resampled(b: Builder, x: Value, taps: dict[int, Taps], in_fp32: bool = False) -> Value:
    if not taps:
        return x
    nearest = all(each.indices.shape[1] == 1 for each in taps.values())
    source = x.tensor if nearest else b.floats(x)
    shape = tuple(taps[axis].indices.shape[0] if axis in taps else size for axis, size in enumerate(x.shape))
    spare = (1,) if len(taps) == len(shape) else ()
    inputs = [source.reshape(source.shape + spare)]
    for axis in sorted(taps):
        inputs += [constant(taps[axis].indices.astype(I64)), constant(taps[axis].weights.astype(F32))]
    core = Resample(tuple(sorted(taps)), nearest)
    result = b.layer(core, inputs, shape + spare, source.dtype if nearest else F32).reshape(shape)
    return x.over(result) if nearest else plain(result) if in_fp32 else b.result(load(result))


def resize(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    require(not b.attribute("antialias"), "it is antialiased")
    require(b.attribute("keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps the aspect ratio")
    axes = [axis % len(x.shape) for axis in b.attribute("axes", range(len(x.shape)))]
    given = b.constant_input(2)
    taps = {}
    for index, axis in enumerate(axes):
        size, new_size = x.shape[axis], b.shape[axis]
        scale = _meant(given[index]).as_integer_ratio() if given is not None and given.size else (new_size, size)
        line = _line(b.attribute("coordinate_transformation_mode", "half_pixel"), size, new_size, *scale)
        if not same(*scale):
            taps[axis] = _taps(b, line, size, new_size)
    last = len(x.shape) - 1
    if b.abilities.channel_vectors and last in taps and _is_quicker_by_planes(b, x, taps):
        return resampled(b, resampled(b, x, {last: taps.pop(last)}, in_fp32=True), taps)
    return resampled(b, x, taps)


def _is_quicker_by_planes(b: Builder, x: Value, taps: dict[int, Taps]) -> bool:
    """Whether to stretch the lines first, and then blend whole lines, with vectors along them and not the channels.

    That suits a few channels, and a result that is delivered channels-first, such as a segmentation's scores.
    """
    if x.dtype not in FLOATS or len(taps) < 2 or min(taps) < 2 or taps[max(taps)].indices.shape[1] == 1:
        return False
    if typical(math.prod(b.shape[:-1])) < 2 * typical(math.prod(x.shape[:-1])):
        return False
    return typical(x.shape[1]) <= _FEW_CHANNELS or _ends_the_model(b.graph, b.node)


def _ends_the_model(graph: Graph, node: Node) -> bool:
    """Whether only a few nodes follow, and no convolution."""
    later = [node]
    for each in later:
        later += [reader for name in each.outputs for reader in graph.consumers.get(name, ()) if reader not in later]
        if each.op in ("Conv", "ConvTranspose") or len(later) > _MOST_LAST_NODES:
            return False
    return True


def _meant(scale: np.float32) -> Fraction:
    """The simple fraction that was rounded to give a scale. Taken as it is, 0.6 would tip every tie."""
    exact = Fraction(float(scale))
    simple = exact.limit_denominator(_LARGEST_DENOMINATOR)
    return simple if np.float32(simple) == scale else exact


def _line(mode: str, size: int, new_size: int, up: int, down: int) -> _Line:
    """For a scale of up / down. Where that is 1, no mode moves a pixel."""
    centred = down - up
    lines = {
        "half_pixel": (2 * down, centred, 2 * up),
        "half_pixel_symmetric": (2 * down, centred + size * up - new_size * down, 2 * up),
        "pytorch_half_pixel": (2 * down, centred * (new_size > 1), 2 * up),
        "align_corners": (size - 1, 0, largest(new_size - 1, 1)),
        "asymmetric": (down, 0, up),
        "tf_half_pixel_for_nn": (2 * down, down * (up != down), 2 * up),
    }
    require(mode in lines, f"its coordinates are {mode}")
    return _Line(*lines[mode])


_ROUNDS_UP: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "round_prefer_floor": lambda rest, whole: 2 * rest > whole,
    "round_prefer_ceil": lambda rest, whole: 2 * rest >= whole,
    "floor": lambda rest, whole: rest < 0,
    "ceil": lambda rest, whole: rest > 0,
}


def _taps(b: Builder, line: _Line, size: int, new_size: int) -> Taps:
    below, rest = divmod(arange(new_size) * line.slope + line.start, line.whole)
    mode = b.attribute("mode", "nearest")
    rounding = b.attribute("nearest_mode", "round_prefer_floor")
    require(mode in ("nearest", "linear", "cubic") and rounding in _ROUNDS_UP, f"its mode is {mode}, {rounding}")
    if mode == "nearest":
        return Taps.nearest(clamped(below + _ROUNDS_UP[rounding](rest, line.whole), 0, size - 1))

    offsets = range(2) if mode == "linear" else range(-1, 3)
    distances = [abs(rest / line.whole - offset) for offset in offsets]
    weights = [1 - d if mode == "linear" else _cubic(d, b.attribute("cubic_coeff_a", -0.75)) for d in distances]
    places = [below + offset for offset in offsets]
    if b.attribute("exclude_outside"):
        weights = [weight * ((at >= 0) & (at < size)) for weight, at in zip(weights, places, strict=True)]
        weights = [weight / sum(weights) for weight in weights]
    return _without_idle_taps([clamped(at, 0, size - 1) for at in places], weights)


def _without_idle_taps(places: list[np.ndarray], weights: list[np.ndarray]) -> Taps:
    """A tap with no weight reads the heaviest tap's pixel, as zero would not cancel a NaN in its own."""
    heaviest, most = places[0], weights[0]
    for at, weight in zip(places[1:], weights[1:], strict=True):
        heaviest, most = choose(weight > most, at, heaviest), largest(weight, most)
    is_idle = abs(stacked(weights)) < _IDLE_WEIGHT
    return Taps(choose(is_idle, heaviest[:, None], stacked(places)), choose(is_idle, _IDLE_WEIGHT, stacked(weights)))


def _cubic(d: np.ndarray, a: float) -> np.ndarray:
    return choose(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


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


def _resize_sizes(s: Sizing) -> Shape | None:
    shape, scales = list(s.shapes[0]), s.numbers(2)
    for index, axis in enumerate(s.attribute("axes") or range(len(shape))):
        shape[axis] = _scaled(shape[axis], float(scales[index])) if scales else s.numbers(3)[index]
    return tuple(shape) if s.attribute("keep_aspect_ratio_policy", "stretch") == "stretch" else None


def _scaled(size: int, scale: float) -> int:
    """A product that FP32 holds exactly is kept in whole numbers, which simplify."""
    up, down = scale.as_integer_ratio()
    if up == down or (up <= _LARGEST_DENOMINATOR and size * up < 2**24):
        return size * up // down
    return math.floor(in_float32(in_float32(size) * scale))


def _resize_role(graph: Graph, node: Node) -> Role:
    return Role.MOVE if node.attributes.get("mode", "nearest") == "nearest" else Role.AVERAGE


OPS = [
    Op(
        "Resize",
        resize,
        _compute_resize,
        shape_rule=_resize_shape,
        size_rule=_resize_sizes,
        size_inputs=(3,),
        scale_inputs=(1, 2),
        sized_by="numbers",
        role=_resize_role,
        batch_rule=BatchRule.FIRST_AXIS,
        takes_sizes=True,
    ),
    Op("Upsample", sized_by="numbers", scale_inputs=(1,)),
]
