"""Seeded random graphs with free dimensions. Each node is run in several trials, which give those other sizes."""

import math
from dataclasses import dataclass, field

import numpy as np

from halfstep.ir.graph import Node
from halfstep.layers.tensor import F16, F32, I64, U8
from halfstep.ops.onnxruntime.known_faults import is_fatal
from tests.runtime.random_graphs import Known, RandomNet, RejectedError, grown, results_of, session_of

_TRIALS = 6
_BATCHES, _LENGTHS, _LONG = (1, 2, 3), (2, 3, 4, 5, 6, 7, 8, 9, 12), (15, 16, 17, 33, 40)
_ONES, _ZERO, _WIDE = 1, 2, 3
"""The trials in which sizes tend to be 1, in which one may be 0, and in which one is longer than any tile."""


class Free(int):
    """A size in the first trial, which knows its `sizes` in all."""

    def __new__(cls, sizes):
        size = super().__new__(cls, sizes[0])
        size.sizes = tuple(sizes)
        return size


def in_trials(size):
    return getattr(size, "sizes", (size,) * _TRIALS)


@dataclass
class Trial:
    given: dict = field(default_factory=dict)
    known: dict = field(default_factory=dict)
    is_refused: bool = False
    """Whether ONNX Runtime has refused a node, so that there are no later results."""


class FreeNet(RandomNet):
    most_elements = 30_000

    def __init__(self, seed):
        super().__init__(seed)
        self.trials = [Trial(self.given, self.known), *(Trial() for _ in range(_TRIALS - 1))]
        self.share_of_float_layers = 0.85
        self._names, self._spared = {}, {_ZERO, _WIDE}

    def dimension(self, choices=_LENGTHS, empty=0.25):
        """A new free dimension."""
        sizes = [self.pick(*choices[-6:]), *(self.pick(*choices) for _ in range(_TRIALS - 1))]
        if self.chance(0.6):
            sizes[_ONES] = 1
        if self.chance(empty) and (_ZERO in self._spared or self.chance(empty)):
            sizes[_ZERO] = 0
            self._spared.discard(_ZERO)
        if choices is _LENGTHS and _WIDE in self._spared and self.chance(0.6):
            sizes[_WIDE] = self.pick(*_LONG)
            self._spared.discard(_WIDE)
        self._names[tuple(sizes)] = f"size_{len(self._names)}"
        return Free(sizes)

    def shape(self, name):
        first = self.known[name].value.shape
        shapes = [trial.known[name].value.shape if name in trial.known else None for trial in self.trials]
        shapes = [shape if shape is not None and len(shape) == len(first) else None for shape in shapes]
        return [self._size([shape and shape[axis] for shape in shapes]) for axis in range(len(first))]

    def _size(self, sizes):
        """A refused trial has None. It gets the size of a dimension that agrees in the others, if there is one."""
        if set(sizes) <= {sizes[0], None}:
            return sizes[0]
        alike = (each for each in self._names if all(a in (b, None) for a, b in zip(sizes, each, strict=True)))
        return Free(next(alike, [sizes[0] if size is None else size for size in sizes]))

    def free_input(self, shape, make):
        """`make` takes a shape. Equal dimensions mostly share a name, and now and then unrelated ones do."""
        name = f"input_{len(self.given)}"
        for index, trial in enumerate(self.trials):
            trial.given[name] = value = make([in_trials(size)[index] for size in shape])
            trial.known[name] = Known(value, (value, value), 0)

        def declared(axis, size):
            own = f"{name}_{axis}"
            if not isinstance(size, Free):
                return own if self.chance(0.05) else size
            return self.pick(*[self._names.get(size.sizes, own)] * 6, own, own, "any")

        return self.input(name, [declared(*each) for each in enumerate(shape)], value.dtype)

    def feed_in(self, value):
        return self.free_input(value.shape, lambda _: value)

    def constant(self, value, name=None):
        name = super().constant(value, name)
        for trial in self.trials:
            trial.known[name] = self.known[name]
        return name

    def partner(self, shape, dtype):
        wanted = [*map(in_trials, shape)], dtype
        alike = [name for name in self.pool if ([*map(in_trials, self.shape(name))], self.dtype(name)) == wanted]
        if alike and self.chance(0.7):
            return self.pick(*alike)
        if any(isinstance(size, Free) for size in shape):
            return self.free_input(shape, lambda sizes: self.values(sizes, dtype))
        return self.leaf(self.values(shape, dtype))

    def aside(self, name):
        """Keeps a tensor from being an output, or the start of a later move."""
        self.pool = [each for each in self.pool if each != name]
        return name

    def names_read(self, node):
        return [name for name in node.input if name]

    def _run(self, node):
        """A node that some trials refuse is kept at times, so that a model cannot take every size."""
        session = session_of(node, {name: self.known[name] for name in self.names_read(node)})
        trials, outputs = [trial for trial in self.trials if not trial.is_refused], []
        for trial in trials:
            reads = {name: trial.known[name] for name in self.names_read(node)}
            results = _results_or_none(session, node, reads)
            if results is None and trial is trials[0]:
                raise RejectedError
            outputs.append(results and self.judged(node, reads, results))
        refused = outputs.count(None)
        if refused and (len(trials) - refused < 3 or not self.chance(0.8 / refused)):
            raise RejectedError
        for trial, found in zip(trials, outputs, strict=True):
            trial.known |= found or {}
            trial.is_refused = found is None


class QuantisedNet(FreeNet):
    """Its results are compared with those of another program, so a tie does no harm."""

    def judged(self, node, reads, results):
        if any(value.size > self.most_elements or not np.isfinite(value).all() for value in results[0]):
            raise RejectedError
        return {name: Known(value, (value, value), 0) for name, value in zip(node.output, results[0], strict=True)}


def _wraps_twice(x, pads):
    return len(pads) != 2 * x.ndim or (pads > x.shape * 2).any()


def _results_or_none(session, node, reads):
    values = [reads[name].value if name else None for name in node.input]
    if is_fatal(Node(node.op_type, node.name, tuple(node.input), tuple(node.output)), values):
        return None
    if any(each.s == b"wrap" for each in node.attribute) and _wraps_twice(*values[:2]):
        return None  # ONNX Runtime leaves unwritten what would wrap round more than once.
    if node.op_type == "InstanceNormalization" and 0 < math.prod(values[0].shape[2:]) < 4:
        raise RejectedError  # ONNX Runtime's own result is inexact where the variance is next to nothing.
    try:
        return results_of(session, reads)
    except RejectedError:
        return None


def first_shape(net):
    """An image, a sequence or a sound. There are few counts of channels, so that kernels recur."""

    def length():
        return net.dimension() if net.chance(0.85) else 6

    batch = net.dimension(_BATCHES) if net.chance(0.7) else net.pick(1, 2)
    channels = net.dimension((3, 4, 17)) if net.chance(0.08) else net.pick(3, 4, 4, 8)
    return net.pick(
        *[lambda: [batch, channels, length(), length()]] * 4,
        *[lambda: [batch, net.dimension(), channels]] * 2,
        lambda: [batch, channels, net.dimension()],
        lambda: [net.dimension(), channels],
    )()


def free_graph(seed, moves):
    """The net and its outputs."""
    net = FreeNet(seed)
    shape, dtype = first_shape(net), net.pick(*[F32] * 18, F16, I64)
    net.pool.append(net.free_input(shape, lambda sizes: net.values(sizes, dtype)))
    return net, grown(net, moves, net.integer(3, 24)) or net.pool[-1:]


def quantised_free_graph(seed, moves):
    net = QuantisedNet(seed)
    net.share_of_float_layers = 0
    net.DequantizeLinear(net.free_input(first_shape(net), lambda sizes: net.values(sizes, U8)), 0.02, np.uint8(120))
    return net, grown(net, moves, net.integer(6, 24)) or net.pool[-1:]
