"""How two devices drift apart with depth, and how far each is from FP32."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfstep import progress
from halfstep.diagnose.diff.alignment import Copy, Pair, copies
from halfstep.diagnose.diff.error_sums import Sums, absolute_sums
from halfstep.diagnose.diff.tensor_names import only_converts
from halfstep.ir.graph import Feed, Graph, Node, Shape
from halfstep.ir.quantization import QUANTIZE, WIDENING_OPS
from halfstep.ir.structure import without_dead_nodes
from halfstep.runtime.engine import Engine
from halfstep.runtime.probe import Probe, Stored

_STEP_BINS = ("0", "1", "2", "3-4", "5-8", "9+")
_STEP_LIMITS = (0.5, 1.5, 2.5, 4.5, 8.5)
VALUES_COMPARED = 30_000_000
"""Batches are added until so many values of each side have been seen."""


@dataclass(frozen=True)
class DepthDrift:
    """One of B's layers, with all that it inherits. Errors are the sum of |error| over that of |result|, in %."""

    depth: int
    name: str
    tensor: str
    drift: float
    """Of B from A."""
    steps: dict[str, float] | None
    """Where B stores INT8: the per cent of values that differ from A's by so many steps."""
    a_from_fp32: float | None
    b_from_fp32: float | None
    by_arithmetic: dict[str, float]
    """The drift between the two sides when the simulated one has each of its arithmetics."""


@dataclass(frozen=True)
class Drift:
    layers: tuple[DepthDrift, ...]
    samples: int
    fp32: str | None
    """`model` for the float model, `dequantised` for an engine's rounded weights with unrounded activations."""
    worse: str | None
    """The side that is further from FP32 at the last layer: `a`, `b` or `neither`."""


@dataclass(frozen=True)
class Sides:
    a: Engine
    b: Engine
    fp32: Engine | None
    fp32_kind: str | None
    arithmetics: Mapping[str, tuple[Engine, Engine]]


def without_rounding(graph: Graph) -> Graph | None:
    """The graph with its activations left in FP32. None if it multiplies integers, which then have no float form."""
    if any(node.op in ("MatMulInteger", "ConvInteger") for node in graph.nodes):
        return None

    def unrounded(node: Node) -> Node:
        writer = graph.producers.get(node.inputs[0]) if node.op in WIDENING_OPS else None
        if not writer or writer.inputs[0] in graph.constants or not only_converts(node):
            return node
        is_pair = writer.op == QUANTIZE if node.op != "Cast" else writer.op == "Cast" and not writer.user_names
        return replace(node, op="Identity", inputs=writer.inputs[:1], attributes={}) if is_pair else node

    return without_dead_nodes(replace(graph, nodes=tuple(map(unrounded, graph.nodes))))


class _Side:
    """An engine, and where it stores each tensor that A has a name for."""

    def __init__(self, engine: Engine, a: Engine, shapes: Mapping[str, Shape]) -> None:
        self._pair = Pair(a, engine)
        self.probe = Probe(engine, self._pair.shapes_for_b(shapes), joined=False)
        meanings = self._pair.meanings_b
        found = sorted(copies(self.probe.network, meanings), key=lambda each: -each[1].root.dtype.itemsize)
        self.copies: dict[str, Copy] = dict(found)
        """The narrowest of each."""
        self._stored: Stored = {}

    def run(self, feed: Feed) -> None:
        self._stored = {}
        self._stored = self.probe.run(self._pair.feed_for_b(feed))

    def real(self, tensor: str) -> np.ndarray | None:
        return self.copies[tensor].real(self._stored) if tensor in self.copies else None

    def results(self) -> Iterator[tuple[str, str]]:
        """For each layer that computes something, its name and that of its result."""
        by_root = {copy.root: name for name, copy in reversed(self.copies.items())}
        for layer in self.probe.network.layers:
            names = [by_root[tensor] for tensor in layer.outputs if tensor in by_root]
            if names and not all(map(only_converts, layer.nodes)):
                yield layer.name, names[-1]


class _TensorDrift:
    def __init__(self, layer: str) -> None:
        self.layer = layer
        self.errors: Sums[str] = Sums()
        """By what is compared: the sums of |error| and of |result|."""
        self.steps = np.zeros(len(_STEP_BINS), np.int64)

    def add(self, key: str, expected: np.ndarray | None, got: np.ndarray | None) -> np.ndarray | None:
        if expected is None or got is None or expected.shape != got.shape:
            return None
        self.errors.add(key, absolute_sums(expected, errors := got - expected))
        return errors

    def count_steps(self, errors: np.ndarray, copy: Copy) -> None:
        if copy.value.is_quantized and copy.value.scale is not None:
            steps = np.abs(errors / (copy.value.scale * (1 if copy.factor is None else copy.factor)))
            self.steps += np.diff([0, *(np.count_nonzero(steps < limit) for limit in _STEP_LIMITS), steps.size])

    def ratio(self, key: str) -> float | None:
        if key not in self.errors:
            return None
        error, size = self.errors[key].tolist()
        return 100 * error / size if size else math.inf if error else 0.0


def measure_drift(sides: Sides, batches: Iterable[tuple[Feed, int]]) -> Drift:
    """`batches` are feeds, each with its count of samples."""
    engines = dict.fromkeys([sides.a, sides.b, sides.fp32, *(e for pair in sides.arithmetics.values() for e in pair)])
    sums: dict[str, _TensorDrift] = {}
    probes: dict[Engine | None, _Side] = {}
    shapes: dict[str, Shape] = {}
    samples = values = 0
    for feed, count in progress.track(batches, "Measuring drift"):
        if shapes != (shapes := {name: value.shape for name, value in feed.items()}):
            probes = {engine: _Side(engine, sides.a, shapes) for engine in engines if engine}
        for side in probes.values():
            side.run(feed)
        with np.errstate(all="ignore"):
            for layer, tensor in probes[sides.b].results():
                values += _compare(sums.setdefault(tensor, _TensorDrift(layer)), tensor, sides, probes)
        samples += count
        if values > VALUES_COMPARED:
            break
    compared = [(tensor, each) for tensor, each in sums.items() if "drift" in each.errors]
    layers = tuple(_row(depth, *each, list(sides.arithmetics)) for depth, each in enumerate(compared, start=1))
    return Drift(layers, samples, sides.fp32_kind, _worse(layers))


def _compare(sums: _TensorDrift, tensor: str, sides: Sides, probes: Mapping[Engine | None, _Side]) -> int:
    real = {engine: side.real(tensor) for engine, side in probes.items()}
    if (error := sums.add("drift", real[sides.a], real[sides.b])) is None:
        return 0
    sums.count_steps(error, probes[sides.b].copies[tensor])
    sums.add("a", real.get(sides.fp32), real[sides.a])
    sums.add("b", real.get(sides.fp32), real[sides.b])
    for name, (a, b) in sides.arithmetics.items():
        sums.add(name, real[a], real[b])
    return error.size


def _row(depth: int, tensor: str, sums: _TensorDrift, arithmetics: Sequence[str]) -> DepthDrift:
    total = sums.steps.sum()
    steps = dict(zip(_STEP_BINS, (100 * sums.steps / total).tolist(), strict=True)) if total else None
    by_arithmetic = {name: ratio for name in arithmetics if (ratio := sums.ratio(name)) is not None}
    drift = sums.ratio("drift") or 0.0
    return DepthDrift(depth, sums.layer, tensor, drift, steps, sums.ratio("a"), sums.ratio("b"), by_arithmetic)


def _worse(layers: Sequence[DepthDrift]) -> str | None:
    """Distances within a tenth of each other are alike."""
    if not layers or (a := layers[-1].a_from_fp32) is None or (b := layers[-1].b_from_fp32) is None:
        return None
    return "neither" if math.isclose(a, b, rel_tol=0.1, abs_tol=1e-3) else "a" if a > b else "b"
