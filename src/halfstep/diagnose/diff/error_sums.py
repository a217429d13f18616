"""Running sums of errors, and the channels along which they are kept."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from halfstep.ir.graph import Feed, Graph, Node, TensorSpec
from halfstep.measure.accuracy.divergence import channel_axes
from halfstep.ops.operators import op_of

_RUINED = 1e4
"""The squared relative error that stands for NaN, infinity or another shape."""
_FLOOR = 1e-12
_FAINT = 1e-4
"""A channel with less than this share of the median's energy is all but dead, and its relative error says little."""
_MOVE_AXES = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather", "Einsum", "MatMul", "Shape", "Size")
_MOST_STEPS = 8

K = TypeVar("K", bound=Hashable)


class Sums(dict[K, np.ndarray]):
    def add(self, key: K, values: np.ndarray) -> None:
        self[key] = self.get(key, 0) + values

    def merge(self, later: Mapping[K, np.ndarray]) -> None:
        for key, values in later.items():
            self.add(key, values)


def absolute_sums(expected: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The sums of |error| and of |expected|. What is not finite in `expected`, such as a mask, counts for nothing."""
    parts = np.abs(errors), np.abs(expected)
    sums = np.array([part.sum() for part in parts], np.float64)
    if np.isfinite(sums).all():
        return sums
    return np.array([part[np.isfinite(expected)].sum(dtype=np.float64) for part in parts])


def channel_squares(values: np.ndarray, axis: int | None) -> np.ndarray:
    """Each channel's sum of squares; one sum if there is no channel axis."""
    axes = list(range(values.ndim))
    kept = [] if axis is None else [axes[axis]]
    sums = np.einsum(values, axes, values, axes, kept)
    if not np.isfinite(sums).all() or sums.max() < 1e-30:  # FP32 squares overflow and underflow long before values do.
        sums = np.einsum(values, axes, values, axes, kept, dtype=np.float64)
    return np.atleast_1d(sums).astype(np.float64)


class TensorError:
    """Values that either side lacks a number for count in `non_finite`, or not at all if A lacks it too."""

    def __init__(self, axis: int | None) -> None:
        self._axis = axis
        self.by_size: Sums[int] = Sums()
        """By the number of channels: the squares of the signal, and of the own, inherited and total errors."""
        self.non_finite = 0

    def add(self, expected: np.ndarray, own: np.ndarray, whole: np.ndarray | None) -> None:
        """`own` was computed from A's inputs, and `whole` from B's."""
        sums = self._squares(expected, own, whole)
        if not np.isfinite(sums).all():
            defined = np.isfinite(expected)
            self.non_finite += int((defined & ~np.isfinite(own)).sum())
            expected = np.where(defined, expected, 0).astype(np.float64)
            own = np.where(defined & np.isfinite(own), own, expected)
            sums = self._squares(expected, own, None if whole is None else np.where(defined, whole, 0))
        self.by_size.add(sums.shape[1], sums)

    def merge(self, later: "TensorError") -> None:
        self.non_finite += later.non_finite
        self.by_size.merge(later.by_size)

    @property
    def _sums(self) -> np.ndarray:
        """An axis whose size changes with the data is a length, and holds no channels."""
        found = list(self.by_size.values())
        return found[0] if len(found) == 1 else np.hstack(found).sum(axis=1, keepdims=True)

    def _squares(self, expected: np.ndarray, own: np.ndarray, whole: np.ndarray | None) -> np.ndarray:
        sums = [channel_squares(expected, self._axis), channel_squares(own - expected, self._axis)]
        if whole is None:
            return np.stack([*sums, 0 * sums[0], 0 * sums[0]])
        return np.stack([*sums, *(channel_squares(whole - other, self._axis) for other in (own, expected))])

    def errors(self) -> tuple[float, float, float]:
        """Own, inherited and total, in per cent."""
        signal, *errors = np.nan_to_num(self._sums, nan=np.inf, posinf=np.inf).sum(axis=1)
        own, inherited, total = (100 * float(np.sqrt(each / (signal or _FLOOR))) for each in errors)
        return np.inf if self.non_finite else own, inherited, total

    @property
    def worst_channel(self) -> float:
        signal, own = self._sums[:2]
        floor = _FAINT * np.median(signal[signal > 0]) if signal.any() else _FLOOR
        return np.inf if self.non_finite else 100 * float(np.sqrt((own / np.maximum(signal, floor)).max()))


class Effect(NamedTuple):
    """How far outputs moved, in per cent of each channel's RMS."""

    typical: float
    """About the quadratic mean over channels, so the squares of independent effects add up."""
    worst: float


class _View(NamedTuple):
    output: str
    axis: int | None
    channels: int


class OutputSquares:
    """The mean square of outputs, or of their errors, along each axis that may hold channels."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._specs = [spec for spec in specs if spec.dtype.kind not in "OSU"]
        self.squares: Sums[_View] = Sums()
        self.counts: Sums[_View] = Sums()

    def add(self, expected: Feed, got: Feed | None = None) -> None:
        """Count the outputs themselves, or with `got` its errors. An output that `got` lacks is ruined."""
        for spec in self._specs:
            right = np.asarray(expected[spec.name], np.float32)
            values = right if got is None else _difference(right, got.get(spec.name))
            values = np.where(np.isfinite(right), values, 0)
            for view in _views(spec, right):
                self.squares.add(view, channel_squares(values, view.axis))
                self.counts.add(view, np.array(right.size // view.channels))

    def merge(self, later: "OutputSquares") -> None:
        self.squares.merge(later.squares)
        self.counts.merge(later.counts)

    def against(self, signal: "OutputSquares") -> Effect:
        """These errors as an effect. `signal` may have seen more samples, which steadies each channel's RMS."""
        typical, worst = [], 0.0
        for spec in self._specs:
            ratios = [self._ratios(view, signal) for view in signal.steady_views(spec.name) if view in self.squares]
            if ratios:
                # The logarithm keeps one faint channel from deciding the mean.
                typical.append(max(np.expm1(np.log1p(each).mean()) for each in ratios))
                worst = max(worst, *(each.max() for each in ratios))
        return Effect(100 * float(np.sqrt(np.mean(typical or [0]))), 100 * float(np.sqrt(worst)))

    def _ratios(self, view: _View, signal: "OutputSquares") -> np.ndarray:
        power = np.maximum(signal.squares[view] / signal.counts[view], _FLOOR)
        # A channel that was seen only a few times may be near zero by chance, so it leans towards the median.
        doubt = 1 / signal.counts[view]
        power = np.maximum(power, power ** (1 - doubt) * np.median(power) ** doubt)
        return np.fmin(self.squares[view] / self.counts[view] / power, _RUINED)

    def steady_views(self, output: str) -> list[_View]:
        """Those whose size never changed; the whole tensor only if there are none."""
        views = [view for view in self.squares if view.output == output]
        axes = [view.axis for view in views]
        steady = [view for view in views if view.axis is not None and axes.count(view.axis) == 1]
        return steady or [view for view in views if view.axis is None]


def _difference(right: np.ndarray, got: np.ndarray | None) -> np.ndarray:
    if got is None or np.shape(got) != right.shape:
        return np.full(right.shape, np.nan, np.float32)
    return np.asarray(got, np.float32) - right


def _views(spec: TensorSpec, values: np.ndarray) -> Iterator[_View]:
    if values.size:
        yield _View(spec.name, None, 1)
        yield from (_View(spec.name, axis, values.shape[axis]) for axis in channel_axes(spec, values.shape))


def channel_axis(graph: Graph, tensor: str) -> int | None:
    """ONNX does not say where the channels are, but the nearest node that tells gives 1 or -1."""
    seen, nearest = {tensor}, [tensor]
    for _ in range(_MOST_STEPS):
        nodes = [
            node for name in nearest for node in (*graph.consumers.get(name, ()), graph.producers.get(name)) if node
        ]
        if axis := next(filter(None, (_axis_of(graph, node) for node in nodes)), None):
            return axis
        onward = (name for node in nodes if node.op not in _MOVE_AXES for name in (*node.inputs, *node.outputs))
        nearest = [name for name in dict.fromkeys(onward) if name and name not in seen and name not in graph.constants]
        seen.update(nearest)
    return None


def _axis_of(graph: Graph, node: Node) -> int | None:
    return -1 if node.op == "MatMul" and node.inputs[1] in graph.constants else op_of(node).channel_axis
