"""Holds a narrow build against FP32, on some of its own samples. FP32's side runs in ONNX Runtime."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from halfstep import progress
from halfstep.build.check.comparable import Comparable
from halfstep.diagnose.sample_budget import affordable
from halfstep.errors import DataError, Fp16OverflowError
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Feed, Graph, TensorSpec
from halfstep.ir.lazy import cached_property
from halfstep.measure.accuracy.padding import Padding
from halfstep.measure.accuracy.ruin import Harm, Ruin
from halfstep.ops.onnxruntime.session import Session
from halfstep.quantize.calibration.statistics import finite_magnitude
from halfstep.quantize.planning.structure import Structure
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.engine import Engine
from halfstep.runtime.file import EngineFile
from halfstep.runtime.introspect import backend_of, file_of
from halfstep.runtime.probe import variant
from halfstep.runtime.target import Target

_FEWEST, _USUAL, _MOST = 8, 64, 256
"""A costly model is checked on few samples unless they leave doubt, and a cheap one on many."""
_RUNS_FOR_EFFORT = 60
_MOST_KEPT_BYTES = 1 << 29
_STANDARD_ERRORS = 3
_ODD_STRETCH = 4
"""A sample that stretches a range this much costs the others two bits."""
_FEWEST_FOR_ODD, _MOST_ODD_SHARE = 4, 0.05


class Case(NamedTuple):
    feed: Feed
    """With the tensors that are held to FP32's values."""
    expected: Feed


class Trouble(NamedTuple):
    """Where to look for the layers at fault."""

    feeds: Sequence[Feed]
    """The worst first."""
    outputs: tuple[TensorSpec, ...]


class SelfCheck:
    def __init__(self, structure: Structure, feeds: Sequence[Feed], precision: str, target: Target, seed: int) -> None:
        """`precision` sets the limits."""
        self.structure, self.feeds, self.precision = structure, feeds, precision
        self.comparable = Comparable(structure)
        self._padding = Padding(structure.model)
        self._target = replace(target, device="cpu", fallback=True)
        self._waiting = np.random.default_rng(seed).permutation(len(feeds)).tolist()
        self.cases: dict[int, Case] = {}
        """By place among the feeds."""
        self.apart: dict[int, Case] = {}
        """Odd samples. They are judged on their own, as a few of them would vanish in a mean."""

    @property
    def threads(self) -> int | None:
        return self._target.thread_count

    @cached_property
    def baseline(self) -> Engine:
        """FP32 on the CPU. Trial plans run there whatever the device, as it rounds alike and compiles sooner."""
        return Engine(Compiler(EngineFile(self.comparable.view(self.structure.model)), self._target), None)

    def first_look(self, engine: Engine) -> Harm:
        """Samples are added until the engine is clearly sound, or there are enough to steer repairs by."""
        count = affordable(engine, file_of(engine).metadata.shapes, _RUNS_FOR_EFFORT, _FEWEST, _MOST)
        engine, ruin, harm = self._stand_in(engine), self._ruin(), Harm()
        while added := self._add_cases(count):
            harm = self._measure(engine, progress.track(added, "Checking against FP32"), ruin)
            if harm.ratio + _STANDARD_ERRORS * harm.doubt < 1 or harm.ratio == math.inf:
                break
            count = max(count, min(2 * count, _USUAL))
        return harm

    def harm(self, engine: Engine) -> Harm:
        return self._harm(self._stand_in(engine))

    def harm_of_graph(self, graph: Graph, precision: str) -> Harm:
        return self._harm(variant(self.baseline, self.comparable.view(graph), precision))

    def steady_ratios(self, graph: Graph, precision: str, places: Sequence[int] = ()) -> tuple[float, float]:
        """On the usual samples, or on those of them at `places`, and on the odd ones."""
        engine = variant(self.baseline, self.comparable.view(graph), precision)

        def ratio(cases: Iterable[Case]) -> float:
            ruin = self._ruin()
            return math.inf if self._measure(engine, cases, ruin).ratio == math.inf else ruin.steady_ratio

        return ratio(self.cases[place] for place in places or self.cases), ratio(self.apart.values())

    def prepare_to_steer(self) -> None:
        """Takes enough samples to tell plans apart, even if the first look needed few."""
        self._add_cases(_USUAL)

    def trouble_in(self, engine: Engine) -> Trouble:
        engine = self._stand_in(engine)
        cases = sorted(self.cases.values(), key=lambda case: -self._harm_in(engine, [case]).ratio)
        ruin = self._ruin()
        self._measure(engine, cases, ruin)
        ruined = {harm.output for harm in ruin.harms if harm.ruined}
        outputs = tuple(spec for spec in self.comparable.outputs if spec.name in ruined)
        return Trouble([case.feed for case in cases], outputs or self.comparable.outputs)

    def find_odd_samples(self, tensors: Collection[str]) -> list[int]:
        """The places of the few feeds that stretch the range of one of `tensors` far beyond what all others need."""
        graph = self.structure.model
        tensors = [*filter(graph.tensor_names.__contains__, tensors)]
        if len(self.feeds) < _FEWEST_FOR_ODD or not tensors:
            return []
        session = Session(graph, [name for name in tensors if name in graph.producers], self._target.thread_count)

        def magnitudes(feed: Feed) -> list[float]:
            values = check_feed(graph.inputs, feed)
            values |= session.run(values)
            return [finite_magnitude(values[name]) for name in tensors]

        peaks = np.array([magnitudes(feed) for feed in progress.track(self.feeds, "Looking for odd samples")])
        most = max(int(_MOST_ODD_SHARE * len(self.feeds)), 1)
        usual = np.sort(peaks, axis=0)[-most - 1]
        stretch = (peaks / np.where(usual > 0, usual, np.inf)).max(axis=1)
        return sorted(int(place) for place in np.argsort(-stretch)[:most] if stretch[place] > _ODD_STRETCH)

    def set_apart(self, places: Iterable[int]) -> None:
        self.apart = {place: self.cases.pop(place) if place in self.cases else self._case(place) for place in places}

    @cached_property
    def _session(self) -> Session:
        names = [spec.name for spec in self.comparable.outputs + self.comparable.held]
        return Session(self.structure.model, names, self._target.thread_count)

    def _ruin(self) -> Ruin:
        return Ruin(self.comparable.outputs, self.precision, self.comparable.indexes, self.comparable.pooled)

    def _case(self, place: int) -> Case:
        feed = check_feed(self.structure.model.inputs, self.feeds[place])
        results = self._session.run(feed)
        return Case(feed | {spec.name: results.pop(spec.name) for spec in self.comparable.held}, results)

    def _add_cases(self, count: int) -> list[Case]:
        added = []
        while self._waiting and len(self.cases) < count and _bytes_in(self.cases.values()) < _MOST_KEPT_BYTES:
            place = self._waiting.pop()
            self.cases[place] = self._case(place)
            added.append(self.cases[place])
        return added

    def _stand_in(self, engine: Engine) -> Engine:
        """The engine itself where it can serve. A simulated device's arithmetic is no part of the plan."""
        if self.comparable.held or backend_of(engine).is_simulated:
            return variant(self.baseline, self.comparable.view(file_of(engine).graph), engine.precision)
        return engine

    def _harm(self, engine: Engine) -> Harm:
        harms = (self._harm_in(engine, cases.values()) for cases in (self.cases, self.apart))
        return max(harms, key=lambda harm: harm.ratio)

    def _harm_in(self, engine: Engine, cases: Iterable[Case]) -> Harm:
        return self._measure(engine, cases, self._ruin())

    def _measure(self, engine: Engine, cases: Iterable[Case], ruin: Ruin) -> Harm:
        for feed, expected in cases:
            try:
                ruin.add(self._padding.strip(feed, expected), self._padding.strip(feed, engine.run(feed)))
            except DataError as error:
                cause = "a tensor overflows FP16" if isinstance(error, Fp16OverflowError) else "the engine fails"
                return Harm(next(iter(expected), ""), f"cannot be computed, as {cause}", math.inf)
        return ruin.worst


def _bytes_in(cases: Iterable[Case]) -> int:
    return sum(getattr(value, "nbytes", 0) for case in cases for side in case for value in side.values())
