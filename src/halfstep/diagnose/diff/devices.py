"""What `diff` adds when its two sides ran on different devices.

That is how they drift apart with depth, how far each is from FP32, and which model of the arithmetic gives outputs
that were saved on a real device. Errors are the sum of |error| over that of |result|, in per cent.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from halfstep import progress
from halfstep.arguments.engines import Source
from halfstep.backends.overflow import overflow_ignored
from halfstep.data.dataset import Dataset, run_dataset
from halfstep.data.saved import SavedOutputs
from halfstep.diagnose.diff.alignment import Copy, Pair, copies, only_converts
from halfstep.diagnose.diff.error_sums import Sums, absolute_sums
from halfstep.diagnose.figures import ArithmeticFit, DepthDrift, Drift, Fit
from halfstep.diagnose.sample_budget import affordable
from halfstep.findings import Finding
from halfstep.ir.feeds import shapes_of
from halfstep.ir.graph import Feed, Graph, Node, Shape
from halfstep.ir.quantization import QUANTIZE, WIDENING_OPS
from halfstep.ir.structure import without_dead_nodes
from halfstep.measure.named_engines import NamedEngine
from halfstep.quantize.formats.table import INTEGER_GEMMS
from halfstep.runtime.engine import Engine, open_engine
from halfstep.runtime.file import EngineFile
from halfstep.runtime.fingerprint import is_numeric
from halfstep.runtime.introspect import layers_of
from halfstep.runtime.probe import Probe, Stored
from halfstep.runtime.target import Target

_MOST_DRIFT_SAMPLES = 32
_MOST_FIT_SAMPLES = 512
_STEP_BINS = ("0", "1", "2", "3-4", "5-8", "9+")
_STEP_LIMITS = (0.5, 1.5, 2.5, 4.5, 8.5)
_VALUES_COMPARED = 30_000_000
"""Batches are added until so many values of each side have been seen."""
_EXACT = 1e-3
"""What printing six digits leaves."""
_LOOSEST_FIT = 0.1
_CLOSER_THAN_RIVALS = 4
"""A wrong arithmetic is about as far from the device as the models are from one another. A fit is much closer."""
_MOST_LEVELS, _FEWEST_VALUES = 256, 1024
_PRINTED = 1e-5


def few_samples(engine: Engine, dataset: Dataset) -> int | None:
    """A count for layer comparisons, if one sample's tensors are so large that more would only cost time."""
    values = sum(tensor.size for layer, _ in layers_of(engine, dataset.shapes) for tensor in layer.outputs)
    size = next(dataset.batches()).size
    return size if values > _VALUES_COMPARED else None


@overflow_ignored()
def drift_between(
    sources: Sequence[Source],
    engines: Sequence[Engine],
    float_model: EngineFile | None,
    dataset: Dataset,
    batch: int | None,
) -> Drift:
    """If just one side is simulated, that side is run under each arithmetic too."""
    a, b = engines
    arithmetics = {}
    if len(simulated := [side for side, source in enumerate(sources) if source.target.backend.is_simulated]) == 1:
        source, engine = sources[simulated[0]], engines[simulated[0]]
        for name, target in source.target.simulations().items():
            other = engine if target == source.target.lenient else open_engine(source.file, target)
            arithmetics[name] = (other, b) if engine is a else (a, other)
    fp32, fp32_kind = _fp32(sources, float_model)
    pairs = ({"a": (fp32, a), "b": (fp32, b)} if fp32 else {}) | arithmetics
    batches = dataset.subset(range(min(len(dataset), max(_MOST_DRIFT_SAMPLES, batch or 1)))).batches(batch)
    drifts, samples = _measure_drift(a, b, pairs, ((each.feed, each.count) for each in batches))
    compared = [(tensor, each) for tensor, each in drifts.items() if "drift" in each.errors]
    layers = tuple(_row(depth, *each, list(arithmetics)) for depth, each in enumerate(compared, start=1))
    return Drift(layers, samples, fp32_kind, _worse(layers))


@overflow_ignored()
def fit_saved(
    source: Source,
    live: Engine,
    saved: SavedOutputs,
    float_model: EngineFile | None,
    dataset: Dataset,
    left_out: Sequence[int],
) -> Fit | None:
    """Rows that are `left_out` are unrelated to their inputs, and say nothing of arithmetic."""
    targets = source.target.simulations()
    usable = np.setdiff1d(np.arange(len(dataset)), left_out)
    chosen = usable[: affordable(live, dataset.shapes, 2 * len(targets), 1, _MOST_FIT_SAMPLES)].tolist()
    rows = {name: values[chosen] for name, values in saved.rows.items() if is_numeric(values)}
    if not chosen or not rows:
        return None

    def outputs(engine: Engine) -> Feed:
        results = [each for _, each in run_dataset(engine.run, dataset.subset(chosen))]
        return {name: np.concatenate([each[name] for each in results]) for name in rows}

    simulated = {
        name: outputs(open_engine(source.file, targets[name])) for name in progress.track(targets, "Trying arithmetics")
    }
    standings = {name: target.backend.arithmetics[name] for name, target in targets.items()}
    fp32, _ = _fp32([source], float_model)
    return _fit_arithmetics(rows, simulated, standings, outputs(live), outputs(fp32) if fp32 else None)


def simulation_notes(compared: Sequence[NamedEngine]) -> list[Finding]:
    """What the reader of figures from a simulator must know. An FP32 baseline is on the GPU as a matter of course."""
    engines = [
        each.engine
        for each in compared
        if Target(each.engine.device).backend.is_simulated and each.engine.precision != "fp32"
    ]
    notes = (note for engine in engines for note in engine.findings if note.code in ("gpu-fallback", "simulated"))
    return list(dict.fromkeys(notes))


def _fp32(sources: Sequence[Source], float_model: EngineFile | None) -> tuple[Engine | None, str | None]:
    for file, kind in _float_forms(sources, float_model):
        return open_engine(file, Target(threads=sources[0].target.threads)), kind
    return None, None


def _float_forms(sources: Sequence[Source], float_model: EngineFile | None) -> Iterator[tuple[EngineFile, str]]:
    """The truest first."""
    if float_model:
        yield float_model, "model"
    for source in sources:
        graph = _without_rounding(source.file.graph)
        if graph and len(graph.nodes) == len(source.file.graph.nodes) and source.file.metadata.precision == "fp32":
            yield source.file, "model"
    if graph := _without_rounding(sources[0].file.graph):
        yield EngineFile(graph), "dequantised"


def _without_rounding(graph: Graph) -> Graph | None:
    """The graph with its activations left in FP32. None if it multiplies integers, which then have no float form."""
    if any(node.op in INTEGER_GEMMS for node in graph.nodes):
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
        self._stored = {}  # Or two batches' tensors would be held at once.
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


def _measure_drift(
    a: Engine, b: Engine, pairs: Mapping[str, tuple[Engine, Engine]], batches: Iterable[tuple[Feed, int]]
) -> tuple[dict[str, _TensorDrift], int]:
    """By each of B's results, its drift from A and that within each further pair; and the count of samples."""
    drifts: dict[str, _TensorDrift] = {}
    sides: dict[Engine, _Side] = {}
    shapes: dict[str, Shape] = {}
    samples = values = 0
    for feed, count in progress.track(batches, "Measuring drift"):
        if shapes != (shapes := shapes_of(feed)):
            sides = {engine: _Side(engine, a, shapes) for engine in dict.fromkeys(chain([a, b], *pairs.values()))}
        for side in sides.values():
            side.run(feed)
        with np.errstate(all="ignore"):
            for layer, tensor in sides[b].results():
                drift = drifts.setdefault(tensor, _TensorDrift(layer))
                real = {engine: side.real(tensor) for engine, side in sides.items()}
                if (errors := drift.add("drift", real[a], real[b])) is None:
                    continue
                drift.count_steps(errors, sides[b].copies[tensor])
                values += errors.size
                for key, (first, second) in pairs.items():
                    drift.add(key, real[first], real[second])
        samples += count
        if values > _VALUES_COMPARED:
            break
    return drifts, samples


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


def _fit_arithmetics(
    saved: Feed, simulated: Mapping[str, Feed], standings: Mapping[str, str], a: Feed, fp32: Feed | None
) -> Fit:
    """All feeds hold the same samples. Each simulation is first rounded to whatever format the saved values are in."""
    stored = {name: {key: _stored_like(rows[key], saved[key]) for key in saved} for name, rows in simulated.items()}
    fits = []
    for name, rows in stored.items():
        gaps = [gap for other in stored.values() if (gap := _error(rows, other)) > _EXACT]
        limit = max(_EXACT, min([_LOOSEST_FIT, *(gap / _CLOSER_THAN_RIVALS for gap in gaps)]))
        error = _error(rows, saved)
        fits.append(ArithmeticFit(name, standings[name], error, error <= limit))
    fits.sort(key=lambda each: each.error)
    best = next((each.arithmetic for each in fits if each.fits), None)
    distances = [None if fp32 is None else _error(fp32, rows) for rows in (saved, a)]
    return Fit(tuple(fits), best, len(next(iter(saved.values()))), *distances)


def _error(expected: Feed, got: Feed) -> float:
    """Of the output that has most."""
    errors = [0.0]
    for name, value in got.items():
        right = np.asarray(expected[name], np.float64)
        with np.errstate(invalid="ignore"):
            error, size = absolute_sums(right, np.asarray(value, np.float64) - right).tolist()
        errors.append(math.inf if math.isnan(error) else 100 * (error / (size or 1)))
    return max(errors)


def _stored_like(values: np.ndarray, saved: np.ndarray) -> np.ndarray:
    """A device may hand back INT8 steps or FP16, even as FP32 numbers."""
    levels = np.unique(saved[np.isfinite(saved)]).astype(np.float64)
    if saved.dtype.kind != "f" or len(levels) < 3:
        return values
    if len(levels) <= _MOST_LEVELS and saved.size >= _FEWEST_VALUES:
        widest = np.abs(levels).max()
        step = widest / np.rint(widest / np.diff(levels).min())
        if widest / step < _MOST_LEVELS and np.allclose(levels / step, np.rint(levels / step), rtol=0, atol=0.01):
            return np.clip(np.rint(values / step) * step, levels[0], levels[-1])
    with np.errstate(over="ignore"):
        is_half = np.allclose(levels.astype(np.float16).astype(np.float64), levels, rtol=_PRINTED, atol=0)
        return values.astype(np.float16) if is_half else values
